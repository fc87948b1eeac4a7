"""The register tile: a few rows times a few vectors of columns, summed in registers.

It is given a function that says where each row is, and a packed panel of the right operand. It
knows nothing of what those stand for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bevel.ir import index, loops
from bevel.ir.arithmetic import apply, lane
from bevel.ir.expression import ONE, ZERO, Expression, constant
from bevel.ir.loops import Buffer
from bevel.ir.rewrite import bind
from bevel.kernels.emitter import Emitter
from bevel.kernels.vectors import Lanes
from bevel.targets import Instruction

_LONGEST_WHOLLY_UNROLLED = 9


@dataclass(frozen=True)
class Lookahead:
    """Memory to fetch meanwhile: `stride` elements a step, in `lines` requests a round."""

    buffer: Buffer
    stride: Expression
    lines: int


class _Operands(NamedTuple):
    rows: list[Buffer]
    stride: Expression  # Of a row, from one step to the next.
    panel: Buffer
    moves: bool  # Whether the pointers follow the steps. Otherwise they stay at the first.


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
            pointers = [emitter.row(bind(row, at), self.zeros) for row in rows]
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
        unroll = int(length) if is_short else steps_in_round(self.instruction)
        rounds = length // unroll
        moves = emitter.target.loads_move_pointers and not is_short
        if moves:
            panel, *rows = map(emitter.moving, (panel, *rows))
        operands = _Operands(rows, stride, panel, moves)
        for turn in emitter.loop("turn", rounds):
            self._look_ahead(emitter, position, turn * unroll)
            self._steps(emitter, sums, operands, turn * unroll, unroll)
        if length.known is not None:
            self._steps(emitter, sums, operands, rounds * unroll, length.known % unroll)
            return
        for step in emitter.loop("step", length, rounds * unroll):
            self._steps(emitter, sums, operands, step, 1)

    def _look_ahead(self, emitter: Emitter, position: Expression, step: Expression) -> None:
        if ahead := self.lookahead:
            spacing = ahead.stride * steps_in_round(self.instruction) // ahead.lines
            for number in range(ahead.lines):
                offset = (position + step) * ahead.stride + number * spacing
                emitter.add(loops.Prefetch(ahead.buffer, emitter.lower(offset)))

    def _steps(
        self,
        emitter: Emitter,
        sums: list[list[Expression]],
        operands: _Operands,
        first: Expression,
        count: int,
    ) -> None:
        """In groups that share one load of each row, as far as the instruction can use that."""
        rows, stride, panel, moves = operands
        size, done = self.instruction.left_lanes if stride is ONE else 1, 0
        while done < count:
            while done + size > count:
                size //= 2
            start = ZERO if moves else (first + done) * stride
            groups = [_load_group(emitter, row, start, size) for row in rows]
            for number in range(size):
                lefts = [lane(group, number) if size > 1 else group for group in groups]
                self._step(emitter, sums, lefts, panel, (ZERO if moves else first) + done + number)
            for row in rows if moves else ():
                emitter.advance(row, stride * size)
            done += size
        if moves and count:
            emitter.advance(panel, constant(count * self.width))

    def _step(
        self,
        emitter: Emitter,
        sums: list[list[Expression]],
        lefts: list[Expression],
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
        for element, row_sums in zip(lefts, sums, strict=True):
            left = emitter.let(element, "left")
            for total, right in zip(row_sums, columns, strict=True):
                emitter.assign(total, apply(self.instruction.opcode, left, right, total))


def steps_in_round(instruction: Instruction) -> int:
    """Enough that the loop's own instructions are few beside the multiply-adds."""
    return max(2 * instruction.left_lanes, 4)


def lines_ahead(instruction: Instruction, vectors: int, sharing: int) -> int:
    """How many cache lines each round has to ask for, if that many tiles fetch a panel together."""
    round_bytes = steps_in_round(instruction) * vectors * instruction.lanes * instruction.dtype.size
    return math.ceil(round_bytes / loops.ALIGNMENT / sharing)


def _load_group(emitter: Emitter, row: Buffer, start: Expression, size: int) -> Expression:
    """A single element is left to be loaded just before its use, so all rows share one register."""
    if size == 1:
        return row.read(start)
    lanes = Lanes.full(size)
    return emitter.let(lanes.vectorise(row.read(start + lanes.position)), "left")
