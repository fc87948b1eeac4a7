"""The kernel of a row program.

Vectors run either *across* rows, so that every access to a private tensor is contiguous, or along
one axis of each sweep. The first suits many short rows, and the second a few long ones.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.nest import Axes, Nest, Plan
from bevel.compiler.backends.common.row_programs.sweeps import SweepLoops
from bevel.compiler.backends.common.row_shares import RowShares
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import maximum, minimum
from bevel.compiler.ir.expression import TRUE, ZERO, Expression, Load, Opcode, find
from bevel.compiler.ir.graph import extent_of
from bevel.compiler.ir.loops import ALIGNMENT, FIRST_TASK, SCRATCH, WORKSPACE, Buffer, buffer_of
from bevel.compiler.ir.rewrite import bind, rewrite_loads
from bevel.compiler.ir.row_programs import Sweep

_MOST_SCRATCH_BYTES = 2**21
_FRAMES = 64


@dataclass(frozen=True)
class RowProgramNest(Nest):
    """See `graph.RowProgram`."""

    rows: Axes
    sweeps: tuple[Sweep, ...]
    private: tuple[tuple[Buffer, Expression], ...]  # With their sizes.


def build_row_program(nest: RowProgramNest, context: Context) -> Plan:
    target, ways = context.target, [_ProgramLoops(nest, context, ZERO)]
    room = context.most_scratch_bytes if target.is_bare_metal else target.core.level_2_bytes
    across = (_ProgramLoops(nest, context, row) for row in nest.rows if target.isa.has_vectors)
    ways += [one for one in across if context.typical(one.private_bytes) <= room]
    return min(ways, key=_ProgramLoops.cost).plan()


class _ProgramLoops:
    def __init__(self, nest: RowProgramNest, context: Context, across: Expression) -> None:
        """`across` is the axis of the rows that a vector holds, or ZERO."""
        self._nest, self._context, self._across = nest, context, across
        self._lanes = Lanes.full(1 if across is ZERO else context.target.isa.lanes)
        self._places, self.private_bytes = _placed(nest, self._lanes.width, context)
        self._extents = [
            index.ceiling_divide(row.extent, self._lanes.width if row is across else 1)
            for row in nest.rows
        ]

    def cost(self) -> float:
        """An open signal is likely to have many frames, though its typical size holds few."""
        steps = 1
        for row in self._nest.rows:
            least = _FRAMES if find(Opcode.FLOOR_DIVIDE, row.extent) else 1
            count = max(self._context.typical(row.extent), least)
            steps *= math.ceil(count / self._lanes.width) if row is self._across else count
        return steps * self._cost_of_step

    @functools.cached_property
    def _cost_of_step(self) -> float:
        """Of a row, or of a vector of them."""
        buffers = {buffer: buffer for buffer in self._places}
        sweeps = (self._in_step(one, self._nest.rows, buffers, buffers) for one in self._sweeps())
        return sum(self._context.points([one.counter]) * self._loops(one).cost() for one in sweeps)

    def plan(self) -> Plan:
        """Every thread has scratch memory. Much of it, or an open amount, is in a workspace."""
        size, emitter = self.private_bytes, Emitter(self._context.target, self._nest.output)
        is_scratch = (size <= _MOST_SCRATCH_BYTES) is TRUE
        shares = RowShares(index.product(self._extents), has_workspace=not is_scratch)
        memory, start = (SCRATCH, ZERO) if is_scratch else (WORKSPACE, FIRST_TASK * size)
        buffers = {
            buffer: emitter.view(memory, buffer.dtype, start + place)
            for buffer, place in self._places.items()
        }
        for step in shares.loop(emitter):
            self._write_step(emitter, index.unflatten(step, self._extents), buffers)
        schedule = "along each row" if self._across is ZERO else "across rows"
        return shares.plan(emitter, "program", schedule, math.ceil(self._cost_of_step), size)

    def _write_step(
        self, emitter: Emitter, point: Sequence[Expression], buffers: Mapping[Buffer, Buffer]
    ) -> None:
        for position in point:
            emitter.let(position, "row")
        for sweep in self._sweeps():
            for done in emitter.loop("round", extent_of(sweep.counter)):
                # Nothing changes under these pointers, so the emitter may keep what they load.
                read = {one for value in sweep.values for one in value.sources}
                views = {
                    old: emitter.point(new, new) for old, new in buffers.items() if old in read
                }
                self._loops(self._in_step(sweep, point, buffers, views, done)).write(emitter)

    def _loops(self, sweep: Sweep) -> SweepLoops:
        """Where a vector of rows fits in the second cache, one row about fits in the first."""
        context, is_across = self._context, self._across is not ZERO
        fits = context.typical(self.private_bytes) <= context.target.core.level_1_bytes
        return SweepLoops(sweep, context, is_across, is_cached=fits or not is_across)

    def _sweeps(self) -> Iterator[Sweep]:
        nest = self._nest
        yield from nest.sweeps
        axes = tuple(axis for axis in nest.axes if axis not in nest.rows)
        yield Sweep(axes, (nest.output.read(nest.offset),), (nest.value,))

    def _in_step(
        self,
        sweep: Sweep,
        point: Sequence[Expression],
        written: Mapping[Buffer, Buffer],
        read: Mapping[Buffer, Buffer],
        rounds_done: Expression = ZERO,
    ) -> Sweep:
        lanes = self._lanes
        rows = {row: self._row(row, at) for row, at in zip(self._nest.rows, point, strict=True)}
        rows |= {} if sweep.counter is ZERO else {sweep.counter: rounds_done}

        def placed(root: Expression, buffers: Mapping[Buffer, Buffer]) -> Expression:
            def moved(load: Load) -> Expression:
                if (buffer := buffers.get(buffer_of(load))) is None:
                    return load
                return buffer.read(load.offset * lanes.width + lanes.position, load.guard)

            return bind(rewrite_loads(root, moved), rows)

        targets = tuple(placed(one, written) for one in sweep.targets)
        values = tuple(placed(one, read) for one in sweep.values)
        return sweep._replace(targets=targets, values=values)

    def _row(self, axis: Expression, step: Expression) -> Expression:
        """No vector is partial: the last overlaps the one before, or else repeats the last row."""
        width, lane = self._lanes.width, self._lanes.position
        if axis is not self._across:
            return step
        if index.bounds(axis.extent)[0] >= width:
            return maximum(minimum(step * width, axis.extent - width), 0) + lane
        return minimum(step * width + lane, axis.extent - 1)


def _placed(
    nest: RowProgramNest, lanes: int, context: Context
) -> tuple[dict[Buffer, Expression], Expression]:
    """Where each private buffer starts, and the bytes of all."""
    sizes = {buffer: size * buffer.dtype.size * lanes for buffer, size in nest.private}
    places, end = dict[Buffer, Expression](), ZERO
    for slot in _slots(nest, {buffer: context.typical(size) for buffer, size in sizes.items()}):
        places |= dict.fromkeys(slot, end)
        lines = index.ceiling_divide(
            functools.reduce(maximum, map(sizes.__getitem__, slot)), ALIGNMENT
        )
        # An odd number of cache lines, or equal places in all would compete for one set.
        end += (lines // 2 * 2 + 1) * ALIGNMENT
    return places, end


def _slots(nest: RowProgramNest, sizes: Mapping[Buffer, int]) -> list[list[Buffer]]:
    """Buffers that are not in use at once share memory. Each takes the nearest in size."""
    uses: dict[Buffer, list[int]] = {buffer: [] for buffer in sizes}
    steps = [*((*sweep.targets, *sweep.values) for sweep in nest.sweeps), (nest.value,)]
    for step, roots in enumerate(steps):
        for buffer in uses.keys() & {one for root in roots for one in root.sources}:
            uses[buffer].append(step)
    slots: list[list[Buffer]] = []
    for buffer in sorted(uses, key=lambda one: uses[one][0]):
        free = [slot for slot in slots if uses[slot[-1]][-1] < uses[buffer][0]]
        misfits = [abs(max(sizes[one] for one in slot) - sizes[buffer]) for slot in free]
        if free:
            free[misfits.index(min(misfits))].append(buffer)
        else:
            slots.append([buffer])
    return slots
