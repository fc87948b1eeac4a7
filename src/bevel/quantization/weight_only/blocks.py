"""A matrix as small integers, with a scale for each block of a column. Its rows are K."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bevel.support.types import Array

# A block's largest weight is tried at each of these distances from 0, on either side.
_REACHES = {4: (-8, -8.5, -9, -7.5, -7, 7, 7.5, 6.5), 8: (127,)}
_CACHED_ELEMENTS = 2**15
_LEAST_ROW_COST = 0.25  # Where the mean row's is 1.
_LEAST_WEIGHT_COST = 0.2  # Where that of a block's largest weight is 1.
_LEAST_HALF_SCALE = 2**-18  # float16 still has 6 bits there.


class BlockFormat(NamedTuple):
    """Signed integers with no zero point. By its scale's sign, a block chooses its longer side."""

    bits: int
    size: int
    scale_type: np.dtype[Any]

    def nearest(self, steps: Array) -> Array:
        """In place."""
        most = 2 ** (self.bits - 1) - 1
        np.rint(steps, out=steps)
        np.minimum(steps, most, out=steps)
        np.maximum(steps, -most - (self.bits < 8), out=steps)
        return steps

    def fitted_to(self, matrix: Array) -> BlockFormat:
        """With float32 scales, if some block's is too large or too small for float16."""
        for part in column_runs(matrix, 2**20):
            largest = np.abs(_in_blocks(matrix[:, part], self.size)).max(1) / 2 ** (self.bits - 1)
            if np.any((largest > 2**15) | ((largest > 0) & (largest < _LEAST_HALF_SCALE))):
                return self._replace(scale_type=np.dtype(np.float32))
        return self


class Blocks(NamedTuple):
    integers: Array
    scales: Array
    format: BlockFormat

    def real(self, columns: slice = slice(None)) -> Array:
        integers, scales = self.integers[:, columns], self.scales[:, columns].astype(np.float32)
        values = np.repeat(scales, self.format.size, 0)[: len(integers)]
        return np.multiply(values, integers, out=values)


def column_runs(matrix: Array, elements: int) -> Iterator[slice]:
    """Columns are independent, so a few at a time bound the memory."""
    width = max(elements // len(matrix), 1)
    return (slice(start, start + width) for start in range(0, matrix.shape[1], width))


def empty_blocks(shape: tuple[int, ...], format: BlockFormat) -> Blocks:
    scales = np.empty((-(-shape[0] // format.size), shape[1]), format.scale_type)
    return Blocks(np.empty(shape, np.int8), scales, format)


def rounded(matrix: Array, format: BlockFormat) -> Blocks:
    """To the nearest step of the best scales."""
    result = empty_blocks(matrix.shape, format)
    for part in column_runs(matrix, 2**22):
        values = np.ascontiguousarray(matrix[:, part], np.float32)
        result.scales[:, part] = scales = best_scales(values, format)
        steps = _in_blocks(values, format.size) * inverse(scales)[:, None]
        result.integers[:, part] = format.nearest(steps).reshape(-1, values.shape[1])[: len(values)]
    return result


def best_scales(matrix: Array, format: BlockFormat, measured: Array | None = None) -> Array:
    """As float32 values that their type holds. `measured` weighs each row's squared errors.

    Where nothing was measured, large weights are taken to matter most, and so are their rows.
    """
    blocks, is_guess = _in_blocks(matrix, format.size), measured is None
    row_costs = _relative_squares(matrix) + _LEAST_ROW_COST if measured is None else measured
    costs = _in_blocks(row_costs[:, None], format.size)
    scales = np.empty((len(blocks), matrix.shape[1]), np.float32)
    count = max(_CACHED_ELEMENTS // blocks[0].size, 1)
    for rows in (slice(start, start + count) for start in range(0, len(blocks), count)):
        for part in column_runs(blocks[0], _CACHED_ELEMENTS):
            scales[rows, part] = _searched(blocks[rows, :, part], costs[rows], is_guess, format)
    reach = 65504 if format.scale_type == np.float16 else np.inf
    return np.asarray(np.clip(scales, -reach, reach).astype(format.scale_type), np.float32)


def inverse(scales: Array) -> Array:
    """A block whose scale is 0, or all but, holds zeros."""
    is_normal = np.abs(scales) >= np.finfo(np.float32).tiny
    return np.asarray(np.divide(1, scales, out=np.zeros_like(scales), where=is_normal))


def _relative_squares(matrix: Array) -> Array:
    squares = np.einsum("kn,kn->k", matrix, matrix, dtype=np.float64)
    return np.asarray(squares / (squares.mean() or 1))


def _searched(blocks: Array, costs: Array, favours_large: bool, format: BlockFormat) -> Array:
    """Each reach gives integers, and least squares gives their scale."""
    low, high = blocks.min(1), blocks.max(1)
    peaks, reaches = np.where(high > -low, high, low), _REACHES[format.bits]
    if len(reaches) == 1:
        return np.asarray(np.abs(peaks) / np.float32(reaches[0]))
    values = blocks * inverse(peaks)[:, None]
    costs = costs * (np.square(values) + _LEAST_WEIGHT_COST) if favours_large else costs
    best, gain = np.zeros_like(peaks), np.zeros_like(peaks)
    for reach in reaches:
        steps = format.nearest(values * np.float32(reach))
        weighted = steps * costs
        overlap, norm = (np.einsum("bkn,bkn->bn", weighted, one) for one in (values, steps))
        scales = overlap * inverse(norm)
        best = np.where(scales * overlap > gain, scales, best)
        gain = np.maximum(gain, scales * overlap)
    return np.asarray(best * peaks)


def _in_blocks(matrix: Array, size: int) -> Array:
    """As [block, row, column], with zeros after the last row."""
    values = np.asarray(matrix, np.float32)
    if missing := -len(values) % size:
        values = np.pad(values, [(0, missing), (0, 0)])
    return values.reshape(-1, size, values.shape[1])
