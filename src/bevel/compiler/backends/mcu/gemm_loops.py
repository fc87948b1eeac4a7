"""The loops of a microcontroller's GEMM: im2col, the microkernel and the epilogue."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.epilogue import has_functions, operations_in, write_result
from bevel.compiler.backends.common.gemm import Gemm
from bevel.compiler.backends.common.long_sums import LONGEST_PLAIN_DEPTH, spans
from bevel.compiler.backends.common.nest import Nest, Plan, coordinates
from bevel.compiler.backends.common.packing import Panels, offset_correction
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.backends.mcu.im2col import Im2col
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    broadcast,
    cast,
    minimum,
    multiply_add,
    reinterpret,
    vector_of,
)
from bevel.compiler.ir.encodings import DotStep, dot_add
from bevel.compiler.ir.expression import ZERO, Expression, Opcode, constant, find, local, symbols_in
from bevel.compiler.ir.graph import Point, points_in
from bevel.compiler.ir.loops import Buffer, buffer_of
from bevel.compiler.ir.patterns import reductions_in
from bevel.compiler.ir.rewrite import bind, substitute
from bevel.support.types import INT32
from bevel.targets import Target

Accumulators = list[list[Expression]]

_LONGEST_DIRECT_EPILOGUE = 24


@dataclass(frozen=True)
class Im2colSchedule:
    kind: ClassVar = "staged"
    instruction: int  # Its position among the target's.
    rows: int
    columns: int  # Of accumulators, each of which has the instruction's lanes.
    unroll: int
    is_staged: bool  # By im2col. Otherwise the rows are read where they are.


class Row(NamedTuple):
    buffer: Buffer
    start: int


def is_direct(nest: Nest) -> bool:
    """Whether the epilogue is short enough to be repeated for each sum of a tile."""
    return operations_in(nest) <= _LONGEST_DIRECT_EPILOGUE and not has_functions(nest)


def _initial_values(gemm: Gemm, offset: int) -> tuple[Expression, Nest | None]:
    """The part of the nest's value that accumulators hold, and what they start from.

    That is an integer bias, and the correction for the `offset` of the left elements.
    """
    whole: Expression = gemm.reduction
    parts = []
    for node in find(Opcode.ADD, gemm.nest.value):
        if (bias := _bias_in(gemm, node)) is not None:
            whole, parts = node, [bias]
    parts += [offset_correction(gemm, gemm.right, offset)] if offset else []
    if not parts:
        return whole, None
    return whole, gemm.nest.prepare("firsts", [*gemm.batch, *gemm.n], sum(parts[1:], parts[0]))


def _bias_in(gemm: Gemm, addition: Expression) -> Expression | None:
    others = [one for one in addition.operands if one is not gemm.reduction]
    if len(others) != 1 or addition.dtype.is_float or symbols_in(others[0]):
        return None
    rest = substitute(gemm.nest.value, {addition: local("total", addition.dtype)})
    is_constant = others[0].sources <= gemm.nest.constants
    is_by_column = others[0].variables <= {*gemm.batch, *gemm.n}
    return others[0] if is_constant and is_by_column and not reductions_in(rest) else None


class Im2colLoops:
    """A task is one tile's rows. A last one that would stick out overlaps the one before it."""

    def __init__(
        self, gemm: Gemm, schedule: Im2colSchedule, target: Target, im2col: Im2col
    ) -> None:
        self._gemm, self._schedule, self._im2col = gemm, schedule, im2col
        self._emitter = Emitter(target, gemm.nest.output)
        self._instruction = instruction = target.isa.instructions[schedule.instruction]
        self._width = schedule.columns * instruction.lanes
        self._steps = math.ceil(int(points_in(gemm.k)) / instruction.depth)
        dot, encoding = instruction.dot, im2col.encoding
        order = dot.right_order if dot and not im2col.is_shuffled else ()
        self._panels = Panels(gemm.with_flat_k(), self._width, instruction.depth, order, True)
        self._packed = self._panels.packed(
            buffer_of(gemm.right).encoding
        )  # As narrow as they were.
        self._whole, self._firsts = _initial_values(gemm, encoding.offset if encoding else 0)
        self._scratch_bytes = 0

    def write(self, cost: float) -> Plan:
        gemm, emitter, height = self._gemm, self._emitter, self._schedule.rows
        count = points_in(gemm.m)
        extents = [*(one.extent for one in gemm.batch), index.ceiling_divide(count, height)]
        for *place, tile in emitter.tasks(extents):
            batch = dict(zip(gemm.batch, place, strict=True))
            top = (
                tile * height if count % height is ZERO else minimum(tile * height, count - height)
            )
            rows = self._gather(batch, top) if self._schedule.is_staged else self._find(batch, top)
            matrix = index.flatten(place, extents[:-1])
            for panel in emitter.loop("panel", self._panels.count):
                first = self._panels.first_column(panel)
                accumulators = self._first_accumulators(matrix * points_in(gemm.n) + first)
                self._sum(accumulators, rows, matrix * self._panels.count + panel)
                for row, column, lanes, total in self._results(accumulators):
                    at = batch | coordinates(top + row, gemm.m)
                    at |= coordinates(first + column + lanes.position, gemm.n)
                    write_result(emitter, gemm.nest, self._whole, at, lanes, total)
        tasks = index.product(extents)
        work = round(cost / int(tasks))
        kernel = emitter.kernel("contract", self._schedule, tasks, work, self._scratch_bytes)
        return Plan(kernel, list(filter(None, [self._packed, self._firsts])))

    def _find(self, batch: Point, top: Expression) -> list[Row]:
        gemm = self._gemm
        at = batch | coordinates(top, gemm.m) | {gemm.k[0]: ZERO}
        strides = (index.stride_along(gemm.left.offset, one) for one in gemm.m)
        stride = next((int(one) for one in strides if one is not None), 0)
        first = self._emitter.row(bind(gemm.left, at), None).raw
        return [Row(first, row * stride) for row in range(self._schedule.rows)]

    def _gather(self, batch: Point, top: Expression) -> list[Row]:
        """What follows a row within its last step is left as it is, since its weights are 0."""
        gemm, emitter, height = self._gemm, self._emitter, self._schedule.rows
        stride = self._steps * self._instruction.depth
        gathered = self._temporary(Buffer("staged", self._im2col.stored), height * stride)
        for row in emitter.loop("row", height):
            left = bind(gemm.left, batch | coordinates(top + row, gemm.m))
            self._im2col.write(emitter, left, gathered, row * stride)
        return [Row(gathered, row * stride) for row in range(height)]

    def _temporary(self, buffer: Buffer, size: int) -> Buffer:
        place = math.ceil(self._scratch_bytes / 8) * 8 // buffer.dtype.size
        self._scratch_bytes = (place + size) * buffer.dtype.size
        return self._emitter.temporary(buffer.name, buffer.dtype, size, constant(place))

    def _first_accumulators(self, column: Expression) -> Accumulators:
        lanes, zero = Lanes.full(self._instruction.lanes), constant(0, self._instruction.dtype)
        places = (column + start + lanes.position for start in range(0, self._width, lanes.width))
        firsts = [self._firsts.output.read(one) if self._firsts else zero for one in places]
        return [
            [self._emitter.mutable(lanes.vectorize(one), "sum") for one in firsts]
            for _ in range(self._schedule.rows)
        ]

    def _sum(self, accumulators: Accumulators, rows: Sequence[Row], panel: Expression) -> None:
        """The pointers move, so that offsets are small constants. Vectors reach only a few."""
        emitter, unroll, whole = self._emitter, self._schedule.unroll, self._packed.output.raw
        group, is_each_step = self._instruction.depth, emitter.target.isa.has_vectors
        start = panel * self._steps * self._width * group
        columns = emitter.moving(emitter.point(Buffer("columns", whole.dtype), whole, start))
        if is_each_step:
            rows = [Row(emitter.point(one, one, constant(at)), 0) for one, at in rows]
        moving = {one: emitter.moving(one) for one in dict.fromkeys(row.buffer for row in rows)}
        rows = [Row(moving[one], at) for one, at in rows]

        def take(steps: int, moves: bool) -> None:
            for step in range(steps):
                self._step(accumulators, rows, columns, step)
            for pointer in (*moving.values(), columns) if moves else ():
                size = self._width * group if pointer is columns else group
                emitter.advance(pointer, constant(steps * size))

        rounds = self._steps // unroll if self._steps >= 2 * unroll else 0
        flat, count = [one for row in accumulators for one in row], constant(rounds)
        for span in spans(emitter, flat, (ZERO, count), count, unroll * group, LONGEST_PLAIN_DEPTH):
            for _ in emitter.loop("turn", rounds, *span):
                for steps in [1] * unroll if is_each_step else [unroll]:
                    take(steps, moves=True)
        rest = self._steps - rounds * unroll
        for steps in [1] * rest if is_each_step else [rest]:
            take(steps, moves=is_each_step)

    def _step(
        self, accumulators: Accumulators, rows: Sequence[Row], columns: Buffer, step: int
    ) -> None:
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
            emitter.assign(
                accumulators[row][at], self._added(lefts[row], rights[at], accumulators[row][at])
            )

    def _left(self, rows: Buffer, start: int) -> Expression:
        """Two words of im2col rows are known to be aligned, and so are loaded together."""
        group = self._instruction.depth
        if group == 1:
            return cast(rows.read(start), self._instruction.dtype)
        if self._schedule.is_staged and group * rows.dtype.size == 2 * INT32.size:
            words = self._emitter.view(rows, INT32, constant(start))
            return vector_of([words.read(0), words.read(1)])
        lanes = Lanes.full(group)
        return reinterpret(lanes.vectorize(rows.read(start + lanes.position)), INT32)

    def _right(self, columns: Buffer, start: int, count: int) -> Expression:
        lanes, dot, encoding = (
            Lanes.full(count),
            self._instruction.dot,
            self._packed.output.encoding,
        )
        stored = lanes.vectorize(columns.read(start + lanes.position))
        if dot and dot.depth > 1:
            return reinterpret(cast(stored, dot.right), INT32)
        return encoding.decode(stored, self._instruction.dtype) if encoding else stored

    def _added(self, left: Expression, right: Expression, total: Expression) -> Expression:
        dot = self._instruction.dot
        if dot:
            return dot_add(DotStep(dot, None), left, right, total)
        return multiply_add(broadcast(left, total.lanes), right, total)

    def _results(
        self, accumulators: Accumulators
    ) -> Iterator[tuple[Expression, Expression, Lanes, Expression]]:
        """Yields the row, the column, the lanes and the sums of each piece of the epilogue."""
        emitter, target, held = self._emitter, self._emitter.target, self._instruction.lanes
        is_vector = target.isa.has_vectors and self._width % target.isa.lanes == 0
        lanes = Lanes.full(target.isa.lanes if is_vector else held)
        joined = lanes.width // held
        pieces = [
            (row, at * held, vector_of(totals[at : at + joined]) if joined > 1 else totals[at])
            for at in range(0, self._schedule.columns, joined)
            for row, totals in enumerate(accumulators)
        ]
        if is_direct(self._gemm.nest) or len(pieces) == 1:
            yield from ((constant(row), constant(at), lanes, one) for row, at, one in pieces)
            return
        waiting = self._temporary(
            Buffer("sums", self._instruction.dtype), len(accumulators) * self._width
        )
        for row, column, total in pieces:
            emitter.store(waiting, row * self._width + column, total)
        for number in emitter.loop("row", len(accumulators)):
            for piece in emitter.loop("piece", self._width // lanes.width):
                start = piece * lanes.width
                total = lanes.vectorize(waiting.read(number * self._width + start + lanes.position))
                yield number, start, lanes, total
