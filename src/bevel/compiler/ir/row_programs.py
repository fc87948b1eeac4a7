"""The primitive that runs a small program on each row, as the passes of an FFT do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from bevel.compiler.ir.expression import ZERO, Expression, Load
from bevel.compiler.ir.graph import Elementwise, Indices, Tensor, tensor_of


class Sweep(NamedTuple):
    """At each point of `axes`, the `values` are worked out, and then stored in turn in the
    elements that the `targets` would load. No point reads or writes what another writes."""

    axes: Indices
    targets: tuple[Expression, ...]
    values: tuple[Expression, ...]
    counter: Expression = ZERO  # It is all done again for each value of this variable, in order.

    def rewritten(self, change: Callable[[Expression], Expression]) -> Sweep:
        targets, values = (tuple(map(change, side)) for side in (self.targets, self.values))
        return self._replace(targets=targets, values=values)


@dataclass(eq=False)
class RowProgram(Elementwise):
    """For each point of `rows`, which are among the axes, the sweeps run in order, as the passes
    of an FFT do. They write *private* tensors, which only they and `value` read."""

    rows: Indices
    sweeps: list[Sweep]

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return (self.value, *(value for sweep in self.sweeps for value in sweep.values))

    @property
    def private(self) -> list[Tensor]:
        targets = (Load.of(target) for sweep in self.sweeps for target in sweep.targets)
        return list(dict.fromkeys(map(tensor_of, targets)))

    @property
    def reads(self) -> list[Tensor]:
        private = self.private
        return [tensor for tensor in super().reads if tensor not in private]

    def rewrite(self, change: Callable[[Expression], Expression]) -> None:
        self.value = change(self.value)
        self.sweeps = [sweep.rewritten(change) for sweep in self.sweeps]
