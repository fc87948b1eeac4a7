"""The contraction generator: register tiles within cache blocks, packing, and tasks.

The right operand is packed in panels as wide as a tile. A task is one panel times one block of
rows, so there are many, and neighbours share their rows. Within a task, the depth is cut into
slices that keep the panel in cache while the block's tiles pass over it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from bevel.ir import index, loops
from bevel.ir.arithmetic import maximum, minimum, select
from bevel.ir.expression import ONE, TRUE, ZERO, Expression, constant, variable
from bevel.ir.graph import points_in
from bevel.ir.loops import Buffer
from bevel.ir.rewrite import bind, guarded, substitute
from bevel.kernels.contraction import Contraction
from bevel.kernels.emitter import Emitter
from bevel.kernels.generator import Context, Plan
from bevel.kernels.nest import Nest, axis, coordinates
from bevel.kernels.tile import UNROLL, Lookahead, Tile
from bevel.kernels.vectors import Lanes, vector_steps

_TALLEST_TILE = 8  # Each row takes a general register.
_WIDEST_TILE = 8
_FEWEST_OPEN_ROWS = 48  # An open number of rows may be far above the typical one.


@dataclass(frozen=True)
class ContractionSchedule:
    rows: int  # Of a register tile.
    vectors: int
    tiles_in_block: int
    slice: int | None  # How much of the outermost depth is summed at a time; None is all of it.


class ContractionGenerator:
    def __init__(self, contraction: Contraction, context: Context) -> None:
        self._contraction, self._context = contraction, context
        self._rows = context.points(contraction.rows)
        if not points_in(contraction.rows).is_constant:
            self._rows = max(self._rows, _FEWEST_OPEN_ROWS)
        self._columns = context.points(contraction.columns)
        self._depth = context.points(contraction.depth)

    def schedules(self) -> Iterator[ContractionSchedule]:
        target, lanes = self._context.target, self._contraction.instruction.lanes
        size = self._contraction.instruction.dtype.size
        for vectors in range(1, _WIDEST_TILE + 1):
            # Besides the sums, registers hold one step of the panel and one left element.
            rows = min((target.registers - vectors - 1) // vectors, _TALLEST_TILE, self._rows)
            if rows < 1:
                continue
            tiles = math.ceil(self._rows / rows)
            row_bytes = self._depth * size
            weights = row_bytes * self._columns
            if weights <= target.level_2_bytes // 4:
                budget = target.level_1_bytes // 2
            else:
                budget = target.level_2_bytes // 2
            most = max(
                budget // (row_bytes * rows), 1 if weights <= target.level_2_bytes // 4 else 16
            )
            most = min(most, 32)
            in_block = math.ceil(tiles / math.ceil(tiles / most))
            yield ContractionSchedule(rows, vectors, in_block, None)

    def cost(self, schedule: ContractionSchedule) -> float:
        instruction, target = self._contraction.instruction, self._context.target
        tiles = math.ceil(self._rows / schedule.rows)
        panels = math.ceil(self._columns / (schedule.vectors * instruction.lanes))
        height = self._rows / tiles
        arithmetic = height * schedule.vectors / instruction.per_cycle
        loads = (height + schedule.vectors) / target.loads_per_cycle
        step = max(arithmetic, loads, instruction.latency) + 0.05 * loads
        return tiles * panels * (self._depth * step + 20)

    def build(self, schedule: ContractionSchedule) -> Plan:
        return _Writer(self._contraction, schedule, self._context).write()


class _Writer:
    def __init__(
        self, contraction: Contraction, schedule: ContractionSchedule, context: Context
    ) -> None:
        self._contraction, self._schedule, self._context = contraction, schedule, context
        self._emitter = Emitter(context.target, contraction.nest.output)
        self._dtype, self._lanes = contraction.instruction.dtype, contraction.instruction.lanes
        self._width = schedule.vectors * self._lanes
        self._rows, self._columns = points_in(contraction.rows), points_in(contraction.columns)
        self._tiles = index.ceiling_divide(self._rows, schedule.rows)
        self._panels = index.ceiling_divide(self._columns, self._width)
        self._panel_size = points_in(contraction.depth) * self._width
        self._packed, self._zeros = self._pack(), self._run_of_zeros()

    def write(self) -> Plan:
        contraction, schedule, emitter = self._contraction, self._schedule, self._emitter
        blocks = index.ceiling_divide(self._tiles, schedule.tiles_in_block)
        extents = [*(one.extent for one in contraction.batch), blocks, self._panels]
        for *point, block, panel in emitter.tasks(extents):
            first = block * schedule.tiles_in_block
            end = minimum(first + schedule.tiles_in_block, self._tiles)
            self._write_task(dict(zip(contraction.batch, point, strict=True)), first, end, panel)
        sums = schedule.tiles_in_block * schedule.rows * self._width if schedule.slice else 0
        steps = minimum(self._tiles, schedule.tiles_in_block) * points_in(contraction.depth)
        work = steps * math.ceil(
            schedule.rows * schedule.vectors / contraction.instruction.per_cycle
        )
        kernel = emitter.kernel(
            "contract",
            schedule,
            index.product(extents),
            work,
            sums * self._dtype.size,
        )
        return Plan(kernel, [*contraction.preparations, self._packed, *filter(None, [self._zeros])])

    def _pack(self) -> Nest:
        """The right operand in panels. Columns past the last are zero."""
        contraction = self._contraction
        panel, within = axis("panel", self._panels), variable("within", self._width)
        column = panel * self._width + within
        exists = TRUE if self._columns % self._width is ZERO else column < self._columns
        value = guarded(exists, bind(contraction.right, coordinates(column, contraction.columns)))
        axes = [*contraction.batch, panel, *contraction.depth, within]
        return contraction.nest.prepare("packed", axes, value)

    def _run_of_zeros(self) -> Nest | None:
        contraction = self._contraction
        if contraction.left.operands[0] is TRUE:
            return None
        run = variable("run", contraction.depth[-1].extent)
        return contraction.nest.prepare("zeros", [run], constant(0, self._dtype))

    def _write_task(
        self,
        batch: dict[Expression, Expression],
        first: Expression,
        end: Expression,
        number: Expression,
    ) -> None:
        contraction, schedule, emitter = self._contraction, self._schedule, self._emitter
        matrix = index.flatten(list(batch.values()), [one.extent for one in batch])
        start = (matrix * self._panels + number) * self._panel_size
        panel = emitter.point(Buffer("panel", self._dtype), self._packed.output, start)
        extent = contraction.depth[0].extent
        slices = maximum(index.ceiling_divide(extent, schedule.slice), 1) if schedule.slice else ONE
        for part in emitter.loop("slice", slices):
            begin = part * (schedule.slice or 0)
            span = (begin, minimum(begin + schedule.slice, extent) if schedule.slice else extent)
            for position in emitter.loop("tile", self._tiles, first, end):
                lookahead = self._lookahead(panel, position - first)
                zeros = self._zeros.output if self._zeros else None
                tile = Tile(
                    contraction.instruction,
                    schedule.vectors,
                    contraction.depth,
                    panel,
                    zeros,
                    lookahead,
                )
                sums = self._place_for_sums(position - first)
                top, height = self._rows_of_tile(position)
                self._write_tile(tile, batch, top, height, span, sums)
                for _ in emitter.when(part >= slices - 1):
                    self._write_epilogue(batch, top, height, number, sums)

    def _lookahead(self, panel: Buffer, number: Expression) -> Lookahead | None:
        """Each tile of a block fetches its share of the next panel, which lies right after this."""
        tiles = min(self._context.typical(self._tiles), self._schedule.tiles_in_block)
        weights = self._context.typical(self._panel_size * self._panels) * self._dtype.size
        if tiles < 2 or weights <= self._context.target.level_2_bytes // 4:
            return None
        stride = math.ceil(self._width / tiles)
        lines = math.ceil(stride * UNROLL * self._dtype.size / loops.ALIGNMENT)
        start = self._panel_size + number * points_in(self._contraction.depth) * stride
        return Lookahead(
            self._emitter.point(Buffer("next", self._dtype), panel, start), constant(stride), lines
        )

    def _place_for_sums(self, number: Expression) -> Buffer:
        """Sums that wait for the next slice stay in scratch memory."""
        size = self._schedule.rows * self._width
        place = number * size if self._schedule.slice else None
        return self._emitter.temporary("sums", self._dtype, size, place)

    def _rows_of_tile(self, position: Expression) -> tuple[Expression, Expression]:
        """Tiles differ by at most one row: a last one of a row or two would wait on itself."""
        short = self._rows // self._tiles
        tall_tiles = self._rows - short * self._tiles
        top = position * short + minimum(position, tall_tiles)
        return top, select(position < tall_tiles, short + 1, short)

    def _heights(self) -> list[int]:
        if self._rows.known is None:
            return list(range(self._schedule.rows, 0, -1))
        tiles = max(int(self._tiles), 1)
        return sorted(
            {self._rows.known // tiles, math.ceil(self._rows.known / tiles)}, reverse=True
        )

    def _write_tile(
        self,
        tile: Tile,
        batch: dict[Expression, Expression],
        top: Expression,
        height: Expression,
        span: tuple[Expression, Expression],
        sums: Buffer,
    ) -> None:
        contraction, emitter, lanes = self._contraction, self._emitter, Lanes.full(self._lanes)

        def place(row: int, vector: int) -> int:
            return row * self._width + vector * self._lanes

        def start_from(row: int, vector: int) -> Expression:
            return lanes.vectorise(sums.read(place(row, vector) + lanes.position, span[0] > 0))

        for count in self._heights():
            for _ in emitter.when(height.equals(count)):
                points = [coordinates(top + row, contraction.rows) for row in range(count)]
                rows = [bind(contraction.left, batch | point) for point in points]
                for row, totals in enumerate(tile.emit(emitter, rows, span, start_from)):
                    for vector, total in enumerate(totals):
                        emitter.store(sums, place(row, vector), total)

    def _write_epilogue(
        self,
        batch: dict[Expression, Expression],
        top: Expression,
        height: Expression,
        panel: Expression,
        sums: Buffer,
    ) -> None:
        contraction, nest, emitter = self._contraction, self._contraction.nest, self._emitter
        total = loops.local("total", self._dtype)
        epilogue = substitute(nest.value, {contraction.reduction: total})
        for row, column, lanes in self._vectors_of_tile(height, panel):
            at = batch | coordinates(top + row, contraction.rows)
            at |= coordinates(panel * self._width + column, contraction.columns)
            value = substitute(bind(epilogue, at), {total: sums.read(row * self._width + column)})
            lanes.store(emitter, nest.output, bind(nest.offset, at), lanes.vectorise(value))

    def _vectors_of_tile(
        self, height: Expression, panel: Expression
    ) -> Iterator[tuple[Expression, Expression, Lanes]]:
        """Yields the row and the column within the tile, and the lanes in use."""
        emitter, full = self._emitter, Lanes.full(self._lanes)
        rest = self._columns % self._width
        is_whole = TRUE if rest is ZERO else panel < self._columns // self._width
        for whole in emitter.branch(is_whole):
            for row in emitter.loop("row", self._schedule.rows, 0, height):
                if whole:
                    for start in range(0, self._width, self._lanes):
                        yield row, start + full.position, full
                else:
                    end = index.ceiling_divide(rest, self._lanes)
                    for column, lanes in vector_steps(emitter, rest, self._lanes, ZERO, end):
                        yield row, column, lanes
