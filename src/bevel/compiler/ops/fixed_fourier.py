"""Real transforms of int16 and int32, rounded at each step as TFLite Micro's KISS FFT does.

Each pass divides by its radix, so both directions divide by the length. Sums wrap.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from bevel.compiler.ir.arithmetic import cast
from bevel.compiler.ir.expression import Expression, Operand, coerce, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import movement, stockham
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.row_programs import Program, Store
from bevel.compiler.ops.stockham import Complex, Pass, Planes
from bevel.errors import UnsupportedError
from bevel.support.machine import require_memory
from bevel.support.types import INT16, INT32, INT64, Array, DataType


def transform(builder: Builder, x: Tensor) -> Tensor:
    """From samples to half their spectrum, with the parts of each bin side by side."""
    program, half = Program(builder, x.shape[:-1]), int(x.shape[-1]) // 2
    passes, result = _Passes(program, half, x.dtype, -1), Planes.private(builder, x.dtype, half + 1)
    packed = passes(_pairs(program, x))

    def ends() -> list[Store]:
        first, zero = _divided(packed(0), 2), constant(0, x.dtype)
        lowest, highest = first.real + first.imag, first.real - first.imag
        return result.put(0, Complex(lowest, zero)) + result.put(half, Complex(highest, zero))

    def pair(step: Expression) -> list[Store]:
        even, odd = (one.cast(INT32) for one in passes.parts(packed, step))
        both = even + odd, (even - odd).conjugate()
        early, late = (one.map(lambda part: part >> 1).cast(x.dtype) for one in both)
        return result.put(step + 1, early) + result.put(half - 1 - step, late)

    program.sweep([], ends)
    program.sweep([half // 2], pair)
    return _side_by_side(program, result)


def inverse(builder: Builder, x: Tensor) -> Tensor:
    program, half = Program(builder, x.shape[:-1]), int(x.shape[-1]) // 2 - 1
    passes, packed = _Passes(program, half, x.dtype, 1), Planes.private(builder, x.dtype, half)
    bins = _pairs(program, x)

    def pair(step: Expression) -> list[Store]:
        even, odd = passes.parts(bins, step)
        late = (even - odd).conjugate()
        return packed.put(step + 1, even + odd) + packed.put(half - 1 - step, late)

    lowest, highest = bins.real[0], bins.real[half]
    program.sweep(
        [], lambda: packed.put(0, _divided(Complex(lowest + highest, lowest - highest), 2))
    )
    program.sweep([half // 2], pair)
    return _side_by_side(program, passes(packed))


def _pairs(program: Program, x: Tensor) -> Planes:
    def pair(at: Expression) -> Complex:
        return Complex(x[(*program.row, 2 * at)], x[(*program.row, 2 * at + 1)])

    return stockham.stored(program, pair, int(x.shape[-1]) // 2)


def _side_by_side(program: Program, x: Planes) -> Tensor:
    pairs = program.result([x.real.size, 2], lambda at, part: x(at).part(part))
    return movement.reshape(program.builder, pairs, [*pairs.shape[:-2], 2 * x.real.size])


def _radices(length: int) -> list[int]:
    """Their order decides the roundings."""
    factors = stockham.small_factors(length)
    if length < 2 or math.prod(factors) != length or factors[-1] > 5:
        raise UnsupportedError(
            f"in integers, half its length has to be a product of 2, 3 and 5, and {length} is not"
        )
    fours, twos = divmod(factors.count(2), 2)
    return [*(one for one in reversed(factors) if one > 2), *[2] * twos, *[4] * fours]


class _Passes:
    def __init__(self, program: Program, length: int, dtype: DataType, sign: int) -> None:
        """`sign` is that of the angles."""
        self._program, self._dtype, self._sign = program, dtype, sign
        self._passes = stockham.passes_for(_radices(length))
        require_memory(128 * length, "making a table of twiddles")
        self._roots = self._quantized(sign * 2 * np.pi * np.arange(length) / length)
        turns = np.arange(1, length // 2 + 1) / length + 0.5
        self._joining = Planes.table(program.builder, dtype, self._quantized(sign * np.pi * turns))

    def _quantized(self, angles: Array) -> Array:
        """NumPy's own cosine differs between CPUs in the last place, which would move a tie."""
        real, imag = (
            np.floor(0.5 + int(self._dtype.highest) * np.array(list(map(wave, angles))))
            for wave in (math.cos, math.sin)
        )
        return np.asarray(real + 1j * imag)

    def parts(self, x: Planes, step: Expression) -> tuple[Complex, Complex]:
        """The even and the turned odd part of a bin and its mirror image."""
        early = _divided(x(step + 1), 2)
        late = _divided(x(len(self._roots) - 1 - step).conjugate(), 2)
        return early + late, _product(early - late, self._joining(step))

    def __call__(self, x: Planes) -> Planes:
        for one in self._passes:
            twiddles = Planes.table(self._program.builder, self._dtype, self._roots[one.powers])
            butterfly = functools.partial(self._butterfly, one, twiddles)
            x = one.write(self._program, x, self._dtype, butterfly)
        return x

    def _butterfly(
        self, one: Pass, twiddles: Planes, inputs: list[Complex], frequency: Expression
    ) -> Sequence[Complex]:
        first, *others = (_divided(value, one.radix) for value in inputs)
        x = [first, *(_product(value, twiddles(at, frequency)) for at, value in enumerate(others))]
        roots = self._roots[:: len(self._roots) // one.radix]
        if one.radix % 2:
            return _of_three(x, int(roots[1].imag)) if one.radix == 3 else _of_five(x, roots)
        spectrum = stockham.unrolled(x)  # It only adds.
        return spectrum if self._sign < 0 else [spectrum[0], *spectrum[:0:-1]]


def _of_three(x: Sequence[Complex], sine: int) -> list[Complex]:
    total = x[1] + x[2]
    even, odd = x[0] - total.map(lambda part: part >> 1), _scaled(x[1] - x[2], sine).times_minus_i()
    return [x[0] + total, even - odd, even + odd]


def _of_five(x: Sequence[Complex], roots: Array) -> list[Complex]:
    sums, gaps = (x[1] + x[4], x[2] + x[3]), (x[1] - x[4], x[2] - x[3])
    (near, far), (low, high) = (map(int, part[1:3]) for part in (roots.real, roots.imag))
    first = x[0] + _scaled(sums[0], near) + _scaled(sums[1], far)
    second = x[0] + _scaled(sums[0], far) + _scaled(sums[1], near)
    outer = (_scaled(gaps[0], low) + _scaled(gaps[1], high)).times_minus_i()
    inner = (_scaled(gaps[0], high) - _scaled(gaps[1], low)).times_minus_i()
    return [x[0] + sums[0] + sums[1], first - outer, second - inner, second + inner, first + outer]


def _exact(left: Expression, right: Operand) -> Expression:
    wide = INT32 if left.dtype is INT16 else INT64
    return cast(left, wide) * cast(coerce(right, left.dtype), wide)


def _rounded(exact: Expression, dtype: DataType) -> Expression:
    bits = 8 * dtype.size - 1
    return cast(exact + 2 ** (bits - 1) >> bits, dtype)


def _scaled(x: Complex, factor: int) -> Complex:
    return x.map(lambda part: _rounded(_exact(part, factor), part.dtype))


def _divided(x: Complex, divisor: int) -> Complex:
    return _scaled(x, int(x.real.dtype.highest) // divisor)


def _product(left: Complex, right: Complex) -> Complex:
    real = _exact(left.real, right.real) - _exact(left.imag, right.imag)
    imag = _exact(left.real, right.imag) + _exact(left.imag, right.real)
    return Complex(real, imag).map(lambda part: _rounded(part, left.real.dtype))
