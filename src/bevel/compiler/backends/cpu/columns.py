"""The generator for reductions down the columns of a matrix, such as a GEMV or a global pooling.

A vector that went down its own columns would use little of each cache line and of each page. Here
a task goes along a strip of the rows, a few rows at a time, and keeps its totals in scratch memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.long_sums import compensated_sum
from bevel.compiler.backends.common.maps.costs import MapCosts, Step, is_along
from bevel.compiler.backends.common.maps.loops import outer_axes
from bevel.compiler.backends.common.nest import Nest, Plan
from bevel.compiler.backends.common.reduce import reused_term
from bevel.compiler.backends.common.vectors import Lanes, vector_steps
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import accumulate, broadcast, identity, minimum
from bevel.compiler.ir.expression import (
    TRUE,
    ZERO,
    Expression,
    Load,
    Reduce,
    Reduction,
    constant,
    walk,
)
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import END_TASK, FIRST_TASK, Buffer, Kernel
from bevel.compiler.ir.patterns import LONGEST_PLAIN_SUM, is_long_sum, loads_in, reductions_in
from bevel.compiler.ir.rewrite import bind, substitute
from bevel.support.types import BOOL, INDEX, DataType

_ROWS_AT_ONCE = 4
_STRIPS = (512, 1024, 2048)  # In elements. Longer runs of memory stream faster.


@dataclass(frozen=True)
class ColumnSchedule:
    kind: ClassVar = "columns"
    vector_axis: int  # A position in the nest's axes.
    strip: int  # In elements. A task is half of one.


class ColumnGenerator:
    def __init__(self, nest: Nest, context: Context) -> None:
        self._nest, self._context, self._costs = nest, context, MapCosts(nest, context)
        self._reductions = reductions_in(nest.value)

    def schedules(self) -> Iterator[ColumnSchedule]:
        return (ColumnSchedule(position, self._strip()) for position in self._positions())

    def all_schedules(self) -> Iterator[ColumnSchedule]:
        return (ColumnSchedule(at, strip) for at in self._positions() for strip in _STRIPS)

    def cost(self, schedule: ColumnSchedule) -> float:
        nest, costs, points = self._nest, self._costs, self._context.points
        prices, step = self._context.target.core.prices, Step(nest.axes[schedule.vector_axis])
        outer, columns = points(outer_axes(nest)), min(points([step.vector]), schedule.strip)
        total = points(nest.axes) * (costs.of_value(nest.value, step) + costs.of_store(step))
        visit = 3 * prices.operation / costs.lanes_in_use(step.vector)  # To update one total.
        for reduction in self._reductions:
            terms = points(reduction.axes)
            passes = terms // _ROWS_AT_ONCE + terms % _ROWS_AT_ONCE + 1
            each = max(visit, 2 * prices.latency / columns)
            total += outer * (terms * costs.of_value(reduction.term, step) + passes * each)
        return total + outer / columns * prices.task

    def build(self, schedule: ColumnSchedule) -> Plan:
        cycles = self.cost(schedule) / self._context.points(outer_axes(self._nest))
        return Plan(_ColumnLoops(self._nest, self._context, schedule).write(cycles))

    def _strip(self) -> int:
        """The longest that two threads can share, and that later passes find cached."""
        (first, *later), outer = self._reductions, outer_axes(self._nest)
        longest = float(self._context.points(outer))
        if later or outer != self._nest.axes:
            column = self._context.points(first.axes) * first.dtype.size
            longest = min(longest, self._context.target.core.level_2_bytes / 2 / column)
        return max((one for one in _STRIPS if one <= longest), default=_STRIPS[0])

    def _positions(self) -> Iterator[int]:
        for position, axis in enumerate(self._nest.axes if self._reductions else ()):
            if all(self._runs_down(reduction, axis) for reduction in self._reductions):
                yield position

    def _runs_down(self, reduction: Reduce, vector: Expression) -> bool:
        loads = [one for one in loads_in(reduction.term) if vector in one.variables]
        return (
            len(reduction.axes) == 1
            and reduction.dtype is not BOOL
            and reduction.variables.issubset(self._nest.axes)
            and bool(loads)
            and all(load.guard is TRUE and is_along(load.offset, vector) for load in loads)
        )


class _ColumnLoops:
    def __init__(self, nest: Nest, context: Context, schedule: ColumnSchedule) -> None:
        self._nest, self._schedule, self._vector = nest, schedule, nest.axes[schedule.vector_axis]
        self._emitter = Emitter(context.target, nest.output)
        self._full = Lanes.full(context.target.isa.lanes)
        self._first = self._end = ZERO  # The strip's vectors.
        self._kept_at: Expression | None = None  # Where this reduction's terms go in the output.
        self._scratch_bytes = 0

    def write(self, cycles_per_column: float) -> Kernel:
        nest, vector, half = self._nest, self._vector, self._schedule.strip // 2
        outer = [axis for axis in outer_axes(nest) if axis is not vector]
        row = [axis for axis in nest.axes if axis not in outer_axes(nest)]
        extents = [*(axis.extent for axis in outer), index.ceiling_divide(vector.extent, half)]
        for places in self._strips(extents):
            point = dict(zip(outer, places, strict=True))
            offset, value = bind(nest.offset, point), bind(nest.value, point)
            while reductions := reductions_in(value):
                value = self._without(reductions[0], row, offset, value)
            self._write_results(row, offset, self._hoisted(value, row))
        work = minimum(vector.extent, half) * math.ceil(cycles_per_column)
        tasks = index.product(extents)
        return self._emitter.kernel("columns", self._schedule, tasks, work, self._scratch_bytes)

    def _strips(self, extents: list[Expression]) -> Iterator[list[Expression]]:
        """Loops over the tasks. A thread that has both halves of a strip does them as one."""
        emitter, width = self._emitter, self._full.width
        half = self._schedule.strip // 2 // width  # In vectors.
        vectors = index.ceiling_divide(self._vector.extent, width)
        for *places, part in emitter.tasks(extents):
            task, is_second = index.flatten([*places, part], extents), part % 2 > 0
            for _ in emitter.when(~is_second | task.equals(FIRST_TASK)):
                halves = emitter.let(minimum(2 - part % 2, END_TASK - task), "halves")
                self._first, self._end = part * half, minimum((part + halves) * half, vectors)
                yield places

    def _without(
        self, reduction: Reduce, row: Sequence[Expression], offset: Expression, value: Expression
    ) -> Expression:
        """Works out a reduction. Terms that `value` needs again wait in the output."""
        output = self._nest.output
        can_keep = len(row) == 1 and not output.encoding and output not in value.sources
        again = reused_term(reduction, value, row[0]) if can_keep else None
        self._kept_at = None if again is None else bind(offset, {row[0]: reduction.axes[0]})
        reads = {} if again is None else {again: output.read(offset)}
        return substitute(value, reads | {reduction: self._reduced(reduction)})

    def _write_results(
        self, row: Sequence[Expression], offset: Expression, value: Expression
    ) -> None:
        emitter = self._emitter
        if row:
            for counter in emitter.loop("point", row[0].extent):
                here = {row[0]: counter}
                self._write_results(row[1:], bind(offset, here), bind(value, here))
            return
        for here, lanes, _ in self._vectors():
            values = lanes.vectorize(bind(value, here))
            lanes.store(emitter, self._nest.output, bind(offset, here), values)

    def _reduced(self, reduction: Reduce) -> Expression:
        """Works it out for the strip. Returns the load that stands for it."""
        reduction = Reduce.of(self._hoisted(reduction, reduction.axes))
        totals, rows = self._filled(reduction), points_in(reduction.axes)
        is_sum = reduction.kind is Reduction.SUM and reduction.dtype.is_float
        if not (is_sum and is_long_sum(rows)):
            self._add_rows(reduction, totals, ZERO, rows)
            return self._read(totals)
        emitter, carry = self._emitter, self._filled(reduction)  # See `long_sums`.
        for span in emitter.loop("span", index.ceiling_divide(rows, LONGEST_PLAIN_SUM)):
            first = span * LONGEST_PLAIN_SUM
            for slot in self._slots(when=span > 0):
                parts = compensated_sum(
                    emitter, self._held(carry, slot), emitter.let(self._held(totals, slot))
                )
                for buffer, part in zip((carry, totals), parts, strict=True):
                    emitter.store(buffer, slot, part)
            self._add_rows(reduction, totals, first, minimum(rows - first, LONGEST_PLAIN_SUM))
        return self._read(carry) + self._read(totals)

    def _add_rows(
        self, reduction: Reduce, totals: Buffer, first: Expression, count: Expression
    ) -> None:
        emitter, whole = self._emitter, count // _ROWS_AT_ONCE
        for group in emitter.loop("group", points_in(reduction.axes), 0, whole):
            top = first + group * _ROWS_AT_ONCE
            self._add(reduction, totals, [top + row for row in range(_ROWS_AT_ONCE)])
        for row in emitter.loop("row", _ROWS_AT_ONCE, 0, count % _ROWS_AT_ONCE):
            self._add(reduction, totals, [first + whole * _ROWS_AT_ONCE + row])

    def _add(self, reduction: Reduce, totals: Buffer, rows: list[Expression]) -> None:
        """The rows are joined first, so that only one step waits for the total."""
        join, (along,) = functools.partial(accumulate, reduction.kind), reduction.axes
        for here, lanes, slot in self._vectors():
            terms = [lanes.vectorize(bind(reduction.term, {**here, along: row})) for row in rows]
            if self._kept_at is not None:
                terms = self._emitter.interleave(terms)
                for row, term in zip(rows, terms, strict=True):
                    place = bind(self._kept_at, {**here, along: row})
                    lanes.store(self._emitter, self._nest.output, place, term)
            if reduction.kind is Reduction.PEAK:  # It passes over NaN only in a term.
                terms.insert(0, identity(reduction.kind, reduction.dtype))
            total = join(self._held(totals, slot), functools.reduce(join, terms))
            self._emitter.store(totals, slot, total)

    def _hoisted(self, root: Expression, rows: Sequence[Expression]) -> Expression:
        """Works out once what is the same in all `rows`, such as the inverse of a total."""

        def varies(node: Expression) -> bool:
            return node is root or (not node.variables.isdisjoint(rows) and node.dtype is not INDEX)

        reads = {}
        for part in walk([root], varies) if rows else ():
            is_work = type(part) is not Load and part.dtype.is_float and not varies(part)
            if is_work and self._vector in part.variables:
                reads[part] = self._read(buffer := self._reserved(part.dtype))
                for here, lanes, slot in self._vectors():
                    self._emitter.store(buffer, slot, lanes.vectorize(bind(part, here)))
        return substitute(root, reads)

    def _reserved(self, dtype: DataType) -> Buffer:
        """With an element for each column of the strip."""
        start = -(-self._scratch_bytes // dtype.size)
        self._scratch_bytes = (start + self._schedule.strip) * dtype.size
        return self._emitter.temporary("strip", dtype, 0, constant(start))

    def _filled(self, reduction: Reduce) -> Buffer:
        totals, neutral = self._reserved(reduction.dtype), identity(reduction.kind, reduction.dtype)
        for slot in self._slots():
            self._emitter.store(totals, slot, broadcast(neutral, self._full.width))
        return totals

    def _read(self, buffer: Buffer) -> Expression:
        return buffer.read(self._vector - self._first * self._full.width)

    def _held(self, totals: Buffer, slot: Expression) -> Expression:
        return self._full.vectorize(totals.read(slot + self._full.position))

    def _slots(self, when: Expression = TRUE) -> Iterator[Expression]:
        """Where each of the strip's vectors has its totals."""
        for _ in self._emitter.when(when):
            steps = self._emitter.loop("slot", self._schedule.strip, 0, self._end - self._first)
            yield from (step * self._full.width for step in steps)

    def _vectors(self) -> Iterator[tuple[dict[Expression, Expression], Lanes, Expression]]:
        vector, width = self._vector, self._full.width
        for position, lanes in vector_steps(
            self._emitter, vector.extent, width, self._first, self._end
        ):
            yield {vector: position}, lanes, lanes.at(position, 0) - self._first * width
