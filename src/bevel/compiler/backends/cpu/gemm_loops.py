"""The loops around a GEMM's microkernel: tasks, packing, slices and the epilogue."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.epilogue import is_short_epilogue, write_result
from bevel.compiler.backends.common.long_sums import Span
from bevel.compiler.backends.common.nest import Plan, coordinates
from bevel.compiler.backends.common.vectors import Lanes, vector_steps
from bevel.compiler.backends.cpu.microkernel import Lookahead, Microkernel
from bevel.compiler.backends.cpu.paired_microkernel import microkernel_for
from bevel.compiler.backends.cpu.row_tiles import RowTiles
from bevel.compiler.backends.cpu.tiling import TiledGemm
from bevel.compiler.ir import index, loops
from bevel.compiler.ir.arithmetic import maximum, minimum, select
from bevel.compiler.ir.expression import FALSE, TRUE, ZERO, Expression, constant, variable
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import bind
from bevel.targets import Target

Point = dict[Expression, Expression]

_MOST_SLICES = 128  # A sum is rounded after each.


@dataclass(frozen=True)
class GemmSchedule:
    kind: ClassVar = "contraction"
    rows: int  # Of a register tile.
    vectors: int
    tiles_in_block: int  # At most: blocks are made equal.
    slice: int | None = None  # Steps of the outermost K that are summed at a time; None is all.
    lookahead: int = 0  # Cache lines of the next slice that each round of a tile asks for.


@dataclass(frozen=True)
class _Place:
    """Where one tile lies in the result."""

    batch: Point
    tile: Expression
    top: Expression
    height: Expression
    panel: Expression
    panel_in_all: Expression  # Counted through the whole batch.


class GemmLoops:
    """A task is one tile, so work divides evenly among any number of threads.

    Tasks are numbered by batch, block, panel and tile. A thread does those of one block and one
    panel together, as a *pass*.
    """

    def __init__(
        self, gemm: TiledGemm, schedule: GemmSchedule, target: Target, typical_m: int = 0
    ) -> None:
        self._gemm, self._schedule = gemm, schedule
        self._emitter = Emitter(target, gemm.nest.output)
        self._dtype, self._lanes = gemm.instruction.dtype, gemm.instruction.lanes
        self._width = schedule.vectors * self._lanes
        self._rows, self._columns = points_in(gemm.m), points_in(gemm.n)
        self.tiles = RowTiles(self._rows, schedule.rows, schedule.tiles_in_block, typical_m)
        self._panels = index.ceiling_divide(self._columns, self._width)
        is_whole_sum = schedule.slice is None and len(self.tiles.heights()) <= 2
        self._is_direct = is_whole_sum and is_short_epilogue(gemm)
        self._steps, left = gemm.steps, gemm.left
        self._step_size = self._width * gemm.instruction.depth  # In a panel.
        self._packed = gemm.panels(self._width)
        self._corrections = gemm.corrections(self._width)
        run = variable("run", gemm.k[-1].extent)
        self._zeros = None if left.guard is TRUE else gemm.nest.zeros_for(left, run)

    def write(self) -> Plan:
        gemm, schedule, emitter = self._gemm, self._schedule, self._emitter
        extents = [*(one.extent for one in gemm.batch), self.tiles.blocks, self._panels]
        passes, in_block = index.product(extents), emitter.let(self.tiles.in_block, "in_block")
        first, end = loops.FIRST_TASK // in_block, index.ceiling_divide(loops.END_TASK, in_block)
        for number in emitter.loop("pass", passes, first, end):
            *batch, block, panel = index.unflatten(number, extents)
            first_tile = block * in_block
            start = maximum(loops.FIRST_TASK - number * in_block, 0)
            stop = minimum(
                loops.END_TASK - number * in_block, minimum(in_block, self.tiles.count - first_tile)
            )
            self._write_pass(
                dict(zip(gemm.batch, batch, strict=True)), panel, first_tile, (start, stop)
            )
        sums = schedule.rows * schedule.vectors
        work = index.product(self._steps) * math.ceil(sums / gemm.instruction.per_cycle)
        waiting = schedule.tiles_in_block * sums * self._lanes if schedule.slice else 0
        tasks, scratch_bytes = passes * self.tiles.in_block, waiting * self._dtype.size
        kernel = emitter.kernel("contract", schedule, tasks, work + 2 * sums, scratch_bytes)
        constants = filter(None, [self._packed, self._zeros, self._corrections])
        return Plan(kernel, [*gemm.preparations, *constants])

    def _write_pass(
        self, batch: Point, panel: Expression, first_tile: Expression, tiles: Span
    ) -> None:
        gemm, emitter = self._gemm, self._emitter
        matrix = index.flatten(list(batch.values()), [one.extent for one in batch])
        whole, counted = self._packed.output.raw, matrix * self._panels + panel
        start = counted * index.product(self._steps) * self._step_size
        packed = emitter.point(Buffer("panel", whole.dtype), whole, start)
        zeros, vectors = self._zeros.output if self._zeros else None, self._schedule.vectors
        for span, is_last in self._slices():
            for number in emitter.loop("tile", self.tiles.in_block, *tiles):
                top = emitter.let(self.tiles.top(own := first_tile + number), "top")
                place = _Place(batch, own, top, self.tiles.height(own), panel, counted)
                ahead = self._lookahead(packed, span, number)
                tile = microkernel_for(gemm.instruction)(
                    gemm.instruction, vectors, gemm.k, packed, zeros, ahead
                )
                sums = self._memory_for_sums(number)
                is_direct = emitter.let(self._is_whole(place) if self._is_direct else FALSE)
                for totals in self._write_tile(tile, place, span, sums):
                    for direct in emitter.branch(is_direct):
                        if direct:
                            self._finish(place, totals)
                        else:
                            self._store(sums, totals)
                for _ in emitter.when(is_last & ~is_direct):
                    self._write_epilogue(place, sums)

    def _slices(self) -> Iterator[tuple[Span, Expression]]:
        """Yields each range of the outermost axis of K, and whether it is the last."""
        extent = self._steps[0]
        if self._schedule.slice is None:
            yield (ZERO, extent), TRUE
            return
        length = maximum(index.ceiling_divide(extent, _MOST_SLICES), self._schedule.slice)
        count = maximum(index.ceiling_divide(extent, length), 1)
        for number in self._emitter.loop("slice", count):
            yield (number * length, minimum(number * length + length, extent)), number >= count - 1

    def _lookahead(self, panel: Buffer, span: Span, number: Expression) -> Lookahead | None:
        """Each tile of a block fetches its share of what follows this slice in memory.

        After the last panel, that is the weights of the next layer.
        """
        if not self._schedule.lookahead:
            return None
        begin, end = (bound * index.product(self._steps[1:]) for bound in span)
        stride = index.ceiling_divide(self._step_size, self.tiles.in_block)
        start = end * self._step_size + (number * (end - begin) - begin) * stride
        following = self._emitter.point(Buffer("next", panel.dtype), panel, start)
        return Lookahead(following, stride, self._schedule.lookahead)

    def _memory_for_sums(self, number: Expression) -> Buffer:
        """Sums that wait for the next slice stay in scratch memory."""
        size = self._schedule.rows * self._width
        place = number * size if self._schedule.slice else None
        return self._emitter.temporary("sums", self._dtype, size, place)

    def _write_tile(
        self, tile: Microkernel, place: _Place, span: Span, sums: Buffer
    ) -> Iterator[list[list[Expression]]]:
        """Yields the accumulators, by row and vector, within the code for each height."""
        gemm, emitter, lanes = self._gemm, self._emitter, Lanes.full(self._lanes)

        def start_from(row: int, vector: int) -> Expression:
            column, is_resumed = vector * self._lanes + lanes.position, span[0] > 0
            total = sums.read(row * self._width + column, is_resumed)
            if self._corrections:
                first = self._corrections.output.read(place.panel_in_all * self._width + column)
                total = select(is_resumed, total, first)
            return lanes.vectorize(total)

        for applies, offsets in self.tiles.variants(place.tile):
            for _ in emitter.when(applies):
                points = [coordinates(place.top + row, gemm.m) for row in offsets]
                rows = [bind(gemm.left, place.batch | point) for point in points]
                yield tile.emit(emitter, rows, span, start_from)

    def _store(self, sums: Buffer, totals: list[list[Expression]]) -> None:
        for row, vectors in enumerate(totals):
            for vector, total in enumerate(vectors):
                self._emitter.store(sums, row * self._width + vector * self._lanes, total)

    def _finish(self, place: _Place, totals: list[list[Expression]]) -> None:
        """The epilogue, straight from the registers."""
        lanes = Lanes.full(self._lanes)
        for row, vectors in enumerate(totals):
            for vector, total in enumerate(vectors):
                column = vector * self._lanes + lanes.position
                self._write_result(place, (constant(row), column), lanes, total)

    def _write_epilogue(self, place: _Place, sums: Buffer) -> None:
        """The sums pass through memory, so one short loop serves tiles of every height."""
        for row, column, lanes in self._vectors_of_tile(place):
            total = lanes.vectorize(sums.read(row * self._width + column))
            self._write_result(place, (row, column), lanes, total)

    def _write_result(self, place: _Place, within: Span, lanes: Lanes, total: Expression) -> None:
        gemm, (row, column) = self._gemm, within
        at = place.batch | coordinates(place.top + row, gemm.m)
        at |= coordinates(place.panel * self._width + column, gemm.n)
        write_result(self._emitter, gemm.nest, gemm.reduction, at, lanes, total)

    def _is_whole(self, place: _Place) -> Expression:
        """Whether the panel has all its columns."""
        return (
            TRUE
            if self._columns % self._width is ZERO
            else place.panel < self._columns // self._width
        )

    def _vectors_of_tile(self, place: _Place) -> Iterator[tuple[Expression, Expression, Lanes]]:
        """Yields the row and the column within the tile, and the lanes in use."""
        emitter, full = self._emitter, Lanes.full(self._lanes)
        rest = self._columns % self._width
        for whole in emitter.branch(FALSE if self._is_direct else self._is_whole(place)):
            for row in emitter.loop("row", self._schedule.rows, 0, place.height):
                if whole:
                    for start in range(0, self._width, self._lanes):
                        yield row, start + full.position, full
                else:
                    end = index.ceiling_divide(rest, self._lanes)
                    for column, lanes in vector_steps(emitter, rest, self._lanes, ZERO, end):
                        yield row, column, lanes
