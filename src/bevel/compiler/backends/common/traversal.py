"""The kernel that follows paths through tables, as the trees of an ensemble are evaluated.

Each step waits for the one before, and which way it goes cannot be predicted. So steps have no
branches, and several paths are interleaved to hide their latency. A task takes a block of rows
through those few trees before it turns to the next, which keeps them in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.nest import Nest, Plan
from bevel.compiler.backends.common.vectors import vector_steps
from bevel.compiler.ir import index, loops
from bevel.compiler.ir.arithmetic import accumulate, cast, clamp, identity, minimum
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import extent_of
from bevel.compiler.ir.rewrite import bind
from bevel.support.types import UINT32

_FEWEST_ROWS, _MOST_ROWS = 8, 512  # In a block.
_BLOCKS = 16  # Between those limits, so that threads have tasks to share.
_CYCLES_IN_A_STEP = 3

Point = Mapping[Expression, Expression]


@dataclass(frozen=True)
class TraversalNest(Nest):
    """See `graph.Traversal`. `path` and `position` are among the axes, unless they are ZERO."""

    path: Expression
    position: Expression
    start: Expression
    step: Expression
    steps: int
    kind: Reduction


def build_traversal(nest: TraversalNest, context: Context) -> Plan:
    return Plan(_TraversalLoops(nest, context).write())


class _TraversalLoops:
    def __init__(self, nest: TraversalNest, context: Context) -> None:
        self._nest, self._emitter = nest, Emitter(context.target, nest.output)
        self._interleaved = context.target.core.loads_in_flight
        axes = [axis for axis in nest.axes if axis not in (nest.path, nest.position)]
        self._groups: list[Expression] = [axis for axis in axes if axis in nest.start.variables]
        self._row = next((axis for axis in axes if axis in nest.step.variables), ZERO)
        # The elements along this axis come from the same paths.
        (self._column,) = [axis for axis in axes if axis not in (*self._groups, self._row)] or [
            ZERO
        ]

    def write(self) -> loops.Kernel:
        nest, emitter, rows = self._nest, self._emitter, extent_of(self._row)
        size = clamp(rows // _BLOCKS, _FEWEST_ROWS, _MOST_ROWS)
        extents = [*(axis.extent for axis in self._groups), index.ceiling_divide(rows, size)]
        for *group, part in emitter.tasks(extents):
            point, first = dict(zip(self._groups, group, strict=True)), part * size
            span = emitter.let(first, "first"), emitter.let(minimum(first + size, rows), "last")
            for here in self._rows(point, *span):
                self._store(here, identity(nest.kind, nest.value.dtype))
            for paths in self._paths():
                for here in self._rows(point, *span):
                    self._add_paths(here, paths)
        work = minimum(size, rows) * extent_of(nest.path) * nest.steps * _CYCLES_IN_A_STEP
        schedule = f"{self._interleaved} paths at a time"
        return emitter.kernel("traverse", schedule, index.product(extents), work + ONE)

    def _rows(self, point: Point, first: Expression, end: Expression) -> Iterator[Point]:
        if self._row is ZERO:
            yield point
        else:
            for row in self._emitter.loop("row", self._row.extent, first, end):
                yield {**point, self._row: row}

    def _paths(self) -> Iterator[list[Point]]:
        path, count = self._nest.path, self._interleaved
        if path is ZERO:
            yield [{}]
            return
        whole, rest = divmod(int(path.extent), count)
        for bundle in self._emitter.loop("bundle", whole):
            yield [{path: bundle * count + number} for number in range(count)]
        if rest:
            yield [{path: constant(whole * count + number)} for number in range(rest)]

    def _add_paths(self, point: Point, paths: Sequence[Point]) -> None:
        nest = self._nest
        points = [{**point, **path} for path in paths]
        total = nest.output.read(nest.offset)
        for one, end in zip(points, self._follow(points), strict=True):
            total = accumulate(nest.kind, total, bind(nest.value, {**one, nest.position: end}))
        self._store(point, total)

    def _follow(self, points: Sequence[Point]) -> list[Expression]:
        """The positions where the paths end."""
        nest, emitter = self._nest, self._emitter
        positions = [emitter.mutable(bind(nest.start, one), "position") for one in points]
        for _ in emitter.loop("level", nest.steps):
            moved = emitter.mutable(constant(0, UINT32), "moved")
            for one, position in zip(points, positions, strict=True):
                following = emitter.let(bind(nest.step, {**one, nest.position: position}), "next")
                emitter.assign(moved, moved | (cast(following, UINT32) ^ cast(position, UINT32)))
                emitter.assign(position, following)
            for _ in emitter.when(moved.equals(0)) if nest.steps > 1 else ():
                emitter.add(loops.Break())
        return positions

    def _store(self, point: Point, value: Expression) -> None:
        nest, emitter, column = self._nest, self._emitter, self._column
        offset, value = bind(nest.offset, point), bind(value, point)
        if column is ZERO:
            emitter.store(nest.output, offset, value)
            return
        width = emitter.target.isa.lanes
        end = index.ceiling_divide(column.extent, width)
        for position, lanes in vector_steps(emitter, column.extent, width, ZERO, end):
            at = {column: position}
            lanes.store(emitter, nest.output, bind(offset, at), lanes.vectorize(bind(value, at)))
