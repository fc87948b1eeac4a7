"""What every kernel generator is given, and what it offers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, TypeVar

from bevel.ir.expression import Expression
from bevel.ir.graph import points_in
from bevel.ir.loops import Kernel
from bevel.ir.rewrite import estimate
from bevel.targets import Target

if TYPE_CHECKING:
    from bevel.kernels.nest import Nest

Schedule = TypeVar("Schedule")


@dataclass(frozen=True)
class Context:
    """Only the target binds. The sizes are hints, which choose among correct schedules."""

    target: Target
    typical_sizes: Mapping[Expression, int]
    # On a microcontroller: what a kernel's staged rows may take, unless it is a single row,
    most_scratch_bytes: int = 1200
    cycles_for_flash: float = 8  # and the cycles of each run that a byte of flash is worth.

    @functools.cached_property
    def typical(self) -> Callable[[Expression], int]:
        """A size's value. Every candidate schedule asks for the same few."""
        sizes = self.typical_sizes
        return functools.cache(lambda size: max(estimate(size, sizes), 1))

    @functools.cached_property
    def likely(self) -> list[Context]:
        """With the typical sizes, and with much smaller and larger ones."""
        scaled = (
            {name: max(round(value * factor), 1) for name, value in self.typical_sizes.items()}
            for factor in ((1 / 16, 1, 16) if self.typical_sizes else (1,))
        )
        return [replace(self, typical_sizes=sizes) for sizes in scaled]

    def likely_values(self, size: Expression) -> list[int]:
        return sorted({context.typical(size) for context in self.likely})

    def points(self, axes: Iterable[Expression]) -> int:
        return self.typical(points_in(axes))


@dataclass(frozen=True)
class Plan:
    """A kernel, and the buffers that must be filled for it first, such as packed weights.

    Each preparation fills a new buffer in row-major order. One that reads only constants is carried
    out when compiling, and any other becomes a kernel of its own.
    """

    kernel: Kernel
    preparations: Sequence[Nest] = ()


class Generator(Protocol[Schedule]):
    def schedules(self) -> Iterable[Schedule]:
        """Frozen records, each of which gives a correct kernel."""

    def all_schedules(self) -> Iterable[Schedule]:
        """For the tuner, with those that the estimate cannot tell apart. They do not depend on the
        sizes of caches, so a record still applies where those are not known."""

    def cost(self, schedule: Schedule) -> float:
        """An estimate, in cycles."""

    def build(self, schedule: Schedule) -> Plan: ...
