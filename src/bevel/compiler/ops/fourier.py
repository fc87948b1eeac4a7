"""The discrete Fourier transform. A complex tensor has a last axis of 2."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from bevel.compiler.ir.arithmetic import (
    cast,
    clamp,
    is_nan,
    maximum,
    minimum,
    multiply_add,
    reduce,
    select,
)
from bevel.compiler.ir.double_double import exact_product
from bevel.compiler.ir.expression import (
    ONE,
    TRUE,
    ZERO,
    Expression,
    Index,
    Operand,
    Reduction,
    coerce,
    constant,
    variable,
)
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import branches, chirps, movement, stockham
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.dynamic_fourier import PowerOfTwo
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.row_programs import Program, Store
from bevel.compiler.ops.stockham import Complex, Planes, Signal
from bevel.support.types import FLOAT64, INT64, Array

_LONGEST_TABLE = 2**24  # A longer transform works out its roots in each run.


def transform(builder: Builder, x: Tensor, wanted: Index, *, inverse: bool) -> Tensor:
    """The first frequencies of `x`, which is (..., length, 1 or 2). It does not scale them."""

    def program(is_power_of_two: bool = False) -> list[Tensor]:
        row = _Row(builder, x, coerce(wanted), inverse=inverse)
        spectrum = row.spectrum(row.samples, is_power_of_two)
        return [row.result(lambda at, part: spectrum(at).part(part))]

    if x.data is not None:
        return builder.constant(_folded(x.data, int(wanted), inverse=inverse))
    if (length := cast(x.shape[-2], INT64)).is_constant:
        return program()[0]
    is_direct = (length & length - 1).equals(0)
    return branches.branch(builder, is_direct, lambda: program(True), program)[0]


def windowed(builder: Builder, x: Tensor, window: Tensor, wanted: Expression) -> Tensor:
    """As `transform`, of each row times a window.

    The side lobes of a level row, as in silence, are smaller than the rounding errors of its sums,
    and might cancel to a 0 that has no phase. So the level is taken out first, and its share comes
    from the window's exact spectrum. No sample grows by that, and a row that crosses 0 has none.

    A real bin needs only one sum to cancel, which a faint one would now and then. So it gets back
    what one product has lost in rounding. That is finer than the sum, and leaves it a sign.
    """
    is_real_input = x.data is None and x.shape[-1] is ONE
    if window.data is None or not (is_real_input and x.shape[-2].is_constant):
        weights = movement.reshape(builder, window, [x.shape[-2], 1])
        tapered = map_elements(builder, Expression.__mul__, x, weights)
        return transform(builder, tapered, wanted, inverse=False)
    row, taper = _Row(builder, x, wanted, inverse=False), window.data.ravel()
    level, weights_at = row.level(), row.weights(taper)

    def rest(at: Expression) -> Complex:
        sample, weight = row.samples(at), weights_at(at)
        imag = (sample.imag - level) * weight.imag if row.is_packed else sample.imag
        return Complex((sample.real - level) * weight.real, imag)

    place = _finest_even_weight(taper)
    sample = row.samples(constant(place // (1 + row.is_packed))).real - level
    spectrum = row.spectrum(rest, lost=row.held(_lost_in_product(sample, float(taper[place]))))
    lobes = Planes.table(builder, row.dtype, np.fft.fft(taper.astype(np.float64))[: int(wanted)])
    return row.result(
        lambda at, part: multiply_add(level, lobes(at).part(part), spectrum(at).part(part))
    )


def _finest_even_weight(taper: Array) -> int:
    """The place of the largest that uses its last bits."""
    even = taper[::2]
    return 2 * int(np.argmax(np.abs(even) * (even.view(f"u{even.itemsize}") % 256 != 0)))


def _lost_in_product(sample: Expression, weight: float) -> Expression:
    _, lost = exact_product(sample, constant(weight, sample.dtype))
    return select(is_nan(lost), 0, lost)


def inverse_of_half(builder: Builder, half: Tensor, length: Expression) -> Tensor:
    """The real signal, with a last axis of 1, that has these first frequencies. It is scaled."""

    def mirrored(at: Indices) -> Expression:
        *row, frequency, part = at
        value = half[(*row, minimum(frequency, length - frequency), part)]
        return select((2 * frequency > length) & (part > 0), -value, value)

    whole = builder.compute([*half.shape[:-2], length, half.shape[-1]], mirrored)
    signal = transform(builder, whole, length, inverse=True)
    return builder.compute(
        [*signal.shape[:-1], 1], lambda at: signal[at] / cast(length, half.dtype)
    )


def _folded(x: Array, wanted: int, *, inverse: bool) -> Array:
    wide = np.ascontiguousarray(x, np.float64)
    signal = (wide if x.shape[-1] == 1 else wide.view(np.complex128))[..., 0]
    spectrum = np.fft.ifft(signal, norm="forward") if inverse else np.fft.fft(signal)
    return np.asarray(np.stack([spectrum.real, spectrum.imag], -1)[..., :wanted, :] + 0, x.dtype)


class _Row:
    """Half the spectrum of an even number of real samples needs a transform of only half the
    length. Such a row is *packed*: its odd samples stand for imaginary parts."""

    def __init__(self, builder: Builder, x: Tensor, wanted: Expression, *, inverse: bool) -> None:
        self._program, self._builder = Program(builder, x.shape[:-2]), builder
        self._x, self._wanted, self._is_inverse = x, wanted, inverse
        length, self._is_real = x.shape[-2], x.shape[-1] is ONE
        has_tables = length.is_constant and int(length) <= _LONGEST_TABLE
        is_half = self._is_real and not inverse and (wanted <= length // 2 + 1) is TRUE
        self.is_packed = has_tables and is_half and length % 2 is ZERO
        self._points = length // (1 + self.is_packed)
        self._is_smooth = has_tables and stockham.is_smooth(int(length))
        self.dtype = x.dtype if self._is_smooth else FLOAT64
        self.samples = self._loaded()

    def _loaded(self) -> Signal:
        program = self._program

        def sample(at: Expression, part: int = 0) -> Expression:
            return cast(self._x[(*program.row, at, part)], self.dtype)

        def pair(at: Expression) -> Complex:
            if self.is_packed:
                return Complex(sample(2 * at), sample(2 * at + 1))
            return Complex(sample(at), sample(at, 1))

        if self.is_packed or not self._is_real:
            return stockham.stored(program, pair, self._points)
        real = program.compute([self._points], sample)
        return lambda at: Complex(real[at], constant(0, self.dtype))

    def weights(self, values: Array) -> Planes:
        """A table of one for each sample, packed as those are."""
        pairs = values.astype(np.float64).view(np.complex128) if self.is_packed else values
        return Planes.table(self._builder, self.dtype, pairs)

    def level(self) -> Expression:
        """Of the numbers from the least real sample to the greatest, the nearest to 0."""
        pair = self.samples(at := variable("sample", self._points))
        parts = [pair.real, pair.imag][: 1 + self.is_packed]

        def peak(terms: list[Expression]) -> Expression:
            return functools.reduce(maximum, [reduce(Reduction.PEAK, one, [at]) for one in terms])

        return self.held(clamp(0, -peak([-one for one in parts]), peak(parts)))

    def held(self, value: Expression) -> Expression:
        """Worked out once for the row, and now, so that the samples' memory is free sooner."""
        return self._program.compute([], lambda: value)[()]

    def spectrum(self, x: Signal, is_power_of_two: bool = False, lost: Operand = 0) -> Signal:
        """`lost` is a part of an even sample that only the real bins get."""
        program, points = self._program, self._points
        source = _swapped(x) if self._is_inverse else x
        if self._is_smooth:
            result = stockham.Transform(program, int(points), self.dtype)(source)
        elif is_power_of_two:
            result = PowerOfTwo(self._builder, points).transform(program, source)
        else:
            result = chirps.transform(program, source, points)
        if self.is_packed:
            return self._unpacked(result, lost)
        result = _swapped(result) if self._is_inverse else result
        return self._with_real_ends(result, lost) if self._is_real else result

    def _with_real_ends(self, spectrum: Signal, lost: Operand) -> Planes:
        """A real signal's first bin is real, and so is the middle one."""
        length = self._points
        kept = stockham.stored(self._program, spectrum, self._wanted)
        middle = select((length % 2).equals(0) & (length // 2 < self._wanted), length // 2, 0)
        stores = [one for at in (0, middle) for one in kept.put(at, _real(kept.real[at] + lost))]
        self._program.sweep([], lambda: stores)
        return kept

    def _unpacked(self, packed: Signal, lost: Operand) -> Planes:
        """The spectra of the even and of the odd samples are its even and its odd part."""
        half = int(self._points)
        result = Planes.private(self._builder, self.dtype, half + 1)
        roots = stockham.roots_of_unity(np.arange(1, half // 2 + 1), 2 * half)
        twiddles = Planes.table(self._builder, self.dtype, roots * -0.5j)

        def ends() -> list[Store]:
            sums = packed(ZERO)
            first, last = _real(sums.real + sums.imag + lost), _real(sums.real - sums.imag + lost)
            return result.put(0, first) + result.put(half, last)

        def pair(step: Expression) -> list[Store]:
            early, late = packed(step + 1), packed(half - 1 - step).conjugate()
            even, odd = (early + late).map(lambda part: part * 0.5), (early - late) * twiddles(step)
            mirrored = (even - odd).conjugate()
            return result.put(step + 1, even + odd) + result.put(half - 1 - step, mirrored)

        self._program.sweep([], ends)
        self._program.sweep([half // 2], pair)
        return result

    def result(self, element: Callable[[Expression, Expression], Expression]) -> Tensor:
        """Adding 0 leaves no -0, whose phase would be half a turn."""
        return self._program.result(
            [self._wanted, 2], lambda at, part: cast(element(at, part), self._x.dtype) + 0
        )


def _swapped(x: Signal) -> Signal:
    return lambda at: x(at).swapped()


def _real(value: Expression) -> Complex:
    """A bin whose imaginary part is exactly 0, or NaN where the bin is not finite."""
    return Complex(value, value - value)
