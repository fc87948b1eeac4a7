"""Softmax and normalization along the last axis. In integers, the output's scale is fixed."""

from __future__ import annotations

import math

import numpy as np

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.ir.arithmetic import cast, clamp, maximum, minimum, select
from bevel.compiler.ir.expression import Expression, Reduction
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import fixed_point, reduction, tables
from bevel.compiler.ops.elementwise import square_root
from bevel.compiler.ops.fixed_point import Multiplier, shift_right
from bevel.errors import UnsupportedError
from bevel.support.types import INT32, INT64

_DIFFERENCE_BITS, _SUM_BITS = 5, 12  # Whole bits.


def _total(call: TfliteCall, x: Tensor, kind: Reduction = Reduction.SUM) -> Tensor:
    return reduction.reduce_axes(call.builder, x, [x.rank - 1], kind)


def _saturated_total(call: TfliteCall, x: Tensor, largest: int) -> Tensor:
    """Of numbers from 0 to `largest`."""
    if (x.shape[-1].known or 2**31) * largest < 2**31:
        return _total(call, x)
    wide = _total(call, call.map(lambda one: cast(one, INT64), x))
    return call.map(lambda one: cast(minimum(one, INT32.highest), INT32), wide)


def _below_largest(call: TfliteCall) -> Tensor:
    x = call.centred(0).tensor
    return call.map(lambda one, top: one - top, x, _total(call, x, Reduction.MAXIMUM))


class _Exponentials:
    """Of the 256 differences that 8-bit integers can have."""

    def __init__(self, call: TfliteCall, beta: float) -> None:
        scale = beta * float(call.centred(0).record.scale)
        self.factor = Multiplier.of(min(scale * 2 ** (31 - _DIFFERENCE_BITS), 2**31 - 1))
        self.least = -min(math.floor(31 * 2.0 ** (31 - _DIFFERENCE_BITS - self.factor.shift)), 256)
        self.differences = _below_largest(call)
        table = tables.tabulated(call.builder, self._exponential, -255, 0)
        self.weights = call.map(table, self.differences)
        shares = call.map(lambda one: shift_right(one, _SUM_BITS), self.weights)
        self.total = _saturated_total(call, shares, 2 ** (31 - _SUM_BITS))

    def _exponential(self, difference: Expression) -> Expression:
        fine = fixed_point.scaled(difference, *self.factor)
        return select(
            difference >= self.least, fixed_point.exp_of_nonpositive(fine, _DIFFERENCE_BITS), 0
        )


@operator("SOFTMAX")
def _softmax(call: TfliteCall) -> Tensor:
    beta, output = call.option("Beta"), call.output
    if not output.is_quantized:
        x = call.map(lambda one: one * beta, call.floats(0))
        return reduction.softmax(call.builder, x, [x.rank - 1])
    if call.centred(0).record.type == "int16":
        return _softmax_of_16_bits(call, beta)
    rows, (low, high) = _Exponentials(call, beta), output.limits
    inverse, shift = (
        call.map(lambda total, at=at: fixed_point.reciprocal(total, _SUM_BITS)[at], rows.total)
        for at in (0, 1)
    )

    def share(weight: Expression, factor: Expression, count: Expression) -> Expression:
        count += 31 - 8 * output.dtype.size
        rounded = shift_right(fixed_point.product(weight, factor), minimum(count, 31))
        return clamp(select(count > 31, 0, rounded) + low, low, high)

    return call.map(share, rows.weights, inverse, shift)


def _softmax_of_16_bits(call: TfliteCall, beta: float) -> Tensor:
    """The exponentials and the reciprocal both come from tables."""
    builder, steps = call.builder, np.float32(65535)
    per_unit = 65536 / (2 / steps * np.float32(32767) + 2 / steps * np.float32(32768))
    exp = tables.interpolated(
        builder, np.exp, 10 / steps * np.array([-steps, 0], np.float32), per_unit
    )
    span = 1 / steps * np.array([0, steps], np.float32)
    inverse = tables.interpolated(builder, lambda x: 1 / (1 + x).astype(np.float32), span, per_unit)
    factor = float(call.centred(0).record.scale) * beta / (10 / 65535)

    def as_int16(x: Expression) -> Expression:
        return clamp(x, -(2**15), 2**15 - 1)

    def inverse_of(total: Expression, spare: Expression) -> Expression:
        return inverse(as_int16(((total << spare - 1 >> 13) + 1 >> 1) - 3 * 2**15))

    def share(weight: Expression, factor: Expression, spare: Expression) -> Expression:
        rounded = (weight * factor >> 30 - spare) + 1 >> 1
        return clamp(rounded - call.output.zero_point, *call.output.limits)

    weights = call.map(
        lambda x: exp(as_int16(fixed_point.times(x, factor) + 32767)), _below_largest(call)
    )
    total = _saturated_total(call, weights, 2**15)
    spare = call.map(fixed_point.leading_zeros, total)
    return call.map(share, weights, call.map(inverse_of, total, spare), spare)


@operator("LOG_SOFTMAX")
def _log_softmax(call: TfliteCall) -> Tensor:
    if not call.output.is_quantized:
        return reduction.log_softmax(call.builder, call.floats(0), [call.floats(0).rank - 1])
    if "int16" in (call.output.type, call.centred(0).record.type):
        raise UnsupportedError("it is not supported for int16")
    rows, (low, high) = _Exponentials(call, 1), call.output.limits
    back = 2.0 ** (31 - rows.factor.shift) / rows.factor.significand
    logarithm = call.map(fixed_point.log_of_sum, rows.total)
    least = call.map(
        lambda one: maximum(fixed_point.times(one + INT32.lowest, back), rows.least - 1), logarithm
    )

    def element(difference: Expression, subtracted: Expression, floor: Expression) -> Expression:
        fine = fixed_point.scaled(difference, *rows.factor) - subtracted
        return clamp(select(difference > floor, shift_right(fine, 22) + high, low), low, high)

    return call.map(element, rows.differences, logarithm, least)


@operator("L2_NORMALIZATION")
def _normalize(call: TfliteCall) -> Tensor:
    x, output = call.value(0).tensor, call.output
    squares = call.map(lambda one: one * one, x)
    total = _saturated_total(call, squares, 2**16) if output.is_quantized else _total(call, squares)
    if not output.is_quantized:
        return call.map(
            lambda one, whole: one / maximum(square_root(whole), 1e-6), call.floats(0), total
        )
    if call.centred(0).record.type == "int16":
        raise UnsupportedError("it is not supported for int16")
    significand, shift = (
        call.map(lambda whole, at=at: fixed_point.inverse_square_root(whole)[at], total)
        for at in (0, 1)
    )
    middle = output.limits[0] + 128

    def element(one: Expression, factor: Expression, count: Expression) -> Expression:
        is_signed = output.type == "int8"
        result = fixed_point.scaled(one if is_signed else one << 7, factor, count + 7 * is_signed)
        return clamp(result + middle, *output.limits)

    return call.map(element, x, significand, shift)
