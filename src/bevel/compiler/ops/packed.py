"""GEMMs with weights that stay in 2, 4 or 8 bits, scaled block by block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, reduce, select
from bevel.compiler.ir.expression import ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Compute, Indices, Tensor, axes_for
from bevel.compiler.ops import branches, linear, movement
from bevel.compiler.ops.builder import Builder
from bevel.support.types import FLOAT32, INT32, Array

_LANES = 16  # Of columns side by side, so that a vector of them is one run through memory.
_MOST_ROWS_DIRECT = 4  # For more, widening the weights first and using a microkernel is faster.


def field(byte: Expression, position: Expression, bits: int) -> Expression:
    """One of the numbers in a byte, which is given as an int32. The first is in the lowest bits."""
    if bits == 8:
        return byte
    shifted = byte >> cast(bits * position, INT32)
    return shifted if position.known == 8 // bits - 1 else shifted & 2**bits - 1


def _level(number: Expression, levels: Sequence[float]) -> Expression:
    """By one choice for each bit, which vectorizes where a look-up would not."""
    if not (half := len(levels) // 2):
        return constant(levels[0], FLOAT32)
    low, high = _level(number, levels[:half]), _level(number, levels[half:])
    return select((number & half).equals(0), low, high)


def unpacked(data: Array, bits: int) -> Array:
    """The numbers in the bytes along the last axis, as `field` counts them."""
    fields = np.stack([data >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1)
    return fields.reshape(*data.shape[:-1], -1)


def bytes_of(numbers: Array, bits: int) -> Array:
    """The inverse of `unpacked`."""
    count = 8 // bits
    return np.asarray(sum(numbers[..., at::count] << at * bits for at in range(count)))


@dataclass(frozen=True)
class BlockWeights:
    """Each tensor is (group of columns, block of K, lane in the group)."""

    data: Tensor  # With the bytes of a block before the lane.
    scales: Tensor
    zero_points: Tensor | None
    columns: int
    bits: int
    levels: Sequence[float]  # What each number stands for, where there are no zero points.

    @classmethod
    def of(
        cls,
        builder: Builder,
        data: Array,
        scales: Array,
        zero_points: Array | None,
        bits: int,
        levels: Sequence[float] = (),
    ) -> BlockWeights:
        """From arrays of (column, block) and, for `data`, its bytes."""

        def grouped(array: Array) -> Tensor:
            spare = [(0, -len(array) % _LANES)] + [(0, 0)] * (array.ndim - 1)
            groups = np.pad(array, spare).reshape(-1, _LANES, *array.shape[1:])
            return builder.constant(np.ascontiguousarray(np.moveaxis(groups, 1, -1)))

        zeros = None if zero_points is None else grouped(zero_points)
        return cls(grouped(data), grouped(scales), zeros, len(data), bits, levels)

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def depth(self) -> Expression:
        """With the padding of the last block."""
        return self.data.shape[1] * self.data.shape[2] * self.per_byte

    def centred(self, at: Indices) -> Expression:
        group, block, byte, position, lane = at
        number = field(cast(self.data[group, block, byte, lane], INT32), position, self.bits)
        if not self.zero_points:
            return _level(number, self.levels)
        return cast(number, FLOAT32) - cast(self.zero_points[group, block, lane], FLOAT32)


def multiply(builder: Builder, x: Tensor, weights: BlockWeights) -> Tensor:
    groups, (*outer, depth) = weights.data.shape[0], x.shape
    rows = movement.reshape(builder, x, [index.product(outer), depth])
    rows = movement.pad(builder, rows, [ZERO, ZERO], [ZERO, weights.depth - depth])
    (whole,) = branches.branch(
        builder,
        rows.shape[0] <= _MOST_ROWS_DIRECT,
        lambda: [
            movement.reshape(
                builder, _directly(builder, rows, weights), [rows.shape[0], groups * _LANES]
            )
        ],
        lambda: [linear.matmul(builder, rows, _widened(builder, weights))],
    )
    used = movement.narrow(builder, whole, 1, 0, ZERO + weights.columns)
    return movement.reshape(builder, used, [*outer, weights.columns])


def _directly(builder: Builder, rows: Tensor, weights: BlockWeights) -> Tensor:
    groups, blocks, size, _ = weights.data.shape
    block, byte = builder.axis(blocks), builder.axis(size)

    def element(at: Indices) -> Expression:
        row, group, lane = at
        terms = (
            rows[row, weights.per_byte * (block * size + byte) + position]
            * weights.centred((group, block, byte, ZERO + position, lane))
            for position in range(weights.per_byte)
        )
        first, *others = (reduce(Reduction.SUM, term, [byte]) for term in terms)
        scaled = sum(others, first) * weights.scales[group, block, lane]
        return reduce(Reduction.SUM, scaled, [block])

    return builder.compute([rows.shape[0], groups, _LANES], element)


def _widened(builder: Builder, weights: BlockWeights) -> Tensor:
    """As a matrix of float32, which lives only for this one GEMM."""
    groups, blocks, size, _ = weights.data.shape
    wide = builder.tensor(FLOAT32, [groups, blocks, size, weights.per_byte, _LANES])
    at = axes_for(wide.shape)
    # Not through `builder.compute`, which would fold bytes into a constant four times their size.
    builder.add(Compute(wide, at, weights.centred(at) * weights.scales[at[0], at[1], at[4]]))
    by_depth = movement.transpose(builder, wide, [1, 2, 3, 0, 4])
    return movement.reshape(builder, by_depth, [weights.depth, groups * _LANES])
