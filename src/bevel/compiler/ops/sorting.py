"""What follows from an order: the largest elements and the distinct ones."""

from __future__ import annotations

from typing import NamedTuple

from bevel.compiler.ir.arithmetic import cast, minimum, reduce
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Reduction
from bevel.compiler.ir.graph import Indices, Scatter, Tensor, axes_for
from bevel.compiler.ops import compaction, control, indexing, movement
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.ordered_keys import sort_key
from bevel.compiler.ops.selection import select_positions
from bevel.compiler.ops.sizes import replaced
from bevel.support.types import INDEX, INT32, INT64


def positions_of_extremes(builder: Builder, x: Tensor, count: Expression, largest: bool) -> Tensor:
    """Along the last axis, from the most extreme on. Of equal ones, the earlier comes first."""
    builder.require(count <= x.shape[-1], "{} of {} were asked for", count, x.shape[-1])
    found = select_positions(builder, x.shape, count, by=x.__getitem__, is_descending=largest)
    return found.positions(builder)


def _sorted_positions(builder: Builder, vector: Tensor) -> Tensor:
    return positions_of_extremes(builder, vector, vector.size, largest=False)


def _sorted_rows(builder: Builder, rows: Tensor) -> Tensor:
    """Their positions in lexicographic order, by a stable sort on each column from the last."""
    count, width = rows.shape
    if width is ONE:
        return _sorted_positions(builder, movement.pick(builder, rows, 1, ZERO))

    def by_column(turn: Expression, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (order,) = carried
        column = taken(builder, movement.pick(builder, rows, 1, width - 1 - turn), 0, order)
        return [taken(builder, order, 0, _sorted_positions(builder, column))], []

    (order,), _ = control.repeat(builder, width, [_numbers(builder, count)], by_column)
    return order


def _numbers(builder: Builder, count: Expression) -> Tensor:
    return builder.compute([count], lambda at: cast(at[0], INT64))


def taken(builder: Builder, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """A gather, by a vector of positions that are known to exist."""
    return builder.compute(
        replaced(x.shape, axis, positions.shape[0]),
        lambda at: x[replaced(at, axis, cast(positions[at[axis]], INDEX))],
    )


class Distinct(NamedTuple):
    firsts: Tensor  # Where each distinct row first is.
    groups: Tensor  # For each row, which of those it is.
    counts: Tensor


def distinct_rows(builder: Builder, rows: Tensor, *, is_sorted: bool) -> Distinct:
    """Of a matrix. Unless sorted, they are in the order in which they first appear."""
    count, order = rows.shape[0], _sorted_rows(builder, rows)
    keys = map_elements(builder, sort_key, taken(builder, rows, 0, order))

    def starts_group(at: Indices) -> Expression:
        along = builder.axis(rows.shape[1])
        differs = ~keys[at[0], along].equals(keys[at[0] - minimum(at[0], 1), along])
        return at[0].equals(0) | (reduce(Reduction.MAXIMUM, cast(differs, INT32), [along]) > 0)

    is_start = builder.compute([count], starts_group)
    starts = compaction.nonzero_positions(builder, is_start)
    ends = movement.pad(builder, starts, [-ONE], [ONE], cast(count, INT64))
    steps = map_elements(builder, lambda one: cast(one, INT64), is_start)
    ranks = indexing.running(builder, steps, 0, Reduction.SUM)
    result = Distinct(
        taken(builder, order, 0, starts),
        _placed(builder, order, map_elements(builder, lambda rank: rank - 1, ranks)),
        map_elements(builder, Expression.__sub__, ends, starts),
    )
    return result if is_sorted else _by_appearance(builder, result)


def _by_appearance(builder: Builder, found: Distinct) -> Distinct:
    firsts = found.firsts
    order = _sorted_positions(builder, firsts)
    numbers = _placed(builder, order, _numbers(builder, order.size))
    return Distinct(
        taken(builder, firsts, 0, order),
        taken(builder, numbers, 0, found.groups),
        taken(builder, found.counts, 0, order),
    )


def _placed(builder: Builder, permutation: Tensor, values: Tensor) -> Tensor:
    output, axes = builder.tensor(values.dtype, values.shape), axes_for(values.shape)
    builder.add(Scatter(output, axes, values[axes], (cast(permutation[axes], INDEX),)))
    return output
