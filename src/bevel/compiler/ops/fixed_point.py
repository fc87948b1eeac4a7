"""Fixed-point arithmetic in int32, rounded at each step exactly as TFLite's integer kernels do.

A number with `n` whole bits has `31 - n` bits of fraction. Without a count, it has none.
With `bits` of 16, it is an int16 that is held in an int32, and has `15 - n`.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from bevel.compiler.ir.arithmetic import absolute, apply, cast, clamp, maximum, minimum, select
from bevel.compiler.ir.expression import Expression, Opcode, Operand, coerce, constant
from bevel.errors import ModelError
from bevel.support.types import INT32, INT64

_ONE = 2**31 - 1  # The nearest that there is.
_ROOT_OF_HALF = 0.5**0.5


class Multiplier(NamedTuple):
    """A real factor, as `significand * 2**(shift - 31)`."""

    significand: int
    shift: int

    @classmethod
    def of(cls, real: float) -> Multiplier:
        if not 0 <= real < math.inf:
            raise ModelError(f"its scales give a factor of {real:g}, which no integer can hold")
        fraction, shift = math.frexp(min(real, _ONE))  # Any larger one saturates just the same.
        significand = math.floor(fraction * 2**31 + 0.5)
        if significand == 2**31:
            significand, shift = 2**30, shift + 1
        return cls(significand, shift) if shift >= -31 else cls(0, 0)


def fixed(real: float, whole_bits: int = 0, bits: int = 32) -> Expression:
    return constant(round(real * 2 ** (bits - 1 - whole_bits)), INT32)


def _one(bits: int) -> int:
    return _ONE >> 32 - bits


def product(left: Expression, right: Operand, bits: int = 32) -> Expression:
    """Its whole bits are the sum of the operands'."""
    right = coerce(right, INT32)
    if bits == 16:
        return left * right + 2**14 >> 15
    if right.known == 2**30:
        return (left >> 1) + (left & 1)
    return apply(Opcode.MULTIPLY_HIGH, left, right)


def shift_right(x: Expression, count: Operand) -> Expression:
    """To the nearest, with halves away from zero."""
    count = coerce(count, x.dtype)
    if count.known == 0:
        return x
    mask = (constant(1, x.dtype) << count) - 1
    return (x >> count) + cast((x & mask) > (mask >> 1) + cast(x < 0, x.dtype), x.dtype)


def shift_product_right(x: Expression, count_less_one: Operand, *, is_signed: bool) -> Expression:
    """A shorter `shift_right` for a `product`. Unless `is_signed`, results below 0 may be off."""
    return ((x + (x >> 31) if is_signed else x) >> count_less_one) + 1 >> 1


def shift_left(x: Expression, count: Operand, bits: int = 32) -> Expression:
    """It saturates."""
    limit = constant(_one(bits), INT32) >> count
    return select(x > limit, _one(bits), select(x < -limit, -_one(bits) - 1, x << count))


def scaled(x: Expression, significand: Operand, shift: Operand) -> Expression:
    """An integer times a `Multiplier`: rounded once for each of its two parts."""
    shift = coerce(shift, INT32)
    if shift.known is not None and shift.known < 0:
        return shift_product_right(product(x, significand), -shift.known - 1, is_signed=True)
    if shift.known != 0:
        x = shift_left(x, maximum(shift, 0))
    return shift_right(product(x, significand), maximum(-shift, 0))


def times(x: Expression, real: float) -> Expression:
    return scaled(x, *Multiplier.of(real))


def scaled_from_64_bits(x: Expression, significand: Expression, shift: Expression) -> Expression:
    """For the sums of 16-bit activations: a 16-bit significand, and one rounding."""
    short = cast(minimum((significand >> 15) + 1 >> 1, 2**15 - 1), INT64)
    return cast((x * short >> cast(14 - shift, INT64)) + 1 >> 1, INT32)


def leading_zeros(x: Expression) -> Expression:
    """Of a positive number."""
    count = constant(31, INT32)
    for bits in 16, 8, 4, 2, 1:
        step = select(x >= 1 << bits, constant(bits, INT32), 0)
        x, count = x >> step, count - step
    return count


def _mean_of(left: Expression, right: Operand) -> Expression:
    total = cast(left, INT64) + cast(coerce(right, INT32), INT64)
    return cast(shift_right(total, 1), INT32)


def exp_of_nonpositive(x: Expression, whole_bits: int, bits: int = 32) -> Expression:
    """A series for the part within a quarter, times a factor for each bit of the rest."""
    by, number = functools.partial(product, bits=bits), functools.partial(fixed, bits=bits)
    quarter = 1 << bits - 3 - whole_bits
    near = (x & quarter - 1) - quarter
    offset = (near << whole_bits) + number(1 / 8)
    square = by(offset, offset)
    higher = shift_right(by(square, square), 2) + by(square, offset)
    series = offset + shift_right(by(higher, number(1 / 3)) + square, 1)
    centre = number(math.exp(-1 / 8))
    result = centre + by(centre, series)
    result = minimum(result, _one(bits)) if bits == 16 else result
    for bit in range(whole_bits + 2):
        is_clear = (near - x & quarter << bit).equals(0)
        result = select(is_clear, result, by(result, number(math.exp(-(2**bit) / 4))))
    return select(x.equals(0), _one(bits), result)


def _two_over_one_plus(x: Expression, bits: int) -> Expression:
    """By Newton's method, with two whole bits."""
    half = _mean_of(x, _one(bits))
    guess = fixed(48 / 17, 2, bits) + product(half, fixed(-32 / 17, 2, bits), bits)
    for _ in range(3):
        error = fixed(1, 2, bits) - product(half, guess, bits)
        guess += shift_left(product(guess, error, bits), 2, bits)
    return guess


def _one_over_one_plus(x: Expression, bits: int = 32) -> Expression:
    return shift_left(_two_over_one_plus(x, bits), 1, bits)


def reciprocal(x: Expression, whole_bits: int) -> tuple[Expression, Expression]:
    """A fraction, and how far to shift it right."""
    spare = leading_zeros(x)
    return _one_over_one_plus(x << spare & _ONE), whole_bits - spare


def sigmoid(x: Expression, whole_bits: int, bits: int = 32) -> Expression:
    above = _one_over_one_plus(exp_of_nonpositive(-absolute(x), whole_bits, bits), bits)
    return select(x.equals(0), fixed(0.5, 0, bits), select(x > 0, above, _one(bits) - above))


def tanh(x: Expression, whole_bits: int, bits: int = 32) -> Expression:
    decay = exp_of_nonpositive(-absolute(x), whole_bits + 1, bits)
    size = shift_left(_two_over_one_plus(decay, bits) - fixed(1, 2, bits), 2, bits)
    return select(x.equals(0), 0, select(x < 0, -size, size))


def inverse_square_root(x: Expression) -> tuple[Expression, Expression]:
    """Of an integer, as the two parts of a `Multiplier`."""
    is_trivial, is_large = x <= 1, x >= 1 << 29
    x = select(is_large, x >> 2, maximum(x, 2))
    pairs = (leading_zeros(x) - 1 >> 1) - 1
    half, guess = shift_right(x << pairs * 2 >> 1, 1), fixed(1, 3)
    for _ in range(5):
        cube = shift_left(product(product(guess, guess), guess), 6)
        guess = shift_left(product(guess, fixed(1.5, 3)) - product(half, cube), 3)
    shift = pairs - 11 - cast(is_large, INT32)
    significand = product(guess, fixed(_ROOT_OF_HALF)) << maximum(shift, 0)
    return select(is_trivial, _ONE, significand), select(is_trivial, 0, minimum(shift, 0))


def log_of_sum(x: Expression) -> Expression:
    """Of a number from 1 on, with 12 whole bits. The result has 5."""
    root, rough = 2**0.25, product(x, fixed(_ROOT_OF_HALF))
    spare, spare_of_rough = leading_zeros(x), leading_zeros(rough) - 1
    # Of two ways to write it as a power of two times a part near 1 / root, the nearer one.
    first = shift_left(product(shift_left(x, spare - 1), fixed(_ROOT_OF_HALF)), 1)
    part = minimum(first, shift_left(x, spare_of_rough))
    power = maximum(
        (12 - spare << 25) + fixed(0.25, 6), (12 - spare_of_rough << 25) - fixed(0.25, 6)
    )
    gap = (part - fixed(1 / root)) * 2
    square = product(gap, gap)
    above = product(gap, part) + product(product(gap, square), fixed(11 / 240 * root))
    factor = fixed(2 / root - root) + gap + product(square, fixed(root / 20))
    below = product(_mean_of(part, fixed(1 / root)), factor) + product(gap, fixed(root / 4))
    ratio = product(shift_right(above, 6), _one_over_one_plus(below))
    return shift_left(product(power, fixed(math.log(2))) + ratio, 1)


def hard_swish(x: Expression, to_output: Multiplier, to_ramp: Multiplier) -> Expression:
    """In 16 bits, of an integer that has been shifted left by 7."""

    def short_product(value: Expression, factor: Multiplier) -> Expression:
        return value * min(factor.significand + 2**15 >> 16, 2**15 - 1) + 2**14 >> 15

    def doubled(value: Expression, count: int) -> Expression:
        return clamp(value << min(count, 15), -(2**15), 2**15 - 1)

    if to_ramp.shift > 0:
        ramp = doubled(short_product(doubled(x, to_ramp.shift - 1), to_ramp), 1)
    else:
        ramp = shift_right(short_product(x, to_ramp), -to_ramp.shift)
    if to_output.shift > 0:
        raise ModelError("its output's scale is more than 128 times finer than its input's")
    return shift_right((ramp + 2**15 >> 1) * short_product(x, to_output) / 2**15, -to_output.shift)
