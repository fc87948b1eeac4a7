"""What every kernel generator is given: the target, and the sizes and threads to expect."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from bevel.compiler.ir.expression import Expression, symbols_in
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.rewrite import estimate
from bevel.targets import Target

_SPREAD = 16  # Of the number of elements in an input, either way from the typical one.


@dataclass(frozen=True)
class Context:
    """Only the target binds. The rest are hints, which choose among correct schedules."""

    target: Target
    typical_sizes: Mapping[Expression, int]
    growing_axes: int = 1  # How many of an input's axes grow together: 2 for an image.
    threads: int = 1
    # On a microcontroller: what a kernel's im2col may take, unless it is a single row,
    most_scratch_bytes: int = 1200
    cycles_for_flash: float = 8  # and the cycles of each run that a byte of flash is worth.

    @functools.cached_property
    def typical(self) -> Callable[[Expression], int]:
        """A size's value. Every candidate schedule asks for the same few."""
        sizes = self.typical_sizes
        return functools.cache(lambda size: max(estimate(size, sizes), 1))

    @functools.cached_property
    def likely(self) -> list[Context]:
        """With the typical sizes, and with inputs that are much smaller and much larger."""
        factors = (1 / _SPREAD, 1, _SPREAD) if self.typical_sizes else (1,)
        return list(map(self.scaled, factors))

    def scaled(self, elements: float) -> Context:
        """For inputs with so many times the elements."""
        factor = elements ** (1 / self.growing_axes)
        sizes = {name: max(round(value * factor), 1) for name, value in self.typical_sizes.items()}
        return replace(self, typical_sizes=sizes)

    def likely_values(self, size: Expression) -> list[int]:
        return sorted({context.typical(size) for context in self.likely})

    def is_planned(self, size: Expression) -> bool:
        """Whether it is known before a run, as any size of scratch memory has to be."""
        return all(one in self.typical_sizes for one in symbols_in(size))

    def points(self, axes: Iterable[Expression]) -> int:
        return self.typical(points_in(axes))
