"""Resampling, one axis at a time, through small tables of positions and weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from bevel.errors import UnsupportedError
from bevel.ir.arithmetic import cast, clamp, multiply_add, select
from bevel.ir.expression import Expression, constant
from bevel.ir.graph import Indices, Tensor
from bevel.ir.types import FLOAT64, INDEX, INT64
from bevel.ops.builder import Builder
from bevel.ops.elementwise import convert, floor, map_elements
from bevel.ops.sizes import replaced


@dataclass(frozen=True)
class Resampling:
    """One axis: its new size, and the source coordinate (a float64) of each new position."""

    axis: int
    size: Expression
    coordinate: Callable[[Expression], Expression]

    def table(self, builder: Builder) -> Tensor:
        return builder.compute([self.size], lambda at: self.coordinate(cast(at[0], FLOAT64)))


def _clipped_positions(
    builder: Builder, table: Tensor, extent: Expression, choose: Callable[[Expression], Expression]
) -> Tensor:
    last = cast(extent - 1, INT64)
    builder.require((extent > 0) | table.size.equals(0), "an empty axis cannot be enlarged")
    return map_elements(builder, lambda at: clamp(convert(choose(at), INT64), 0, last), table)


def _sample(x: Tensor, at: Indices, axis: int, positions: Tensor) -> Expression:
    return x[replaced(at, axis, cast(positions[at[axis]], INDEX))]


def nearest(
    builder: Builder, x: Tensor, how: Resampling, rounding: Callable[[Expression], Expression]
) -> Tensor:
    positions = _clipped_positions(builder, how.table(builder), x.shape[how.axis], rounding)
    shape = replaced(x.shape, how.axis, how.size)
    return builder.compute(shape, lambda at: _sample(x, at, how.axis, positions))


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

    taps = [tap(number) for number in range(count)]

    def element(at: Indices) -> Expression:
        total = constant(0, x.dtype)
        for positions, factors in taps:
            factor = factors[at[how.axis]]
            # An infinite neighbour that has no weight must not make the result NaN.
            value = select(factor.equals(0), 0, _sample(x, at, how.axis, positions))
            total = multiply_add(value, factor, total)
        return total

    return builder.compute(replaced(x.shape, how.axis, how.size), element)
