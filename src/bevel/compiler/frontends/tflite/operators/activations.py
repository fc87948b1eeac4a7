"""Functions of one tensor. For 8 bits, each is worked out for all 256 values and looked up."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.frontends.tflite.records import TensorRecord
from bevel.compiler.frontends.tflite.scaling import Span, limits_within, within
from bevel.compiler.ir.arithmetic import absolute, cast, clamp, maximum, select
from bevel.compiler.ir.evaluate import evaluate
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Tensor, axes_for
from bevel.compiler.ops import elementwise, fixed_point, tables
from bevel.compiler.ops.fixed_point import Multiplier, times
from bevel.compiler.ops.quantized import round_away_within, shifted
from bevel.compiler.ops.tables import Function
from bevel.errors import UnsupportedError
from bevel.support.types import FLOAT32, INT32, Array

_RECTIFIERS: dict[str, Span] = {
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}
_PLAIN: dict[str, Function] = {
    "ABS": absolute,
    "CEIL": elementwise.ceiling,
    "COS": elementwise.cosine,
    "ELU": lambda x: elementwise.elu(x, 1),
    "EXP": elementwise.exp,
    "FLOOR": elementwise.floor,
    "HARD_SWISH": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "LOG": elementwise.log,
    "LOGICAL_NOT": Expression.__invert__,
    "LOGISTIC": elementwise.sigmoid,
    "NEG": Expression.__neg__,
    "ROUND": elementwise.round_even,
    "RSQRT": lambda x: 1 / elementwise.square_root(x),
    "SIGN": elementwise.sign,
    "SIN": elementwise.sine,
    "SQRT": elementwise.square_root,
    "SQUARE": lambda x: x * x,
    "TANH": elementwise.tanh,
}
_FOR_ANY_TYPE = ("ABS", "SIGN", "SQUARE", "LOGICAL_NOT", *_RECTIFIERS)
_BY_FLOAT_TABLE = ("ELU", "EXP", "GELU", "LOG", "LOGISTIC", "TANH")


def _plain(call: TfliteCall) -> Function:
    if call.operator in _RECTIFIERS:
        return lambda x: within(x, _RECTIFIERS[call.operator])
    if call.operator == "LEAKY_RELU":
        alpha = call.option("Alpha")
        return lambda x: select(x > 0, x, x * alpha)
    if call.operator == "GELU":
        return elementwise.gelu_by_tanh if call.option("Approximate") else elementwise.gelu
    return _PLAIN[call.operator]


@operator(*_PLAIN, *_RECTIFIERS, "LEAKY_RELU", "GELU")
def _unary(call: TfliteCall) -> Tensor:
    if call.operator == "NEG":  # LiteRT negates the stored integers.
        return call.as_output(call.map(_PLAIN["NEG"], call.stored(0)))
    if not call.output.is_quantized:
        if call[0].dtype is not FLOAT32 and call.operator not in _FOR_ANY_TYPE:
            raise UnsupportedError(f"it is not supported for {call[0].dtype}")
        return call.map(_plain(call), call[0])
    (x, record), limits = call.centred(0), call.output.limits
    function = _in_integers(call, record)

    def bounded(value: Expression) -> Expression:
        return clamp(function(value), *limits)

    is_cheap = call.operator in ("ABS", "LEAKY_RELU", *_RECTIFIERS)
    if is_cheap or record.type == "int16":
        return call.map(bounded, x)
    return call.map(tables.tabulated(call.builder, bounded, *record.limits), x)


def _in_integers(call: TfliteCall, record: TensorRecord) -> Function:
    if call.operator in _RECTIFIERS:
        return _rectifier(call, record)
    is_exact = call.operator not in ("LOGISTIC", "TANH") or record.type != "uint8"
    if is_exact and call.operator in _IN_INTEGERS:
        return _IN_INTEGERS[call.operator](call, record)
    if call.operator not in _BY_FLOAT_TABLE:
        raise UnsupportedError("it is not supported for quantized tensors")
    function, output = _plain(call), call.output
    if record.type == "int16":
        return _interpolated(call, record, function)
    scale, inverse = float(record.scale), float(1 / output.scale)
    return lambda x: round_away_within(function(cast(x, FLOAT32) * scale) * inverse, *output.limits)


def _interpolated(call: TfliteCall, record: TensorRecord, function: Function) -> Function:
    def on_arrays(points: Array) -> Array:
        source = call.builder.constant(points.astype(np.float32))
        axes = axes_for(source.shape)
        return evaluate(function(source[axes]), axes)

    span = record.scale * np.array(record.limits, np.float32)
    low, high = call.output.scale * np.array(call.output.limits, np.float32)
    look_up = tables.interpolated(call.builder, on_arrays, span, 65536 / (high - low))
    return lambda x: look_up(shifted(x, record.zero_point)) - call.output.zero_point


def _rescaling(call: TfliteCall, record: TensorRecord) -> Function:
    factor = float(record.scale) / float(call.output.scale)
    return (lambda x: x) if factor == 1 else lambda x: times(x, factor)


def _rectifier(call: TfliteCall, record: TensorRecord) -> Function:
    span, output = _RECTIFIERS[call.operator], call.output
    rescale = _rescaling(call, record)
    return lambda x: clamp(rescale(x), *limits_within(output, span))


def _absolute(call: TfliteCall, record: TensorRecord) -> Function:
    return lambda x: _rescaling(call, record)(absolute(x))


def _leaky_relu(call: TfliteCall, record: TensorRecord) -> Function:
    slope = float(record.scale) * call.option("Alpha") / float(call.output.scale)
    above = _rescaling(call, record)
    return lambda x: select(x >= 0, above(x), times(x, abs(slope)) * (-1 if slope < 0 else 1))


def _hard_swish(call: TfliteCall, record: TensorRecord) -> Function:
    if record.type == "int16":
        raise UnsupportedError("it is not supported for int16")
    fine = record.scale / 128
    factors = fine / call.output.scale, fine / np.float32(3 / 32768)
    return lambda x: fixed_point.hard_swish(x << 7, *(Multiplier.of(float(one)) for one in factors))


def _inverse_root(call: TfliteCall, record: TensorRecord) -> Function:
    factor = Multiplier.of(1 / (math.sqrt(record.scale) * float(call.output.scale)))

    def function(x: Expression) -> Expression:
        significand, shift = fixed_point.inverse_square_root(maximum(x, 1))
        fine = fixed_point.scaled(constant(1, INT32), significand, shift + 20)
        result = fixed_point.scaled(fine, factor.significand, max(factor.shift - 20, -31))
        return select(x > 0, result, call.output.limits[1])

    return function


def _root(call: TfliteCall, record: TensorRecord) -> Function:
    """It rounds down."""
    scale, step = float(record.scale), float(call.output.scale)
    return lambda x: elementwise.convert(
        elementwise.square_root(cast(x, FLOAT32) * scale) / step, INT32
    )


def _squashing(call: TfliteCall, record: TensorRecord) -> Function:
    """The output's scale is fixed by the operator, whatever the file says."""
    is_tanh, zero_point = call.operator == "TANH", call.output.zero_point
    if record.type == "int16":
        function = tables.tanh_of_16_bits if is_tanh else tables.sigmoid_of_16_bits
        to_table = _steps_of_table(float(record.scale), is_tanh)
        return lambda x: (
            function(call.builder, to_table(shifted(x, record.zero_point))) - zero_point
        )
    factor = Multiplier.of(float(record.scale) * 2**27)
    radius = min(math.floor(15 * 2.0 ** (27 - factor.shift)), 256)

    def stored(x: Expression) -> Expression:
        fine = fixed_point.scaled(x, *factor)
        if is_tanh:
            return fixed_point.shift_right(fixed_point.tanh(fine, 4), 24)
        return fixed_point.shift_right(fixed_point.sigmoid(fine, 4), 23) - 128

    return lambda x: select(x <= -radius, -128, select(x >= radius, 127, stored(x))) - zero_point


def _steps_of_table(scale: float, is_tanh: bool) -> Function:
    """From an int16 to the unit of `tables.sigmoid_of_16_bits`."""
    exponent = round(math.log2(scale))
    if abs(math.log2(scale) - exponent) < 1e-3 and exponent in ((-12, -11) if is_tanh else (-12,)):
        return lambda x: x * (3 << exponent + 12)
    factor, shift = scale * 12288, 0
    while factor <= 32767 / 2 and shift <= 30:
        factor, shift = factor * 2, shift + 1
    if factor >= 2**16:
        raise UnsupportedError(f"its input's scale of {scale:g} is too coarse")
    return lambda x: x * int(factor) + (1 << shift >> 1) >> shift


_IN_INTEGERS: dict[str, Callable[[TfliteCall, TensorRecord], Function]] = {
    "ABS": _absolute,
    "HARD_SWISH": _hard_swish,
    "LEAKY_RELU": _leaky_relu,
    "LOGISTIC": _squashing,
    "RSQRT": _inverse_root,
    "SQRT": _root,
    "TANH": _squashing,
}
