"""MediaPipe's custom operators, which LiteRT runs through XNNPACK. Their options are C structs."""

from __future__ import annotations

import struct

from bevel.compiler.frontends.tflite.call import TfliteCall, custom_operator
from bevel.compiler.frontends.tflite.operators.layers import (
    channels_last,
    channels_second,
    fixed_sizes,
    transposed_layer,
)
from bevel.compiler.ir.arithmetic import all_of, cast, load, reduce, select
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import window
from bevel.compiler.ops.window import Window
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import INT32

_SAME, _VALID = 1, 2


def _fields(call: TfliteCall, count: int) -> tuple[bool, list[int]]:
    """Whether the padding is SAME, and the fields after that. Those past the end are 0."""
    padding, *others = struct.unpack_from(f"<{count}i", call.custom_options + bytes(4 * count))
    if padding not in (_SAME, _VALID):
        raise ModelError(f"{padding} is no kind of padding")
    return padding == _SAME, others


@custom_operator("Convolution2DTransposeBias")
def _transposed_convolution(call: TfliteCall) -> Tensor:
    x, weights, (is_same, (across, down)) = call.value(0), call.value(1), _fields(call, 3)
    windows = list(map(Window, fixed_sizes(weights.tensor.shape[1:3]), (down, across)))
    space = [
        extent * one.stride if is_same else (extent - 1) * one.stride + one.size
        for one, extent in zip(windows, x.tensor.shape[1:3], strict=True)
    ]
    stated, was = call.output.shape[1:3], x.record.shape[1:3]
    if stated and [one.known for one in x.tensor.shape[1:3]] == list(was):
        space = list(map(constant, stated))  # Several sizes can shrink to the input's.
    if is_same:
        pairs = zip(windows, space, strict=True)
        windows = [one.padded_to_same(size, extra_before=False) for one, size in pairs]
    return transposed_layer(call, x, weights, call.optional(2), windows, space).result(call)


def _pooling_windows(call: TfliteCall) -> tuple[bool, list[Window]]:
    is_same, (across, down, width, height, activation) = _fields(call, 6)
    if activation or (across, down) != (width, height):
        raise UnsupportedError("its strides must equal its window, and it can have no activation")
    return is_same, [Window(height, down), Window(width, across)]


@custom_operator("MaxPoolingWithArgmax2D")
def _pool_with_positions(call: TfliteCall) -> list[Tensor]:
    """A position counts the window's taps row by row. Of equal ones, XNNPACK takes the leftmost."""
    builder, x, (is_same, windows) = call.builder, call[0], _pooling_windows(call)
    if is_same:
        pairs = zip(windows, x.shape[1:3], strict=True)
        windows = [one.padded_to_same(extent, extra_before=False) for one, extent in pairs]
    pooled = window.pool(builder, channels_second(builder, x), windows, Reduction.MAXIMUM)
    maxima, (height, width) = channels_last(builder, pooled), (one.size for one in windows)
    taps = [builder.axis(height), builder.axis(width)]

    def first(at: Indices) -> Expression:
        place = list(map(Window.position, windows, at[1:3], taps))
        place = [one - side.before for one, side in zip(place, windows, strict=True)]
        inside = all_of((a >= 0) & (a < b) for a, b in zip(place, x.shape[1:3], strict=True))
        is_hit = inside & ~(load(x, [at[0], *place, at[3]], inside) < maxima[at])
        by_column = select(is_hit, cast(taps[1] * height + taps[0], INT32), height * width)
        found = reduce(Reduction.MINIMUM, by_column, taps)
        column = found / height
        return cast((found - column * height) * width + column, call.outputs[1].dtype)

    return [maxima, builder.compute(maxima.shape, first)]


@custom_operator("MaxUnpooling2D")
def _unpool(call: TfliteCall) -> Tensor:
    x, positions, (_, (rows, columns)) = call[0], call[1], _pooling_windows(call)
    call.builder.require_same_shape(positions.shape, x.shape)
    batch, height, width, channels = x.shape

    def element(at: Indices) -> Expression:
        source = at[0], at[1] // rows.size, at[2] // columns.size, at[3]
        tap = at[1] % rows.size * columns.size + at[2] % columns.size
        return select(positions[source].equals(cast(tap, positions.dtype)), x[source], 0)

    shape = [batch, height * rows.size, width * columns.size, channels]
    return call.builder.compute(shape, element)
