"""Non-maximum suppression: of boxes that overlap, only the one with the best score stays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, load, minimum, reduce, select
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import compaction, control, reduction
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.selection import Lists, select_positions
from bevel.support.types import INDEX, INT32, INT64, DataType

# From the indices of a score, the edges of its box: two lows, and then two highs.
Edges = Callable[[Indices], Sequence[Expression]]


class Limits(NamedTuple):
    boxes: Expression  # For each class.
    takes_part: Callable[[Expression], Expression]  # From a score.
    is_covered: Callable[[Expression], Expression]  # From the intersection over the union.


def _survivors(builder: Builder, edges: Edges, scores: Tensor, limits: Limits) -> Lists:
    """Along the last axis of `scores`, from the best down."""
    return select_positions(
        builder,
        scores.shape,
        builder.dimension(minimum(limits.boxes, scores.shape[-1])),
        where=lambda at: limits.takes_part(scores[at]),
        by=scores.__getitem__,
        is_descending=True,
        excludes=lambda better, at: limits.is_covered(_overlap(edges(better), edges(at))),
    )


def surviving_boxes(builder: Builder, edges: Edges, scores: Tensor, limits: Limits) -> Tensor:
    """Rows of batch, class and box."""
    kept, outer = _survivors(builder, edges, scores, limits), scores.shape[:2]
    axes = tuple(map(builder.axis, outer))
    longest = builder.compute([], lambda _: reduce(Reduction.MAXIMUM, kept.length(axes), axes))
    slots = select(longest[()] > 0, longest[()], 0)
    is_filled = builder.compute([*outer, builder.dimension(cast(slots, INDEX))], kept.has)
    filled = compaction.nonzero_positions(builder, is_filled)

    def element(at: Indices) -> Expression:
        item, kind, slot = compaction.indices_at(filled[at[0]], is_filled.shape)
        box = kept.position((item, kind, slot))
        return cast(select(at[1] < 2, select(at[1] < 1, item, kind), box), INT64)

    return builder.compute([filled.size, 3], element)


class Chosen(NamedTuple):
    """From the best down. Past those `found`, the elements are 0."""

    boxes: Tensor
    classes: Tensor
    scores: Tensor
    found: Tensor


def best_survivors(
    builder: Builder, edges: Edges, scores: Tensor, limits: Limits, most: Expression
) -> Chosen:
    """Of all classes, with no size that depends on data. `scores` is (class, box)."""
    kept = _survivors(builder, edges, scores, limits)
    slots = scores.shape[0], kept.most
    places = builder.compute(slots, lambda at: cast(kept.position(at, kept.has(at)), INT32))
    listed = builder.compute(
        slots, lambda at: load(scores, [at[0], cast(places[at], INDEX)], kept.has(at))
    )
    best = select_positions(
        builder,
        (listed.size,),
        most,
        where=lambda at: kept.has(tuple(index.unflatten(at[0], slots))),
        by=lambda at: listed[index.unflatten(at[0], slots)],
        is_descending=True,
    )

    def slot(at: Indices) -> list[Expression]:
        return index.unflatten(best.position(at, best.has(at)), slots)

    return Chosen(
        builder.compute([most], lambda at: load(places, slot(at), best.has(at))),
        builder.compute([most], lambda at: cast(slot(at)[0], INT32)),
        builder.compute([most], lambda at: load(listed, slot(at), best.has(at))),
        builder.compute([], lambda _: cast(best.length(()), INT32)),
    )


def best_in_turn(
    builder: Builder,
    edges: Edges,
    scores: Tensor,
    most: Expression,
    rescored: Callable[[Expression, Expression], Expression],
) -> Chosen:
    """Soft suppression, of one class. No sort can serve it, since each choice changes the order.

    A box takes no part if its score is minus infinity. Each choice gives the others the score
    `rescored(score, overlap)`. Of equal scores, the earlier comes first.
    """

    def choose(turn: Expression, carried: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        left, top, *lists, count = carried
        box = _first_place_of(builder, left, top[()])

        def still(at: Indices) -> Expression:
            is_out = cast(at[0], INT32).equals(box) | left[at].equals(-math.inf)
            overlap = _overlap(edges((cast(box, INDEX),)), edges(at))
            return select(is_out, -math.inf, rescored(left[at], overlap))

        def extended(old: Tensor, new: Expression) -> Tensor:
            return builder.compute([most], lambda at: select(at[0].equals(turn), new, old[at]))

        following = builder.compute(left.shape, still)
        longer = map(extended, lists, (box, top[()]))
        counted = map_elements(builder, lambda one: one + 1, count)
        return [following, peak(following), *longer, counted], []

    def peak(left: Tensor) -> Tensor:
        return reduction.reduce_all(builder, left, Reduction.PEAK)

    def zeros(shape: Sequence[Expression], dtype: DataType = INT32) -> Tensor:
        return builder.compute(shape, lambda _: constant(0, dtype))

    (*_, boxes, best, found), _ = control.loop(
        builder,
        [scores, peak(scores), zeros([most]), zeros([most], scores.dtype), zeros([])],
        lambda turn, carried: (turn < most) & (carried[1][()] > -math.inf),
        choose,
    )
    return Chosen(boxes, zeros([most]), best, found)


def _first_place_of(builder: Builder, vector: Tensor, value: Expression) -> Expression:
    places = builder.compute(
        vector.shape, lambda at: select(vector[at].equals(value), cast(at[0], INT32), INT32.highest)
    )
    return reduction.reduce_all(builder, places, Reduction.MINIMUM)[()]


def _overlap(one: Sequence[Expression], other: Sequence[Expression]) -> Expression:
    """The intersection over the union. A NaN in any edge reaches an area, and so gives 0."""

    def shared(side: int) -> Expression:
        low, high = _larger(one[side], other[side]), _smaller(one[side + 2], other[side + 2])
        return _larger(high - low, constant(0, low.dtype))

    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (one, other)]
    common = shared(0) * shared(1)
    return _larger(common / (areas[0] + areas[1] - common), constant(0, common.dtype))


def _larger(first: Expression, second: Expression) -> Expression:
    """The second if either is NaN, which makes it one instruction."""
    return select(first > second, first, second)


def _smaller(first: Expression, second: Expression) -> Expression:
    return select(first < second, first, second)
