"""Sorting, and what follows from an order: the largest elements and the distinct ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bevel.compiler.ir.arithmetic import cast, is_nan, minimum, reduce, select
from bevel.compiler.ir.expression import ONE, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Scatter, Shape, Tensor, axes_for
from bevel.compiler.ops import compaction, control, indexing, movement, ranking
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.sizes import replaced
from bevel.support.types import BOOL, INDEX, INT32, INT64

_MOST_PICKED_IN_TURN = 128  # Each is a pass over vectors, and sorting takes about this many's time.

# From the outer indices and two positions: whether the first one's element is strictly earlier.
Precedes = Callable[[Indices, Expression, Expression], Expression]


def sorted_positions(builder: Builder, shape: Shape, precedes: Precedes) -> Tensor:
    """Along the last axis, and stably. It is a bitonic network, so each step is one map.

    In this form every pair puts its earlier element first, so a partner past the end is left out.
    """
    length = cast(shape[-1], INT64)

    def step(_: Expression, carried: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        order, block, distance = carried[0], carried[1][()], carried[2][()]
        flip = select(distance.equals(block), 2 * block - 1, distance)

        def chosen(at: Indices) -> Expression:
            here = cast(at[-1], INT64)
            there = select((here ^ flip) < length, here ^ flip, here)
            own, other = order[at], order[(*at[:-1], cast(there, INDEX))]
            first, second = cast(own, INDEX), cast(other, INDEX)
            is_tie_won = ~precedes(at[:-1], second, first) & (own < other)
            is_earlier = precedes(at[:-1], first, second) | is_tie_won
            return select(is_earlier ^ (here < there), other, own)

        is_last = distance.equals(1)
        following = select(is_last, 2 * block, block), select(is_last, 2 * block, distance >> 1)
        counts = (builder.from_elements([one], []) for one in following)
        return [builder.compute(shape, chosen), *counts], []

    start, one = builder.compute(shape, lambda at: cast(at[-1], INT64)), builder.scalar(1, INT64)
    final, _ = control.loop(builder, [start, one, one], lambda _, now: now[1][()] < length, step)
    return final[0]


def is_less(first: Expression, second: Expression) -> Expression:
    """NaN is the largest."""
    if first.dtype is BOOL:
        return ~first & second
    return (
        (first < second) | (is_nan(second) & ~is_nan(first))
        if first.dtype.is_float
        else first < second
    )


def positions_of_extremes(builder: Builder, x: Tensor, count: Expression, largest: bool) -> Tensor:
    """Along the last axis, from the most extreme on. Of equal ones, the earlier comes first."""
    if x.dtype.size <= INT32.size and (count.known or math.inf) <= _MOST_PICKED_IN_TURN:
        positions = ranking.positions_of_largest(builder, x, count, is_reversed=not largest)
        return map_elements(builder, lambda one: cast(one, INT64), positions)
    builder.require(count <= x.shape[-1], "{} of {} were asked for", count, x.shape[-1])

    def precedes(outer: Indices, *pair: Expression) -> Expression:
        return is_less(*(x[(*outer, one)] for one in (pair[::-1] if largest else pair)))

    return movement.narrow(
        builder, sorted_positions(builder, x.shape, precedes), x.rank - 1, 0, count
    )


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
    count = rows.shape[0]

    def precedes(_: Indices, first: Expression, second: Expression) -> Expression:
        """Which of the two first has the smaller element."""

        def first_win(winner: Expression, loser: Expression) -> Expression:
            along = builder.axis(rows.shape[1])
            wins = is_less(rows[winner, along], rows[loser, along])
            return reduce(
                Reduction.MINIMUM, select(wins, cast(along, INT64), INT64.highest), [along]
            )

        return first_win(first, second) < first_win(second, first)

    order = sorted_positions(builder, (count,), precedes)

    def starts_group(at: Indices) -> Expression:
        before, here = (cast(order[one], INDEX) for one in (at[0] - minimum(at[0], 1), at[0]))
        return at[0].equals(0) | precedes((), before, here)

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
    order = sorted_positions(
        builder, firsts.shape, lambda _, one, other: firsts[one] < firsts[other]
    )
    numbers = _placed(builder, order, builder.compute(order.shape, lambda at: cast(at[0], INT64)))
    return Distinct(
        taken(builder, firsts, 0, order),
        taken(builder, numbers, 0, found.groups),
        taken(builder, found.counts, 0, order),
    )


def _placed(builder: Builder, permutation: Tensor, values: Tensor) -> Tensor:
    output, axes = builder.tensor(values.dtype, values.shape), axes_for(values.shape)
    builder.add(
        Scatter(output, axes, values[axes], (cast(permutation[axes], INDEX),), constant(True, BOOL))
    )
    return output
