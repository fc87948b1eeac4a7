"""Resizing, with the positions worked out in float32 or in 1024ths, as TFLite has them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, clamp, maximum, select
from bevel.compiler.ir.expression import ONE, Expression
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops.elementwise import ceiling, convert, floor
from bevel.compiler.ops.fixed_point import shift_right
from bevel.compiler.ops.quantized import shifted
from bevel.compiler.ops.sizes import replaced
from bevel.support.types import FLOAT32, INDEX, INT32, INT64

_WORTH_STORING = 8  # From this enlargement on, the weighted rows take no more room than the result.


class _Axis(NamedTuple):
    call: TfliteCall
    extent: Expression
    size: Expression

    @classmethod
    def both(cls, call: TfliteCall) -> list[_Axis]:
        _, *space, _ = call.moved(0).shape
        for extent in space:
            call.builder.require(extent > 0, "an empty axis cannot be enlarged")
        sizes = map(call.builder.dimension, call.sizes(1))
        return [cls(call, *pair) for pair in zip(space, sizes, strict=True)]

    def spans(self) -> tuple[Expression, Expression]:
        """What the source and the result measure, for the ratio between them."""
        less = select(self.size > 1, 1, 0) * bool(self.call.option("AlignCorners"))
        return self.extent - less, maximum(self.size - less, 1)

    def coordinates(self, back: float) -> Tensor:
        source, result = (cast(one, FLOAT32) for one in self.spans())
        half = 0.5 * self.call.option("HalfPixelCenters")
        return self.call.builder.compute(
            [self.size], lambda at: (cast(at[0], FLOAT32) + half) * (source / result) - half * back
        )

    def in_1024ths(self) -> Tensor:
        source, result = self.spans()
        step = (source * 1024 + result // 2) // result
        start = (step // 2 - 512) * bool(self.call.option("HalfPixelCenters"))
        return self.call.builder.compute([self.size], lambda at: cast(at[0] * step + start, INT32))

    def inside(self, position: Expression) -> Expression:
        return clamp(convert(position, INT32), 0, cast(self.extent - 1, INT32))


def _sample(x: Tensor, at: Indices, rows: Tensor, columns: Tensor) -> Expression:
    return x[at[0], cast(rows[at[1]], INDEX), cast(columns[at[2]], INDEX), at[3]]


def _shape(x: Tensor, axes: list[_Axis]) -> list[Expression]:
    return [x.shape[0], *(axis.size for axis in axes), x.shape[3]]


@operator("RESIZE_NEAREST_NEIGHBOR")
def _nearest(call: TfliteCall) -> Tensor:
    def positions(axis: _Axis) -> Tensor:
        def choose(place: Expression) -> Expression:
            is_up = (place - floor(place) >= 0.5) & bool(call.option("AlignCorners"))
            return axis.inside(floor(place) + cast(is_up, FLOAT32))

        return call.map(choose, axis.coordinates(0))

    x, axes = call.moved(0), _Axis.both(call)
    rows, columns = map(positions, axes)
    return call.builder.compute(_shape(x, axes), lambda at: _sample(x, at, rows, columns))


def _neighbours(axis: _Axis, is_in_floats: bool) -> list[tuple[Tensor, Tensor]]:
    """The positions before and after each, with their weights."""
    call = axis.call
    if is_in_floats:
        places, whole = axis.coordinates(1), 1
        before = call.map(lambda one: axis.inside(floor(one)), places)
        after = call.map(lambda one: axis.inside(ceiling(one)), places)
    else:
        places, whole = axis.in_1024ths(), 1024
        before = call.map(lambda one: axis.inside(one >> 10), places)
        after = call.map(lambda one: axis.inside(one + 1023 >> 10), places)
    past = call.map(lambda one, start: one - cast(start, one.dtype) * whole, places, before)
    return [(before, call.map(lambda one: whole - one, past)), (after, past)]


@operator("RESIZE_BILINEAR")
def _bilinear(call: TfliteCall) -> Tensor:
    call.ignore("NewHeight", "NewWidth")
    x, axes, output = call.moved(0), _Axis.both(call), call.output
    is_in_floats = output.dtype.is_float or output.type == "uint8"
    wide = FLOAT32 if is_in_floats else INT32 if output.type == "int8" else INT64
    down, across = (_neighbours(axis, is_in_floats) for axis in axes)

    def weighted(rows: Tensor, height: Tensor) -> Callable[[Indices], Expression]:
        """The source's rows above or below each of the result's, times their weights."""

        def element(at: Indices) -> Expression:
            value = x[replaced(at, 1, cast(rows[at[1]], INDEX))]
            return cast(shifted(value, output.zero_point), wide) * cast(height[at[1]], wide)

        _, extent, size = axes[1]
        if extent is ONE or not index.is_nonnegative(size - _WORTH_STORING * extent):
            return element
        return call.builder.compute(replaced(x.shape, 1, axes[0].size), element).__getitem__

    lines = [weighted(*one) for one in down]

    def element(at: Indices) -> Expression:
        first, *others = (
            line(replaced(at, 2, cast(columns[at[2]], INDEX))) * cast(width[at[2]], wide)
            for columns, width in across
            for line in lines
        )
        total = sum(others, first)
        if output.dtype.is_float:
            return total
        stored = cast(total + 0.5 if is_in_floats else shift_right(total, 20), INT32)
        return cast(clamp(stored - output.zero_point, *output.limits), x.dtype)

    return call.builder.compute(_shape(x, axes), element)
