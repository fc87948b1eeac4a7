"""The value that an element has to beat, if it is to be among the first few of its row."""

from __future__ import annotations

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.selection.candidates import Allocate, Candidates
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import absolute, broadcast, minimum, select
from bevel.compiler.ir.expression import FALSE, TRUE, ZERO, Expression, constant
from bevel.compiler.ir.rewrite import bind
from bevel.compiler.ops.ordered_keys import sort_key

_VECTORS_IN_A_SAMPLE = 256


class Threshold:
    """For `value` along `axis`. It compares values, which is faster than making their keys."""

    def __init__(
        self, emitter: Emitter, value: Expression, axis: Expression, is_descending: bool
    ) -> None:
        self._emitter, self._value, self._axis = emitter, value, axis
        self._is_descending = is_descending
        self._level = emitter.mutable(constant(0, value.dtype), "threshold")
        self._is_set = emitter.mutable(FALSE, "has_threshold")

    @property
    def test(self) -> Expression:
        """A NaN always passes, and the sort then finds its place."""
        value, level = self._value, self._level
        return ~((value <= level if self._is_descending else level <= value) & self._is_set)

    def move_to(self, position: Expression) -> None:
        self._emitter.assign(self._level, bind(self._value, {self._axis: position}))
        self._emitter.assign(self._is_set, TRUE)

    def estimate(self, wanted: Expression, empty: Candidates, allocate: Allocate) -> None:
        """Sets it so that at least `wanted` elements pass, and few more, with no branch on data.

        The best elements of twice so many samples are sorted. A sample is one lane of the end of
        a part of the row, which suits ascending data too.
        """
        emitter, extent, width = self._emitter, self._axis.extent, self._emitter.target.isa.lanes
        parts = index.ceiling_divide(2 * wanted, width)
        for _ in emitter.when(extent >= 2 * parts * width):
            peaks = allocate(self._value.dtype, parts * width)
            length = emitter.let(extent // parts, "length")
            steps = emitter.let(minimum(length // width, _VECTORS_IN_A_SAMPLE), "steps")
            for part in emitter.loop("part", parts):
                start = emitter.let(extent - part * length - steps * width, "start")
                emitter.store(peaks, part * width, self._peaks(start, steps))
            for number in emitter.loop("peak", parts * width):
                empty.append(sort_key(peaks.read(number), self._is_descending), number)
            empty.sort()
            self._move_behind(emitter.let(peaks.read(empty.position(wanted - 1)), "reached"))
            emitter.assign(empty.length, ZERO)

    def _peaks(self, start: Expression, steps: Expression) -> Expression:
        """The best of each lane, over so many vectors. It passes over NaN."""
        emitter, isa, dtype = self._emitter, self._emitter.target.isa, self._value.dtype
        lanes = Lanes.full(isa.lanes, isa.has_shuffles)
        worst = constant(dtype.lowest if self._is_descending else dtype.highest, dtype)
        peaks = emitter.mutable(broadcast(worst, lanes.width), "peaks")
        for step in emitter.loop("step", _VECTORS_IN_A_SAMPLE, 0, steps):
            at = {self._axis: start + step * lanes.width + lanes.position}
            values = emitter.let(lanes.vectorize(bind(self._value, at)))
            emitter.assign(peaks, select(self._is_ahead(values, peaks), values, peaks))
        return peaks

    def _move_behind(self, value: Expression) -> None:
        """At the end of the type's range there is no such place, and then everything passes."""
        step = absolute(value) * 2**-20 + 1e-30 if value.dtype.is_float else 1
        self._emitter.assign(self._level, value - step if self._is_descending else value + step)
        self._emitter.assign(self._is_set, self._is_ahead(value, self._level))

    def _is_ahead(self, value: Expression, other: Expression) -> Expression:
        return value > other if self._is_descending else value < other
