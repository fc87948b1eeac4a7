"""Stockham's mixed-radix FFT, as the sweeps of a row program.

Each pass joins `radix` transforms into a longer one, from one buffer to another. So the result
comes out in order, with no reversal of digits.
"""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bevel.compiler.ir.arithmetic import cast, multiply_add, reduce, select
from bevel.compiler.ir.expression import Expression, Index, Reduction, variable
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.row_programs import Program, Store
from bevel.support.types import Array, DataType

_LARGEST_UNROLLED = 8  # The butterfly of a larger prime is a loop.
_LARGEST_PRIME = 127  # Past this, Bluestein's algorithm is faster.


@dataclass(frozen=True)
class Complex:
    real: Expression
    imag: Expression

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            multiply_add(self.real, other.real, -(self.imag * other.imag)),
            multiply_add(self.real, other.imag, self.imag * other.real),
        )

    def map(self, function: Callable[[Expression], Expression]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def cast(self, dtype: DataType) -> Complex:
        return self.map(lambda part: cast(part, dtype))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def swapped(self) -> Complex:
        """Between two of these, a transform is its inverse."""
        return Complex(self.imag, self.real)

    def times_minus_i(self) -> Complex:
        return Complex(self.imag, -self.real)

    def part(self, which: Expression) -> Expression:
        return select(which < 1, self.real, self.imag)


@dataclass(frozen=True)
class Planes:
    """Complex numbers, with each part in a tensor of its own."""

    real: Tensor
    imag: Tensor

    @classmethod
    def private(cls, builder: Builder, dtype: DataType, *shape: Index) -> Planes:
        return cls(builder.tensor(dtype, shape), builder.tensor(dtype, shape))

    @classmethod
    def table(cls, builder: Builder, dtype: DataType, values: Array) -> Planes:
        parts = (np.ascontiguousarray(one, dtype.numpy) for one in (values.real, values.imag))
        return cls(*map(builder.constant, parts))

    def __call__(self, *at: Index) -> Complex:
        return Complex(self.real[at], self.imag[at])

    def put(self, position: Index, value: Complex) -> list[Store]:
        return [(self.real[position], value.real), (self.imag[position], value.imag)]


Signal = Callable[[Expression], Complex]  # The element at each position.


def roots_of_unity(powers: Array, order: int) -> Array:
    """Clockwise. Quarter turns are exact, so that what should be real is."""
    turns = powers % order / order
    waves = np.exp(-2j * np.pi * turns)
    return np.asarray(np.where(turns * 4 % 1 == 0, np.round(waves), waves))


def stored(program: Program, x: Signal, length: Index) -> Planes:
    planes = Planes.private(program.builder, x(variable("s0", length)).real.dtype, length)
    program.sweep([length], lambda at: planes.put(at, x(at)))
    return planes


class Pass(NamedTuple):
    """It makes several `transforms`, each from `radix` shorter ones of length `span`."""

    radix: int
    span: int
    transforms: int

    @property
    def powers(self) -> Array:
        """Of the root whose order is the whole length: the twiddles of all but the first input."""
        return np.outer(np.arange(1, self.radix), np.arange(self.span)) * self.transforms

    def source(self, frequency: Expression, which: Expression, number: Index) -> Expression:
        return (frequency * self.radix + number) * self.transforms + which

    def target(self, frequency: Expression, which: Expression, number: Index) -> Expression:
        return (frequency + self.span * number) * self.transforms + which

    def write(
        self,
        program: Program,
        x: Signal,
        dtype: DataType,
        butterfly: Callable[[list[Complex], Expression], Sequence[Complex]],
    ) -> Planes:
        """`butterfly` takes its inputs before any twiddle, and their frequency."""
        result = Planes.private(program.builder, dtype, math.prod(self))

        def stores(frequency: Expression, which: Expression) -> Iterator[Store]:
            inputs = [x(self.source(frequency, which, number)) for number in range(self.radix)]
            for number, value in enumerate(butterfly(inputs, frequency)):
                yield from result.put(self.target(frequency, which, number), value)

        program.sweep([self.span, self.transforms], stores)
        return result


def passes_for(radices: Sequence[int]) -> list[Pass]:
    return [
        Pass(radix, math.prod(radices[:at]), math.prod(radices[at + 1 :]))
        for at, radix in enumerate(radices)
    ]


def small_factors(length: int) -> list[int]:
    """The primes that a pass can take, from the least."""
    factors = []
    for factor in range(2, _LARGEST_PRIME + 1):
        while length % factor == 0:
            factors.append(factor)
            length //= factor
    return factors


def is_smooth(length: int) -> bool:
    return math.prod(small_factors(length)) == length


def _radices(length: int) -> list[int]:
    """The largest prime goes first, where it needs no twiddles. An 8 goes last, so that the
    other passes have whole vectors of transforms."""
    factors = small_factors(length)
    twos = factors.count(2)
    last = min(twos, 3)
    fours, spare = divmod(twos - last, 2)
    even = [4] * fours if not spare else [8, *[4] * (fours - 1)] if fours else [2]
    return [*reversed(factors[twos:]), *even, *[2**last] * (last > 0)]


class Transform:
    """Of one smooth length, in floats. All its uses share their tables."""

    def __init__(self, program: Program, length: int, dtype: DataType) -> None:
        self._program, self._length, self._dtype = program, length, dtype
        self._twiddles = {
            one: self._roots(one.powers, length) for one in passes_for(_radices(length))
        }

    def __call__(self, x: Signal) -> Signal:
        for one in self._twiddles:
            if one.radix > _LARGEST_UNROLLED:
                x = self._pass_of_loops(one, x)
            else:
                x = one.write(
                    self._program, x, self._dtype, functools.partial(self._butterfly, one)
                )
        return x

    def _roots(self, powers: Array, order: int) -> Planes:
        return Planes.table(self._program.builder, self._dtype, roots_of_unity(powers, order))

    def _twiddled(self, one: Pass, value: Complex, number: Index, frequency: Expression) -> Complex:
        return value if one.span == 1 else value * self._twiddles[one](number - 1, frequency)

    def _butterfly(self, one: Pass, inputs: list[Complex], frequency: Expression) -> list[Complex]:
        others = [self._twiddled(one, inputs[at], at, frequency) for at in range(1, one.radix)]
        return unrolled([inputs[0], *others])

    def _pass_of_loops(self, one: Pass, x: Signal) -> Planes:
        """As `_of_odd_length`, with a sweep for the pairs and a reduction for each sum."""
        program, radix, half = self._program, one.radix, one.radix // 2
        pairs, result = (Planes.private(program.builder, self._dtype, self._length) for _ in "12")
        roots, term = self._roots(np.arange(radix), radix), variable("term", half) + 1

        def pair(frequency: Expression, step: Expression, which: Expression) -> list[Store]:
            numbers = step + 1, radix - 1 - step
            places = [one.source(frequency, which, number) for number in numbers]
            early, late = (
                self._twiddled(one, x(place), number, frequency)
                for place, number in zip(places, numbers, strict=True)
            )
            return pairs.put(places[0], early + late) + pairs.put(places[1], early - late)

        def total(terms: Complex) -> Complex:
            return terms.map(lambda part: reduce(Reduction.SUM, part, [term - 1]))

        def mean(frequency: Expression, which: Expression) -> list[Store]:
            first = x(place := one.source(frequency, which, 0))
            value = first + total(pairs(one.source(frequency, which, term)))
            return pairs.put(place, first) + result.put(one.target(frequency, which, 0), value)

        def wave(frequency: Expression, step: Expression, which: Expression) -> list[Store]:
            root = roots(term * (step + 1) % radix)
            first, sums, gaps = (
                pairs(one.source(frequency, which, at)) for at in (0, term, radix - term)
            )
            even = first + total(sums.map(lambda part: part * root.real))
            odd = total(gaps.map(lambda part: part * root.imag)).times_minus_i()
            early, late = (one.target(frequency, which, at) for at in (step + 1, radix - 1 - step))
            return result.put(early, even - odd) + result.put(late, even + odd)

        program.sweep([one.span, half, one.transforms], pair)
        program.sweep([one.span, one.transforms], mean)
        program.sweep([one.span, half, one.transforms], wave)
        return result


def unrolled(x: Sequence[Complex]) -> list[Complex]:
    """The transform of a few numbers."""
    if len(x) % 2:
        return _of_odd_length(x)
    even = unrolled(x[::2])
    odd = [_turned(value, at / len(x)) for at, value in enumerate(unrolled(x[1::2]))]
    return [*map(Complex.__add__, even, odd), *map(Complex.__sub__, even, odd)]


def _turned(value: Complex, turns: float) -> Complex:
    """Clockwise, by eighths."""
    if turns >= 1 / 4:
        return _turned(value.times_minus_i(), turns - 1 / 4)
    if not turns:
        return value
    return (value + value.times_minus_i()).map(lambda part: part * math.sqrt(0.5))


def _of_odd_length(x: Sequence[Complex]) -> list[Complex]:
    """Inputs that mirror each other share a cosine and a sine, and so do such outputs."""
    length, numbers = len(x), range(1, len(x) // 2 + 1)
    sums, gaps = [x[at] + x[-at] for at in numbers], [x[at] - x[-at] for at in numbers]
    result = [sum(sums, x[0])] * length
    for frequency in numbers:
        roots = [cmath.rect(1, math.tau * at * frequency / length) for at in numbers]
        even = _weighted(sums, [root.real for root in roots], x[0])
        odd = _weighted(gaps, [root.imag for root in roots], None).times_minus_i()
        result[frequency], result[-frequency] = even + odd, even - odd
    return result


def _weighted(terms: Sequence[Complex], weights: Sequence[float], total: Complex | None) -> Complex:
    for term, weight in zip(terms, weights, strict=True):
        if total is None:
            total = Complex(term.real * weight, term.imag * weight)
        else:
            real = multiply_add(term.real, weight, total.real)
            total = Complex(real, multiply_add(term.imag, weight, total.imag))
    assert total is not None
    return total
