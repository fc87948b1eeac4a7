"""The loops of a map, a stencil or a kernel over rows.

The axes that the reductions depend on are *outer*: they make up the tasks. The others are the
*row*, which is looped over once the reductions are known. Without reductions, all axes are outer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.nest import Axes, Nest
from bevel.compiler.backends.common.reduce import emit_reductions, is_costly, runs_along
from bevel.compiler.backends.common.vectors import Lanes, split_at_borders, vector_steps
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import maximum, minimum
from bevel.compiler.ir.expression import ONE, ZERO, Expression, walk
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Kernel
from bevel.compiler.ir.patterns import reductions_in
from bevel.compiler.ir.rewrite import bind, substitute
from bevel.targets import Target

_CYCLES_IN_A_TASK = 2048  # Where a long axis is cut into tasks.


def outer_axes(nest: Nest) -> Axes:
    reductions = reductions_in(nest.value)
    reduced = frozenset().union(*(node.variables for node in reductions))
    return tuple(axis for axis in nest.axes if axis in reduced or not reductions)


class _Block(NamedTuple):
    """The points that are worked out together: one, or a few neighbours."""

    offsets: list[Expression]
    values: list[Expression]

    def at(self, point: Mapping[Expression, Expression]) -> _Block:
        return _Block(*([bind(one, point) for one in side] for side in self))


class MapLoops:
    def __init__(
        self, nest: Nest, target: Target, vector: Expression, blocked: Expression, block: int
    ) -> None:
        """`vector` and `blocked` are axes, or ZERO for none."""
        self._nest, self._emitter, self._width = (
            nest,
            Emitter(target, nest.output),
            target.isa.lanes,
        )
        self._vector, self._blocked, self._block = vector, blocked, block
        self._outer = outer_axes(nest)
        self._row = [axis for axis in nest.axes if axis not in self._outer]

    def write(
        self, schedule: object, cycles_per_element: float, context: Context, has_threads: bool
    ) -> Kernel:
        cut = self._axis_to_cut()
        step = self._width if cut is self._vector is not ZERO else 1
        steps = ONE if cut is ZERO else index.ceiling_divide(cut.extent, step)
        cycles = cycles_per_element * step * self._block
        chunk = 2 ** max(
            0, round(math.log2(_CYCLES_IN_A_TASK / cycles / context.points(self._row)))
        )
        if not has_threads and len(self._outer) > 1:
            chunk = max(context.typical(steps), 1)
        whole = [axis for axis in self._outer if axis is not cut]
        sizes = (self._block if axis is self._blocked else 1 for axis in whole)
        extents = list(map(index.ceiling_divide, (axis.extent for axis in whole), sizes))
        extents.append(index.ceiling_divide(steps, chunk))
        for *point, part in self._emitter.tasks(extents):
            block = self._block_at(dict(zip(whole, point, strict=True)))
            self._write_task(block, cut, part * chunk, minimum(part * chunk + chunk, steps))
        work = minimum(steps, chunk) * points_in(self._row) * math.ceil(cycles)
        kind = "rows" if self._row else "reduce" if reductions_in(self._nest.value) else "map"
        return self._emitter.kernel(kind, schedule, index.product(extents), work)

    def _axis_to_cut(self) -> Expression:
        """The outer axis of which a task takes a chunk. Of the others it takes one point."""
        if self._vector in self._outer:
            return self._vector
        return self._outer[-1] if self._outer and not self._row else ZERO

    def _block_at(self, point: dict[Expression, Expression]) -> _Block:
        """A last block that would stick out overlaps the one before it."""
        points = [point]
        if (blocked := self._blocked) is not ZERO:
            start = minimum(point[blocked] * self._block, blocked.extent - self._block)
            start = maximum(start, 0)  # So that the simplifier knows, and drops tests for padding.
            points = [{**point, blocked: start + number} for number in range(self._block)]
        roots = (self._nest.offset, self._nest.value)
        return _Block(*([bind(root, one) for one in points] for root in roots))

    def _write_task(
        self, block: _Block, cut: Expression, first: Expression, end: Expression
    ) -> None:
        if cut is ZERO:
            self._write_row(self._with_statistics(block), self._row, None)
        elif cut is self._vector:
            for vectors, lanes in self._vectors(block, first, end):
                emit_reductions(self._emitter, vectors.values)
                self._write_row(vectors, self._row, lanes)
        else:
            for counter in self._emitter.loop("point", cut.extent, first, end):
                self._write_row(block.at({cut: counter}), (), None)

    def _vectors(
        self, block: _Block, first: Expression, end: Expression
    ) -> Iterator[tuple[_Block, Lanes]]:
        emitter, axis = self._emitter, self._vector
        for position, lanes in vector_steps(emitter, axis.extent, self._width, first, end):
            offsets, values = block.at({axis: position})
            for version in split_at_borders(emitter, values, lanes):
                yield _Block(offsets, [lanes.vectorize(value) for value in version]), lanes

    def _with_statistics(self, block: _Block) -> _Block:
        """Works out a row's reductions. Terms that the row needs again wait in the output."""
        (offset,), (value,), output = block.offsets, block.values, self._nest.output
        reused = None if output.encoding else next(self._reused_terms(value), None)
        if reused is None:
            emit_reductions(self._emitter, [value])
            return block

        def keep(position: Expression, lanes: Lanes, terms: Expression) -> None:
            lanes.store(self._emitter, output, bind(offset, {self._vector: position}), terms)

        reduction, term = reused
        emit_reductions(self._emitter, [value], {reduction: keep})
        return _Block([offset], [substitute(value, {term: output.read(offset)})])

    def _reused_terms(self, value: Expression) -> Iterator[tuple[Expression, Expression]]:
        """Reductions with a costly term that `value` also has, as softmax has its exponentials."""
        for reduction in reductions_in(value) if self._row == [self._vector] else ():
            term, (axis, *others) = reduction.term, reduction.axes
            if others or axis.extent is not self._vector.extent or term.dtype is not value.dtype:
                continue
            again = bind(term, {axis: self._vector})
            if is_costly(term) and runs_along(reduction, self._width) and again in walk([value]):
                yield reduction, again

    def _write_row(self, block: _Block, axes: Sequence[Expression], lanes: Lanes | None) -> None:
        """Loops over `axes`, with the vector axis innermost, and stores."""
        emitter, scalars = self._emitter, [axis for axis in axes if axis is not self._vector]
        if scalars:
            rest = [axis for axis in axes if axis is not scalars[0]]
            for counter in emitter.loop("point", scalars[0].extent):
                self._write_row(block.at({scalars[0]: counter}), rest, lanes)
        elif axes:
            end = index.ceiling_divide(self._vector.extent, self._width)
            for vectors, inner in self._vectors(block, ZERO, end):
                self._write_row(vectors, (), inner)
        else:
            emit_reductions(emitter, block.values)
            for offset, value in zip(*block, strict=True):
                if lanes is None:
                    emitter.store(self._nest.output, offset, value)
                else:
                    lanes.store(emitter, self._nest.output, offset, value)
