"""Stockham's FFT in float64, for a power of two that is known only at run time.

A sweep that is repeated does all its passes, between the two halves of one buffer.
"""

from __future__ import annotations

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, minimum
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Measure
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.double_precision import cosine_of_turns
from bevel.compiler.ops.row_programs import Program, Store
from bevel.compiler.ops.stockham import Complex, Planes, Signal, unrolled
from bevel.support.types import FLOAT64, INDEX, INT64

_MOST_BITS = 31


class PowerOfTwo:
    def __init__(self, builder: Builder, least: Expression) -> None:
        """Its length is the first from `least` on."""
        builder.require(
            least <= 2**_MOST_BITS, "a transform of {} is past the limit of 2**31", least
        )
        bits = index.combine((cast(least > 2**bit, INDEX), 1) for bit in range(_MOST_BITS))
        self._bits = _named(builder, bits)
        power = cast(constant(1, INT64) << cast(self._bits, INT64), INDEX)
        self.length = length = _named(builder, minimum(power, 2**_MOST_BITS))
        self._cosines = builder.compute(
            [length], lambda at: cosine_of_turns(cast(at[0], FLOAT64) / cast(length, FLOAT64))
        )

    def transform(self, program: Program, x: Signal) -> Signal:
        """Its passes have a radix of 4, after one of 2 where the bits are odd."""
        length, (fours, twos) = self.length, (self._bits // 2, self._bits % 2)
        both = Planes.private(program.builder, FLOAT64, 2 * length)

        def start(passes: Expression) -> Expression:
            return passes % 2 * length

        def by_two(_: Expression, at: Expression) -> list[Store]:
            first, second = both(at), both(at + length // 2)
            later = length + at + length // 2
            return both.put(length + at, first + second) + both.put(later, first - second)

        def by_four(done: Expression, at: Expression) -> list[Store]:
            """As `stockham.Pass`, with one index for the frequency and the transform."""
            transforms = cast(length, INT64) >> cast(twos + 2 * done + 2, INT64)
            power = cast(cast(at, INT64) & -transforms, INDEX)
            first, step = start(twos + done) + at + 3 * power, cast(transforms, INDEX)
            others = (both(first + one * step) * self._root(one * power) for one in (1, 2, 3))
            target = start(twos + done + 1) + at
            results = enumerate(unrolled([both(first), *others]))
            return [
                store
                for one, value in results
                for store in both.put(target + one * (length // 4), value)
            ]

        program.sweep([length], lambda at: both.put(at, x(at)))
        program.repeat(twos, [length // 2], by_two)
        program.repeat(fours, [length // 4], by_four)
        return lambda at: both(start(twos + fours) + at)

    def _root(self, power: Expression) -> Complex:
        """Within three quarters of a turn."""
        return Complex(self._cosines[power], self._cosines[power + self.length // 4])


def _named(builder: Builder, size: Expression) -> Expression:
    """So that no kernel works it out again."""
    if size.is_constant:
        return size
    if builder.graph.is_planned(size):
        return builder.dimensions.derive(size, builder.dimensions.by_name(size))
    builder.add(Measure(name := builder.symbol(limit=index.bounds(size)[1]), size))
    return name
