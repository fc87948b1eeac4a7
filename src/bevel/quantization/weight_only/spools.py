"""Tensors that wait on disk, so that memory does not grow with the number of samples."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from bevel.errors import InputError
from bevel.support.types import Array

Pair = tuple[Array, Array]  # In the float model, and in the quantized one.


class Spool:
    """One tensor's pair of values for each sample."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.dtype: np.dtype[Any] = np.dtype(np.float32)
        self.shapes: list[tuple[int, ...]] = []
        self._starts = [0]

    def add(self, pair: Pair) -> None:
        try:
            with self.path.open("ab") as stream:
                for array in pair:
                    stream.write(array.tobytes())
                    self._starts.append(self._starts[-1] + array.nbytes)
                    self.shapes.append(array.shape)
        except OSError as error:
            raise InputError(
                f"cannot keep the activations in {tempfile.gettempdir()!r}: {error}. "
                "Set TMPDIR to a folder with room, or use fewer samples."
            ) from error
        self.dtype = pair[0].dtype

    def __getitem__(self, sample: int) -> Pair:
        return self._read(2 * sample), self._read(2 * sample + 1)

    def _read(self, at: int) -> Array:
        start, end = self._starts[at : at + 2]
        contents = np.fromfile(self.path, np.uint8, end - start, offset=start)
        return contents.view(self.dtype).reshape(self.shapes[at])
