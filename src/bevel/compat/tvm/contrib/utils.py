"""TVM's temporary folder, where scripts put a library before they upload it."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Self

from bevel.errors import InputError
from bevel.support.files import as_path

__all__ = ["TempDirectory", "tempdir"]


def tempdir(
    custom_path: str | os.PathLike[str] | None = None, keep_for_debug: bool | None = None
) -> TempDirectory:
    """A new folder. Unless it is kept for debugging, it goes with the object or the process."""
    return TempDirectory(custom_path, keep_for_debug)


class TempDirectory:
    def __init__(
        self, custom_path: str | os.PathLike[str] | None = None, keep_for_debug: bool | None = None
    ) -> None:
        self.path = _new_folder(custom_path)
        self.temp_dir = str(self.path)
        self._removal = weakref.finalize(self, _remove, self.path, os.getpid())
        if keep_for_debug:
            self._removal.detach()

    def relpath(self, name: str | os.PathLike[str]) -> str:
        return str(self.path / name)

    def listdir(self) -> list[str]:
        return sorted(one.name for one in self.path.iterdir())

    def remove(self) -> None:
        self._removal()

    def __truediv__(self, name: str | os.PathLike[str]) -> Path:
        return self.path / name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _new_folder(wanted: str | os.PathLike[str] | None) -> Path:
    """Never one that exists, since it will be removed with all that it holds."""
    if not wanted:
        return Path(tempfile.mkdtemp(prefix="bevel-"))
    path = as_path(wanted).absolute()
    try:
        path.mkdir()
    except OSError as error:
        raise InputError(
            f"cannot make {str(wanted)!r}: {error.strerror}. Name a new folder, or none."
        ) from None
    return path


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # The child of a fork must leave its parent's folder.
        shutil.rmtree(path, ignore_errors=True)
