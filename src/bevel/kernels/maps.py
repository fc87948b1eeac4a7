"""The generator for everything but contractions: maps, stencils and statistics of rows.

The axes that the reductions depend on are *outer*: they make up the tasks. The others are the
*row*, which is looped over once the reductions are known. Without reductions, all axes are outer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bevel.ir import index
from bevel.ir.arithmetic import minimum
from bevel.ir.elementary import FUNCTIONS
from bevel.ir.expression import ONE, TRUE, ZERO, Expression, Opcode, find, walk
from bevel.ir.graph import points_in
from bevel.ir.patterns import reductions_in
from bevel.ir.rewrite import bind, substitute
from bevel.ir.types import INDEX
from bevel.kernels.emitter import Emitter
from bevel.kernels.generator import Context, Plan
from bevel.kernels.nest import Nest
from bevel.kernels.reduce import Keep, emit_reductions, is_costly, runs_along
from bevel.kernels.vectors import Lanes, split_at_borders, vector_steps

# Rough costs, in cycles.
_OPERATION = 0.5
_FUNCTION = 10
_LATENCY = 4
_PARTIAL_VECTOR = 4
_JOINING_LANES = 12
_TASK = 12
_CYCLES_IN_A_TASK = 2048  # Where a long axis is cut into tasks.
_LARGEST_BLOCK = 8


@dataclass(frozen=True)
class MapSchedule:
    vector_axis: int | None  # Positions in the nest's axes.
    block_axis: int | None = None  # Neighbours along it are reduced together, and share loads.
    block: int = 1


class MapGenerator:
    def __init__(self, nest: Nest, context: Context) -> None:
        self._nest, self._context = nest, context
        self._width = context.target.lanes
        self._reductions = reductions_in(nest.value)
        reduced = frozenset().union(*(node.variables for node in self._reductions))
        self._outer = [axis for axis in nest.axes if axis in reduced or not self._reductions]
        self._row = [axis for axis in nest.axes if axis not in self._outer]

    def schedules(self) -> Iterator[MapSchedule]:
        axes = self._nest.axes
        for position in reversed(range(len(axes))):
            yield MapSchedule(position)
            others = [axis for axis in self._outer if axis is not axes[position]]
            if self._reductions and not self._row and others:
                largest = min(_LARGEST_BLOCK, index.bounds(others[-1].extent)[0])
                for block in range(2, largest + 1):
                    yield MapSchedule(position, axes.index(others[-1]), block)
        yield MapSchedule(None)

    def cost(self, schedule: MapSchedule) -> float:
        nest, context = self._nest, self._context
        vector, blocked = self._axis(schedule.vector_axis), self._axis(schedule.block_axis)
        stores = self._access_cost(nest.offset, TRUE, vector) * 1.5
        total = context.points(nest.axes) * self._cost_of(nest.value, vector, stores)
        for reduction in self._reductions:
            term, *axes = reduction.operands
            results = context.points(self._outer)
            if vector in reduction.variables:
                each = self._cost_of(term, vector, 0, blocked, schedule.block)
                latency = _LATENCY / schedule.block / self._lanes_in_use(vector)
                total += results * context.points(axes) * max(each, latency)
            elif runs_along(reduction, self._width):
                total += results * (
                    context.points(axes) * self._cost_of(term, axes[-1], 0) + _JOINING_LANES
                )
            else:
                total += (
                    results * context.points(axes) * max(self._cost_of(term, ZERO, 0), _LATENCY)
                )
        extent = context.points([blocked])
        overlap = math.ceil(extent / schedule.block) * schedule.block / extent
        tasks = context.points(axis for axis in self._outer if axis is not vector) / schedule.block
        return total * overlap + tasks * _TASK

    def build(self, schedule: MapSchedule) -> Plan:
        vector, blocked = self._axis(schedule.vector_axis), self._axis(schedule.block_axis)
        nest, preparations = self._with_constants_packed(vector)
        cycles = self.cost(schedule) / self._context.points(nest.axes)
        writer = _Writer(nest, Emitter(self._context.target, nest.output), vector, self._row)
        # An outer vector axis is cut into chunks, and without one the innermost axis is.
        cut = (
            vector
            if vector in self._outer
            else self._outer[-1]
            if not self._row and self._outer
            else ZERO
        )
        step = self._width if cut is vector else 1
        whole = [axis for axis in self._outer if axis is not cut]
        per_step = cycles * step * schedule.block * self._context.points(self._row)
        steps = ONE if cut is ZERO else index.ceiling_divide(cut.extent, step)
        chunk = 2 ** max(0, round(math.log2(_CYCLES_IN_A_TASK / per_step)))
        extents = [
            *(index.ceiling_divide(a.extent, schedule.block if a is blocked else 1) for a in whole),
            index.ceiling_divide(steps, chunk),
        ]
        for *point, part in writer.emitter.tasks(extents):
            at = dict(zip(whole, point, strict=True))
            copies = _block_of(at, blocked, schedule.block)
            writer.write(copies, cut, part * chunk, minimum(part * chunk + chunk, steps))
        work = (
            minimum(steps, chunk) * points_in(self._row) * math.ceil(cycles * step * schedule.block)
        )
        kind = "map" if not self._reductions else "rows" if self._row else "reduce"
        kernel = writer.emitter.kernel(kind, schedule, index.product(extents), work)
        return Plan(kernel, preparations)

    def _axis(self, position: int | None) -> Expression:
        return ZERO if position is None else self._nest.axes[position]

    def _lanes_in_use(self, vector: Expression) -> float:
        extent = self._context.points([vector])
        return extent / math.ceil(extent / self._width)

    def _cost_of(
        self,
        value: Expression,
        vector: Expression,
        extra: float,
        blocked: Expression = ZERO,
        block: int = 1,
    ) -> float:
        """Cycles for each element, leaving out the reductions inside."""
        total = extra
        for node in walk([value], lambda node: node.opcode is not Opcode.REDUCE):
            if node.opcode is Opcode.LOAD:
                guard, offset = node.operands
                is_packed = self._can_pack(node, vector)
                access = _OPERATION if is_packed else self._access_cost(offset, guard, vector)
                total += access if blocked in node.variables else access / block
            elif node.operands and node.dtype is not INDEX:
                total += _FUNCTION if node.opcode in FUNCTIONS else _OPERATION
        return total / self._lanes_in_use(vector)

    def _access_cost(self, offset: Expression, guard: Expression, vector: Expression) -> float:
        if vector not in offset.variables:
            return _OPERATION
        extent, lanes = self._context.points([vector]), Lanes.full(self._width)
        first = bind(offset, {vector: lanes.position})
        if index.stride_along(first, lanes.position) is not ONE:
            return 1.5 * self._width
        partial = _PARTIAL_VECTOR * bool(extent % self._width) / math.ceil(extent / self._width)
        return _OPERATION + partial + (vector in guard.variables)

    def _can_pack(self, load: Expression, vector: Expression) -> bool:
        """Whether a constant can be stored to suit the vector, without growing."""
        guard, offset = load.operands
        if load.attribute not in self._nest.constants or guard is not TRUE or offset.sources:
            return False
        size, (low, high) = points_in(load.variables).known, index.bounds(offset)
        is_fixed = size is not None and not find(Opcode.SYMBOL, offset)
        return vector in load.variables and is_fixed and (size or 0) <= high - low + 1

    def _with_constants_packed(self, vector: Expression) -> tuple[Nest, list[Nest]]:
        """Such as the weights of a depthwise convolution, which come with the channel outermost."""
        nest = self._nest
        packed: dict[Expression, Nest] = {}
        for load in find(Opcode.LOAD, nest.value):
            if (
                self._can_pack(load, vector)
                and index.stride_along(load.operands[1], vector) is not ONE
            ):
                others = sorted(load.variables - {vector}, key=lambda axis: axis.attribute.name)
                packed[load] = nest.prepare(f"packed_{len(packed)}", [*others, vector], load)
        reads = {load: one.output.read(one.offset) for load, one in packed.items()}
        return replace(nest, value=substitute(nest.value, reads)), list(packed.values())


def _block_of(
    at: dict[Expression, Expression], blocked: Expression, block: int
) -> list[dict[Expression, Expression]]:
    """The points of a task. A last block that would stick out overlaps the one before it."""
    if blocked is ZERO:
        return [at]
    start = minimum(at[blocked] * block, blocked.extent - block)
    return [{**at, blocked: start + number} for number in range(block)]


@dataclass
class _Writer:
    """Emits one task. Offsets and values come in lists, with one entry for each point of a block."""

    nest: Nest
    emitter: Emitter
    vector: Expression
    row: Sequence[Expression]

    def write(
        self,
        copies: list[dict[Expression, Expression]],
        cut: Expression,
        first: Expression,
        end: Expression,
    ) -> None:
        offsets = [bind(self.nest.offset, at) for at in copies]
        values = [bind(self.nest.value, at) for at in copies]
        if cut is ZERO:
            self._write_row(offsets, self._emit_statistics(offsets, values), self.row, None)
        elif cut is self.vector:
            for inner_offsets, vectors, lanes in self._vectors(offsets, values, first, end):
                emit_reductions(self.emitter, vectors)
                self._write_row(inner_offsets, vectors, self.row, lanes)
        else:
            for counter in self.emitter.loop("i", cut.extent, first, end):
                self._write_row(*_bound(offsets, values, cut, counter), (), None)

    def _vectors(
        self,
        offsets: list[Expression],
        values: list[Expression],
        first: Expression,
        end: Expression,
    ) -> Iterator[tuple[list[Expression], list[Expression], Lanes]]:
        width, extent = self.emitter.target.lanes, self.vector.extent
        for position, lanes in vector_steps(self.emitter, extent, width, first, end):
            inner_offsets, inner_values = _bound(offsets, values, self.vector, position)
            for version in split_at_borders(self.emitter, inner_values, lanes):
                yield inner_offsets, [lanes.vectorise(value) for value in version], lanes

    def _emit_statistics(
        self, offsets: list[Expression], values: list[Expression]
    ) -> list[Expression]:
        """Softmax needs each exponential twice, so the sum leaves them in the output meanwhile."""
        keeps: dict[Expression, Keep] = {}
        (offset,), (value,), output = offsets, values, self.nest.output
        kept = {}
        for reduction in reductions_in(value) if list(self.row) == [self.vector] else ():
            term, axis, *others = reduction.operands
            again = bind(term, {axis: self.vector})
            is_same_row = not others and axis.extent is self.vector.extent and not keeps
            if (
                is_same_row
                and term.dtype is output.dtype
                and is_costly(term)
                and again in walk([value])
            ):
                if runs_along(reduction, self.emitter.target.lanes):
                    kept[again] = output.read(offset)
                    keeps[reduction] = lambda position, lanes, terms: lanes.store(
                        self.emitter, output, bind(offset, {self.vector: position}), terms
                    )
        emit_reductions(self.emitter, values, keeps=keeps)
        return [substitute(value, kept)]

    def _write_row(
        self,
        offsets: list[Expression],
        values: list[Expression],
        axes: Sequence[Expression],
        lanes: Lanes | None,
    ) -> None:
        emitter, scalars = self.emitter, [axis for axis in axes if axis is not self.vector]
        if scalars:
            rest = [axis for axis in axes if axis is not scalars[0]]
            for counter in emitter.loop("i", scalars[0].extent):
                self._write_row(*_bound(offsets, values, scalars[0], counter), rest, lanes)
        elif axes:
            end = index.ceiling_divide(self.vector.extent, emitter.target.lanes)
            for inner_offsets, vectors, inner in self._vectors(offsets, values, ZERO, end):
                self._write_row(inner_offsets, vectors, (), inner)
        else:
            emit_reductions(emitter, [*values])
            for offset, value in zip(offsets, values, strict=True):
                if lanes is None:
                    emitter.store(self.nest.output, offset, value)
                else:
                    lanes.store(emitter, self.nest.output, offset, value)


def _bound(
    offsets: list[Expression], values: list[Expression], axis: Expression, to: Expression
) -> tuple[list[Expression], list[Expression]]:
    return [bind(one, {axis: to}) for one in offsets], [bind(one, {axis: to}) for one in values]
