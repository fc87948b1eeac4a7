"""Samples for calibration. They can be gone through many times, and only one is ever in memory."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bevel.artifact.decoder import Decoder
from bevel.artifact.interface import Interface
from bevel.datafiles.images import Normalization
from bevel.datafiles.narrow import narrowed, widened
from bevel.datafiles.tensors import FileReader, assign
from bevel.datafiles.tokens import Step, TokenSamples
from bevel.errors import InputError
from bevel.runtime.arrays import by_name, prepare_inputs
from bevel.support import limits
from bevel.support.files import as_path
from bevel.support.types import Array

Feed = dict[str, Array]
_ENDINGS = (
    ".npy", ".npz", ".pb", ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg",
    ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp",
)  # fmt: skip
_TEXT_ENDINGS = (".json", ".jsonl", ".md", ".txt")


class Samples:
    """From a folder, a file, an array or any iterable. Each is checked as it is first read."""

    def __init__(self, data: object, manifest: Interface, normalization: Normalization) -> None:
        self._manifest, self._reader = manifest, FileReader(manifest, normalization)
        self.decoder = Decoder.of(manifest, needs_cache=False)
        self._tokens = self.decoder and TokenSamples(manifest, self.decoder)
        self.skipped: list[str] = []
        # What cannot be read twice, or not cheaply, waits on disk.
        self._spool = tempfile.TemporaryFile(prefix="bevel-samples-")  # noqa: SIM115
        self._starts: list[int] = []
        self.labels: list[str] = []
        # For each, the tokens of earlier samples that it continues. Its own cache is left empty.
        self.pasts: list[int] = []
        try:
            for label, given in self._sources(data):
                self._add(label, given)
            self._require_some(data, normalization)
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Feed:
        self._spool.seek(self._starts[number])
        return {
            info.name: narrowed(np.lib.format.read_array(self._spool), info)
            for info in self._manifest.inputs
        }

    def close(self) -> None:
        self._spool.close()

    def _require_some(self, data: object, normalization: Normalization) -> None:
        if not self._starts:
            place = repr(os.fspath(data)) if isinstance(data, str | os.PathLike) else "the data"
            skipped = f" These were skipped: {', '.join(self.skipped[:5])}." if self.skipped else ""
            raise InputError(
                f"there are no samples in {place}: they are images, or .npy, .npz or .pb "
                f"files.{skipped}"
            )
        if normalization.is_given and not self._reader.has_read_an_image:
            raise InputError("--mean and --std apply to images, and no sample is one.")

    def _sources(self, data: object) -> Iterator[tuple[str, Any]]:
        if isinstance(data, str | os.PathLike):
            yield from self._files(as_path(data).expanduser())
        elif isinstance(data, np.ndarray | Mapping):
            yield "the data", data
        elif isinstance(data, Iterable):
            for number, one in enumerate(data):
                is_path = isinstance(one, str | os.PathLike)
                yield from self._sources(one) if is_path else [(f"sample number {number + 1}", one)]
        else:
            raise InputError(
                f"the data is a folder, a file or an iterable of inputs, not {type(data)}."
            )

    def _files(self, root: Path) -> Iterator[tuple[str, Any]]:
        if not root.is_dir():
            yield repr(str(root)), self._read(root)
            return
        for path in _files_in(root):
            is_hidden = any(
                part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts
            )
            if is_hidden or path.suffix.lower() not in _ENDINGS or not path.is_file():
                self.skipped.append(str(path))
            else:
                yield repr(str(path)), self._read(path)

    def _read(self, path: Path) -> Feed:
        first = self.decoder and self.decoder.tokens
        if first and path.suffix.lower() in _TEXT_ENDINGS:
            raise InputError(
                f"{str(path)!r} is text. Give its token ids, from the model's tokenizer, in a .npy "
                "file."
            )
        inputs = sorted(self._manifest.inputs, key=lambda one: one.name != first)
        return assign(self._reader.read(path, inputs[0]), inputs, path)

    def _add(self, label: str, given: Any) -> None:
        try:
            for feed, past in self._steps(given):
                arrays, _ = prepare_inputs(self._manifest, feed)
                self._keep(arrays)
                self.labels.append(label)
                self.pasts.append(past)
        except InputError as error:
            raise InputError(f"{label}: {error}") from None

    def _steps(self, given: Any) -> Iterator[Step]:
        tokens, inputs = self._tokens, self._manifest.inputs
        if tokens and not isinstance(given, Mapping):
            inputs = (tokens.info,)
        named = by_name(given, inputs, "input")
        if tokens and list(named) == [tokens.info.name] and tokens.are_ids:
            return tokens.steps(named[tokens.info.name])
        feeds = _one_by_one(named, self._manifest)
        return ((tokens.completed(one) if tokens else one, 0) for one in feeds)

    def _keep(self, arrays: list[Array]) -> None:
        if len(self._starts) >= limits.SAMPLES:
            raise InputError(
                f"there are more than {limits.SAMPLES:,} samples, the limit. Use fewer."
            )
        self._starts.append(self._spool.seek(0, os.SEEK_END))
        for info, array in zip(self._manifest.inputs, map(widened, arrays), strict=True):
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise InputError(f"the input {info.name!r} holds NaN or infinity.")
            try:
                np.lib.format.write_array(self._spool, array)
            except OSError as error:
                raise InputError(
                    f"cannot keep the samples in {tempfile.gettempdir()!r}: {error}. "
                    "Set TMPDIR to a folder with room, or use fewer."
                ) from error


def _files_in(root: Path) -> Iterator[Path]:
    """In order, following links to folders, each once."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename!r}: {error.strerror}.")

    seen = set()
    for folder, inner, names in os.walk(root, onerror=refuse, followlinks=True):
        is_new = os.path.realpath(folder) not in seen
        seen.add(os.path.realpath(folder))
        inner[:] = sorted(inner) if is_new else []
        yield from (Path(folder, name) for name in sorted(names) if is_new)


def _one_by_one(given: Mapping[str, Any], manifest: Interface) -> Iterator[Mapping[str, Any]]:
    """An array may hold several samples along a first axis, or one without its batch axis."""
    stacks = {}
    for info in (info for info in manifest.inputs if info.name in given):
        array, batch = np.asarray(given[info.name]), next(iter(info.shape), None)
        size = batch if isinstance(batch, int) else 1
        if array.ndim == len(info.shape) - 1 and size == 1:
            array = array[None]
        if array.ndim == len(info.shape) > 1 and size and len(array) % size == 0:
            array = array.reshape(len(array) // size, size, *array.shape[1:])
        stacks[info.name] = array if array.ndim == len(info.shape) + 1 else array[None]
    counts = set(map(len, stacks.values()))
    if len(counts) != 1:
        yield given
        return
    for number in range(counts.pop()):
        yield {name: stack[number] for name, stack in stacks.items()}
