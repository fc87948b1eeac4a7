"""The kernel that lists positions: it filters, then sorts, and then suppresses.

Where only the first few are wanted, the candidates are sorted and cut back whenever they are twice
too many. The last one that stays is then a threshold, which few later elements pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.nest import Nest, Plan, coordinates
from bevel.compiler.backends.common.row_shares import RowShares
from bevel.compiler.backends.common.selection.bitmasks import group_size, tested_groups
from bevel.compiler.backends.common.selection.candidates import Candidates
from bevel.compiler.backends.common.selection.thresholds import Threshold
from bevel.compiler.ir import index, loops
from bevel.compiler.ir.arithmetic import cast, minimum
from bevel.compiler.ir.expression import (
    FALSE,
    TRUE,
    ZERO,
    Expression,
    variable,
    walk,
)
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import bind, substitute
from bevel.compiler.ops.ordered_keys import sort_key
from bevel.support.types import INT64, DataType

_CYCLES_FOR_A_CANDIDATE = 30


@dataclass(frozen=True)
class SelectionNest(Nest):
    """See `graph.Selection`. The last three axes are its slot, its position and its rival."""

    guard: Expression
    excludes: Expression
    is_descending: bool
    is_counted: bool


def build_selection(nest: SelectionNest, context: Context) -> Plan:
    emitter, rows = Emitter(context.target, nest.output), nest.axes[:-3]
    shares = RowShares(points_in(rows), _needs_workspace(nest, context))
    memory = _Memory(emitter, shares)
    for row in shares.loop(emitter):
        _Row(emitter, memory, nest, coordinates(row, rows)).write()
    slot, position, _ = nest.axes[-3:]
    work = position.extent + slot.extent * _CYCLES_FOR_A_CANDIDATE
    return shares.plan(emitter, "select", "in order", work, memory.size)


def _needs_workspace(nest: SelectionNest, context: Context) -> bool:
    """Scratch memory is planned before a run, and for every thread even where there is one row."""
    is_planned = all(context.is_planned(axis.extent) for axis in nest.axes[-3:])
    return not context.target.is_bare_metal and (not is_planned or len(nest.axes) == 3)


class _Memory:
    """Hands out a task's arrays: from scratch memory, or from a workspace that the tasks share."""

    def __init__(self, emitter: Emitter, shares: RowShares) -> None:
        self._emitter, self._shares, self.size = emitter, shares, ZERO

    def allocate(self, dtype: DataType, count: Expression) -> Buffer:
        start, size = self.size, index.ceiling_divide(count * dtype.size, INT64.size) * INT64.size
        self.size += size
        if not self._shares.has_workspace:
            return self._emitter.view(loops.SCRATCH, dtype, start)
        place = start * self._shares.tasks + loops.FIRST_TASK * size
        return self._emitter.view(loops.WORKSPACE, dtype, place)


class _Row:
    def __init__(
        self,
        emitter: Emitter,
        memory: _Memory,
        nest: SelectionNest,
        point: dict[Expression, Expression],
    ) -> None:
        self._emitter, self._memory, self._nest = emitter, memory, nest
        self._slot, self._position, self._rival = nest.axes[-3:]
        for coordinate in point.values():
            emitter.let(coordinate, "at")
        self._offset, self._value, self._guard, self._excludes = (
            bind(root, point) for root in (nest.offset, nest.value, nest.guard, nest.excludes)
        )
        self._most, self._listed = self._slot.extent, emitter.counter("listed")

    def write(self) -> None:
        for _ in self._emitter.when((self._most > 0) & (self._position.extent > 0)):
            if self._excludes is FALSE:
                for position in self._in_order(self._most):
                    self._list(position)
            else:
                self._list_survivors()
        if self._nest.is_counted:
            self._store(self._most, self._listed)

    def _in_order(self, wanted: Expression) -> Iterator[Expression]:
        """Loops over the positions that pass the guard, for as long as the list has room."""
        emitter, has_room = self._emitter, self._listed < self._most
        if self._position not in self._value.variables:
            for position in self._passing():
                yield from (position for _ in emitter.when(has_room))
            return
        candidates, entry = self._sorted(wanted), emitter.counter("entry")
        for _ in emitter.loop_while((entry < candidates.length) & has_room):
            yield emitter.let(candidates.position(entry), "position")
            emitter.assign(entry, entry + 1)

    def _passing(self) -> Iterator[Expression]:
        emitter, axis = self._emitter, self._position
        if self._guard is TRUE:
            yield from emitter.loop("point", axis.extent)
            return
        for group in tested_groups(emitter, self._guard, axis, axis.extent):
            yield from group.passing(emitter)

    def _sorted(self, wanted: Expression) -> Candidates:
        """At least the first `wanted`."""
        extent, key = self._position.extent, sort_key(self._value, self._nest.is_descending)
        capacity = minimum(2 * wanted + group_size(self._emitter.target) - 1, extent)
        types = key.dtype, self._nest.output.dtype
        candidates = Candidates(self._emitter, self._memory.allocate, capacity, *types)
        if capacity is extent:
            for position in self._passing():
                candidates.append(self._at(key, position), position)
            candidates.sort()
        else:
            self._keep_first(candidates, key, wanted)
        return candidates

    def _keep_first(self, candidates: Candidates, key: Expression, wanted: Expression) -> None:
        emitter, axis, target = self._emitter, self._position, self._emitter.target
        threshold = Threshold(emitter, self._value, axis, self._nest.is_descending)
        if self._guard is TRUE and target.isa.has_vectors and not target.is_bare_metal:
            threshold.estimate(wanted, candidates, self._memory.allocate)
        for group in tested_groups(emitter, self._guard & threshold.test, axis, axis.extent):
            for position in group.passing(emitter):
                candidates.append(self._at(key, position), position)
            for _ in emitter.when((candidates.length >= 2 * wanted) | group.is_last):
                candidates.sort()
                for _ in emitter.when(~group.is_last):
                    emitter.assign(candidates.length, wanted)
                    threshold.move_to(candidates.position(wanted - 1))

    def _list_survivors(self) -> None:
        """What the test needs of each listed position is kept in columns, to be read in vectors."""
        emitter, listed, earlier = self._emitter, self._listed, variable("e0", self._most)
        features = self._features_of(self._rival)
        columns = {one: self._memory.allocate(one.dtype, self._most) for one in features}
        test = substitute(self._excludes, {one: columns[one].read(earlier) for one in features})
        for position in self._in_order(self._position.extent):
            for feature in self._features_of(self._position):
                emitter.let(self._at(feature, position), "own")
            survives = emitter.mutable(TRUE, "survives")
            for group in tested_groups(emitter, self._at(test, position), earlier, listed):
                for _ in emitter.when(~group.bits.equals(0)):
                    emitter.assign(survives, FALSE)
                    emitter.add(loops.Break())
            for _ in emitter.when(survives):
                for feature, column in columns.items():
                    emitter.store(column, listed, bind(feature, {self._rival: position}))
                self._list(position)

    def _features_of(self, axis: Expression) -> list[Expression]:
        """The largest parts of the test of a pair that depend on only this one of the two."""
        pair = {self._position, self._rival}
        parts = walk([self._excludes], lambda node: pair <= node.variables)
        return [part for part in parts if part.variables & pair == {axis}]

    def _list(self, position: Expression) -> None:
        self._store(self._listed, position)
        self._emitter.assign(self._listed, self._listed + 1)

    def _store(self, slot: Expression, number: Expression) -> None:
        output = self._nest.output
        offset = bind(self._offset, {self._slot: slot})
        self._emitter.store(output, offset, cast(number, output.dtype))

    def _at(self, root: Expression, position: Expression) -> Expression:
        return bind(root, {self._position: position})
