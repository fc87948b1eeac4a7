"""Bluestein's algorithm: a transform of any length, as a convolution with a chirp.

That takes three transforms of a longer sequence, so it works in float64 to stay as accurate as one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bevel.compiler.ir.arithmetic import cast, load, maximum, minimum
from bevel.compiler.ir.expression import Expression, Index, constant
from bevel.compiler.ops import stockham
from bevel.compiler.ops.double_precision import cosine_of_turns
from bevel.compiler.ops.dynamic_fourier import PowerOfTwo
from bevel.compiler.ops.elementwise import remainder
from bevel.compiler.ops.row_programs import Program
from bevel.compiler.ops.stockham import Complex, Planes, Signal
from bevel.support.types import FLOAT64, INT64

_LONGEST_TABLE = 2**18  # Past this, the tables are worked out in each run.


class _Convolution(NamedTuple):
    size: Index
    forward: Callable[[Signal], Signal]  # The transform of that size.
    chirp: Signal
    response: Signal  # The spectrum of the chirp's conjugate, over the size.


def transform(program: Program, x: Signal, length: Expression) -> Signal:
    is_short = (length.known or math.inf) <= _LONGEST_TABLE
    size, forward, chirp, response = (
        _from_tables(program, int(length)) if is_short else _at_run_time(program, length)
    )
    padded, zero = Planes.private(program.builder, FLOAT64, size), constant(0, FLOAT64)
    program.sweep([length], lambda at: padded.put(at, x(at) * chirp(at)))
    program.sweep([size - length], lambda at: padded.put(length + at, Complex(zero, zero)))
    spectrum = forward(padded)
    convolved = forward(lambda at: (spectrum(at) * response(at)).swapped())
    return lambda at: convolved(at).swapped() * chirp(at)


def _from_tables(program: Program, length: int) -> _Convolution:
    size = min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5))
    chirp = stockham.roots_of_unity(np.arange(length, dtype=np.int64) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    tables = (
        Planes.table(program.builder, FLOAT64, one) for one in (chirp, np.fft.fft(kernel) / size)
    )
    return _Convolution(size, stockham.Transform(program, size, FLOAT64), *tables)


def _at_run_time(program: Program, length: Expression) -> _Convolution:
    builder = program.builder
    size = PowerOfTwo(builder, maximum(2 * length - 1, 1))

    def wave(at: Expression, part: Expression) -> Expression:
        square, period = cast(at, INT64) * cast(at, INT64), cast(2 * length, INT64)
        turns = cast(remainder(square, period, sign_of_divisor=False), FLOAT64)
        return cosine_of_turns(turns / cast(period, FLOAT64) + cast(part, FLOAT64) / 4)

    def kernel(at: Expression) -> Complex:
        distance = minimum(at, size.length - at)
        real, imag = (load(chirp, (constant(part), distance), distance < length) for part in (0, 1))
        return Complex(real, -imag).map(lambda part: part / cast(size.length, FLOAT64))

    chirp, once = builder.compute([2, length], lambda at: wave(at[1], at[0])), Program(builder, ())
    spectrum = size.transform(once, kernel)
    response = once.result([size.length, 2], lambda at, part: spectrum(at).part(part))
    return _Convolution(
        size.length,
        lambda x: size.transform(program, x),
        lambda at: Complex(chirp[0, at], chirp[1, at]),
        lambda at: Complex(response[at, 0], response[at, 1]),
    )
