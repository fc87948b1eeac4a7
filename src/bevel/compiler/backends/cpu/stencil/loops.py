"""The loops of a stencil.

A *tile* is a block of neighbouring results, one vector each. It takes the window a row of taps at
a time: those weights stay in registers, and each input is loaded once for all the results that it
is part of. Padding is never read. Loops over taps leave it out by their bounds, and a tile passes
over the inputs at its ends that lie in it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.epilogue import write_points
from bevel.compiler.backends.common.long_sums import Span
from bevel.compiler.backends.common.nest import Nest, Plan
from bevel.compiler.backends.common.vectors import Lanes, vector_steps
from bevel.compiler.backends.cpu.stencil import operands
from bevel.compiler.backends.cpu.stencil.recognition import Slide, Stencil
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    accumulate,
    cast,
    maximum,
    minimum,
    select,
)
from bevel.compiler.ir.expression import FALSE, ONE, ZERO, Expression, constant, local, variable
from bevel.compiler.ir.graph import Point, points_in
from bevel.compiler.ir.loops import ALIGNMENT, Prefetch, buffer_of
from bevel.compiler.ir.rewrite import bind, substitute
from bevel.support.types import BOOL, INT32
from bevel.targets import Target

Uses = list[tuple[int, int]]  # The results of a tile that an input is part of, each with its tap.

_LONGEST_ROW = 32  # Of taps that are written out.
_TALLEST_BAND = 4
_BYTES_AHEAD = 4096
_MOST_TESTS = 8  # For padding, in a row of taps.
_CYCLES_IN_A_TASK = 4096


@dataclass(frozen=True)
class StencilSchedule:
    kind: ClassVar = "stencil"
    vector_axis: int  # Positions in the nest's axes.
    block_axis: int
    block: int


def row_of_taps(stencil: Stencil, blocked: Expression) -> Slide:
    """The taps that a tile along an axis writes out. It loops over the others."""
    slide = stencil.slide_along(blocked)
    return slide if slide.taps <= _LONGEST_ROW else Slide(blocked)


class StencilLoops:
    """A task is a few tiles side by side, a *band* of rows of those, and a few vectors of each.

    It takes one tile down the band before the next, so it finds their common inputs in the cache.
    """

    def __init__(self, stencil: Stencil, schedule: StencilSchedule, target: Target) -> None:
        nest = stencil.nest
        self._schedule, self._target, self._width = schedule, target, target.isa.lanes
        self._emitter = Emitter(target, nest.output)
        self._vector, self._blocked = (
            nest.axes[at] for at in (schedule.vector_axis, schedule.block_axis)
        )
        self._dtype = operands.type_of_sums(stencil, target)
        self._preparations: list[Nest] = []
        if not operands.is_contiguous(stencil, self._vector):
            stencil, copy = operands.padded(stencil, self._vector)
            self._preparations.append(copy)
        self._stencil, self._row = stencil, row_of_taps(stencil, self._blocked)
        self._looped = [tap for tap in stencil.taps if tap is not self._row.tap]
        self._total, reduction = local("total", self._dtype), stencil.reduction
        nest, self._start = operands.split_bias(stencil, self._blocked)
        # Where integers are summed as floats, those may be just what the epilogue wants.
        sums = {
            reduction: cast(self._total, reduction.dtype),
            cast(reduction, self._dtype): self._total,
        }
        self._epilogue = replace(nest, value=substitute(nest.value, sums))
        self._weights = None
        if stencil.weights is not None:
            taps = (*self._looped, self._row.tap)
            self._weights = operands.PackedWeights(stencil, self._vector, target, taps, self._dtype)
            self._preparations.append(self._weights.nest)

    def write(self, cycles_per_vector: float) -> Plan:
        emitter, block = self._emitter, self._schedule.block
        others = [
            one for one in self._stencil.nest.axes if one not in (self._vector, self._blocked)
        ]
        counts = [one.extent for one in others] + [
            index.ceiling_divide(self._vector.extent, self._width),
            index.ceiling_divide(self._blocked.extent, block),
        ]
        sizes = list(map(self._band_along, others))
        sizes.append(self._vectors_in_task(counts[-2], has_band=math.prod(sizes) > 1))
        cycles = math.ceil(math.prod(sizes) * block * cycles_per_vector)
        sizes.append(math.ceil(_CYCLES_IN_A_TASK / cycles))
        extents = list(map(index.ceiling_divide, counts, sizes))
        for task in emitter.tasks(extents):
            *rows, vectors, tiles = (
                (at * size, at + 1 if size == 1 else minimum(at * size + size, count))
                for at, size, count in zip(task, sizes, counts, strict=True)
            )
            for tile in emitter.loop("tile", counts[-1], *tiles):
                start = operands.start_of(self._blocked, tile, block)
                for point in self._points(others, rows):
                    self._write_tiles(point | {self._blocked: start}, vectors)
        work = minimum(counts[-1], sizes[-1]) * cycles
        kernel = emitter.kernel("stencil", self._schedule, index.product(extents), work)
        return Plan(kernel, self._preparations)

    def _band_along(self, axis: Expression) -> int:
        slide = self._stencil.slide_along(axis)
        shared = slide.taps - slide.stride if slide.dilation == 1 else 0
        return min(max(shared, 1), _TALLEST_BAND)

    def _vectors_in_task(self, count: Expression, *, has_band: bool) -> int:
        """With a band, all that a tile touches has to stay in the nearest cache."""
        block, rows = self._schedule.block, int(points_in(self._looped))
        inputs = min(int(self._row.span(constant(block))), block * self._row.taps)
        touched = (rows * (inputs + self._row.taps) + block) * self._target.isa.vector_bytes
        core = self._target.core
        cache = core.level_1_bytes if has_band else core.level_2_bytes
        most = max(cache * 3 // 4 // touched // 2 * 2, 2)
        if not count.known:
            return most
        return min(2 * math.ceil(count.known / math.ceil(count.known / most) / 2), count.known)

    def _points(self, axes: Sequence[Expression], spans: Sequence[Span]) -> Iterator[Point]:
        if not axes:
            yield {}
            return
        for counter in self._emitter.loop("row", axes[0].extent, *spans[0]):
            for point in self._points(axes[1:], spans[1:]):
                yield {axes[0]: counter} | point

    def _vectors(self, span: Span) -> Iterator[tuple[Expression, Expression, Lanes]]:
        """Yields each vector's number and first position, and the lanes in use."""
        emitter, vector, width = self._emitter, self._vector, self._width
        if operands.is_covered(vector, width):
            for step in emitter.loop("step", index.ceiling_divide(vector.extent, width), *span):
                yield step, operands.start_of(vector, step, width), Lanes.full(width)
        else:
            for position, lanes in vector_steps(emitter, vector.extent, width, *span):
                start = position - lanes.position
                yield start // width, start, lanes

    def _write_tiles(self, corner: Point, vectors: Span) -> None:
        """One for each of `vectors`."""
        emitter, blocked, block = self._emitter, self._blocked, self._schedule.block
        is_whole = operands.is_covered(blocked, block)
        count = constant(block) if is_whole else minimum(blocked.extent - corner[blocked], block)
        for step, first_lane, lanes in self._vectors(vectors):
            at = corner | {self._vector: first_lane + lanes.position}
            start = emitter.let(lanes.vectorize(cast(bind(self._start, at), self._dtype)), "start")
            totals = [emitter.mutable(start, "total") for _ in range(block)]
            for point in self._rows_of_taps(corner | {self._vector: first_lane}, self._looped):
                self._write_row_of_taps(totals, point, count, step, lanes)
            results = [
                (at | {blocked: corner[blocked] + number}, {self._total: total})
                for number, total in enumerate(totals)
            ]
            for number, group in enumerate([results] if is_whole else [[one] for one in results]):
                for _ in emitter.when(self._reaches(count, number + 1)):
                    write_points(emitter, self._epilogue, lanes, group)

    def _rows_of_taps(self, point: Point, taps: Sequence[Expression]) -> Iterator[Point]:
        if not taps:
            yield point
            return
        tap, *inner = taps
        margins = (
            bind(one, point)
            for one in self._stencil.margins
            if tap in one.variables and one.variables.isdisjoint([self._blocked, *inner])
        )
        for counter in self._emitter.loop("tap", tap.extent, *_inside(margins, tap)):
            yield from self._rows_of_taps(point | {tap: counter}, inner)

    def _write_row_of_taps(
        self,
        totals: list[Expression],
        point: Point,
        count: Expression,
        step: Expression,
        lanes: Lanes,
    ) -> None:
        """`count` says how many of the tile's results exist."""
        emitter, row, blocked = self._emitter, self._row, self._blocked

        def weight(result: int, tap: int) -> Expression:
            assert self._weights
            at = point | {blocked: point[blocked] + result, row.tap: constant(tap)}
            return emitter.let(self._weights.at(at, step), "weight")

        are_shared = self._weights and self._stencil.shares_weights_along(blocked)
        # Loaded here, since any one input may be passed over.
        shared = [weight(0, tap) for tap in range(row.taps) if are_shared]
        for value, uses in self._inputs(point, count, lanes):
            for result, tap in uses:
                term = value
                if self._weights:
                    term *= shared[tap] if shared else weight(result, tap)
                total = totals[result]
                emitter.assign(total, accumulate(self._stencil.reduction.kind, total, term))
                emitter.pin(total)

    def _inputs(
        self, point: Point, count: Expression, lanes: Lanes
    ) -> Iterator[tuple[Expression, Uses]]:
        """Yields each that a row of taps meets, within a test if it may be padding."""
        emitter, row, stencil = self._emitter, self._row, self._stencil
        position = variable("position", row.span(constant(self._schedule.block)))
        at = point | {one: point.get(one, ZERO) + by for one, by in row.at(position).items()}
        margins = [
            bind(one, at)
            for one in stencil.margins
            if self._blocked in one.variables or one.variables.isdisjoint(self._looped)
        ]
        first, end = _inside([*margins, row.span(count) - 1 - position], position)
        offset = bind(stencil.input.offset, at)
        origin = emitter.let(bind(offset, {position: ZERO}), "origin")
        stride = _movement(offset, position, ONE)
        across = _movement(stencil.input.offset, self._vector, lanes.position)
        if across is ZERO and stride is ONE:
            self._look_ahead(origin, int(position.extent))
        for number, uses in self._positions(first, end):
            load = buffer_of(stencil.input).read(origin + number * stride + across)
            yield emitter.let(cast(lanes.vectorize(load), self._dtype), "input"), uses

    def _look_ahead(self, origin: Expression, count: int) -> None:
        """A first layer's planes are far from any cache, in more streams than a CPU follows."""
        raw = buffer_of(self._stencil.input).raw
        for start in range(0, count * raw.dtype.size, ALIGNMENT):
            offset = origin + (start + _BYTES_AHEAD) // raw.dtype.size
            self._emitter.add(Prefetch(raw, self._emitter.lower(offset)))

    def _positions(self, first: Expression, end: Expression) -> Iterator[tuple[int, Uses]]:
        """Between the bounds. Where many would be tested, whole tiles get their own code."""
        positions = _uses_by_position(self._row, self._schedule.block)
        sure = range(index.bounds(first)[1], index.bounds(end)[0])
        has_many = sum(number not in sure for number, _ in positions) > _MOST_TESTS
        is_whole = (first <= 0) & (end > positions[-1][0]) if has_many else FALSE
        for has_all in self._emitter.branch(is_whole):
            if has_all:
                yield from positions
                continue
            for number, uses in positions:
                is_inside = ~self._reaches(first, number + 1) & self._reaches(end, number + 1)
                for _ in self._emitter.when(is_inside):
                    yield number, uses

    def _reaches(self, bound: Expression, number: int) -> Expression:
        """As a comparison with a constant. One of indices would take a register for each number."""
        low, high = index.bounds(bound)
        if not low < number <= high:
            return constant(number <= low, BOOL)
        return self._emitter.let(cast(bound, INT32), "bound") >= number


def _movement(offset: Expression, along: Expression, steps: Expression) -> Expression:
    return bind(offset, {along: steps}) - bind(offset, {along: ZERO})


def _inside(margins: Iterable[Expression], along: Expression) -> Span:
    """The values of a variable at which none of `margins` is negative."""
    first, end = ZERO, along.extent
    for margin in margins:
        start, stride = bind(margin, {along: ZERO}), int(_movement(margin, along, ONE))
        if stride > 0:
            first = maximum(first, index.ceiling_divide(-start, stride))
        else:
            end = minimum(end, start // -stride + 1 if stride else select(start >= 0, end, 0))
    return minimum(first, along.extent), maximum(end, 0)


def _uses_by_position(row: Slide, block: int) -> list[tuple[int, Uses]]:
    uses = defaultdict(list)
    for result in range(block):
        for tap in range(row.taps):
            uses[result * row.stride + tap * row.dilation].append((result, tap))
    return sorted(uses.items())
