"""Inverse and hyperbolic functions, in forms that keep their digits near 0 and do not overflow."""

from __future__ import annotations

import math

from bevel.compiler.ir.arithmetic import absolute, apply, cast, select
from bevel.compiler.ir.elementary import polynomial, with_sign_of
from bevel.compiler.ir.expression import Expression, Opcode, constant
from bevel.compiler.ops.elementwise import cosine, exp, log, sine, square_root
from bevel.support.types import FLOAT32

_LARGE = 2.0**27  # From here on, 1 is lost beside the square.


def exp_minus_one(x: Expression) -> Expression:
    return select(x.equals(0), x, apply(Opcode.EXP_MINUS_ONE, x))


def log_of_one_plus(x: Expression) -> Expression:
    """The ratio undoes the rounding of the sum."""
    total = 1 + x
    return select(total.equals(1) | x.equals(math.inf), x, log(total) * (x / (total - 1)))


def tangent(x: Expression) -> Expression:
    return sine(x) / cosine(x)


def arc_tangent(x: Expression) -> Expression:
    """Turned back by a quarter or an eighth, the angle is within a sixteenth of a turn."""
    size = absolute(x)
    is_steep, is_sloped = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    rest = select(is_steep, -1 / size, select(is_sloped, (size - 1) / (size + 1), size))
    terms = 9 if x.dtype is FLOAT32 else 20
    angle = rest * polynomial(rest * rest, [(-1) ** at / (2 * at + 1) for at in range(terms)])
    angle = select(is_steep, angle + math.pi / 2, select(is_sloped, angle + math.pi / 4, angle))
    return with_sign_of(x, angle)


def angle_of(y: Expression, x: Expression) -> Expression:
    """As C's `atan2`, with its signed zeros and infinities."""
    rise, run = absolute(y), absolute(x)
    acute = arc_tangent(select(rise.equals(run), cast(rise > 0, y.dtype), rise / run))
    is_left = with_sign_of(x, constant(1, x.dtype)) < 0
    return with_sign_of(y, select(is_left, math.pi - acute, acute))


def arc_sine(x: Expression) -> Expression:
    return arc_tangent(x / square_root((1 - x) * (1 + x)))


def arc_cosine(x: Expression) -> Expression:
    return arc_tangent(square_root((1 - x) / (1 + x))) * 2


def hyperbolic_sine(x: Expression) -> Expression:
    size = absolute(x)
    grown, root = exp_minus_one(size), exp(size * 0.5)
    return with_sign_of(
        x, select(size < 20, (grown + grown / (grown + 1)) * 0.5, root * 0.5 * root)
    )


def hyperbolic_cosine(x: Expression) -> Expression:
    size = absolute(x)
    grown, root = exp(size), exp(size * 0.5)
    return select(size < 20, (grown + 1 / grown) * 0.5, root * 0.5 * root)


def area_sine(x: Expression) -> Expression:
    size = absolute(x)
    excess = size + size * size / (1 + square_root(1 + size * size))
    return with_sign_of(x, select(size > _LARGE, log(size) + math.log(2), log_of_one_plus(excess)))


def area_cosine(x: Expression) -> Expression:
    above = x - 1
    near = log_of_one_plus(above + square_root(above * (x + 1)))
    return select(x < 1, math.nan, select(x > _LARGE, log(x) + math.log(2), near))


def area_tangent(x: Expression) -> Expression:
    size = absolute(x)
    return with_sign_of(x, log_of_one_plus(2 * size / (1 - size)) * 0.5)
