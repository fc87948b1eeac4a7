"""Writes a `RowProgram`: sweeps over the private tensors of one row, and then its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from bevel.compiler.ir.expression import ZERO, Expression, Index, coerce, constant
from bevel.compiler.ir.graph import Indices, Shape, Tensor, axes_for
from bevel.compiler.ir.row_programs import RowProgram, Sweep
from bevel.compiler.ops.builder import Builder

Store = tuple[Expression, Expression]  # An element of a private tensor, and its value.


class Program:
    def __init__(self, builder: Builder, rows: Shape) -> None:
        self.builder, self._rows = builder, rows
        self.row = axes_for(rows)  # The indices of the row.
        self._sweeps: list[Sweep] = []

    def sweep(self, extents: Sequence[Index], body: Callable[..., Iterable[Store]]) -> None:
        """`body` takes an index for each extent."""
        self.repeat(1, extents, lambda _, *at: body(*at))

    def repeat(
        self, rounds: Index, extents: Sequence[Index], body: Callable[..., Iterable[Store]]
    ) -> None:
        """A sweep in each of several rounds. `body` takes the count of finished ones first."""
        if all(coerce(extent) is not ZERO for extent in (rounds, *extents)):
            (counter,), axes = axes_for([rounds], "round"), axes_for(extents, "s")
            targets, values = zip(*body(counter, *axes), strict=True)
            values = tuple(map(self.builder.resolve, values))
            self._sweeps.append(Sweep(axes, targets, values, counter))

    def compute(self, shape: Sequence[Index], body: Callable[..., Expression]) -> Tensor:
        """A private tensor."""
        tensor = self.builder.tensor(body(*axes_for(shape, "s")).dtype, shape)
        self.sweep(shape, lambda *at: [(tensor[at], body(*at))])
        return tensor

    def result(self, shape: Sequence[Index], body: Callable[..., Expression]) -> Tensor:
        """Ends the program. `shape` and the indices that `body` takes are those within a row."""
        builder, whole = self.builder, (*self._rows, *shape)
        axes: Indices = axes_for(whole)
        value = builder.resolve(body(*axes[len(self.row) :]))
        output = builder.result(value.dtype, whole)
        if output.size is ZERO:
            return builder.compute(whole, lambda _: constant(0, value.dtype))
        builder.add(RowProgram(output, axes, value, self.row, self._sweeps))
        return output
