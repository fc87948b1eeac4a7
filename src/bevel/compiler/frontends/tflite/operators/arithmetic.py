"""Operators of two or more tensors, element by element, and changes of type."""

from __future__ import annotations

import functools
import operator as python
from collections.abc import Callable

from bevel.compiler.frontends.tflite.call import TfliteCall, Value, operator
from bevel.compiler.frontends.tflite.scaling import activated, limits_of, scaled_sum
from bevel.compiler.ir.arithmetic import absolute, cast, clamp, maximum, minimum, select
from bevel.compiler.ir.expression import ONE, ZERO, Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import elementwise, fixed_point
from bevel.compiler.ops.affine import Binary, shortened
from bevel.compiler.ops.fixed_point import Multiplier, times
from bevel.compiler.ops.movement import narrow, reshape
from bevel.compiler.ops.trigonometry import angle_of
from bevel.support.types import BOOL, FLOAT32, INT64


def _floor_divide(x: Expression, y: Expression) -> Expression:
    if x.dtype.is_float:
        return elementwise.floor(x / y)
    is_short = ~(x / y * y).equals(x) & ~(x < 0).equals(y < 0)
    return x / y - cast(is_short, x.dtype)


def _shift_left(x: Expression, count: Expression) -> Expression:
    last = 8 * x.dtype.size - 1
    return select((count >= 0) & (count <= last), x << (count & last), 0)


_PLAIN: dict[str, Binary] = {
    "ADD": python.add,
    "SUB": python.sub,
    "MUL": python.mul,
    "DIV": python.truediv,
    "SQUARED_DIFFERENCE": lambda x, y: (x - y) * (x - y),
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": functools.partial(elementwise.remainder, sign_of_divisor=True),
    "POW": elementwise.power,
    "PRELU": lambda x, slope: select(x >= 0, x, x * slope),
    "LOGICAL_AND": python.and_,
    "LOGICAL_OR": python.or_,
    "BITWISE_XOR": python.xor,
    "RIGHT_SHIFT": lambda x, count: x >> clamp(count, 0, 8 * x.dtype.size - 1),
    "STABLEHLO_ADD": lambda x, y: x | y if x.dtype is BOOL else x + y,
    "STABLEHLO_AND": python.and_,
    "STABLEHLO_MAXIMUM": maximum,
    "STABLEHLO_MINIMUM": minimum,
    "STABLEHLO_MULTIPLY": lambda x, y: x & y if x.dtype is BOOL else x * y,
    "STABLEHLO_OR": python.or_,
    "STABLEHLO_SHIFT_LEFT": _shift_left,
}
# The beginnings of their names. LiteRT applies them to the stored integers.
_IGNORING_SCALES = ("BITWISE_", "FLOOR_", "RIGHT_SHIFT", "STABLEHLO_")


@operator(*_PLAIN)
def _binary(call: TfliteCall) -> Tensor:
    call.ignore("PotScaleInt16")
    if call.output.is_complex and call.operator == "MUL":
        return _complex_product(call)
    if call.output.is_quantized and call.operator in _IN_INTEGERS:
        left, right = call.centred(0), call.centred(1)
        function, limits = _IN_INTEGERS[call.operator](call, left, right), limits_of(call)
        return call.map(lambda x, y: clamp(function(x, y), *limits), left.tensor, right.tensor)
    if call.operator.startswith(_IGNORING_SCALES):
        return call.as_output(call.map(_PLAIN[call.operator], call.stored(0), call.stored(1)))
    return activated(call, call.map(_PLAIN[call.operator], call[0], call[1]))


@operator("ATAN2")
def _angle(call: TfliteCall) -> Tensor:
    return call.map(angle_of, call.floats(0), call.floats(1))


def _complex_product(call: TfliteCall) -> Tensor:
    if any(call.value(at).record.type != call.output.type for at in (0, 1)):
        raise ValueError("only one of its inputs is complex")
    builder, left, right = call.builder, call[0], call[1]
    real, imaginary = (narrow(builder, left, left.rank - 1, part, ONE) for part in (0, 1))
    turned = builder.compute(
        right.shape, lambda at: select(at[-1] < 1, -right[(*at[:-1], ONE)], right[(*at[:-1], ZERO)])
    )
    return call.map(lambda a, b, c, d: a * c + b * d, real, imaginary, right, turned)


def _sum(call: TfliteCall, left: Value, right: Value) -> Binary:
    """Both sides go to a common, much finer scale first."""
    bits = 15 if call.output.type == "int16" else 20
    first, second, output = (float(one.scale) for one in (left.record, right.record, call.output))
    common = 2 * max(first, second)

    def exact(x: Expression, y: Expression) -> Expression:
        finer = _finer(x, bits, first / common), _finer(y, bits, second / common)
        return times(_PLAIN[call.operator](*finer), common / (2**bits * output))

    slopes = first / output, (-second if call.operator == "SUB" else second) / output
    return shortened(exact, slopes, [left.record.limits, right.record.limits], limits_of(call))


def _finer(x: Expression, bits: int, factor: float) -> Expression:
    return x << bits - 1 if factor == 0.5 and bits else times(x << bits, factor)


def _squared_difference(call: TfliteCall, left: Value, right: Value) -> Binary:
    first, second, output = (float(one.scale) for one in (left.record, right.record, call.output))
    common, bits = 2 * max(first, second), 0 if call.output.type == "int16" else 7
    return lambda x, y: times(
        _PLAIN[call.operator](_finer(x, bits, first / common), _finer(y, bits, second / common)),
        common * common / (4**bits * output),
    )


def _product(call: TfliteCall, left: Value, right: Value) -> Binary:
    if left.record.type == "int16" != call.output.type:  # The operator fixes these scales.
        return lambda x, y: fixed_point.shift_right(
            minimum(fixed_point.product(x, y, 16), 32767), 8
        )
    factor = float(left.record.scale) * float(right.record.scale) / float(call.output.scale)
    return lambda x, y: times(x * y, factor)


def _quotient(call: TfliteCall, left: Value, right: Value) -> Binary:
    first, second, output = (float(one.scale) for one in (left.record, right.record, call.output))
    factor = Multiplier.of(first / (second * output))

    def divide(x: Expression, y: Expression) -> Expression:
        x = select(y < 0, -x, x)
        inverse, shift = fixed_point.reciprocal(maximum(absolute(y), 1), 31)
        spare = select(
            x.equals(0), 31, fixed_point.leading_zeros(maximum(select(x < 0, -2 * x - 1, 2 * x), 1))
        )
        rough = fixed_point.product(x << spare, inverse)
        # Past 31, a shift gives 0, as the real quotient would.
        count = shift + spare - factor.shift
        high = fixed_point.product(rough, factor.significand)
        return select(count > 31, 0, fixed_point.shift_right(high, clamp(count, 0, 31)))

    return divide


def _parametric_relu(call: TfliteCall, left: Value, right: Value) -> Binary:
    scale, slope, output = (float(one.scale) for one in (left.record, right.record, call.output))
    return lambda x, y: select(
        x >= 0, times(x, scale / output), times(x * y, scale * slope / output)
    )


_IN_INTEGERS: dict[str, Callable[[TfliteCall, Value, Value], Binary]] = {
    "ADD": _sum,
    "SUB": _sum,
    "MUL": _product,
    "DIV": _quotient,
    "SQUARED_DIFFERENCE": _squared_difference,
    "PRELU": _parametric_relu,
}


@operator("MAXIMUM", "MINIMUM")
def _extreme(call: TfliteCall) -> Tensor:
    return call.map(
        maximum if call.operator == "MAXIMUM" else minimum, call.moved(0), call.moved(1)
    )


_COMPARISONS: dict[str, Binary] = {
    "EQUAL": Expression.equals,
    "NOT_EQUAL": lambda x, y: ~x.equals(y),
    "LESS": python.lt,
    "LESS_EQUAL": python.le,
    "GREATER": python.gt,
    "GREATER_EQUAL": python.ge,
}


@operator(*_COMPARISONS)
def _compare(call: TfliteCall) -> Tensor:
    def side(position: int) -> Tensor:
        tensor, record = call.value(position)
        if not record.is_quantized:
            return tensor
        if record.type == "int16":  # Steps of 1/256, as for bytes, would be far too coarse.
            return call.map(lambda x: cast(x, FLOAT32) * float(record.scale), tensor)
        return call.map(lambda x: times(x << 8, float(record.scale)), tensor)

    return call.map(_COMPARISONS[call.operator], side(0), side(1))


@operator("SELECT", "SELECT_V2")
def _select(call: TfliteCall) -> Tensor:
    condition, chosen = call[0], call.moved(1)
    if call.operator == "SELECT" and condition.rank == 1:  # It then chooses whole rows.
        sizes = [condition.size, *[ONE] * (chosen.rank - 1)]
        condition = reshape(call.builder, condition, sizes)
    return call.map(select, condition, chosen, call.moved(2))


@operator("ADD_N")
def _sum_of_many(call: TfliteCall) -> Tensor:
    def total(tensors: list[Tensor]) -> Tensor:
        return functools.reduce(lambda one, other: call.map(python.add, one, other), tensors)

    if not call.output.is_quantized:
        return total([call[at] for at in range(call.count)])
    values = [call.centred(at) for at in range(call.count)]
    if len({(one.record.scale, one.record.zero_point) for one in values}) > 1:
        raise ValueError("its inputs have different scales")
    return summed_as_tflite(call, total([one.tensor for one in values]))


def summed_as_tflite(call: TfliteCall, sums: Tensor) -> Tensor:
    """ADD_N and CUMSUM count the zero point once too often, and their users' results have that."""
    record = call.centred(0).record
    factor = 2 * float(record.scale) / (2**20 * float(call.output.scale))
    fine = call.map(lambda x: cast(x, INT64) - record.zero_point << 19, sums)
    return call.map(lambda x: scaled_sum(x, *Multiplier.of(factor), call.output.limits), fine)
