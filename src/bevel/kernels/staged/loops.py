"""The loops of a staged contraction: gathering rows, the tile, and the epilogue."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bevel.ir import index
from bevel.ir.arithmetic import broadcast, cast, minimum, multiply_add, reinterpret, vector_of
from bevel.ir.encodings import DotStep, decode, dot_add
from bevel.ir.expression import ZERO, Expression, constant
from bevel.ir.graph import points_in
from bevel.ir.loops import Buffer
from bevel.ir.rewrite import bind
from bevel.ir.types import INT32
from bevel.kernels.emitter import Emitter
from bevel.kernels.epilogue import has_functions, operations_in, write_result
from bevel.kernels.generator import Plan
from bevel.kernels.long_sums import LONGEST_PLAIN_DEPTH, spans
from bevel.kernels.nest import Nest, coordinates
from bevel.kernels.staged.gathering import Gathering
from bevel.kernels.staged.operands import Operands
from bevel.kernels.vectors import Lanes
from bevel.targets import Target

Point = dict[Expression, Expression]
Sums = list[list[Expression]]

_LONGEST_DIRECT_EPILOGUE = 24


@dataclass(frozen=True)
class StagedSchedule:
    instruction: int  # Its position among the target's.
    rows: int
    columns: int  # Of sums, each of which has the instruction's lanes.
    unroll: int
    is_staged: bool  # Otherwise the rows are read where they are.


class Row(NamedTuple):
    buffer: Buffer
    start: int


def is_direct(nest: Nest) -> bool:
    """Whether the epilogue is short enough to be repeated for each sum of a tile."""
    return operations_in(nest) <= _LONGEST_DIRECT_EPILOGUE and not has_functions(nest)


class StagedLoops:
    """A task is one tile's rows. A last one that would stick out overlaps the one before it."""

    def __init__(
        self, operands: Operands, schedule: StagedSchedule, target: Target, gathering: Gathering
    ) -> None:
        self._operands, self._schedule, self._gathering = operands, schedule, gathering
        self._emitter = Emitter(target, operands.nest.output)
        self._instruction = instruction = target.instructions[schedule.instruction]
        self._width = schedule.columns * instruction.lanes
        self._steps = math.ceil(int(points_in(operands.depth)) / instruction.depth)
        self._panels = index.ceiling_divide(points_in(operands.columns), self._width)
        dot, encoding = instruction.dot, gathering.encoding
        order = dot.right_order if dot and not gathering.is_shuffled else ()
        self._packed = operands.panels(instruction.depth, order, self._width)
        self._whole, self._firsts = operands.first_sums(encoding.offset if encoding else 0)
        self._scratch_bytes = 0

    def write(self, cost: float) -> Plan:
        operands, emitter, height = self._operands, self._emitter, self._schedule.rows
        count = points_in(operands.rows)
        extents = [*(one.extent for one in operands.batch), index.ceiling_divide(count, height)]
        for *place, tile in emitter.tasks(extents):
            batch = dict(zip(operands.batch, place, strict=True))
            top = (
                tile * height if count % height is ZERO else minimum(tile * height, count - height)
            )
            rows = self._stage(batch, top) if self._schedule.is_staged else self._find(batch, top)
            matrix = index.flatten(place, extents[:-1])
            for panel in emitter.loop("panel", self._panels):
                first = operands.first_column(panel, self._width)
                sums = self._first_sums(matrix * points_in(operands.columns) + first)
                self._sum(sums, rows, matrix * self._panels + panel)
                for row, column, lanes, total in self._results(sums):
                    at = batch | coordinates(top + row, operands.rows)
                    at |= coordinates(first + column + lanes.position, operands.columns)
                    write_result(emitter, operands.nest, self._whole, at, lanes, total)
        tasks = index.product(extents)
        work = round(cost / int(tasks))
        kernel = emitter.kernel("contract", self._schedule, tasks, work, self._scratch_bytes)
        return Plan(kernel, list(filter(None, [self._packed, self._firsts])))

    def _find(self, batch: Point, top: Expression) -> list[Row]:
        operands = self._operands
        at = batch | coordinates(top, operands.rows) | {operands.depth[0]: ZERO}
        strides = (index.stride_along(operands.left.operands[1], one) for one in operands.rows)
        stride = next((int(one) for one in strides if one is not None), 0)
        first = self._emitter.row(bind(operands.left, at), None).raw
        return [Row(first, row * stride) for row in range(self._schedule.rows)]

    def _stage(self, batch: Point, top: Expression) -> list[Row]:
        """What follows a row within its last step is left as it is, since its weights are 0."""
        operands, emitter, height = self._operands, self._emitter, self._schedule.rows
        stride = self._steps * self._instruction.depth
        staged = self._temporary(Buffer("staged", self._gathering.stored), height * stride)
        for row in emitter.loop("row", height):
            left = bind(operands.left, batch | coordinates(top + row, operands.rows))
            self._gathering.write(emitter, left, staged, row * stride)
        return [Row(staged, row * stride) for row in range(height)]

    def _temporary(self, buffer: Buffer, size: int) -> Buffer:
        place = math.ceil(self._scratch_bytes / 8) * 8 // buffer.dtype.size
        self._scratch_bytes = (place + size) * buffer.dtype.size
        return self._emitter.temporary(buffer.name, buffer.dtype, size, constant(place))

    def _first_sums(self, column: Expression) -> Sums:
        lanes, zero = Lanes.full(self._instruction.lanes), constant(0, self._instruction.dtype)
        places = (column + start + lanes.position for start in range(0, self._width, lanes.width))
        firsts = [self._firsts.output.read(one) if self._firsts else zero for one in places]
        return [
            [self._emitter.mutable(lanes.vectorise(one), "sum") for one in firsts]
            for _ in range(self._schedule.rows)
        ]

    def _sum(self, sums: Sums, rows: Sequence[Row], panel: Expression) -> None:
        """The pointers move, so that offsets are small constants. Vectors reach only a few."""
        emitter, unroll, whole = self._emitter, self._schedule.unroll, self._packed.output.raw
        group, is_each_step = self._instruction.depth, emitter.target.has_vectors
        start = panel * self._steps * self._width * group
        columns = emitter.moving(emitter.point(Buffer("columns", whole.dtype), whole, start))
        if is_each_step:
            rows = [Row(emitter.point(one, one, constant(at)), 0) for one, at in rows]
        moving = {one: emitter.moving(one) for one in dict.fromkeys(row.buffer for row in rows)}
        rows = [Row(moving[one], at) for one, at in rows]

        def take(steps: int, moves: bool) -> None:
            for step in range(steps):
                self._step(sums, rows, columns, step)
            for pointer in (*moving.values(), columns) if moves else ():
                size = self._width * group if pointer is columns else group
                emitter.advance(pointer, constant(steps * size))

        rounds = self._steps // unroll if self._steps >= 2 * unroll else 0
        flat, count = [one for row in sums for one in row], constant(rounds)
        for span in spans(emitter, flat, (ZERO, count), count, unroll * group, LONGEST_PLAIN_DEPTH):
            for _ in emitter.loop("turn", rounds, *span):
                for steps in [1] * unroll if is_each_step else [unroll]:
                    take(steps, moves=True)
        rest = self._steps - rounds * unroll
        for steps in [1] * rest if is_each_step else [rest]:
            take(steps, moves=is_each_step)

    def _step(self, sums: Sums, rows: Sequence[Row], columns: Buffer, step: int) -> None:
        """Each operand is loaded just before its first use, so the longer side passes through."""
        emitter, group, width = self._emitter, self._instruction.depth, self._schedule.columns
        size = group * self._instruction.lanes
        pairs = list(itertools.product(range(len(rows)), range(width)))
        if len(rows) < width:
            pairs.sort(key=lambda pair: pair[1])
        lefts: dict[int, Expression] = {}
        rights: dict[int, Expression] = {}
        for row, at in pairs:
            if at not in rights:
                right = self._right(columns, (step * width + at) * size, size)
                rights[at] = emitter.let(right, "right")
            if row not in lefts:
                left = self._left(rows[row].buffer, rows[row].start + step * group)
                lefts[row] = emitter.let(left, "left")
            emitter.assign(sums[row][at], self._added(lefts[row], rights[at], sums[row][at]))

    def _left(self, rows: Buffer, start: int) -> Expression:
        """Two words of staged rows are known to be aligned, and so are loaded together."""
        group = self._instruction.depth
        if group == 1:
            return cast(rows.read(start), self._instruction.dtype)
        if self._schedule.is_staged and group * rows.dtype.size == 2 * INT32.size:
            words = self._emitter.view(rows, INT32, constant(start))
            return vector_of([words.read(0), words.read(1)])
        lanes = Lanes.full(group)
        return reinterpret(lanes.vectorise(rows.read(start + lanes.position)), INT32)

    def _right(self, columns: Buffer, start: int, count: int) -> Expression:
        lanes, dot, encoding = (
            Lanes.full(count),
            self._instruction.dot,
            self._packed.output.encoding,
        )
        stored = lanes.vectorise(columns.read(start + lanes.position))
        if dot and dot.depth > 1:
            return reinterpret(cast(stored, dot.right), INT32)
        return decode(stored, encoding, self._instruction.dtype) if encoding else stored

    def _added(self, left: Expression, right: Expression, total: Expression) -> Expression:
        dot = self._instruction.dot
        if dot:
            return dot_add(DotStep(dot, None), left, right, total)
        return multiply_add(broadcast(left, total.lanes), right, total)

    def _results(self, sums: Sums) -> Iterator[tuple[Expression, Expression, Lanes, Expression]]:
        """Yields the row, the column, the lanes and the sums of each piece of the epilogue."""
        emitter, target, held = self._emitter, self._emitter.target, self._instruction.lanes
        is_vector = target.has_vectors and self._width % target.lanes == 0
        lanes = Lanes.full(target.lanes if is_vector else held)
        joined = lanes.width // held
        pieces = [
            (row, at * held, vector_of(totals[at : at + joined]) if joined > 1 else totals[at])
            for at in range(0, self._schedule.columns, joined)
            for row, totals in enumerate(sums)
        ]
        if is_direct(self._operands.nest) or len(pieces) == 1:
            yield from ((constant(row), constant(at), lanes, one) for row, at, one in pieces)
            return
        waiting = self._temporary(Buffer("sums", self._instruction.dtype), len(sums) * self._width)
        for row, column, total in pieces:
            emitter.store(waiting, row * self._width + column, total)
        for number in emitter.loop("row", len(sums)):
            for piece in emitter.loop("piece", self._width // lanes.width):
                start = piece * lanes.width
                total = lanes.vectorise(waiting.read(number * self._width + start + lanes.position))
                yield number, start, lanes, total
