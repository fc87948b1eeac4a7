"""Resize, and Upsample before it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from bevel.errors import ModelError
from bevel.frontends.onnx.call import Call, operator
from bevel.ir.arithmetic import absolute, cast, select
from bevel.ir.expression import Expression, constant
from bevel.ir.graph import Tensor
from bevel.ir.types import FLOAT32, FLOAT64, INDEX, INT64
from bevel.ops import resize
from bevel.ops.elementwise import ceiling, convert, floor
from bevel.ops.sizes import clamp_size, normal_axes


class _Zoom(NamedTuple):
    """Lengths along one axis, as float64. The scale is `scaled / old`."""

    old: Expression
    new: Expression
    scaled: Expression  # The new length before it was rounded down.

    def back(self, position: Expression) -> Expression:
        """A scale of 0.2 is a little more as a float32, yet position 1 is meant to come from 5."""
        exact = position * self.old / self.scaled
        return select(absolute(exact) < 2**20, cast(cast(exact, FLOAT32), FLOAT64), exact)

    def half_pixel(self, position: Expression) -> Expression:
        return self.back(position + 0.5) - 0.5


_COORDINATES: dict[str, Callable[[_Zoom, Expression], Expression]] = {
    "asymmetric": _Zoom.back,
    "half_pixel": _Zoom.half_pixel,
    "pytorch_half_pixel": lambda zoom, at: select(zoom.new > 1, zoom.half_pixel(at), 0),
    "half_pixel_symmetric": lambda zoom, at: zoom.old / 2 + zoom.half_pixel(at - zoom.new / 2),
    "tf_half_pixel_for_nn": lambda zoom, at: zoom.back(at + 0.5),
    "align_corners": lambda zoom, at: select(zoom.new > 1, at * (zoom.old - 1) / (zoom.new - 1), 0),
}
_ROUNDINGS: dict[str, Callable[[Expression], Expression]] = {
    "round_prefer_floor": lambda x: ceiling(x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
    "floor": floor,
    "ceil": ceiling,
}


@operator("Resize", "Upsample")
def _resize(call: Call) -> Tensor:
    call.only("antialias", 0)
    call.only("exclude_outside", 0)
    call.only("keep_aspect_ratio_policy", "stretch")
    call.ignore("extrapolation_value", 1)  # Both are for tf_crop_and_resize, which is refused.
    coordinate = call.choice("coordinate_transformation_mode", _COORDINATES, "asymmetric")
    rounding = call.choice("nearest_mode", _ROUNDINGS, "floor")
    cubic = functools.partial(resize.cubic_weights, call.attribute("cubic_coeff_a", -0.75))
    modes = {"nearest": None, "linear": resize.linear_weights, "cubic": cubic}
    weights, x = call.choice("mode", modes), call[0]
    for axis, size, zoom in _zooms(call):
        if call.opset < 11 and weights is None:
            message = "before opset 11, shrinking to the nearest element is not defined"
            call.builder.require(size >= x.shape[axis], message)
        how = resize.Resampling(axis, size, functools.partial(coordinate, zoom))
        if weights is None:
            x = resize.nearest(call.builder, x, how, rounding)
        else:
            x = resize.interpolate(call.builder, x, how, weights)
    return x


def _zooms(call: Call) -> list[tuple[int, Expression, _Zoom]]:
    """Each axis that changes, with its new size."""
    builder, x = call.builder, call[0]
    axes = normal_axes(call.attribute("axes") or range(x.rank), x.rank)
    scales, sizes = _scales(call), call.sizes(3) or []
    if sorted([len(scales), len(sizes)]) != [0, len(axes)]:
        raise ModelError(f"it needs either {len(axes)} scales or {len(axes)} sizes")
    changes = []
    for position, axis in enumerate(axes):
        old = cast(x.shape[axis], FLOAT64)
        if scales:
            builder.require(scales[position] > 0, "a scale is not above 0")
            size = _scaled_size(call, x.shape[axis], scales[position])
            scaled = old * cast(scales[position], FLOAT64)
        else:
            size = builder.dimension(sizes[position])
            scaled = cast(size, FLOAT64)
        if scaled is not old:
            changes.append((axis, size, _Zoom(old, cast(size, FLOAT64), scaled)))
    return changes


def _scales(call: Call) -> list[Expression]:
    if (given := call.attribute("scales")) is not None:
        return [constant(scale, FLOAT32) for scale in given]
    tensor = call.optional(1 if call.opset < 11 else 2)
    return [] if tensor is None else call.builder.elements(tensor)


def _scaled_size(call: Call, extent: Expression, scale: Expression) -> Expression:
    if scale.is_constant and scale.attribute.is_integer():
        return call.builder.dimension(extent * clamp_size(int(scale.attribute)))
    # In float32, so that 10 times 0.7 is 7, as whoever wrote that scale meant.
    size = convert(floor(cast(extent, FLOAT32) * scale), INT64)
    return call.builder.dimension(clamp_size(cast(size, INDEX)))
