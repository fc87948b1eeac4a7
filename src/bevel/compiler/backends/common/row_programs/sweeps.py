"""The loops of one sweep of a row program: several loads and stores at each point.

Accesses that are strided from lane to lane often lie side by side, as the parts of a complex
number do. Those go to memory as whole vectors, with shuffles.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.reduce import emit_reductions
from bevel.compiler.backends.common.shuffles import deinterleaved, interleaved
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import minimum, shuffle
from bevel.compiler.ir.elementary import FUNCTIONS
from bevel.compiler.ir.expression import (
    ONE,
    TRUE,
    ZERO,
    Expression,
    Load,
    Reduce,
    Reduction,
    constant,
    variable,
    walk,
)
from bevel.compiler.ir.graph import Indices, points_in
from bevel.compiler.ir.loops import buffer_of
from bevel.compiler.ir.patterns import loads_in, reductions_in
from bevel.compiler.ir.rewrite import bind, rewrite, unroll
from bevel.compiler.ir.row_programs import Sweep
from bevel.support import limits
from bevel.support.types import INDEX

_MOST_UNROLLED = 160  # Operations.
_MOST_UNROLLED_TERMS = 64
_MOST_ACCUMULATORS = 8
_START = variable("start", limits.TENSOR_BYTES)  # The first point of a step.


class _Schedule(NamedTuple):
    """A step takes `size` points of `axis`: as the lanes of a vector, or else one by one."""

    axis: Expression = ZERO
    size: int = 1
    is_vector: bool = False


class _Tile(NamedTuple):
    """Accesses whose lanes, interleaved, make up the vectors at `starts`."""

    members: Sequence[Load]
    starts: Sequence[Expression]


class SweepLoops:
    def __init__(self, sweep: Sweep, context: Context, has_lanes: bool, is_cached: bool) -> None:
        """With `has_lanes`, the sweep is in terms of a lane already."""
        isa, self._prices = context.target.isa, context.target.core.prices
        self._context, self._has_lanes = context, has_lanes
        self._lanes = Lanes.full(isa.lanes, isa.has_shuffles)
        self._access = self._prices.operation if is_cached else self._prices.level_2_vector
        sweep = sweep._replace(axes=tuple(axis for axis in sweep.axes if axis is not ZERO))
        if len(sweep.targets) == 1 and sweep.axes and sweep.axes[-1].extent.known == 2:
            parts = [{sweep.axes[-1]: at} for at in (ZERO, ONE)]  # As of complex numbers.
            sweep = Sweep(sweep.axes[:-1], _at(sweep.targets, parts), _at(sweep.values, parts))
        self._sweep = sweep if isa.has_vectors else sweep.rewritten(_with_short_sums_unrolled)

    def cost(self) -> float:
        return self._cost(self._cheapest)

    def write(self, emitter: Emitter) -> None:
        schedule = self._cheapest
        others = [axis for axis in self._sweep.axes if axis is not schedule.axis]
        order = others + [schedule.axis] * (schedule.axis is not ZERO)
        targets = self._stepped(self._sweep.targets, schedule)
        values = self._stepped(self._sweep.values, schedule)
        self._write_loops(emitter, Sweep(tuple(order), targets, values))

    @functools.cached_property
    def _cheapest(self) -> _Schedule:
        return min(self._schedules(), key=self._cost)

    def _schedules(self) -> Iterator[_Schedule]:
        """A last step that would stick out overlaps the one before it."""
        yield _Schedule()
        width, axes = self._lanes.width, self._sweep.axes
        if self._has_lanes:
            # Neighbours share a reduction's loop and loads, or else make up tiles.
            reductions = reductions_in(*self._sweep.values)
            operations = _operations_in([*self._sweep.values, *(one.term for one in reductions)])
            most = _MOST_UNROLLED // max(len(operations), 1)
            most = min(most, _MOST_ACCUMULATORS // max(len(reductions), 1))
            sizes = sorted(size for size in {2, width // 2, width} if 1 < size <= most)
            steps = [_Schedule(axis, size) for size in sizes for axis in axes]
        else:
            steps = [_Schedule(axis, width, True) for axis in axes if width > 1]
        yield from (one for one in steps if index.bounds(one.axis.extent)[0] >= one.size)

    def _stepped(self, roots: Sequence[Expression], schedule: _Schedule) -> tuple[Expression, ...]:
        """For all the points of a step."""
        axis, size, is_vector = schedule
        if axis is ZERO:
            return tuple(roots)
        places = [self._lanes.position] if is_vector else map(constant, range(size))
        return _at(roots, [{axis: _START + place} for place in places])

    def _cost(self, schedule: _Schedule) -> float:
        context, sweep = self._context, self._sweep
        each = self._cost_of_step(sweep.values, schedule)
        each += self._cost_of_accesses(self._stepped(sweep.targets, schedule))
        loops: dict[Indices, list[Expression]] = defaultdict(list)
        for reduction in reductions_in(*sweep.values):
            loops[reduction.axes].append(reduction.term)
        for axes, terms in loops.items():
            term = max(self._cost_of_step(terms, schedule), self._prices.latency)
            each += context.points(axes) * term
        extent = context.points([schedule.axis])
        return each * context.points(sweep.axes) / extent * math.ceil(extent / schedule.size)

    def _cost_of_step(self, values: Sequence[Expression], schedule: _Schedule) -> float:
        """Leaving out the reductions inside."""
        prices, loads = self._prices, [one for value in values for one in loads_in(value)]
        arithmetic = sum(
            prices.function if one.opcode in FUNCTIONS else prices.operation
            for one in _operations_in(values)
        )
        accesses = self._cost_of_accesses(self._stepped(list(dict.fromkeys(loads)), schedule))
        return accesses + arithmetic * (1 if schedule.is_vector else schedule.size)

    def _cost_of_accesses(self, accesses: Iterable[Expression]) -> float:
        prices, lane = self._prices, self._lanes.position
        loads = [one for one in dict.fromkeys(accesses) if isinstance(one, Load)]
        tiled = {one: len(tile.members) for tile in self._tiles(loads) for one in tile.members}

        def cost(load: Load) -> float:
            if lane not in load.variables:
                return prices.operation
            if load in tiled:
                return self._access + prices.operation * math.log2(tiled[load])
            is_whole = self._stride(load) in (1, -1) and lane not in load.guard.variables
            return self._access if is_whole else prices.lane * self._lanes.width

        return sum(map(cost, loads))

    def _stride(self, load: Load) -> int | None:
        stride = index.stride_along(load.offset, self._lanes.position)
        return None if stride is None else stride.known

    def _tiles(self, loads: Iterable[Load]) -> Iterator[_Tile]:
        """Neighbours that fill the gap from one lane to the next, or else a whole square."""
        lane, width = self._lanes.position, self._lanes.width
        neighbours: dict[object, dict[int, Load]] = defaultdict(dict)
        for load in loads if self._lanes.has_shuffles else ():
            if load.guard is TRUE and lane in load.variables and self._stride(load) != 1:
                place = index.terms_of(load.offset).get(ONE, 0)
                neighbours[load.source, load.offset - place][place] = load
        for by_place in neighbours.values():
            while by_place:
                load = by_place[first := min(by_place)]
                count = min(stride, width) if (stride := self._stride(load) or 0) > 1 else width
                members = [by_place.pop(first + at, None) for at in range(count)]
                if None not in members:
                    starts = (
                        bind(load.offset, {lane: ZERO}) + at * width
                        if count == stride
                        else bind(load.offset, {lane: constant(at)})
                        for at in range(count)
                    )
                    yield _Tile([one for one in members if one is not None], list(starts))

    def _write_loops(self, emitter: Emitter, sweep: Sweep) -> None:
        if not sweep.axes:
            self._write_step(emitter, sweep)
            return
        axis, *inner = sweep.axes
        for value in sweep.values if not inner else ():  # Such as twiddles.
            for load in loads_in(value):
                if load.variables.isdisjoint((axis, _START, self._lanes.position)):
                    emitter.let(load)
        is_stepped, size = axis is self._cheapest.axis, self._cheapest.size
        steps = index.ceiling_divide(axis.extent, size) if is_stepped else axis.extent
        for step in emitter.loop("point", steps):
            start = minimum(step * size, axis.extent - size)
            point = {_START: start} if is_stepped else {axis: step}
            rest = sweep._replace(axes=tuple(inner))
            self._write_loops(emitter, rest.rewritten(functools.partial(bind, values=point)))

    def _write_step(self, emitter: Emitter, sweep: Sweep) -> None:
        targets = [Load.of(one) for one in sweep.targets]
        if not (self._has_lanes or self._cheapest.is_vector):
            for target, value in zip(targets, _held(emitter, sweep.values), strict=True):
                emitter.store(buffer_of(target), target.offset, value)
            return
        lanes, given = self._lanes, dict[Expression, Expression]()
        for members, starts in self._tiles(one for root in sweep.values for one in loads_in(root)):
            whole = [
                lanes.vectorize(buffer_of(members[0]).read(at + lanes.position)) for at in starts
            ]
            given |= zip(members, _held(emitter, deinterleaved(whole)), strict=True)
        vectors = _held(emitter, [lanes.vectorize(value, given) for value in sweep.values])
        pending = dict(zip(targets, vectors, strict=True))
        for members, starts in self._tiles(targets):
            whole = _held(emitter, interleaved([pending.pop(one) for one in members]))
            for start, vector in zip(starts, whole, strict=True):
                emitter.store(buffer_of(members[0]), start, vector)
        for target, vector in pending.items():
            self._store(emitter, target, vector)

    def _store(self, emitter: Emitter, target: Load, vector: Expression) -> None:
        lanes, offset = self._lanes, target.offset
        if self._stride(target) == -1 and lanes.has_shuffles:
            offset = bind(offset, {lanes.position: lanes.width - 1 - lanes.position})
            vector = shuffle(vector, vector, range(lanes.width)[::-1])
        lanes.store(emitter, buffer_of(target), offset, vector)


def _at(
    roots: Sequence[Expression], points: Sequence[Mapping[Expression, Expression]]
) -> tuple[Expression, ...]:
    return tuple(bind(root, point) for point in points for root in roots)


def _with_short_sums_unrolled(root: Expression) -> Expression:
    """Without vectors, a loop's own instructions would be half of each term's."""

    def rule(node: Expression) -> Expression:
        if not isinstance(node, Reduce) or node.kind is not Reduction.SUM:
            return node
        is_short = (points_in(node.axes) <= _MOST_UNROLLED_TERMS) is TRUE
        is_plain = len(_operations_in([node.term])) <= 1 and points_in(node.axes).is_constant
        return unroll(node) if is_short and is_plain else node

    return rewrite(root, rule)


def _operations_in(roots: Sequence[Expression]) -> list[Expression]:
    """On values, and outside reductions."""

    def is_operation(node: Expression) -> bool:
        return not (isinstance(node, Reduce | Load) or node.dtype is INDEX or not node.operands)

    return list(filter(is_operation, walk(roots, is_operation)))


def _held(emitter: Emitter, values: Sequence[Expression]) -> list[Expression]:
    """Locals that hold the values. What those share is worked out once."""
    emit_reductions(emitter, values)
    nodes = [node for node in walk(values, emitter.is_new) if emitter.is_new(node)]
    uses = Counter(operand for node in nodes for operand in node.operands)
    for node in nodes:
        if uses[node] > 1 and node.dtype is not INDEX:
            emitter.let(node)
    return [emitter.let(value) for value in values]
