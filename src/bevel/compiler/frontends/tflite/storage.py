"""From a buffer's bytes to an array: narrow types are widened, and sparse tensors filled in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bevel.support.machine import require_memory
from bevel.support.types import BFLOAT16, Array

# Of the integers that share a byte: the type that they widen to, and their bits.
PACKED_TYPES = {"int2": ("int8", 2), "int4": ("int8", 4), "uint4": ("uint8", 4)}


class Compressed(NamedTuple):
    """One level of a sparse tensor, as in the CSR format."""

    segments: Array
    indices: Array


class Sparsity(NamedTuple):
    order: Sequence[int]  # Of traversal. The axes within a block follow the tensor's own.
    blocked_axes: Sequence[int]
    levels: Sequence[int | Compressed]  # A dense one is its size.


def is_numeric(kind: str) -> bool:
    return kind in (*PACKED_TYPES, BFLOAT16.numpy.name) or kind in np.sctypeDict


def bytes_for(kind: str, count: int) -> int:
    if kind in PACKED_TYPES:
        return -(-count * PACKED_TYPES[kind][1] // 8)
    return count * np.dtype(kind).itemsize


def decoded(stored: Array, kind: str, count: int) -> Array:
    """A vector. Packed integers become bytes."""
    if kind not in (*PACKED_TYPES, "bool"):
        return np.asarray(stored.view(kind))
    require_memory(4 * count, "widening the model's weights")
    if kind == "bool":
        return np.asarray(stored != 0)
    wide, bits = PACKED_TYPES[kind]
    highest_first = np.stack([stored << shift for shift in range(8 - bits, -1, -bits)], axis=1)
    return np.asarray(highest_first.view(wide).reshape(-1)[:count] >> 8 - bits)


def positions_in(shape: Sequence[int], sparsity: Sparsity) -> Array:
    """Where in the dense tensor, flattened, each stored element belongs."""
    require_memory(24 * math.prod(shape), "filling in sparse weights")
    order, blocked_axes, levels = sparsity
    if sorted(order) != list(range(len(shape) + len(blocked_axes))) or len(levels) != len(order):
        raise ValueError("a sparse tensor has no valid order of axes")
    extents, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for number, axis in enumerate(blocked_axes):
        size = levels[list(order).index(len(shape) + number)]
        if not (isinstance(size, int) and size > 0 and axis >= 0 and extents[axis] % size == 0):
            raise ValueError("the blocks of a sparse tensor do not fit its shape")
        extents, strides = [*extents, size], [*strides, strides[axis]]
        extents[axis], strides[axis] = extents[axis] // size, strides[axis] * size
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        positions = _descended(positions, level, extents[axis], strides[axis])
    return positions


def _descended(positions: Array, level: int | Compressed, extent: int, stride: int) -> Array:
    if isinstance(level, int):
        if level != extent:
            raise ValueError(f"a sparse tensor has {level} in place of a size of {extent}")
        return np.add.outer(positions, np.arange(extent) * stride).ravel()
    counts, indices = np.diff(level.segments.astype(np.int64)), level.indices.astype(np.int64)
    fits = indices.size == counts.sum() <= positions.size * extent
    if not fits or counts.size != positions.size or np.any((indices < 0) | (indices >= extent)):
        raise ValueError("the indices of a sparse tensor do not fit its shape")
    return np.asarray(np.repeat(positions, counts.astype(np.int64)) + indices * stride)
