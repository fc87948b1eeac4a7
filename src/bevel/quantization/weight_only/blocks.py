"""A matrix as small integers, with a scale for each block of a column. Its rows are K."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bevel.support.types import Array

# A block's largest weight is tried at each of these distances from 0, on either side.
_REACHES = {4: (-8, -8.5, -9, -7.5, -7, 7, 7.5, 6.5), 8: (127,)}
_CACHED_ELEMENTS = 2**15
_LEAST_COST = 0.25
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
        result.scales[:, part] = scales = best_scales(values, format, _likely_costs(values))
        steps = _in_blocks(values, format.size) * inverse(scales)[:, None]
        result.integers[:, part] = format.nearest(steps).reshape(-1, values.shape[1])[: len(values)]
    return result


def best_scales(matrix: Array, format: BlockFormat, costs: Array) -> Array:
    """As float32 values that their type holds. `costs` weighs each row's squared errors."""
    blocks = _in_blocks(matrix, format.size)
    weights = _in_blocks(costs[:, None], format.size)
    scales = np.empty((len(blocks), matrix.shape[1]), np.float32)
    count = max(_CACHED_ELEMENTS // blocks[0].size, 1)
    for rows in (slice(start, start + count) for start in range(0, len(blocks), count)):
        for part in column_runs(blocks[0], _CACHED_ELEMENTS):
            scales[rows, part] = _searched(blocks[rows, :, part], weights[rows], format)
    reach = 65504 if format.scale_type == np.float16 else np.inf
    return np.asarray(np.clip(scales, -reach, reach).astype(format.scale_type), np.float32)


def inverse(scales: Array) -> Array:
    """A block whose scale is 0, or all but, holds zeros."""
    is_normal = np.abs(scales) >= np.finfo(np.float32).tiny
    return np.asarray(np.divide(1, scales, out=np.zeros_like(scales), where=is_normal))


def _likely_costs(matrix: Array) -> Array:
    """With no data to say so, large weights in a row suggest that its input matters."""
    squares = np.einsum("kn,kn->k", matrix, matrix, dtype=np.float64)
    return np.asarray(squares / (squares.mean() or 1) + _LEAST_COST)


def _searched(blocks: Array, weights: Array, format: BlockFormat) -> Array:
    """Each reach gives integers, and least squares gives their scale."""
    low, high = blocks.min(1), blocks.max(1)
    peaks, reaches = np.where(high > -low, high, low), _REACHES[format.bits]
    if len(reaches) == 1:
        return np.asarray(np.abs(peaks) / np.float32(reaches[0]))
    values, weights = blocks * inverse(peaks)[:, None], weights.transpose(0, 2, 1)
    best, gain = np.zeros_like(peaks), np.zeros_like(peaks)
    for reach in reaches:
        steps = format.nearest(values * np.float32(reach))
        overlap = (weights @ (steps * values))[:, 0]
        scales = overlap * inverse((weights @ np.square(steps, out=steps))[:, 0])
        best = np.where(scales * overlap > gain, scales, best)
        gain = np.maximum(gain, scales * overlap)
    return np.asarray(best * peaks)


def _in_blocks(matrix: Array, size: int) -> Array:
    """As [block, row, column], with zeros after the last row."""
    values = np.asarray(matrix, np.float32)
    if missing := -len(values) % size:
        values = np.pad(values, [(0, missing), (0, 0)])
    return values.reshape(-1, size, values.shape[1])
