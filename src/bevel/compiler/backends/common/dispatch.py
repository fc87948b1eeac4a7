"""One kernel from two generators, which chooses between them as it runs, by a dynamic size.

Only schedules that pack the weights alike are paired, so no weight is stored twice.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from bevel.compiler.backends.common import costs
from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.generator import Generator
from bevel.compiler.backends.common.nest import Plan
from bevel.compiler.ir.arithmetic import select
from bevel.compiler.ir.expression import Expression

# Of the typical sizes, from the largest down: where the two are compared.
_SCALES = [2 ** (power / 2) for power in range(8, -25, -1)]


class Side(Generator[Any], Protocol):
    def cost_at(self, schedule: Any, sizes: Context) -> float:
        """At just the typical sizes of that context."""

    def packing(self, schedule: Any) -> Hashable:
        """Equal for schedules whose preparations of the same name are equal."""


@dataclass(frozen=True)
class DispatchSchedule:
    kind: ClassVar = "dispatch"
    small: Any
    large: Any
    threshold: int  # The least size that is large.


class DispatchGenerator:
    def __init__(self, size: Expression, small: Side, large: Side, context: Context) -> None:
        self._size, self._small, self._large, self._context = size, small, large, context

    def schedules(self) -> Iterator[DispatchSchedule]:
        """The best of each for large sizes, where `large` gains anything."""
        largest = self._context.likely[-1]
        cost = functools.partial(self._large.cost_at, sizes=largest)
        return self._paired(sorted(self._large.schedules(), key=cost)[:1], self._context)

    def all_schedules(self) -> Iterator[DispatchSchedule]:
        """With the thresholds for one thread, so that a record applies with any number.

        The tuner times the typical size, so where that is small, it gets those of `small` too.
        """
        context = replace(self._context, threads=1)
        yield from (paired := list(self._paired(self._large.all_schedules(), context)))
        best = min(paired, key=self.cost, default=None)
        if best and context.typical(self._size) < best.threshold:
            alike = self._packed_like(best.large, self._small.all_schedules())
            yield from (replace(best, small=one) for one in alike)

    def cost(self, schedule: DispatchSchedule) -> float:
        return costs.over_likely_sizes(self._context, functools.partial(self.cost_at, schedule))

    def cost_at(self, schedule: DispatchSchedule, sizes: Context) -> float:
        if sizes.typical(self._size) < schedule.threshold:
            return self._small.cost_at(schedule.small, sizes)
        return self._large.cost_at(schedule.large, sizes)

    def packing(self, schedule: DispatchSchedule) -> Hashable:
        return self._large.packing(schedule.large)

    def build(self, schedule: DispatchSchedule) -> Plan:
        small, large = self._small.build(schedule.small), self._large.build(schedule.large)
        emitter = Emitter(self._context.target, small.kernel.buffers[0])
        is_small = self._size < schedule.threshold
        for side in emitter.branch(is_small):
            emitter.statements += (small if side else large).kernel.body
        tasks, work, scratch_bytes = (
            select(is_small, getattr(small.kernel, name), getattr(large.kernel, name))
            for name in ("tasks", "work", "scratch_bytes")
        )
        preparations = list(dict.fromkeys([*small.preparations, *large.preparations]))
        assert len({one.output for one in preparations}) == len(preparations)
        kernel = emitter.kernel("dispatch", schedule, tasks, work, scratch_bytes)
        has_mark = small.kernel.has_mark or large.kernel.has_mark
        return Plan(replace(kernel, has_mark=has_mark), preparations)

    def _paired(self, schedules: Iterable[Any], context: Context) -> Iterator[DispatchSchedule]:
        for large in schedules:
            alike = self._packed_like(large, self._small.schedules())
            if (small := min(alike, key=self._small.cost, default=None)) and (
                threshold := self._threshold(small, large, context)
            ):
                yield DispatchSchedule(small, large, threshold)

    def _packed_like(self, large: Any, smalls: Iterable[Any]) -> Iterator[Any]:
        packing = self._large.packing(large)
        return (one for one in smalls if self._small.packing(one) == packing)

    def _threshold(self, small: Any, large: Any, context: Context) -> int | None:
        def gains(sizes: Context) -> bool:
            return self._large.cost_at(large, sizes) < self._small.cost_at(small, sizes)

        gaining = itertools.takewhile(gains, map(context.scaled, _SCALES))
        return min((sizes.typical(self._size) for sizes in gaining), default=None)
