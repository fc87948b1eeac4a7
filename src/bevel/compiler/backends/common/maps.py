"""The generator for everything but GEMM: maps, stencils and statistics of rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.map_loops import MapLoops, outer_axes
from bevel.compiler.backends.common.nest import Nest, Plan
from bevel.compiler.backends.common.reduce import runs_along
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.ir import index
from bevel.compiler.ir.elementary import FUNCTIONS
from bevel.compiler.ir.expression import (
    ONE,
    TRUE,
    ZERO,
    Expression,
    Load,
    Opcode,
    Reduce,
    Symbol,
    find_all,
    walk,
)
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import buffer_of
from bevel.compiler.ir.patterns import reductions_in
from bevel.compiler.ir.rewrite import bind, substitute
from bevel.support.types import INDEX


@dataclass(frozen=True)
class MapSchedule:
    kind: ClassVar = "map"
    vector_axis: int | None  # Positions in the nest's axes.
    block_axis: int | None = None  # Neighbours along it are reduced together, and share loads.
    block: int = 1


class MapGenerator:
    _largest_block = 8
    _test_of_padding = 0.0  # In cycles. A large core hides it.
    _has_threads = True

    def __init__(self, nest: Nest, context: Context) -> None:
        self._nest, self._context, self._width = nest, context, context.target.isa.lanes
        self._reductions, self._outer = reductions_in(nest.value), outer_axes(nest)
        self._prices = context.target.core.prices

    def schedules(self) -> Iterator[MapSchedule]:
        axes = self._nest.axes
        for position in reversed(range(len(axes))):
            yield MapSchedule(position)
            others = [axis for axis in axes if axis is not axes[position]]
            if self._reductions and self._outer == axes and others:
                largest = min(self._largest_block, index.bounds(others[-1].extent)[0])
                for block in range(2, largest + 1):
                    yield MapSchedule(position, axes.index(others[-1]), block)
        yield MapSchedule(None)

    def all_schedules(self) -> Iterator[MapSchedule]:
        return self.schedules()

    def cost(self, schedule: MapSchedule) -> float:
        nest, points = self._nest, self._context.points
        vector, blocked = self._axis(schedule.vector_axis), self._axis(schedule.block_axis)
        # Where one of the two must go lane by lane, loads do that more cheaply than stores.
        store = 1.5 * self._access_cost(nest.offset, TRUE, vector) / self._lanes_in_use(vector)
        total = points(nest.axes) * (self._element_cost(nest.value, vector) + store)
        for reduction in self._reductions:
            total += points(self._outer) * self._reduction_cost(reduction, schedule)
        extent = points([blocked])
        overlap = math.ceil(extent / schedule.block) * schedule.block / extent
        tasks = points(axis for axis in self._outer if axis is not vector) / schedule.block
        return total * overlap + tasks * self._prices.task

    def build(self, schedule: MapSchedule) -> Plan:
        vector, blocked = self._axis(schedule.vector_axis), self._axis(schedule.block_axis)
        nest, preparations = self._with_constants_packed(vector)
        loops = MapLoops(nest, self._context.target, vector, blocked, schedule.block)
        cycles = self.cost(schedule) / self._context.points(nest.axes)
        return Plan(loops.write(schedule, cycles, self._context, self._has_threads), preparations)

    def _axis(self, position: int | None) -> Expression:
        return ZERO if position is None else self._nest.axes[position]

    def _lanes_in_use(self, vector: Expression) -> float:
        extent = self._context.points([vector])
        return extent / math.ceil(extent / self._width)

    def _reduction_cost(self, reduction: Reduce, schedule: MapSchedule) -> float:
        """For each result."""
        term, axes, vector = reduction.term, reduction.axes, self._axis(schedule.vector_axis)
        terms = self._context.points(axes)
        if vector in reduction.variables:
            each = self._element_cost(term, vector, self._axis(schedule.block_axis), schedule.block)
            return terms * max(
                each, self._prices.latency / schedule.block / self._lanes_in_use(vector)
            )
        if runs_along(reduction, self._width):
            return terms * self._element_cost(term, axes[-1]) + self._prices.joining_lanes
        return terms * max(self._element_cost(term, ZERO), self._prices.latency)

    def _element_cost(
        self, value: Expression, vector: Expression, blocked: Expression = ZERO, block: int = 1
    ) -> float:
        """Leaving out the reductions inside."""
        total = 0.0
        for node in walk([value], lambda node: node.opcode is not Opcode.REDUCE):
            if type(node) is Load:
                guard, offset = node.guard, node.offset
                is_packed = self._can_pack(node, vector)
                access = (
                    self._prices.operation
                    if is_packed
                    else self._access_cost(offset, guard, vector)
                )
                if guard is not TRUE:
                    total += self._test_of_padding / block  # Only a block's ends are tested.
                total += access if blocked in node.variables else access / block
            elif node.operands and node.dtype is not INDEX:
                total += (
                    self._prices.function if node.opcode in FUNCTIONS else self._prices.operation
                )
        return total / self._lanes_in_use(vector)

    def _access_cost(self, offset: Expression, guard: Expression, vector: Expression) -> float:
        if vector not in offset.variables:
            return self._prices.operation
        extent, lanes = self._context.points([vector]), Lanes.full(self._width)
        if index.stride_along(bind(offset, {vector: lanes.position}), lanes.position) is not ONE:
            return self._prices.lane * self._width
        partial = (
            self._prices.partial_vector
            * bool(extent % self._width)
            / math.ceil(extent / self._width)
        )
        return self._prices.operation + partial + (vector in guard.variables)

    def _can_pack(self, load: Load, vector: Expression) -> bool:
        """Whether a constant can be stored to suit the vector, without growing."""
        guard, offset = load.guard, load.offset
        if load.source not in self._nest.constants or vector not in load.variables:
            return False
        if guard is not TRUE or offset.sources or find_all(Symbol, offset):
            return False
        size, (low, high) = points_in(load.variables).known, index.bounds(offset)
        return size is not None and size <= high - low + 1

    def _with_constants_packed(self, vector: Expression) -> tuple[Nest, list[Nest]]:
        """Such as the weights of a depthwise convolution, which come with the channel outermost."""
        nest = self._nest
        packed: dict[Expression, Nest] = {}
        for load in find_all(Load, nest.value):
            is_contiguous = index.stride_along(load.offset, vector) is ONE
            if not is_contiguous and self._can_pack(load, vector):
                others = sorted(load.variables - {vector}, key=lambda axis: axis.name)
                packed[load] = nest.prepare(
                    f"packed_{len(packed)}", [*others, vector], load, buffer_of(load).encoding
                )
        reads = {load: one.output.read(one.offset) for load, one in packed.items()}
        return replace(nest, value=substitute(nest.value, reads)), list(packed.values())
