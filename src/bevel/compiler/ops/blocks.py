"""Makes tensors of block-quantized weights, from the ways that files hold them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, reduce
from bevel.compiler.ir.blocks import BlockMatrix, bytes_of
from bevel.compiler.ir.expression import Expression, Reduction, coerce
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops.builder import Builder
from bevel.support.types import INT32, Array, DataType

_FEWEST_WEIGHTS = 2**10  # Any fewer are widened, since their code would outweigh them.


def field(byte: Expression, position: Expression, bits: int) -> Expression:
    """One of the numbers in a byte, which is given as an int32. The first is in the lowest bits."""
    if bits == 8:
        return byte
    shifted = byte >> cast(bits * position, INT32)
    return shifted if position.known == 8 // bits - 1 else shifted & 2**bits - 1


def in_blocks(rows: Array, size: int) -> Array:
    """Cuts each row of a matrix into blocks. A last one that is short is padded."""
    if spare := -rows.shape[1] % size:
        rows = np.pad(rows, [(0, 0), (0, spare)])
    return rows.reshape(len(rows), -1, size)


def suits_blocks(numbers: Array) -> bool:
    """Whether they are weights that are worth keeping narrow."""
    is_bytes = numbers.dtype in (np.int8, np.uint8)
    return is_bytes and numbers.ndim > 1 and numbers.size >= _FEWEST_WEIGHTS


@dataclass(frozen=True)
class Quantized:
    """Weights with one number in each byte."""

    numbers: Array
    scales: Array
    zeros: Array
    rounding: DataType | None = None  # See `BlockEncoding`.

    def by_block(self, builder: Builder, axis: int, size: int) -> Tensor:
        """Dequantized, with blocks of `size` along `axis`."""
        arrays = self.numbers, self.scales, np.broadcast_to(self.zeros, self.scales.shape)
        rows, scales, zeros = (
            np.moveaxis(one, axis, -1).reshape(-1, one.shape[axis]) for one in arrays
        )
        return shaped(builder, self._matrix(rows, size, scales, zeros), self.numbers.shape, [axis])

    def by_channel(self, builder: Builder, axis: int) -> Tensor:
        """With one block for each position of `axis`. One scale or zero point may serve all."""
        shape = self.numbers.shape
        rows = np.moveaxis(self.numbers, axis, 0).reshape(shape[axis], -1)
        scales, zeros = (
            np.broadcast_to(one.reshape(-1, 1), (len(rows), 1)) for one in (self.scales, self.zeros)
        )
        along = [at for at in range(len(shape)) if at != axis]
        return shaped(builder, self._matrix(rows, rows.shape[1], scales, zeros), shape, along)

    def _matrix(self, rows: Array, size: int, scales: Array, zeros: Array) -> BlockMatrix:
        bits, depth = _fewest_bits(rows), rows.shape[1]
        numbers = bytes_of(in_blocks(rows, size := min(size, depth)), bits)
        return BlockMatrix(bits, size, depth, numbers, scales, zeros, rounding=self.rounding)


def _fewest_bits(numbers: Array) -> int:
    """By their values, since a model may have cast them to bytes."""
    reach = max(int(numbers.max()), -1 - int(numbers.min()))
    needed = reach.bit_length() + (numbers.dtype == np.int8)
    return next(bits for bits in (2, 4, 8) if bits >= needed)


def shaped(
    builder: Builder, matrix: BlockMatrix, shape: tuple[int, ...], along: list[int]
) -> Tensor:
    """A view of the matrix, whose K is the axes `along`. The others make its columns."""
    stored, across = builder.blocks(matrix), [at for at in range(len(shape)) if at not in along]

    def position(at: Indices, axes: list[int]) -> Expression:
        return index.flatten([at[one] for one in axes], [coerce(shape[one]) for one in axes])

    return builder.compute(shape, lambda at: stored[position(at, across), position(at, along)])


def multiply(
    builder: Builder, x: Tensor, matrix: BlockMatrix, *, allows_int8: bool = False
) -> Tensor:
    """The last axis of `x` is K."""
    weights = builder.blocks(matrix)
    builder.require_same_shape(x.shape[-1:], weights.shape[1:])
    step = builder.axis(matrix.depth)

    def element(at: Indices) -> Expression:
        return reduce(Reduction.SUM, x[(*at[:-1], step)] * weights[at[-1], step], [step])

    return builder.compute((*x.shape[:-1], weights.shape[0]), element, allows_int8=allows_int8)
