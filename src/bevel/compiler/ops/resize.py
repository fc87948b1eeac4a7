"""Resampling, one axis at a time, through small tables of positions and weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bevel.compiler.ir.arithmetic import (
    absolute,
    cast,
    clamp,
    maximum,
    multiply_add,
    reduce,
    select,
)
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import ceiling, convert, floor, map_elements
from bevel.compiler.ops.reduction import reduce_axes
from bevel.compiler.ops.sizes import clamp_size, replaced
from bevel.errors import UnsupportedError
from bevel.support.types import FLOAT64, INDEX, INT64, Array


@dataclass(frozen=True)
class Resampling:
    """One axis: its new size, and the source coordinate (a float64) of each new position."""

    axis: int
    size: Expression
    coordinate: Callable[[Expression], Expression]
    # Whether positions that follow a formula may do without their table. Then vectors can be
    # shuffled where they would be gathered, but the result may be a view that hides a window.
    may_be_strided: bool = False

    def table(self, builder: Builder) -> Tensor:
        return builder.compute([self.size], lambda at: self.coordinate(cast(at[0], FLOAT64)))


def _clipped_positions(
    builder: Builder, table: Tensor, extent: Expression, choose: Callable[[Expression], Expression]
) -> Tensor:
    last = cast(extent - 1, INT64)
    builder.require((extent > 0) | table.size.equals(0), "an empty axis cannot be enlarged")
    return map_elements(builder, lambda at: clamp(convert(choose(at), INT64), 0, last), table)


def _sample(x: Tensor, at: Indices, how: Resampling, positions: Tensor) -> Expression:
    place, extent = at[how.axis], x.shape[how.axis].known
    strided = None
    if how.may_be_strided and extent and positions.data is not None and positions.data.size > 1:
        strided = _by_formula(positions.data, place, extent)
    return x[replaced(at, how.axis, cast(positions[place], INDEX) if strided is None else strided)]


def _by_formula(positions: Array, place: Expression, extent: int) -> Expression | None:
    """Where they advance by a whole number, or each is repeated a power of two times."""
    count, places = len(positions), np.arange(len(positions))
    stride, repeats = max(round(extent / count), 1), max(round(count / extent), 1)
    middle = count // 2
    start = int(positions[middle]) * repeats - middle * stride
    for first in range(start, start + repeats) if repeats.bit_count() == 1 else ():
        if (np.clip((first + places * stride) // repeats, 0, extent - 1) == positions).all():
            return clamp(first + place * stride, 0, extent * repeats - 1) // repeats
    return None


def nearest(
    builder: Builder, x: Tensor, how: Resampling, rounding: Callable[[Expression], Expression]
) -> Tensor:
    positions = _clipped_positions(builder, how.table(builder), x.shape[how.axis], rounding)
    shape = replaced(x.shape, how.axis, how.size)
    return builder.compute(shape, lambda at: _sample(x, at, how, positions))


def linear_weights(fraction: Expression) -> list[Expression]:
    return [1 - fraction, fraction]


def cubic_weights(sharpness: float, fraction: Expression) -> list[Expression]:
    """Keys's cubic convolution."""

    def near(distance: Expression) -> Expression:
        return ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1

    def far(distance: Expression) -> Expression:
        return (((distance - 5) * distance + 8) * distance - 4) * sharpness

    return [far(fraction + 1), near(fraction), near(1 - fraction), far(2 - fraction)]


def interpolate(
    builder: Builder, x: Tensor, how: Resampling, weights: Callable[[Expression], list[Expression]]
) -> Tensor:
    """`weights` gives those of the nearest elements, from how far a coordinate is past one."""
    if not x.dtype.is_float:
        raise UnsupportedError(f"interpolation is supported for floats, not for {x.dtype}")
    table = how.table(builder)
    count = len(weights(constant(0, FLOAT64)))

    def tap(number: int) -> tuple[Tensor, Tensor]:
        shift = number - (count // 2 - 1)
        return (
            _clipped_positions(builder, table, x.shape[how.axis], lambda at: floor(at) + shift),
            map_elements(builder, lambda at: cast(weights(at - floor(at))[number], x.dtype), table),
        )

    taps = [one for one in map(tap, range(count)) if one[1].data is None or one[1].data.any()]

    def element(at: Indices) -> Expression:
        total = constant(0, x.dtype)
        for positions, factors in taps:
            factor = factors[at[how.axis]]
            # An infinite neighbour that has no weight must not make the result NaN.
            value = select(factor.equals(0), 0, _sample(x, at, how, positions))
            total = multiply_add(value, factor, total)
        return total

    return builder.compute(replaced(x.shape, how.axis, how.size), element)


class Filter(NamedTuple):
    weight: Callable[[Expression], Expression]  # By distance.
    reach: int  # From there on it is 0.


LINEAR = Filter(lambda distance: maximum(1 - distance, 0), 1)


def cubic_filter(sharpness: float) -> Filter:
    def weight(distance: Expression) -> Expression:
        far, near = cubic_weights(sharpness, distance - 1)[0], cubic_weights(sharpness, distance)[1]
        return select(distance <= 1, near, select(distance < 2, far, 0))

    return Filter(weight, 2)


def filtered(
    builder: Builder,
    x: Tensor,
    how: Resampling,
    kind: Filter,
    widening: Expression,
    *,
    skips_outside: bool,
) -> Tensor:
    """As `interpolate`, with a filter that may be widened. Its weights are made to sum to 1."""
    if not x.dtype.is_float:
        raise UnsupportedError(f"interpolation is supported for floats, not for {x.dtype}")
    table, extent = how.table(builder), x.shape[how.axis]
    builder.require((extent > 0) | table.size.equals(0), "an empty axis cannot be enlarged")
    reach = builder.dimension(
        clamp_size(cast(convert(ceiling(widening * kind.reach), INT64), INDEX))
    )
    shape, last = (how.size, 2 * reach), cast(extent - 1, FLOAT64)

    def position(at: Indices) -> Expression:
        return floor(table[at[0]]) + cast(at[1] + 1 - reach, FLOAT64)

    def weight(at: Indices) -> Expression:
        value = kind.weight(absolute(position(at) - table[at[0]]) / widening)
        return (
            select((position(at) >= 0) & (position(at) <= last), value, 0)
            if skips_outside
            else value
        )

    raw, tap = builder.compute(shape, weight), builder.axis(2 * reach)
    totals = reduce_axes(builder, raw, [1], Reduction.SUM)
    weights = map_elements(
        builder,
        lambda one, total: cast(one / select(total.equals(0), 1, total), x.dtype),
        raw,
        totals,
    )
    positions = builder.compute(
        shape, lambda at: clamp(convert(position(at), INT64), 0, cast(extent - 1, INT64))
    )

    def element(at: Indices) -> Expression:
        factor, place = weights[at[how.axis], tap], cast(positions[at[how.axis], tap], INDEX)
        return reduce(
            Reduction.SUM,
            select(factor.equals(0), 0, x[replaced(at, how.axis, place)] * factor),
            [tap],
        )

    return builder.compute(replaced(x.shape, how.axis, how.size), element)


def filled_outside(
    builder: Builder, x: Tensor, how: Resampling, extent: Expression, fill: float
) -> Tensor:
    """For a result whose coordinates may lie outside the `extent` that it was sampled from."""
    is_outside = map_elements(
        builder, lambda one: (one < 0) | (one > cast(extent - 1, FLOAT64)), how.table(builder)
    )
    return builder.compute(
        x.shape,
        lambda at: select(
            is_outside[at[how.axis]], convert(constant(fill, FLOAT64), x.dtype), x[at]
        ),
    )
