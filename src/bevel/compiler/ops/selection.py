"""Lists of positions along the last axis, chosen and ordered by the elements there."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, load
from bevel.compiler.ir.expression import FALSE, TRUE, Expression, constant, variable
from bevel.compiler.ir.graph import Indices, Selection, Shape, Tensor, axes_for
from bevel.compiler.ops.builder import Builder
from bevel.support.types import BOOL, INDEX, INT32, INT64, UINT8, DataType

Element = Callable[[Indices], Expression]


class Lists(NamedTuple):
    table: Tensor  # See `Selection`.
    most: Expression

    def position(self, at: Indices, guard: Expression = TRUE) -> Expression:
        """0 where the guard is false."""
        return cast(load(self.table, at, guard), INDEX)

    def length(self, row: Indices) -> Expression:
        """Only where positions may be left out."""
        return self.table[(*row, self.most)]

    def has(self, at: Indices) -> Expression:
        return cast(at[-1], self.table.dtype) < self.length(at[:-1])

    def positions(self, builder: Builder) -> Tensor:
        """For lists that are known to be full."""
        shape = (*self.table.shape[:-1], self.most)
        return builder.compute(shape, lambda at: cast(self.table[at], INT64))


def position_type(extent: Expression) -> DataType:
    return INT32 if index.bounds(extent)[1] <= INT32.highest else INT64


def select_positions(
    builder: Builder,
    shape: Shape,
    most: Expression,
    *,
    where: Element | None = None,
    by: Element | None = None,
    is_descending: bool = False,
    excludes: Callable[[Indices, Indices], Expression] | None = None,
) -> Lists:
    """`excludes` is given a point that is listed already, and one that comes after it."""
    *rows, extent = shape
    outer, is_counted = axes_for(rows), bool(where or excludes)
    slot, position, rival = variable("s0", most), variable("p0", extent), variable("r0", extent)
    here = (*outer, position)
    value = by(here) if by else constant(0, INT32)
    table = builder.result(position_type(extent), (*rows, most + int(is_counted)))
    builder.add(
        Selection(
            table,
            (*outer, slot, position, rival),
            builder.resolve(cast(value, UINT8) if value.dtype is BOOL else value),
            builder.resolve(where(here)) if where else TRUE,
            builder.resolve(excludes((*outer, rival), here)) if excludes else FALSE,
            is_descending,
            is_counted,
        )
    )
    return Lists(table, most)
