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
from bevel.compiler.ir.expression import ZERO, Expression, Index, Reduction, constant
from bevel.compiler.ir.graph import Tensor, axes_for
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.row_programs import Program, Store
from bevel.support.types import INDEX, Array, DataType

_LARGEST_UNROLLED = 8  # The butterfly of a larger prime is a loop.
_LARGEST_PRIME = 509  # Past this, Bluestein's algorithm is faster.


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
# Turns an input of a butterfly, given its number there and its frequency.
Twiddle = Callable[[Complex, Index, Expression], Complex]


def roots_of_unity(powers: Array, order: int) -> Array:
    """Clockwise. Quarter turns are exact, so that what should be real is."""
    turns = powers % order / order
    waves = np.exp(-2j * np.pi * turns)
    return np.asarray(np.where(turns * 4 % 1 == 0, np.round(waves), waves))


def stored(program: Program, x: Signal, length: Index) -> Planes:
    planes = Planes.private(program.builder, x(ZERO).real.dtype, length)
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
        self._program, self._dtype = program, dtype
        self._twiddles = {
            one: Planes.table(program.builder, dtype, roots_of_unity(one.powers, length))
            for one in passes_for(_radices(length))
        }

    def __call__(self, x: Signal) -> Signal:
        program, dtype = self._program, self._dtype
        for one in self._twiddles:
            twiddled = functools.partial(self._twiddled, one)
            if one.radix > _LARGEST_UNROLLED:
                x = _PrimePass(program, one, dtype).write(x, twiddled)
            else:
                x = one.write(program, x, dtype, functools.partial(_butterfly, twiddled))
        return x

    def _twiddled(self, one: Pass, value: Complex, number: Index, frequency: Expression) -> Complex:
        return value if one.span == 1 else value * self._twiddles[one](number - 1, frequency)


def _butterfly(twiddled: Twiddle, inputs: list[Complex], frequency: Expression) -> list[Complex]:
    others = [twiddled(inputs[at], at, frequency) for at in range(1, len(inputs))]
    return unrolled([inputs[0], *others])


class _PrimePass:
    """As `_of_odd_length`, with a reduction for each sum.

    Inputs and outputs go in Rader's order, that of the powers of a generator. The root for two of
    them then lies at the sum of their places, in a table no longer than the radix.
    """

    def __init__(self, program: Program, one: Pass, dtype: DataType) -> None:
        self._program, self._pass, self._half = program, one, one.radix // 2
        builder, powers = program.builder, _powers_of_generator(one.radix)
        self._numbers = builder.constant(powers[: self._half].astype(np.int32))
        self._roots = Planes.table(builder, dtype, roots_of_unity(powers, one.radix))
        self._pairs, self._result = (
            Planes.private(builder, dtype, math.prod(one)) for _ in range(2)
        )
        (self._term,) = axes_for([self._half], "term")

    def write(self, x: Signal, twiddled: Twiddle) -> Planes:
        program, one, is_real = self._program, self._pass, x(ZERO).imag.is_constant
        extents = one.span, self._half, one.transforms
        program.sweep(extents, functools.partial(self._pair, x, twiddled))
        program.sweep(extents[::2], functools.partial(self._first, x))
        program.sweep(extents, functools.partial(self._others, is_real))
        return self._result

    def _mirrored(self, place: Expression) -> tuple[Expression, Expression]:
        number = cast(self._numbers[place], INDEX)
        return number, self._pass.radix - number

    def _pair(
        self,
        x: Signal,
        twiddled: Twiddle,
        frequency: Expression,
        place: Expression,
        which: Expression,
    ) -> list[Store]:
        source = functools.partial(self._pass.source, frequency, which)
        early, late = (twiddled(x(source(at)), at, frequency) for at in self._mirrored(place))
        sums = self._pairs.put(source(1 + place), early + late)
        return sums + self._pairs.put(source(1 + self._half + place), early - late)

    def _first(self, x: Signal, frequency: Expression, which: Expression) -> list[Store]:
        source = functools.partial(self._pass.source, frequency, which)
        total = (first := x(source(0))) + self._pairs(source(1 + self._term)).map(self._sum)
        target = self._pass.target(frequency, which, 0)
        return self._pairs.put(source(0), first) + self._result.put(target, total)

    def _others(
        self, is_real: bool, frequency: Expression, place: Expression, which: Expression
    ) -> list[Store]:
        source = functools.partial(self._pass.source, frequency, which)

        def total(first: int, weight: Expression) -> Complex:
            terms = self._pairs(source(first + self._term))
            imag = constant(0, weight.dtype) if is_real else self._sum(terms.imag * weight)
            return Complex(self._sum(terms.real * weight), imag)

        root = self._roots(place + self._term)
        even = self._pairs(source(0)) + total(1, root.real)
        odd = total(1 + self._half, root.imag).times_minus_i()
        early, late = (self._pass.target(frequency, which, at) for at in self._mirrored(place))
        return self._result.put(early, even - odd) + self._result.put(late, even + odd)

    def _sum(self, term: Expression) -> Expression:
        return reduce(Reduction.SUM, term, [self._term])


def _powers_of_generator(prime: int) -> Array:
    """All the numbers from 1 up to a prime, as the powers of one of them."""
    cycles = ([pow(base, at, prime) for at in range(prime - 1)] for base in range(2, prime))
    return np.array(next(cycle for cycle in cycles if len(set(cycle)) == prime - 1))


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
