"""Matrix multiplication."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.compiler.ir.arithmetic import absolute, cast, reduce, select
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import control
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import Broadcast
from bevel.compiler.ops.movement import insert_axes, remove_axes, stretch
from bevel.compiler.ops.reduction import position_of_extreme
from bevel.errors import ModelError
from bevel.support.types import INDEX


def matmul(builder: Builder, left: Tensor, right: Tensor) -> Tensor:
    """As NumPy's: leading axes broadcast, and a vector counts as one row or one column."""
    if 0 in (left.rank, right.rank):
        raise ModelError("a scalar cannot be multiplied as a matrix")
    if right.rank == 1:
        return remove_axes(builder, matmul(builder, left, insert_axes(builder, right, [1])), [-1])
    if left.rank == 1:
        return remove_axes(builder, matmul(builder, insert_axes(builder, left, [0]), right), [-2])
    depth, height = left.shape[-1], right.shape[-2]
    builder.require(depth.equals(height), "{} columns cannot multiply {} rows", depth, height)
    batch = Broadcast(builder, [left.shape[:-2], right.shape[:-2]])
    step = builder.axis(height if height.is_constant else depth)

    def element(at: Indices) -> Expression:
        first = left[(*batch.indices(left.shape[:-2], at[:-2]), at[-2], step)]
        second = right[(*batch.indices(right.shape[:-2], at[:-2]), step, at[-1])]
        return reduce(Reduction.SUM, first * second, [step])

    return builder.compute((*batch.shape, left.shape[-2], right.shape[-1]), element)


def einsum(builder: Builder, operands: Sequence[tuple[Tensor, str]], result: str) -> Tensor:
    """Each operand comes with a letter for each axis. They are contracted from left to right."""
    extents: dict[str, Expression] = {}
    for tensor, letters in operands:
        for letter, extent in zip(letters, tensor.shape, strict=True):
            extents[letter] = Broadcast(builder, [(extents.get(letter, extent),), (extent,)]).shape[
                0
            ]
    pending = [
        (stretch(builder, tensor, tuple(extents[letter] for letter in letters)), letters)
        for tensor, letters in operands
    ]
    while len(pending) > 2:
        needed = result + "".join(letters for _, letters in pending[2:])
        kept = "".join(one for one in dict.fromkeys(pending[0][1] + pending[1][1]) if one in needed)
        pending[:2] = [(_contract(builder, pending[:2], kept, extents), kept)]
    return _contract(builder, pending, result, extents)


def _contract(
    builder: Builder,
    operands: Sequence[tuple[Tensor, str]],
    result: str,
    extents: dict[str, Expression],
) -> Tensor:
    used = dict.fromkeys("".join(letters for _, letters in operands))
    summed = {letter: builder.axis(extents[letter]) for letter in used if letter not in result}

    def element(at: Indices) -> Expression:
        position = summed | dict(zip(result, at, strict=True))
        first, *second = (tensor[map(position.__getitem__, name)] for tensor, name in operands)
        return reduce(Reduction.SUM, first * second[0] if second else first, summed.values())

    return builder.compute([extents[letter] for letter in result], element)


def determinant(builder: Builder, x: Tensor) -> Tensor:
    """Of each matrix in the last two axes, by elimination with the largest pivot of each column."""
    *outer, height, side = x.shape
    builder.require(height.equals(side), "a matrix of {} by {} is not square", height, side)

    def eliminate(column: Expression, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        matrix, product = carried

        def size(at: Indices) -> Expression:
            return select(at[-1] >= column, absolute(matrix[(*at, column)]), -1)

        sizes = builder.compute((*outer, side), size)
        pivots = position_of_extreme(builder, sizes, len(outer), Reduction.MAXIMUM, last=False)

        def reduced(at: Indices) -> Expression:
            item, pivot = at[:-2], cast(pivots[(*at[:-2], 0)], INDEX)
            row, lead = select(at[-2].equals(pivot), column, at[-2]), matrix[(*item, pivot, column)]
            share = select(lead.equals(0), 0, matrix[(*item, row, column)] / lead)
            return matrix[(*item, row, at[-1])] - share * matrix[(*item, pivot, at[-1])]

        def grown(at: Indices) -> Expression:
            pivot = cast(pivots[(*at, 0)], INDEX)
            factor = product[at] * matrix[(*at, pivot, column)]
            return select(pivot.equals(column), factor, -factor)

        return [builder.compute(x.shape, reduced), builder.compute(outer, grown)], []

    ones = builder.compute(outer, lambda _: constant(1, x.dtype))
    return ones if side.known == 0 else control.repeat(builder, side, [x, ones], eliminate)[0][1]
