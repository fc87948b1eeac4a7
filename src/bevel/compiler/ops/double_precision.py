"""Functions of float64 elements, which have no wider type to be worked out in."""

from __future__ import annotations

import math

from bevel.compiler.ir.arithmetic import (
    absolute,
    apply,
    cast,
    maximum,
    minimum,
    multiply_add,
    reinterpret,
    select,
)
from bevel.compiler.ir.double_double import exact_sum, halves
from bevel.compiler.ir.elementary import polynomial, with_sign_of
from bevel.compiler.ir.expression import Expression, Opcode, constant
from bevel.support.types import FLOAT64, INT64

_FRACTION_BITS = 52
_PIECE_BITS = 26  # So that a piece times either half of a float64 is exact.
_PIECES_USED = 8  # No float64 is within 2**-62 of a quarter turn, so these leave 53 good bits.
_LONGEST_SKIP = 32
_REST_OF_HALF_PI = math.cos(math.pi / 2)  # What `math.pi / 2` falls short by.
_SERIES_LIMIT = 0.5  # Below it erf comes from its series, and above it from its complement.
_STEP = 0.5  # Of the trapezoid rule, whose error is exp(-(pi / step)**2).


def _pieces_of_two_over_pi(count: int) -> list[int]:
    """Its binary fraction, by Machin's formula."""
    one = 1 << _PIECE_BITS * (count + 2)

    def arc_cotangent(x: int) -> int:
        powers = range(1, int(one.bit_length() / math.log2(x)), 2)
        return sum((-1) ** (power // 2) * (one // (power * x**power)) for power in powers)

    whole = (one << _PIECE_BITS * count) // (8 * arc_cotangent(5) - 2 * arc_cotangent(239))
    return [(whole >> _PIECE_BITS * at) % 2**_PIECE_BITS for at in reversed(range(count))]


_TWO_OVER_PI = _pieces_of_two_over_pi(_PIECES_USED + 2 * _LONGEST_SKIP - 1)


def _nearest(x: Expression) -> Expression:
    return apply(Opcode.ROUND_EVEN, x)


def _without_whole_turns(size: Expression) -> tuple[Expression, list[Expression]]:
    """Skips the pieces of 2/pi that would only give whole turns, and scales `size` to match."""
    pieces, skip = [constant(piece, FLOAT64) for piece in _TWO_OVER_PI], _LONGEST_SKIP
    while skip:
        stays_multiple_of_four = size >= 2.0 ** (_FRACTION_BITS + 2 + _PIECE_BITS * skip)
        size = select(stays_multiple_of_four, size * 2.0 ** (-_PIECE_BITS * skip), size)
        pairs = zip(pieces[skip:], pieces, strict=False)
        pieces, skip = [select(stays_multiple_of_four, *pair) for pair in pairs], skip // 2
    return size, [piece * 2.0 ** (-_PIECE_BITS * at) for at, piece in enumerate(pieces, 1)]


def _in_quarter_turns(size: Expression) -> tuple[Expression, Expression]:
    """A count of quarter turns, and the angle that is left, as by Payne and Hanek."""
    scaled, pieces = _without_whole_turns(size)
    count = high = low = constant(0, FLOAT64)
    for part in (half * piece for piece in pieces for half in halves(scaled)):
        high, lost = exact_sum(high, part - _nearest(part * 0.25) * 4)
        count += _nearest(high)
        high, low = exact_sum(high - _nearest(high), low + lost)
    angle = multiply_add(high, math.pi / 2, high * _REST_OF_HALF_PI + low * (math.pi / 2))
    is_small = size < 0.75
    return select(is_small, 0, count), select(is_small, size, angle)


def _turned_sine(size: Expression, quarter_turns: int) -> Expression:
    count, angle = _in_quarter_turns(size)
    return _sine_past(count + quarter_turns, angle)


def _sine_past(quadrant: Expression, angle: Expression) -> Expression:
    """Of an angle of at most an eighth of a turn, from a whole number of quarter turns on."""
    quadrant -= apply(Opcode.FLOOR, quadrant * 0.25) * 4
    square = angle * angle
    odd, even = (
        polynomial(square, [(-1) ** (at // 2) / math.factorial(at) for at in range(first, 18, 2)])
        for first in (3, 2)
    )
    result = select(
        quadrant.equals(1) | quadrant.equals(3),
        multiply_add(square, even, 1),
        multiply_add(angle * square, odd, angle),
    )
    return select(quadrant < 2, result, -result)


def sine(x: Expression) -> Expression:
    result = _turned_sine(absolute(x), 0)
    return select(x.equals(0), x, select(x < 0, -result, result))


def cosine(x: Expression) -> Expression:
    return _turned_sine(absolute(x), 1)


def cosine_of_turns(turns: Expression) -> Expression:
    """Much shorter than `cosine`, since whole turns come off exactly."""
    count = _nearest(turns * 4)
    return _sine_past(count + 1, (turns * 4 - count) * (math.pi / 2))


def _erf_by_series(x: Expression) -> Expression:
    slope = 2 / math.sqrt(math.pi)
    terms = [slope * (-1) ** at / (math.factorial(at) * (2 * at + 1)) for at in range(13)]
    return x * polynomial(x * x, terms)


def _complement(size: Expression, spread: float, factor: Expression) -> Expression:
    """`factor * erfc(size * sqrt(spread))`, away from 0. `spread` is a power of two.

    It is the trapezoid rule on the integral of `exp(-t**2) / (t**2 + x**2)`, less its pole's share.
    """
    x, square = size * math.sqrt(spread), size * size * spread
    nodes = [(at * _STEP) ** 2 for at in range(12, 0, -1)]
    terms = [math.exp(-node) / (square + node) for node in nodes]
    integral = sum([*terms[1:], 0.5 / square], terms[0]) * x * (2 * _STEP / math.pi)
    pole = select(x < math.pi / _STEP, 2 / apply(Opcode.EXP_MINUS_ONE, x * (math.tau / _STEP)), 0)
    high, low = halves(size)  # exp would magnify the rounding of the square.
    fine, coarse = (apply(Opcode.EXP, one * -spread) for one in (low * (size + high), high * high))
    return factor * integral * fine * coarse - factor * pole


def erf(x: Expression) -> Expression:
    size = minimum(absolute(x), 6)  # From there on it rounds to 1.
    far = with_sign_of(x, 1 - _complement(size, 1, constant(1, FLOAT64)))
    return select(size < _SERIES_LIMIT, _erf_by_series(x), far)


def gelu(x: Expression) -> Expression:
    size = minimum(absolute(x), 40)  # From there on the tail underflows.
    near = x * multiply_add(_erf_by_series(x * math.sqrt(0.5)), 0.5, 0.5)
    far = maximum(x, 0) - _complement(size, 0.5, size * 0.5)
    return select(size < _SERIES_LIMIT * math.sqrt(2), near, far)


def _significand_and_exponent(x: Expression) -> tuple[Expression, Expression]:
    """Both are integers, and the exponent keeps its bias."""
    bits = reinterpret(x, INT64) & INT64.highest
    exponent = maximum(bits >> _FRACTION_BITS, 1)
    return bits - ((exponent - 1) << _FRACTION_BITS), exponent


def _product_modulo(left: Expression, right: Expression, modulus: Expression) -> Expression:
    """The residue near 0. The product wraps, but what a rough quotient leaves of it does not."""

    def reduced(value: Expression, estimate: Expression) -> Expression:
        return value - cast(_nearest(estimate / cast(modulus, FLOAT64)), INT64) * modulus

    rough = reduced(left * right, cast(left, FLOAT64) * cast(right, FLOAT64))
    return reduced(rough, cast(rough, FLOAT64))


def remainder(x: Expression, divisor: Expression) -> Expression:
    """C's fmod, exactly. The power of two between the exponents is reduced by squaring."""
    (digits, exponent), (modulus, scale) = map(_significand_and_exponent, (x, divisor))
    modulus, gap, power = maximum(modulus, 1), maximum(exponent - scale, 0), constant(1, INT64)
    for bit in reversed(range(11)):
        power = _product_modulo(power, power, modulus) * (1 + ((gap >> bit) & 1))
    rest = _product_modulo(power, digits, modulus)
    fraction = cast(select(rest < 0, rest + modulus, rest), FLOAT64) * 2.0**-_FRACTION_BITS
    result = with_sign_of(x, fraction * reinterpret(scale << _FRACTION_BITS, FLOAT64))
    is_defined = (absolute(x) < math.inf) & (absolute(divisor) > 0)
    return select(absolute(x) < absolute(divisor), x, select(is_defined, result, math.nan))
