"""A matrix in float16, also where its values lie outside that type's range."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bevel.quantization.weight_only.blocks import column_runs
from bevel.support.types import Array

_LARGEST = 65504
_LEAST_PEAK = 2**-14  # Below that, even a column's largest weight has fewer than 11 bits.


class Halves(NamedTuple):
    values: Array
    factors: tuple[Array, ...]  # One row of powers of two, if any column needs one.

    def real(self, columns: slice = slice(None)) -> Array:
        values = self.values[:, columns].astype(np.float32)
        return values * self.factors[0][:, columns] if self.factors else values


def halved(matrix: Array) -> Halves:
    values, factors = np.empty_like(matrix, np.float16), np.ones((1, matrix.shape[1]), matrix.dtype)
    for part in column_runs(matrix, 2**22):
        peaks = np.abs(matrix[:, part]).max(0)
        is_outside = (peaks > _LARGEST) | ((peaks > 0) & (peaks < _LEAST_PEAK))
        exponents = np.clip(np.frexp(peaks)[1] - 15, -126, 127)
        factors[0, part] = np.where(is_outside, np.exp2(exponents.astype(matrix.dtype)), 1)
        values[:, part] = matrix[:, part] / factors[:, part]
    return Halves(values, (factors,) if np.any(factors != 1) else ())
