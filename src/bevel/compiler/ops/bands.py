"""A constant matrix whose rows each have a short run of weights, as mel filters do."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bevel.support.types import Array


class Bands(NamedTuple):
    """All are as wide as the widest, and lie within the matrix."""

    starts: Array
    weights: Array

    @classmethod
    def of(cls, matrix: Array) -> Bands:
        is_set, depth = matrix != 0, matrix.shape[1]
        firsts, ends = is_set.argmax(1), depth - is_set[:, ::-1].argmax(1)
        width = int(np.max(ends - firsts, where=is_set.any(1), initial=1))
        starts = np.minimum(firsts, depth - width).astype(np.int32)
        return cls(starts, np.take_along_axis(matrix, starts[:, None] + np.arange(width), 1))

    @property
    def width(self) -> int:
        return int(self.weights.shape[1])
