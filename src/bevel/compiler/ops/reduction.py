"""Reductions, and what is built from them: softmax and normalization.

Each is written as separate steps, as an exporter might spell it. Fusion makes one kernel of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    absolute,
    apply,
    cast,
    is_nan,
    load,
    maximum,
    reduce,
    select,
)
from bevel.compiler.ir.expression import ONE, Expression, Opcode, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import control
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import exp, map_elements, square_root
from bevel.compiler.ops.movement import reshape
from bevel.compiler.ops.sizes import replaced
from bevel.compiler.ops.trigonometry import log_of_one_plus
from bevel.support.types import INDEX, INT32, INT64


def reduce_axes(builder: Builder, x: Tensor, axes: Collection[int], kind: Reduction) -> Tensor:
    """The reduced axes stay, with size 1."""
    over = {axis: builder.axis(x.shape[axis]) for axis in sorted(axes)}
    return builder.compute(
        [ONE if axis in over else extent for axis, extent in enumerate(x.shape)],
        lambda at: reduce(kind, x[[over.get(*pair) for pair in enumerate(at)]], over.values()),
    )


def reduce_all(builder: Builder, x: Tensor, kind: Reduction) -> Tensor:
    return reshape(builder, reduce_axes(builder, x, range(x.rank), kind), [])


def mean(builder: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    count = cast(index.product(x.shape[axis] for axis in axes), x.dtype)
    total = reduce_axes(builder, x, axes, Reduction.SUM)
    return map_elements(builder, lambda value: value / count, total)


def position_of_extreme(
    builder: Builder, x: Tensor, axis: int, kind: Reduction, *, last: bool
) -> Tensor:
    """Where the maximum or minimum is along an axis, which stays with size 1. NaN wins."""
    builder.require(x.shape[axis] > 0, "an empty axis has no extreme")
    extreme = reduce_axes(builder, x, [axis], kind)
    along = builder.axis(x.shape[axis])
    choice = Reduction.MAXIMUM if last else Reduction.MINIMUM
    dtype = INT32 if index.bounds(x.shape[axis])[1] <= INT32.highest else INT64

    def position(at: Indices) -> Expression:
        value = x[replaced(at, axis, along)]
        is_hit = value.equals(extreme[at]) | is_nan(value)
        miss = -1 if last else dtype.highest
        return cast(reduce(choice, select(is_hit, cast(along, dtype), miss), [along]), INT64)

    return builder.compute(extreme.shape, position)


def _weight(lowered: Expression) -> Expression:
    return apply(Opcode.EXP_OF_NONPOSITIVE, lowered)


def _below_peak(
    builder: Builder, x: Tensor, axes: Collection[int], *, is_finite: bool = False
) -> Tensor:
    def lowered(value: Expression, top: Expression) -> Expression:
        return value - (select(top.equals(-math.inf), 0, top) if is_finite else top)

    return map_elements(builder, lowered, x, reduce_axes(builder, x, axes, Reduction.PEAK))


def softmax(
    builder: Builder, x: Tensor, axes: Collection[int], *, zeroes_masked_rows: bool = False
) -> Tensor:
    """A row that is all minus infinity gives NaN, or else zeros."""
    lowered = _below_peak(builder, x, axes, is_finite=zeroes_masked_rows)
    weights = map_elements(builder, _weight, lowered)
    total = reduce_axes(builder, weights, axes, Reduction.SUM)

    def share(weight: Expression, whole: Expression) -> Expression:
        return weight * (1 / (select(whole.equals(0), 1, whole) if zeroes_masked_rows else whole))

    return map_elements(builder, share, weights, total)


def _log_of_total_weight(
    builder: Builder,
    lowered: Tensor,
    axes: Collection[int],
    weight: Callable[[Expression], Expression],
) -> Tensor:
    """The peak's own 1 stays out of the sum, so that a result near 0 keeps its digits."""

    def total(term: Callable[[Expression], Expression]) -> Tensor:
        return reduce_axes(builder, map_elements(builder, term, lowered), axes, Reduction.SUM)

    others = total(lambda value: select(value.equals(0), 0, weight(value)))
    peaks = total(lambda value: cast(value.equals(0), value.dtype))
    return map_elements(
        builder, lambda rest, count: log_of_one_plus(rest + (count - 1)), others, peaks
    )


def log_softmax(builder: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    lowered = _below_peak(builder, x, axes)
    excess = _log_of_total_weight(builder, lowered, axes, _weight)
    return map_elements(builder, Expression.__sub__, lowered, excess)


def log_sum_exp(builder: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    peak = reduce_axes(builder, x, axes, Reduction.PEAK)
    shift = map_elements(builder, lambda top: select(is_nan(top - top), 0, top), peak)
    lowered = map_elements(builder, Expression.__sub__, x, shift)
    excess = _log_of_total_weight(builder, lowered, axes, exp)
    return map_elements(builder, Expression.__add__, excess, shift)


def running_log_sum_exp(builder: Builder, x: Tensor, axis: int) -> Tensor:
    """Each round doubles the run that an element covers, so few roundings reach any result."""

    def doubled(rounds: Expression, carried: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        def element(at: Indices) -> Expression:
            earlier = at[axis] - cast(reach(rounds), INDEX)
            before = load(carried[0], replaced(at, axis, earlier), earlier >= 0)
            return select(earlier >= 0, _log_add_exp(before, carried[0][at]), carried[0][at])

        return [builder.compute(x.shape, element)], []

    def reach(rounds: Expression) -> Expression:
        return constant(1, INT64) << cast(rounds, INT64)

    extent = cast(x.shape[axis], INT64)
    return control.loop(builder, [x], lambda rounds, _: reach(rounds) < extent, doubled)[0][0]


def _log_add_exp(first: Expression, second: Expression) -> Expression:
    gap = select(first.equals(second), 0, -absolute(first - second))  # Of two infinities, too.
    return maximum(first, second) + log_of_one_plus(exp(gap))


def inverse_root_mean_square(
    builder: Builder, x: Tensor, axes: Collection[int], epsilon: float
) -> Tensor:
    squares = mean(builder, map_elements(builder, lambda value: value * value, x), axes)
    return map_elements(builder, lambda value: 1 / square_root(value + epsilon), squares)


def standardize(
    builder: Builder, x: Tensor, axes: Collection[int], epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over `axes`; that mean; and the factor that it took."""
    centre = mean(builder, x, axes)
    centred = map_elements(builder, lambda value, middle: value - middle, x, centre)
    factor = inverse_root_mean_square(builder, centred, axes, epsilon)
    return (
        map_elements(builder, lambda value, scale: value * scale, centred, factor),
        centre,
        factor,
    )
