"""Non-maximum suppression: of boxes that overlap, only the one with the best score stays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bevel.compiler.ir.arithmetic import cast, maximum, minimum, select
from bevel.compiler.ir.expression import ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import compaction, control, movement, reduction, sorting
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.support.types import INDEX, INT32, INT64, DataType


class Limits(NamedTuple):
    boxes: Expression  # For each class.
    overlap: Expression  # The intersection over the union, past which a box goes.
    score: Expression | None  # A box has to be above it.


def surviving_boxes(builder: Builder, edges: Tensor, scores: Tensor, limits: Limits) -> Tensor:
    """Rows of batch, class and box. `edges` is (batch, 4, box): two lows, and then two highs."""
    batch, classes, _ = scores.shape

    def next_class(
        number: Expression, found: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        item, kind = number // classes, number % classes
        own = movement.pick(builder, movement.pick(builder, scores, 0, item), 0, kind)
        boxes = _best_of_class(builder, movement.pick(builder, edges, 0, item), own, limits)

        def row(at: Indices) -> Expression:
            return select(at[1] < 2, cast(select(at[1] < 1, item, kind), INT64), boxes[at[0]])

        rows = builder.compute([boxes.shape[0], 3], row)
        return [movement.concatenate(builder, [found[0], rows], 0)], []

    none = builder.compute([0, 3], lambda _: cast(ZERO, INT64))
    final, _ = control.loop(builder, [none], lambda number, _: number < batch * classes, next_class)
    return final[0]


def _best_of_class(builder: Builder, edges: Tensor, scores: Tensor, limits: Limits) -> Tensor:
    """Each round keeps the best that is left, so it passes only over boxes with score enough."""
    least = limits.score
    passes = map_elements(
        builder, lambda one: one >= -math.inf if least is None else one > least, scores
    )
    candidates = compaction.nonzero_positions(builder, passes)
    edges = builder.materialize(sorting.taken(builder, edges, 1, candidates))
    scores = builder.materialize(sorting.taken(builder, scores, 0, candidates))

    def keep_next(_: Expression, carried: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        is_left = carried[0]
        left = map_elements(
            builder, lambda one, score: select(one, score, -math.inf), is_left, scores
        )
        top = reduction.reduce_axes(builder, left, [0], Reduction.PEAK)
        is_top = map_elements(
            builder, lambda one, a, b: cast(one & a.equals(b), INT64), is_left, scores, top
        )
        place = reduction.position_of_extreme(builder, is_top, 0, Reduction.MAXIMUM, last=False)
        best = cast(place[0], INDEX)

        def stays(at: Indices) -> Expression:
            is_covered = _overlap(edges, best, at[0]) > limits.overlap
            return is_left[at] & ~is_covered & ~cast(at[0], INT64).equals(place[0])

        still = builder.compute(is_left.shape, stays)
        return [still, _any(builder, still)], [builder.compute([], lambda _: candidates[best])]

    def goes_on(count: Expression, carried: Sequence[Tensor]) -> Expression:
        return carried[1][()] & (cast(count, INT64) < limits.boxes)

    everyone = map_elements(builder, lambda one: one >= 0, candidates)
    _, (kept,) = control.loop(builder, [everyone, _any(builder, everyone)], goes_on, keep_next)
    return kept


class Chosen(NamedTuple):
    """From the best down. Past those `found`, the elements are 0."""

    boxes: Tensor
    classes: Tensor
    scores: Tensor
    found: Tensor


def best_in_turn(
    builder: Builder,
    edges: Tensor,
    scores: Tensor,
    most: Expression,
    rescored: Callable[[Expression, Expression], Expression],
    per_class: int | None = None,
) -> Chosen:
    """With no size that depends on data. `edges` is (4, box), and `scores` (class, box).

    A box takes no part if its score is minus infinity. Each choice gives the others of its class
    the score `rescored(score, overlap)`. Of equal scores, the earlier comes first.
    """
    edges = builder.materialize(edges)

    def choose(turn: Expression, carried: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        left, top, tallies, *lists, count = carried
        kind, box = _first_place_of(builder, left, top[()])
        tallies = builder.compute(
            tallies.shape, lambda at: tallies[at] + cast(cast(at[0], INT32).equals(kind), INT32)
        )
        overlaps = builder.compute(
            edges.shape[1:], lambda at: _overlap(edges, cast(box, INDEX), at[0])
        )

        def still(at: Indices) -> Expression:
            is_out = cast(at[1], INT32).equals(box) | left[at].equals(-math.inf)
            is_out |= tallies[at[0]] >= (INT32.highest if per_class is None else per_class)
            score = select(is_out, -math.inf, rescored(left[at], overlaps[at[1]]))
            return select(cast(at[0], INT32).equals(kind), score, left[at])

        def extended(old: Tensor, new: Expression) -> Tensor:
            return builder.compute([most], lambda at: select(at[0].equals(turn), new, old[at]))

        following = builder.compute(left.shape, still)
        longer = map(extended, lists, (box, kind, top[()]))
        counted = map_elements(builder, lambda one: one + 1, count)
        return [following, peak(following), tallies, *longer, counted], []

    def peak(left: Tensor) -> Tensor:
        return reduction.reduce_all(builder, left, Reduction.PEAK)

    def zeros(shape: Sequence[Expression], dtype: DataType = INT32) -> Tensor:
        return builder.compute(shape, lambda _: constant(0, dtype))

    lists = zeros([most]), zeros([most]), zeros([most], scores.dtype)
    final, _ = control.loop(
        builder,
        [scores, peak(scores), zeros(scores.shape[:1]), *lists, zeros([])],
        lambda turn, carried: (turn < most) & (carried[1][()] > -math.inf),
        choose,
    )
    return Chosen(*final[3:])


def _first_place_of(
    builder: Builder, matrix: Tensor, value: Expression
) -> tuple[Expression, Expression]:
    """The row and the column of an element that is there."""
    width = matrix.shape[1]
    places = builder.compute(
        matrix.shape,
        lambda at: select(
            matrix[at].equals(value), cast(at[0] * width + at[1], INT32), INT32.highest
        ),
    )
    place = reduction.reduce_all(builder, places, Reduction.MINIMUM)[()]
    row = place / cast(width, INT32)
    return row, place - row * cast(width, INT32)


def _any(builder: Builder, flags: Tensor) -> Tensor:
    return reduction.reduce_all(builder, flags, Reduction.MAXIMUM)


def _overlap(edges: Tensor, first: Expression, second: Expression) -> Expression:
    one, other = ([edges[side, box] for side in range(4)] for box in (first, second))
    height, width = (
        maximum(minimum(one[at + 2], other[at + 2]) - maximum(one[at], other[at]), 0)
        for at in (0, 1)
    )
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (one, other)]
    common = height * width
    return select(common > 0, common / (areas[0] + areas[1] - common), 0)
