"""Matrix multiplication."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.compiler.ir.arithmetic import absolute, cast, reduce, select
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Scatter, Tensor, axes_for
from bevel.compiler.ops import control
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import Broadcast, map_elements
from bevel.compiler.ops.movement import insert_axes, remove_axes, stretch
from bevel.compiler.ops.reduction import position_of_extreme
from bevel.errors import ModelError
from bevel.support.types import INDEX


def matmul(builder: Builder, left: Tensor, right: Tensor, *, allows_int8: bool = False) -> Tensor:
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

    shape = (*batch.shape, left.shape[-2], right.shape[-1])
    return builder.compute(shape, element, allows_int8=allows_int8)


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

    ones = builder.compute(outer, lambda _: constant(1, x.dtype))
    if side.known == 0:
        return ones
    matrix = builder.materialize(x, (*outer, side, side))

    def step(column: Expression, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        factors = _eliminate(builder, matrix, column)
        return [map_elements(builder, Expression.__mul__, *carried, factors)], []

    return control.repeat(builder, side, [ones], step)[0][0]


def _eliminate(builder: Builder, matrix: Tensor, column: Expression) -> Tensor:
    """One step, in place on the rows and columns that are left. Returns the signed pivots."""
    *outer, side, _ = matrix.shape

    def size(at: Indices) -> Expression:
        return select(at[-1] >= column, absolute(matrix[(*at, column)]), -1)

    sizes = builder.compute((*outer, side), size)
    pivots = position_of_extreme(builder, sizes, len(outer), Reduction.MAXIMUM, last=False)

    def pivot(item: Indices) -> Expression:
        return cast(pivots[(*item, 0)], INDEX)

    def share(at: Indices) -> Expression:
        lead = leading[(*at[:-1], column)]
        return select(lead.equals(0), 0, matrix[(*at, column)] / lead)

    def factor(item: Indices) -> Expression:
        lead = leading[(*item, column)]
        return select(pivot(item).equals(column), lead, -lead)

    rows = builder.compute(sizes.shape, lambda at: matrix[(*at[:-1], pivot(at[:-1]), at[-1])])
    leading, (*item, across) = control.snapshot(builder, rows), axes_for(rows.shape)
    place = (*item, pivot(tuple(item)), across)
    builder.add(Scatter(matrix, (*item, across), matrix[(*item, column, across)], place))
    shares, left = builder.compute(sizes.shape, share), side - 1 - column
    axes = axes_for((*outer, left, left))
    row, across = (column + 1 + axis for axis in axes[-2:])
    place = (*item, row, across)
    reduced = matrix[place] - shares[(*item, row)] * leading[(*item, across)]
    builder.add(Scatter(matrix, axes, reduced, place))
    return builder.compute(outer, factor)
