"""Resize, and Upsample before it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.open_lengths import with_length_among
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import absolute, cast, maximum, minimum, select
from bevel.compiler.ir.expression import Constant, Expression, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import resize
from bevel.compiler.ops.elementwise import ceiling, convert, floor, map_elements, round_even
from bevel.compiler.ops.sizes import clamp_size, normal_axes
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, FLOAT64, INDEX, INT64


class _Zoom(NamedTuple):
    """Lengths along one axis, as float64. The scale is `scaled / old`."""

    old: Expression
    new: Expression
    scaled: Expression  # The new length before it was rounded down.
    region: tuple[Expression, Expression]  # Its start and its end, as shares of the old length.

    def back(self, position: Expression) -> Expression:
        """A scale of 0.2 is a little more as a float32, yet position 1 is meant to come from 5."""
        exact = position * self.old / self.scaled
        return select(absolute(exact) < 2**20, cast(cast(exact, FLOAT32), FLOAT64), exact)

    def half_pixel(self, position: Expression) -> Expression:
        return self.back(position + 0.5) - 0.5

    def cropped(self, position: Expression) -> Expression:
        start, end = self.region
        share = select(self.new > 1, position * (end - start) / (self.new - 1), (end - start) / 2)
        return (start + share) * (self.old - 1)


_COORDINATES: dict[str, Callable[[_Zoom, Expression], Expression]] = {
    "asymmetric": _Zoom.back,
    "half_pixel": _Zoom.half_pixel,
    "pytorch_half_pixel": lambda zoom, at: select(zoom.new > 1, zoom.half_pixel(at), 0),
    "half_pixel_symmetric": lambda zoom, at: zoom.old / 2 + zoom.half_pixel(at - zoom.new / 2),
    "tf_half_pixel_for_nn": lambda zoom, at: zoom.back(at + 0.5),
    "tf_crop_and_resize": _Zoom.cropped,
    "align_corners": lambda zoom, at: select(zoom.new > 1, at * (zoom.old - 1) / (zoom.new - 1), 0),
}
_ROUNDINGS: dict[str, Callable[[Expression], Expression]] = {
    "round_prefer_floor": lambda x: ceiling(x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
    "floor": floor,
    "ceil": ceiling,
}


def _axis_count(call: OnnxCall) -> int:
    return len(call.attribute("axes") or call[0].shape)


def _lengths_of_second_input(call: OnnxCall) -> list[int]:
    """It is the scales before opset 11, and then a region, which only a crop reads."""
    if call.opset < 11:
        return [_axis_count(call)]
    crops = call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    return [2 * _axis_count(call)] if crops else []


def _lengths_beside(call: OnnxCall, other: int) -> list[int]:
    """Of the scales or the sizes, exactly one of which has elements."""
    given = call.optional(other)
    if given is None or given.size.known == 0:
        return [_axis_count(call)]
    return [0] if given.size.known else [0, _axis_count(call)]


@operator("Resize", "Upsample")
@with_length_among(1, _lengths_of_second_input)
@with_length_among(2, lambda call: _lengths_beside(call, 3))
@with_length_among(3, lambda call: _lengths_beside(call, 2))
def _resize(call: OnnxCall) -> Tensor:
    builder, x, fill = call.builder, call[0], call.attribute("extrapolation_value", 0)
    coordinate = call.choice("coordinate_transformation_mode", _COORDINATES, "asymmetric")
    crops = coordinate is _Zoom.cropped
    ways = [
        (resize.Resampling(axis, size, functools.partial(coordinate, zoom)), zoom)
        for axis, size, zoom in _zooms(call, crops)
    ]
    call.ignore("antialias", "exclude_outside", "nearest_mode", "cubic_coeff_a", "mode")
    is_blending_integers = x.dtype.is_integer and call.attribute("mode") != "nearest"
    if is_blending_integers:
        x = call.types.converted(x, FLOAT32 if x.dtype.size == 1 else FLOAT64)
    for how, zoom in _cheapest_order(ways, x):
        is_strided = how.axis == x.rank - 1 and len(ways) > 1
        x = _resampled(call, x, replace(how, may_be_strided=is_strided), zoom)
    if is_blending_integers:
        x = map_elements(builder, functools.partial(_as_integer, call), x)
    for how, _ in ways if crops else ():
        x = resize.filled_outside(builder, x, how, call[0].shape[how.axis], fill)
    return x


def _cheapest_order(
    ways: list[tuple[resize.Resampling, _Zoom]], x: Tensor
) -> list[tuple[resize.Resampling, _Zoom]]:
    """Only the last axis has to be gathered, so its turn comes while the tensor is smallest."""
    grows = all(index.is_nonnegative(how.size - x.shape[how.axis]) for how, _ in ways)
    return sorted(ways, key=lambda way: way[0].axis, reverse=grows)


def _as_integer(call: OnnxCall, x: Expression) -> Expression:
    """The specification is silent. ONNX Runtime truncates a plain linear blend, and rounds others.

    A whole result, as in a level region, must not fall short by a rounding error.
    """
    nearest = round_even(x)
    if call.attribute("mode") == "linear" and not call.attribute("antialias"):
        error = absolute(nearest) * 4 * float(np.finfo(x.dtype.numpy).eps)
        nearest = select(absolute(x - nearest) <= error, nearest, x)
    return convert(nearest, call[0].dtype)


def _resampled(call: OnnxCall, x: Tensor, how: resize.Resampling, zoom: _Zoom) -> Tensor:
    builder, sharpness = call.builder, call.attribute("cubic_coeff_a", -0.75)
    is_cubic = call.choice("mode", {"nearest": None, "linear": False, "cubic": True})
    if is_cubic is None:
        rounding = call.choice("nearest_mode", _ROUNDINGS, "floor")
        if call.opset < 11:  # It leaves shrinking undefined, and ONNX Runtime rounds up there.
            is_shrinking = zoom.scaled < zoom.old
            return resize.nearest(
                builder, x, how, lambda at: select(is_shrinking, ceiling(at), floor(at))
            )
        return resize.nearest(builder, x, how, rounding)
    smooths, skips_outside = (bool(call.attribute(one)) for one in ("antialias", "exclude_outside"))
    if smooths or skips_outside:
        widening = (
            maximum(zoom.old / maximum(zoom.scaled, 1), 1) if smooths else constant(1, FLOAT64)
        )
        kind = resize.cubic_filter(sharpness) if is_cubic else resize.LINEAR
        return resize.filtered(builder, x, how, kind, widening, skips_outside=skips_outside)
    cubic = functools.partial(resize.cubic_weights, sharpness)
    return resize.interpolate(builder, x, how, cubic if is_cubic else resize.linear_weights)


def _zooms(call: OnnxCall, crops: bool) -> Iterator[tuple[int, Expression, _Zoom]]:
    """Each axis that changes, with its new size."""
    axes = normal_axes(call.attribute("axes") or range(call[0].rank), call[0].rank)
    call.ignore(1)
    whole = [constant(end, FLOAT64) for end in (0, 1) for _ in axes]
    ends = [cast(one, FLOAT64) for one in call.builder.elements(call[1])] if crops else whole
    if len(ends) != len(whole):
        raise ModelError(f"its region needs {len(whole)} numbers")
    for at, (size, scaled) in enumerate(_lengths(call, [call[0].shape[axis] for axis in axes])):
        old, region = cast(call[0].shape[axes[at]], FLOAT64), (ends[at], ends[len(axes) + at])
        if scaled is not old or region[0] is not whole[0] or region[1] is not whole[-1]:
            yield axes[at], size, _Zoom(old, cast(size, FLOAT64), scaled, region)


def _lengths(call: OnnxCall, extents: list[Expression]) -> list[tuple[Expression, Expression]]:
    """Each new size, and what it was before it was rounded."""
    builder, scales, sizes = call.builder, _scales(call), call.sizes(3) or []
    olds = [cast(extent, FLOAT64) for extent in extents]
    policies = {"stretch": None, "not_larger": minimum, "not_smaller": maximum}
    choose = call.choice("keep_aspect_ratio_policy", policies, "stretch")
    if sorted([len(scales), len(sizes)]) != [0, len(extents)]:
        raise ModelError(f"it needs either {len(extents)} scales or {len(extents)} sizes")
    for scale in scales:
        builder.require(scale > 0, "a scale is not above 0")
    if scales:
        return [
            (_scaled_size(call, extent, scale), old * cast(scale, FLOAT64))
            for extent, old, scale in zip(extents, olds, scales, strict=True)
        ]
    sizes = [builder.dimension(size) for size in sizes]
    if choose is None:
        return [(size, cast(size, FLOAT64)) for size in sizes]
    common = functools.reduce(
        choose, (cast(size, FLOAT64) / old for size, old in zip(sizes, olds, strict=True))
    )
    rounded = (cast(convert(floor(old * common + 0.5), INT64), INDEX) for old in olds)
    return [
        (builder.dimension(clamp_size(size)), old * common)
        for size, old in zip(rounded, olds, strict=True)
    ]


def _scales(call: OnnxCall) -> list[Expression]:
    if (given := call.attribute("scales")) is not None:
        return [constant(scale, FLOAT32) for scale in given]
    tensor = call.optional(1 if call.opset < 11 else 2)
    return [] if tensor is None else call.builder.elements(tensor)


def _scaled_size(call: OnnxCall, extent: Expression, scale: Expression) -> Expression:
    if isinstance(scale, Constant) and float(scale.value).is_integer():
        return call.builder.dimension(extent * clamp_size(int(scale.value)))
    # In float32, so that 10 times 0.7 is 7, as whoever wrote that scale meant.
    size = convert(floor(cast(extent, FLOAT32) * scale), INT64)
    return call.builder.dimension(clamp_size(cast(size, INDEX)))
