"""Finds a model: on disk, or on the Hugging Face Hub."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from bevel.errors import ModelError

_HUB_ADDRESS = re.compile(r"hf:(?P<repository>[^/@]+/[^/@]+)/(?P<file>[^@]+)(@(?P<revision>.+))?")


@dataclass(frozen=True)
class ModelFile:
    path: Path
    repository: str | None = None
    name_in_repository: str = ""
    revision: str | None = None

    def sibling(self, location: str) -> Path:
        """A file that the model names. It must lie in the model's folder."""
        relative = PurePosixPath(location.replace("\\", "/"))
        if not location or "\0" in location or relative.is_absolute() or ".." in relative.parts:
            raise _outside(location)
        if self.repository:
            name = PurePosixPath(self.name_in_repository).parent / relative
            return _download(self.repository, str(name), self.revision)
        path = self.path.parent / relative
        # In the Hub's cache both files are links, into one other folder.
        folders = (self.path.parent.resolve(), self.path.resolve().parent)
        if not any(path.resolve().is_relative_to(folder) for folder in folders):
            raise _outside(location)
        if not path.is_file():
            raise ModelError(
                f"the model keeps weights in {str(path)!r}, which is missing. "
                "Copy that file from where the model came from, and keep the two together."
            )
        return path


def locate(address: str | Path) -> ModelFile:
    if isinstance(address, Path) or not address.startswith("hf:"):
        return ModelFile(Path(address))
    parts = _HUB_ADDRESS.fullmatch(address)
    if not parts:
        raise ModelError(f"{address!r} is not of the form hf:OWNER/REPO/FILE[@REVISION].")
    repository, name, revision = parts.group("repository", "file", "revision")
    return ModelFile(_download(repository, name, revision), repository, name, revision)


def _outside(location: str) -> ModelError:
    return ModelError(
        f"the model names the data file {location!r}, which is outside its folder. "
        "Bevel reads no such file: move the weights next to the model, and save it again."
    )


def _download(repository: str, name: str, revision: str | None) -> Path:
    import huggingface_hub  # Slow to import, and most models are local.

    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # The Hub's errors and its HTTP client's share no base.
        reason = " ".join(str(error).split())
        raise ModelError(
            f"cannot download {name!r} from {repository!r} on the Hugging Face Hub. Check the "
            f"name, the network and, for a private model, HF_TOKEN. The reason given: {reason}"
        ) from error
