"""The kernel of a row program. Its private tensors lie in scratch memory.

Vectors run either *across* rows, so that every access to a private tensor is contiguous, or along
one axis of each sweep. The first suits many short rows, and the second a few long ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.nest import Axes, Nest, Plan
from bevel.compiler.backends.common.sweeps import SweepLoops
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import maximum, minimum
from bevel.compiler.ir.expression import ZERO, Expression, Load, constant
from bevel.compiler.ir.graph import Sweep
from bevel.compiler.ir.loops import ALIGNMENT, Buffer, Kernel, buffer_of
from bevel.compiler.ir.rewrite import bind, rewrite_loads


@dataclass(frozen=True)
class RowProgramNest(Nest):
    """See `graph.RowProgram`."""

    rows: Axes
    sweeps: tuple[Sweep, ...]
    private: tuple[tuple[Buffer, int], ...]  # With their sizes.


def build_row_program(nest: RowProgramNest, context: Context) -> Plan:
    target, ways = context.target, [_ProgramLoops(nest, context, ZERO)]
    room = context.most_scratch_bytes if target.is_bare_metal else target.core.level_2_bytes
    across = (_ProgramLoops(nest, context, row) for row in nest.rows if target.isa.has_vectors)
    ways += [one for one in across if one.scratch_bytes <= room]
    return Plan(min(ways, key=_ProgramLoops.cost).write())


class _ProgramLoops:
    def __init__(self, nest: RowProgramNest, context: Context, across: Expression) -> None:
        """`across` is the axis of the rows that a vector holds, or ZERO."""
        self._nest, self._context, self._across = nest, context, across
        self._lanes = Lanes.full(1 if across is ZERO else context.target.isa.lanes)
        self._places, self.scratch_bytes = _placed(nest, self._lanes.width)
        self._extents = [
            index.ceiling_divide(row.extent, self._lanes.width if row is across else 1)
            for row in nest.rows
        ]

    def cost(self) -> float:
        return self._context.typical(index.product(self._extents)) * self._cost_of_task()

    def _cost_of_task(self) -> float:
        buffers = {buffer: buffer for buffer in self._places}
        sweeps = (self._in_task(one, self._nest.rows, buffers) for one in self._sweeps())
        return sum(self._loops(sweep).cost() for sweep in sweeps)

    def write(self) -> Kernel:
        emitter = Emitter(self._context.target, self._nest.output)
        buffers = {
            buffer: emitter.temporary(
                "private", buffer.dtype, 0, constant(place // buffer.dtype.size)
            )
            for buffer, place in self._places.items()
        }
        for point in emitter.tasks(self._extents):
            for sweep in self._sweeps():
                # Nothing changes under these pointers, so the emitter may keep what they load.
                read = {one for value in sweep.values for one in value.sources}
                views = {
                    old: emitter.point(new, new) for old, new in buffers.items() if old in read
                }
                self._loops(self._in_task(sweep, point, buffers, views)).write(emitter)
        schedule = "along each row" if self._across is ZERO else "across rows"
        work = math.ceil(self._cost_of_task())
        tasks = index.product(self._extents)
        return emitter.kernel("program", schedule, tasks, work, self.scratch_bytes)

    def _loops(self, sweep: Sweep) -> SweepLoops:
        is_cached = self.scratch_bytes <= self._context.target.core.level_1_bytes
        return SweepLoops(sweep, self._context, self._across is not ZERO, is_cached)

    def _sweeps(self) -> Iterator[Sweep]:
        nest = self._nest
        yield from nest.sweeps
        axes = tuple(axis for axis in nest.axes if axis not in nest.rows)
        yield Sweep(axes, (nest.output.read(nest.offset),), (nest.value,))

    def _in_task(
        self,
        sweep: Sweep,
        point: Sequence[Expression],
        written: Mapping[Buffer, Buffer],
        read: Mapping[Buffer, Buffer] | None = None,
    ) -> Sweep:
        lanes = self._lanes
        rows = {row: self._row(row, at) for row, at in zip(self._nest.rows, point, strict=True)}

        def placed(root: Expression, buffers: Mapping[Buffer, Buffer]) -> Expression:
            def moved(load: Load) -> Expression:
                if (buffer := buffers.get(buffer_of(load))) is None:
                    return load
                return buffer.read(load.offset * lanes.width + lanes.position, load.guard)

            return bind(rewrite_loads(root, moved), rows)

        targets = tuple(placed(one, written) for one in sweep.targets)
        return Sweep(
            sweep.axes, targets, tuple(placed(one, read or written) for one in sweep.values)
        )

    def _row(self, axis: Expression, task: Expression) -> Expression:
        """No vector is partial: the last overlaps the one before, or else repeats the last row."""
        width, lane = self._lanes.width, self._lanes.position
        if axis is not self._across:
            return task
        if index.bounds(axis.extent)[0] >= width:
            return maximum(minimum(task * width, axis.extent - width), 0) + lane
        return minimum(task * width + lane, axis.extent - 1)


def _placed(nest: RowProgramNest, lanes: int) -> tuple[dict[Buffer, int], int]:
    """Where each private buffer starts, and the bytes of all. Those not in use at once share."""
    uses: dict[Buffer, list[int]] = {buffer: [] for buffer, _ in nest.private}
    steps = [*((*sweep.targets, *sweep.values) for sweep in nest.sweeps), (nest.value,)]
    for step, roots in enumerate(steps):
        for buffer in uses.keys() & {one for root in roots for one in root.sources}:
            uses[buffer].append(step)
    slots: list[list[Buffer]] = []
    for buffer in sorted(uses, key=lambda one: uses[one][0]):
        free = next((slot for slot in slots if uses[slot[-1]][-1] < uses[buffer][0]), None)
        if free is None:
            slots.append(free := [])
        free.append(buffer)
    sizes, places, end = dict(nest.private), dict[Buffer, int](), 0
    for slot in slots:
        places |= dict.fromkeys(slot, end)
        largest = max(sizes[buffer] * buffer.dtype.size * lanes for buffer in slot)
        # An odd number of cache lines, or equal places in all would compete for one set.
        end += (math.ceil(largest / ALIGNMENT) | 1) * ALIGNMENT
    return places, end
