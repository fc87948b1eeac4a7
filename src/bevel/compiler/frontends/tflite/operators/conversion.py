"""Changes of type, and of the way in which weights are stored."""

from __future__ import annotations

import numpy as np

from bevel.compiler.frontends.tflite.call import TfliteCall, Value, custom_operator, operator
from bevel.compiler.frontends.tflite.gemm import dequantized_blocks
from bevel.compiler.frontends.tflite.scaling import rescaled
from bevel.compiler.ir.arithmetic import absolute, cast, clamp, reinterpret, rounded_to, select
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import blocks, elementwise, movement, quantized
from bevel.compiler.ops.fixed_point import times
from bevel.compiler.ops.reduction import reduce_all
from bevel.compiler.ops.tables import round_half_away
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import BOOL, FLOAT32, INT32, UINT64


@operator("CAST")
def _cast(call: TfliteCall) -> Tensor:
    call.ignore("InDataType", "OutDataType")
    x, source, output = call.stored(0), call.value(0).record, call.output
    if source.is_complex and not output.is_complex:
        x = movement.pick(call.builder, x, x.rank - 1, 0)
    if output.is_complex and not source.is_complex:
        return call.builder.compute(
            [*x.shape, 2], lambda at: select(at[-1] < 1, cast(x[at[:-1]], output.dtype), 0)
        )
    if output.stored.is_half:
        return call.map(lambda one: rounded_to(one, output.stored), x)
    return call.as_output(call.map(lambda one: elementwise.convert(one, output.dtype), x))


@operator("BITCAST")
def _bitcast(call: TfliteCall) -> Tensor:
    """Narrower elements get a last axis, which starts with the lowest bits."""
    x, record, output = call.stored(0), call.value(0).record, call.output
    if BOOL in (x.dtype, output.dtype):
        raise UnsupportedError("it is not supported for bool")
    x = call.map(lambda one: cast(one, record.stored), x) if record.stored.is_half else x
    dtype = output.stored
    source, target = (one.as_integer(signed=False) for one in (x.dtype, dtype))
    parts = target.size // source.size

    def bits(at: Indices) -> Expression:
        return cast(reinterpret(x[at], source), UINT64)

    def element(at: Indices) -> Expression:
        if parts == 1:
            return reinterpret(x[at], dtype)
        if parts == 0:
            whole = bits(at[:-1]) >> cast(at[-1] * (8 * target.size), UINT64)
        else:
            first, *others = (bits((*at, constant(n))) << 8 * source.size * n for n in range(parts))
            whole = sum(others, first)
        return reinterpret(cast(whole, target), dtype)

    if parts > 1:
        call.builder.require_same_shape(x.shape[-1:], (constant(parts),))
    shape = {0: [*x.shape, constant(source.size // target.size)], 1: x.shape}.get(
        parts, x.shape[:-1]
    )
    return call.as_output(call.builder.compute(shape, lambda at: cast(element(at), output.dtype)))


@operator("QUANTIZE")
def _quantize(call: TfliteCall) -> Tensor:
    (x, record), output = call.value(0), call.output
    if x.dtype is FLOAT32 and output.scales is not None and output.scales.size > 1:
        return _quantized_by_channel(call, x)
    if x.dtype is FLOAT32:
        scale = float(output.scale)
        return call.map(lambda one: quantized.round_away_within(one / scale, *output.limits), x)
    if x.dtype is not INT32:
        raise ValueError(f"{record.type} has no scale")
    if not record.is_quantized:  # An int32, which is not centred.
        x = quantized.centre(call.builder, x, record.zero_point)
    factor = float(record.scale) / float(output.scale)
    if output.is_quantized:
        return rescaled(call.builder, x, np.array(factor), output.limits)
    return call.map(lambda one: times(one, factor) + output.zero_point, x)


def _quantized_by_channel(call: TfliteCall, x: Tensor) -> Tensor:
    output = call.output
    if output.zero_points is not None and np.ptp(output.zero_points):
        raise UnsupportedError("its channels must share one zero point")
    return call.map(
        lambda one, scale: quantized.round_away_within(one / scale, *output.limits),
        x,
        _scales_along_axis(call, Value(x, output)),
    )


@operator("DEQUANTIZE")
def _dequantize(call: TfliteCall) -> Tensor:
    return dequantized(call, call.value(0))


def dequantized(call: TfliteCall, value: Value) -> Tensor:
    x, record = value
    if x.dtype is FLOAT32:  # Half types are computed in it anyway.
        return x
    if record.blocks:
        return dequantized_blocks(call.builder, record)
    if not record.is_quantized:
        raise ModelError(f"{record.name!r} has no scale")
    scales = _scales_along_axis(call, value)
    if record.data is not None and blocks.suits_blocks(record.data):
        axis, zero = record.axis if scales.rank else 0, np.asarray(record.zero_points)
        return blocks.Quantized(record.data, scales.contents(), zero).by_channel(call.builder, axis)
    return call.map(lambda one, factor: cast(one, FLOAT32) * factor, x, scales)


def _scales_along_axis(call: TfliteCall, value: Value) -> Tensor:
    x, record = value
    if record.scales is not None and record.scales.size == 1:
        return call.builder.constant(record.scales.reshape(()))
    scales = record.scales_for(x.shape[record.axis].known or 1)
    return call.builder.constant(scales.reshape([-1, *[1] * (x.rank - record.axis - 1)]))


@custom_operator("NumericVerify")
def _verify(call: TfliteCall) -> Tensor:
    """The quantization debugger's error of a layer. Tolerances below 0.1 steps check nothing."""
    errors = call.map(Expression.__sub__, dequantized(call, call.value(0)), call[1])
    if call.field("log_if_failed") and (steps := call.field("tolerance")) >= 0.1:
        worst = reduce_all(call.builder, call.map(absolute, errors), Reduction.MAXIMUM)[()]
        most = steps * float(call.value(0).record.scale)
        call.builder.require(~(worst > most), "a quantized value is outside its tolerance")
    return errors


@operator("DENSIFY")
def _densify(call: TfliteCall) -> Tensor:
    """The reader has filled it in."""
    return call.moved(0)


@operator("FAKE_QUANT")
def _fake_quantize(call: TfliteCall) -> Tensor:
    """The range is moved a little, so that 0 lies on its grid."""
    low, high, bits = np.float32(call.option("Min")), call.option("Max"), call.option("NumBits")
    if not (low < high and 2 <= bits <= 16):
        raise ModelError(f"it cannot divide {low:g} to {high:g} into steps of {bits} bits")
    steps = 2**bits - 1
    step = (np.float32(high) - low) / np.float32(steps)
    zero = np.float32(np.clip(round_half_away(np.array(-low / step)), 0, steps))
    start, stop, inverse = float(-zero * step), float((steps - zero) * step), float(1 / step)

    def on_grid(x: Expression) -> Expression:
        count = quantized.round_away_within((clamp(x, start, stop) - start) * inverse, 0, steps)
        return cast(count, FLOAT32) * float(step) + start

    return call.map(on_grid, call.floats(0))
