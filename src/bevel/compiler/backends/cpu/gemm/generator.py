"""The GEMM generator: which tile, and which cache blocks around it.

The right operand is packed in panels as wide as a tile, and the rows are cut into blocks of tiles.
Each block meets each panel in turn. If a panel would not stay in cache while the block's tiles
pass over it, the depth is summed in slices.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from bevel.compiler.backends.common import costs
from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.nest import Plan
from bevel.compiler.backends.cpu.gemm.gemv import suits_streams
from bevel.compiler.backends.cpu.gemm.loops import GemmLoops, GemmSchedule
from bevel.compiler.backends.cpu.gemm.microkernel import lines_ahead, steps_in_round
from bevel.compiler.backends.cpu.gemm.tiling import TiledGemm
from bevel.compiler.backends.cpu.gemm.transposed_epilogue import (
    MOST_WAITING_SUMS,
    suits_transposing,
)
from bevel.compiler.backends.cpu.gemm.widening import widening_operations
from bevel.compiler.ir import index
from bevel.compiler.ir.expression import TRUE
from bevel.compiler.ir.graph import points_in
from bevel.compiler.passes.weight_bounds import FLIPPED_VECTORS

_TUNED_TILES_IN_BLOCK = (3, 6, 12, 24, 48, 128)
_TILES_IN_BLOCK = (6, 40)  # The least and the most.
_SHALLOW, _WIDE = 32, 1024  # K and N.
_ENOUGH_STREAMS, _MOST_STREAMS = 3, 4
_LEAST_STREAMED_BYTES = 2**17  # Shorter streams end before the hardware runs ahead of them.


class GemmGenerator:
    def __init__(self, gemm: TiledGemm, context: Context) -> None:
        self._gemm, self._context = gemm, context
        self._row_counts = context.likely_values(points_in(gemm.m))
        self._columns = context.points(gemm.n)
        self._depth = context.typical(index.product(gemm.steps))  # In steps.
        self._weight_bytes = self._depth * self._columns * gemm.instruction.step_bytes
        if gemm.narrow:
            weights = self._depth * gemm.instruction.depth * self._columns
            self._weight_bytes = gemm.narrow.size_in_bytes(weights)
        # Of all streams of one row. Each takes a register for its sum, and one for its weights.
        self._most_vectors = context.target.isa.registers // 2 - 1
        self._widening = functools.cache(
            lambda vectors: widening_operations(gemm, vectors, context.target)
        )

    def schedules(self) -> Iterator[GemmSchedule]:
        for schedule in itertools.starmap(self._with_blocks, self._tile_shapes()):
            for one in self._ways_to_read(schedule):
                # Each block widens all panels again.
                yield replace(one, tiles_in_block=_TILES_IN_BLOCK[1]) if one.widens_panel else one

    def all_schedules(self) -> Iterator[GemmSchedule]:
        instruction = self._gemm.instruction
        most_rows, columns = max(self._row_counts), math.ceil(self._columns / instruction.lanes)
        slices = dict.fromkeys(
            self._slice_in(count) for count in (1, 2, 4) if self._depth >= 128 * count
        )
        for tallest, vectors in self._tile_shapes():
            for rows in range(max(tallest - 1, 1), tallest + 1) if vectors <= columns else ():
                blocks = (min(most, math.ceil(most_rows / rows)) for most in _TUNED_TILES_IN_BLOCK)
                for tiles, length in itertools.product(dict.fromkeys(blocks), slices or [None]):
                    for ahead in 0, lines_ahead(instruction, vectors, tiles):
                        schedule = GemmSchedule(rows, vectors, tiles, length, ahead)
                        yield from self._ways_to_read(schedule)

    def cost(self, schedule: GemmSchedule) -> float:
        return costs.over_likely_sizes(self._context, lambda sizes: self.cost_at(schedule, sizes))

    def cost_at(self, schedule: GemmSchedule, sizes: Context) -> float:
        gemm, target, vectors = self._gemm, self._context.target, schedule.vectors
        instruction, rows = gemm.instruction, sizes.points(gemm.m)
        streams = schedule.streams if rows == 1 else 1
        passes, vectors = math.ceil(self._panels(schedule) / streams), vectors * streams
        each = costs.of_tiles(target, instruction, rows, schedule.rows, vectors, self._depth)
        prices = target.core.prices
        each *= 1 + prices.flipping * gemm.flips
        if gemm.left.guard is not TRUE:
            each += rows * sizes.points(gemm.k[:-1]) * prices.starting_padded_run
        if gemm.narrow:
            each += streams * self._of_widening(schedule, rows)
        weights = self._weight_bytes * (1 + prices.lone_stream / streams if rows == 1 else 1)
        copying = sum(sizes.points(one.axes) for one in gemm.preparations) * prices.copied_element
        multiplying = costs.with_streaming(target, passes * each, weights)
        return sizes.points(gemm.batch) * multiplying + copying

    def packing(self, schedule: GemmSchedule) -> int | None:
        return schedule.vectors if self._gemm.is_packed else None

    def build(self, schedule: GemmSchedule) -> Plan:
        if not schedule.slice and suits_transposing(self._gemm):
            sums = schedule.rows * schedule.vectors * self._gemm.instruction.lanes
            tiles = min(schedule.tiles_in_block, MOST_WAITING_SUMS // sums)
            schedule = replace(schedule, tiles_in_block=tiles)
        return GemmLoops(
            self._gemm, schedule, self._context.target, self._context.points(self._gemm.m)
        ).write()

    def _ways_to_read(self, schedule: GemmSchedule) -> Iterator[GemmSchedule]:
        """With each value of `widens_panel` and of `streams` that may pay."""
        gemm, has_tiles = self._gemm, max(self._row_counts) > schedule.rows
        widenings = [False] * gemm.is_packed
        widenings += [True] * (bool(gemm.narrow) and (has_tiles or not gemm.is_packed))
        for widens, streams in itertools.product(widenings, sorted({1, self._streams(schedule)})):
            yield replace(schedule, widens_panel=widens, streams=streams)

    def _streams(self, schedule: GemmSchedule) -> int:
        is_short = self._weight_bytes < _LEAST_STREAMED_BYTES
        if is_short or min(self._row_counts) > 1 or not suits_streams(self._gemm):
            return 1
        fitting = self._most_vectors // schedule.vectors
        return max(min(fitting, self._panels(schedule), _MOST_STREAMS), 1)

    def _panels(self, schedule: GemmSchedule) -> int:
        return math.ceil(self._columns / (schedule.vectors * self._gemm.instruction.lanes))

    def _of_widening(self, schedule: GemmSchedule, rows: int) -> float:
        """For all the rows, against one panel."""
        prices, tiles = self._context.target.core.prices, math.ceil(rows / schedule.rows)
        vectors, operations = self._depth * schedule.vectors, self._widening(schedule.vectors)
        is_alone = self._gemm.is_packed and rows <= schedule.rows // 2
        if is_alone or not schedule.widens_panel:
            return tiles * vectors * (prices.widened_vector + (operations - 1) * prices.operation)
        blocks = math.ceil(tiles / schedule.tiles_in_block)
        return blocks * vectors * (operations + 2) * prices.operation  # With a load and a store.

    def _tile_shapes(self) -> Iterator[tuple[int, int]]:
        """The wider a panel, the more of its steps have a pair to flip."""
        gemm, target = self._gemm, self._context.target
        shapes = costs.tile_shapes(target, gemm.instruction, max(self._row_counts))
        shapes = itertools.islice(shapes, FLIPPED_VECTORS if gemm.flips else None)
        if not (rows := gemm.nest.shared_rows):
            return shapes
        width = self._best_width(rows)
        return (shape for shape in shapes if shape[1] == width)

    def _best_width(self, rows: int) -> int:
        """In vectors. All GEMMs that share their weights arrive at the same."""
        target, instruction = self._context.target, self._gemm.instruction

        def cost(shape: tuple[int, int]) -> float:
            schedule = GemmSchedule(*shape, 1)
            if rows == 1:  # Then it is the streams that matter.
                return min(self.cost_at(one, self._context) for one in self._ways_to_read(schedule))
            tiles = costs.of_tiles(target, instruction, rows, *shape, self._depth)
            return self._panels(schedule) * tiles

        if rows == 1 and not instruction.dot:
            return max(self._most_vectors // _ENOUGH_STREAMS, 1)
        shapes = costs.tile_shapes(target, instruction, rows)
        return min(
            itertools.islice(shapes, FLIPPED_VECTORS if self._gemm.flips else None), key=cost
        )[1]

    def _with_blocks(self, rows: int, vectors: int) -> GemmSchedule:
        target, instruction = self._context.target, self._gemm.instruction
        line_bytes = self._depth * instruction.step_bytes  # Of one row, or of one column.
        fewest, most = _TILES_IN_BLOCK
        if self._depth <= _SHALLOW and self._columns >= _WIDE:
            # Its stores matter most, and the CPU follows only a few rows of those at a time.
            return GemmSchedule(rows, vectors, 2)
        if line_bytes * self._columns <= target.core.level_2_bytes // 3:
            # All panels stay in cache, so a block is small enough for its rows to stay nearer.
            tiles = min(max(target.core.level_1_bytes // 2 // (line_bytes * rows), fewest), most)
            return GemmSchedule(rows, vectors, tiles)
        # Each block has to fetch all panels again, so blocks are large, and fetch ahead.
        if max(self._row_counts) <= rows:  # One tile: the CPU follows its one stream by itself.
            return GemmSchedule(rows, vectors, most)
        tiles = max(math.ceil(min(self._row_counts) / rows), 2)
        if tiles > 2 * most:  # The panels are then in the last cache, and the rows matter more.
            most = max(target.core.level_2_bytes // 3 // (line_bytes * rows), 2 * fewest)
            most = min(most, _TILES_IN_BLOCK[1])
        sharing = math.ceil(tiles / math.ceil(tiles / most))
        return GemmSchedule(
            rows,
            vectors,
            most,
            self._slice(line_bytes * vectors * instruction.lanes),
            lines_ahead(instruction, vectors, sharing),
        )

    def _slice(self, panel_bytes: int) -> int | None:
        """This slice and the next, and the rows that pass them, share the second-level cache."""
        return self._slice_in(
            math.ceil(panel_bytes / (self._context.target.core.level_2_bytes / 2.5))
        )

    def _slice_in(self, slices: int) -> int | None:
        outermost, *inner = self._gemm.steps
        multiple = 1 if inner else steps_in_round(self._gemm.instruction)
        length = math.ceil(self._context.typical(outermost) / slices / multiple) * multiple
        return length if slices > 1 and not self._gemm.flips else None
