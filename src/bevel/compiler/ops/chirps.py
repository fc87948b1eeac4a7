"""The Fourier transform of any length, even a dynamic one, by Bluestein's chirp convolution.

It takes three transforms of a longer sequence, so it works in float64 to stay as accurate as one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, load, maximum, minimum, multiply_add, select
from bevel.compiler.ir.expression import ONE, ZERO, Expression, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import control, movement
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import cosine, remainder
from bevel.support.types import FLOAT64, INDEX, INT64

_LONGEST = 2**31 - 1  # The square of a position has to fit.


def transform(builder: Builder, x: Tensor, wanted: Expression, *, inverse: bool) -> Tensor:
    """As `fourier.transform`."""
    *outer, length, parts = x.shape
    x = movement.reshape(builder, x, [rows := index.product(outer), length, parts])
    builder.require(length <= _LONGEST, "a transform of {} is past the limit of 2**31 - 1", length)
    size = _power_of_two_from(builder, maximum(2 * length - 1, 2))

    def chirp_turns(position: Expression) -> Expression:
        square, period = cast(position, INT64) * cast(position, INT64), cast(2 * length, INT64)
        turns = cast(remainder(square, period, sign_of_divisor=False), FLOAT64)
        return (turns if inverse else -turns) / cast(period, FLOAT64)

    chirp = builder.compute([length, 2], lambda at: _wave(chirp_turns(at[0]), at[1]))
    roots = builder.compute(
        [size, 2], lambda at: _wave(-cast(at[0], FLOAT64) / cast(size, FLOAT64), at[1])
    )

    def modulated(at: Indices) -> Expression:
        is_inside = at[1] < length
        value = (load(x, (*at[:2], one), is_inside & (one < parts)) for one in (ZERO, ONE))
        factor = [load(chirp, (at[1], one), is_inside) for one in (ZERO, ONE)]
        return _product([cast(one, FLOAT64) for one in value], factor, at[2])

    def kernel(at: Indices) -> Expression:
        distance = minimum(at[1], size - at[1])
        value = load(chirp, (distance, at[2]), distance < length)
        return select(at[2] > 0, -value, value) / cast(size, FLOAT64)

    both = [builder.compute([rows, size, 2], modulated), builder.compute([1, size, 2], kernel)]
    spectra = _radix_two(builder, movement.concatenate(builder, both, 0), roots)
    filtered = builder.compute(
        [rows, size, 2],
        lambda at: _product(_pair(spectra, *at[:2]), _pair(spectra, rows, at[1]), at[2]),
    )
    backwards = _radix_two(builder, filtered, roots)  # Read in reverse, it is the inverse.

    def element(at: Indices) -> Expression:
        value = _pair(backwards, at[0], select(at[1] > 0, size - at[1], ZERO))
        return cast(_product(value, _pair(chirp, at[1]), at[2]), x.dtype)

    return movement.reshape(
        builder, builder.compute([rows, wanted, 2], element), [*outer, wanted, 2]
    )


def _power_of_two_from(builder: Builder, least: Expression) -> Expression:
    bits = cast(least - 1, INT64)
    for shift in 1, 2, 4, 8, 16:
        bits |= bits >> shift
    return builder.dimension(cast(bits + 1, INDEX))


def _wave(turns: Expression, part: Expression) -> Expression:
    """The cosine, or for the imaginary part the sine."""
    return cosine((turns - cast(part, FLOAT64) / 4) * math.tau)


def _pair(x: Tensor, *at: Expression) -> list[Expression]:
    return [x[(*at, part)] for part in (0, 1)]


def _product(
    left: Sequence[Expression], right: Sequence[Expression], part: Expression
) -> Expression:
    """One part of a product of complex numbers."""
    first, second = select(part > 0, right[1], right[0]), select(part > 0, right[0], -right[1])
    return multiply_add(left[0], first, left[1] * second)


def _radix_two(builder: Builder, x: Tensor, roots: Tensor) -> Tensor:
    """Stockham's FFT, in which each round is one map that doubles the length of the transforms."""
    size = cast(x.shape[1], INT64)

    def done(rounds: Expression) -> Expression:
        return constant(1, INT64) << cast(rounds, INT64)

    def doubled(rounds: Expression, carried: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        def butterfly(at: Indices) -> Expression:
            place, span = cast(at[1], INT64), done(rounds)
            source = (place >> 1 & -span) + (place & span - 1)
            turn = (place & 2 * span - 1) * (size >> cast(rounds + 1, INT64))
            odd = _pair(carried[0], at[0], cast(source + (size >> 1), INDEX))
            turned = _product(odd, _pair(roots, cast(turn, INDEX)), at[2])
            return carried[0][at[0], cast(source, INDEX), at[2]] + turned

        return [builder.compute(x.shape, butterfly)], []

    return control.loop(builder, [x], lambda rounds, _: done(rounds) < size, doubled)[0][0]
