"""The generator for lookups in a table of 256 bytes; see `passes/lookups.py`.

With an instruction that shuffles bytes, a whole register of them passes each row of 16 entries in
turn. Otherwise they go one by one, which is still faster than filling a vector lane by lane.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.nest import Nest, Plan, axis, normalize
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, minimum, reinterpret, spelled
from bevel.compiler.ir.encodings import offset_of
from bevel.compiler.ir.expression import ONE, TRUE, ZERO, Expression, Opcode, constant
from bevel.compiler.ir.loops import Buffer, buffer_of
from bevel.compiler.ir.patterns import LOOKUP_ENTRIES, Lookup, lookup_in
from bevel.compiler.ir.rewrite import bind
from bevel.support.types import INDEX, INT8, INT32, UINT8

_ROW = 16  # The entries that one shuffle picks from.
_HALF = LOOKUP_ENTRIES // 2  # Those that a byte can number without its sign.
_OPERATIONS = 44  # For each vector.
_ELEMENTS_IN_TASK = 4096


@dataclass(frozen=True)
class LookupSchedule:
    kind: ClassVar = "lookup"
    lanes: int


def as_lookup(nest: Nest, context: Context) -> tuple[Nest, Lookup] | None:
    """With the nest normalized, if both sides are contiguous along its last axis."""
    if not lookup_in(nest.value):
        return None
    nest = normalize(nest, context)
    found = lookup_in(nest.value)
    if not (found and nest.axes) or found.argument.guard is not TRUE:
        return None
    offsets = nest.offset, found.argument.offset
    is_contiguous = all(index.stride_along(one, nest.axes[-1]) is ONE for one in offsets)
    return (nest, found) if is_contiguous else None


class LookupGenerator:
    def __init__(self, nest: Nest, lookup: Lookup, context: Context) -> None:
        self._nest, self._lookup, self._context = nest, lookup, context
        self._isa = context.target.isa

    def schedules(self) -> Iterator[LookupSchedule]:
        if self._isa.shuffle_bytes and index.bounds(self._nest.axes[-1].extent)[1] >= _ROW:
            yield LookupSchedule(self._isa.vector_bytes)
        yield LookupSchedule(1)

    def all_schedules(self) -> Iterator[LookupSchedule]:
        return self.schedules()

    def cost(self, schedule: LookupSchedule) -> float:
        return self._context.points(self._nest.axes) * self._cycles_for_each(schedule)

    def _cycles_for_each(self, schedule: LookupSchedule) -> float:
        prices, run = self._context.target.core.prices, self._context.points(self._nest.axes[-1:])
        lanes = min(schedule.lanes, max(run, _ROW))
        return prices.lane if lanes == 1 else _OPERATIONS * prices.operation / lanes

    def build(self, schedule: LookupSchedule) -> Plan:
        nest, emitter = self._nest, Emitter(self._context.target, self._nest.output)
        (*outer, run), rows = nest.axes, self._rows(schedule.lanes)
        parts = index.ceiling_divide(run.extent, _ELEMENTS_IN_TASK)
        extents = [*(one.extent for one in outer), parts]
        for *point, part in emitter.tasks(extents):
            start = part * _ELEMENTS_IN_TASK
            count = minimum(run.extent - start, _ELEMENTS_IN_TASK)
            for position, lanes in _steps(emitter, count, schedule.lanes):
                at = dict(zip(nest.axes, [*point, start + position + lanes.position], strict=True))
                self._write(emitter, at, lanes, rows.output)
        tasks = index.product(extents)
        work = math.ceil(self.cost(schedule) / self._context.typical(tasks))
        kernel = emitter.kernel("lookup", schedule, tasks, work)
        return Plan(kernel, [rows] if schedule.lanes > 1 else [])

    def _rows(self, lanes: int) -> Nest:
        """Each row fills a register. It has what its entries differ by from the row before, and in
        the second half, what that differs by from the first half."""
        table = buffer_of(self._lookup.entry)
        row, lane = axis("row", constant(LOOKUP_ENTRIES // _ROW)), axis("byte", constant(lanes))
        entry = row * _ROW + lane % _ROW
        is_later, is_upper = entry % _HALF >= _ROW, entry >= _HALF
        lower = table.read(entry - _HALF, is_upper)
        lower ^= table.read(entry - _HALF - _ROW, is_upper & is_later)
        value = table.read(entry) ^ table.read(entry - _ROW, is_later) ^ lower
        return self._nest.prepare("rows", [row, lane], cast(value, INT8))

    def _write(
        self, emitter: Emitter, at: dict[Expression, Expression], lanes: Lanes, rows: Buffer
    ) -> None:
        """In the types that are stored, where offsets wrap as they should."""
        (entry, argument, least), output = self._lookup, self._nest.output
        source = buffer_of(argument)
        stored = lanes.vectorize(source.raw.read(bind(argument.offset, at)))
        numbers = cast(stored, UINT8) - offset_of(source.encoding) % LOOKUP_ENTRIES
        if lanes.width == 1:
            found = buffer_of(entry).read(cast(numbers, INDEX))
        else:
            found = self._shuffled(emitter, rows, reinterpret(numbers, INT8))
        result = cast(found, output.raw.dtype)
        result += cast(constant(least + offset_of(output.encoding), INT32), result.dtype)
        lanes.store(emitter, output.raw, bind(self._nest.offset, at), result)

    def _shuffled(self, emitter: Emitter, rows: Buffer, numbers: Expression) -> Expression:
        """A shuffle gives 0 for a negative number, so just the rows up to an entry's own count."""
        numbers = emitter.let(numbers, "numbers")
        lanes, within = Lanes.full(numbers.lanes), numbers & _HALF - 1

        def picked(start: int) -> Expression:
            first = start // _ROW * self._isa.vector_bytes
            row = lanes.vectorize(rows.read(first + lanes.position))
            return spelled(Opcode.SHUFFLE_BYTES, self._isa.shuffle_bytes, row, within)

        lower, upper = picked(0), picked(_HALF)
        for start in range(_ROW, _HALF, _ROW):
            within = emitter.let(within - _ROW)
            lower = emitter.let(lower ^ picked(start))
            upper = emitter.let(upper ^ picked(start + _HALF))
        return reinterpret(lower ^ upper & numbers >> 7, UINT8)


def _steps(emitter: Emitter, count: Expression, widest: int) -> Iterator[tuple[Expression, Lanes]]:
    """Covers `count` elements with ever narrower vectors, and the last few one by one."""
    done = ZERO
    for width in [*(one for one in (64, 32, _ROW) if one <= widest), 1]:
        steps = (count - done) // width
        for step in emitter.loop("step", steps):
            yield done + step * width, Lanes.full(width)
        done = count // width * width
