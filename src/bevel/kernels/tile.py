"""The register tile: a few rows times a few vectors of columns, summed in registers.

It is given a function that says where each row is, and a packed panel of the right operand. It
knows nothing of what those stand for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bevel.ir import index, loops
from bevel.ir.arithmetic import apply
from bevel.ir.expression import TRUE, ZERO, Expression
from bevel.ir.loops import Buffer
from bevel.ir.rewrite import bind
from bevel.kernels.emitter import Emitter
from bevel.kernels.vectors import Lanes
from bevel.targets import Instruction

UNROLL = 4
_LONGEST_WHOLLY_UNROLLED = 8


@dataclass(frozen=True)
class Lookahead:
    """Memory to fetch meanwhile: `stride` elements a step, in `lines` requests a round."""

    buffer: Buffer
    stride: Expression
    lines: int


@dataclass(frozen=True)
class Tile:
    instruction: Instruction
    vectors: int
    depth: Sequence[Expression]
    panel: Buffer  # For each point of the depth in turn, `vectors` vectors.
    zeros: Buffer | None  # What a row reads where its guard is false.
    lookahead: Lookahead | None

    @property
    def width(self) -> int:
        return self.vectors * self.instruction.lanes

    def emit(
        self,
        emitter: Emitter,
        rows: Sequence[Expression],
        span: tuple[Expression, Expression],
        start_from: Callable[[int, int], Expression],
    ) -> list[list[Expression]]:
        """Returns the sums, by row and vector, over `span` of the outermost depth.

        Each row is a load of the left operand, in terms of the depth.
        """
        sums = [
            [emitter.mutable(start_from(row, vector), "sum") for vector in range(self.vectors)]
            for row in range(len(rows))
        ]
        *outer, run = self.depth
        start, stop = (ZERO, run.extent) if outer else span
        for at in self._outer_loops(emitter, outer, span):
            at[run] = start
            position = index.flatten(
                [at[axis] for axis in self.depth], [a.extent for a in self.depth]
            )
            pointers = [self._row_pointer(emitter, bind(row, at)) for row in rows]
            stride = index.stride_along(rows[0].operands[1], run)
            assert stride is not None
            self._run(emitter, sums, pointers, stride, position, stop - start)
        return sums

    def _outer_loops(
        self,
        emitter: Emitter,
        axes: Sequence[Expression],
        span: tuple[Expression, Expression] | None,
    ) -> Iterator[dict[Expression, Expression]]:
        if not axes:
            yield {}
            return
        for counter in emitter.loop("k", axes[0].extent, *(span or ())):
            for inner in self._outer_loops(emitter, axes[1:], None):
                yield {axes[0]: counter, **inner}

    def _row_pointer(self, emitter: Emitter, load: Expression) -> Buffer:
        row = Buffer("row", load.dtype)
        if load.is_constant:  # It is always in the padding.
            assert self.zeros
            return self.zeros
        guard, offset = load.operands
        return emitter.point(
            row, load.attribute, offset, guard, None if guard is TRUE else self.zeros
        )

    def _run(
        self,
        emitter: Emitter,
        sums: list[list[Expression]],
        rows: list[Buffer],
        stride: Expression,
        position: Expression,
        length: Expression,
    ) -> None:
        """Along the innermost depth, from `position` in the panel."""
        panel = emitter.point(
            Buffer("columns", self.panel.dtype), self.panel, position * self.width
        )
        is_short = length.known is not None and 0 < length.known <= _LONGEST_WHOLLY_UNROLLED
        unroll = int(length) if is_short else UNROLL
        rounds = length // unroll
        for turn in emitter.loop("turn", rounds):
            self._look_ahead(emitter, position, turn * unroll)
            for number in range(unroll):
                self._step(emitter, sums, rows, stride, panel, turn * unroll + number)
        for step in emitter.loop("step", length, rounds * unroll):
            self._step(emitter, sums, rows, stride, panel, step)

    def _look_ahead(self, emitter: Emitter, position: Expression, step: Expression) -> None:
        if ahead := self.lookahead:
            spacing = ahead.stride * UNROLL // ahead.lines
            for number in range(ahead.lines):
                offset = (position + step) * ahead.stride + number * spacing
                emitter.add(loops.Prefetch(ahead.buffer, emitter.lower(offset)))

    def _step(
        self,
        emitter: Emitter,
        sums: list[list[Expression]],
        rows: list[Buffer],
        stride: Expression,
        panel: Buffer,
        step: Expression,
    ) -> None:
        lanes = Lanes.full(self.instruction.lanes)
        columns = [
            emitter.let(
                lanes.vectorise(panel.read(step * self.width + start + lanes.position)), "right"
            )
            for start in range(0, self.width, lanes.width)
        ]
        for row, row_sums in zip(rows, sums, strict=True):
            left = emitter.let(row.read(step * stride), "left")
            for total, right in zip(row_sums, columns, strict=True):
                emitter.assign(total, apply(self.instruction.opcode, left, right, total))
