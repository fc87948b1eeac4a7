"""The generator for block-quantized weights: which instruction, and which tile.

The weights lie in one order for all schedules, so a dynamic M gets a GEMV and a GEMM in one kernel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bevel.compiler.backends.common import costs
from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.dispatch import DispatchGenerator
from bevel.compiler.backends.common.generator import Generator
from bevel.compiler.backends.common.nest import Plan
from bevel.compiler.backends.cpu.blocks.loops import BlockLoops, BlockSchedule
from bevel.compiler.backends.cpu.blocks.products import Products, products_for
from bevel.compiler.backends.cpu.blocks.recognition import BlockGemm
from bevel.compiler.ir.blocks import PANEL
from bevel.compiler.ir.graph import points_in

_LOOKAHEAD = 32
_TUNED_LOOKAHEADS = (0, 16, 32, 64)
_TUNED_TILES_IN_BLOCK = (6, 16, 40)
_TILES_IN_BLOCK = (4, 40)  # The least and the most.
_MOST_STREAMS = 4


def block_generator(gemm: BlockGemm, context: Context) -> Generator[Any]:
    rows = points_in(gemm.m)
    general = BlockGenerator(gemm, context, max(context.likely_values(rows)))
    if rows.is_constant:
        return general
    return DispatchGenerator(rows, BlockGenerator(gemm, context, 1), general, context)


class BlockGenerator:
    """Its schedules are right for any M, and meant for up to `most_rows`."""

    def __init__(self, gemm: BlockGemm, context: Context, most_rows: int) -> None:
        self._gemm, self._context, self._most_rows = gemm, context, most_rows
        self._products = products_for(gemm, context.target.isa)
        self._columns, self._lanes = context.points(gemm.n), gemm.instruction.lanes

    def schedules(self) -> Iterator[BlockSchedule]:
        for name, products in self._products.items():
            for rows, vectors in self._tile_shapes(products):
                yield BlockSchedule(name, rows, vectors, self._tiles_in_block(rows), _LOOKAHEAD)

    def all_schedules(self) -> Iterator[BlockSchedule]:
        for usual in self.schedules():
            heights = range(max(usual.rows - 1, 1), usual.rows + 1)
            needed = math.ceil(self._most_rows / usual.rows)
            blocks = dict.fromkeys(min(tiles, needed) for tiles in _TUNED_TILES_IN_BLOCK)
            for rows, tiles, ahead in itertools.product(heights, blocks, _TUNED_LOOKAHEADS):
                yield replace(usual, rows=rows, tiles_in_block=tiles, lookahead=ahead)

    def cost(self, schedule: BlockSchedule) -> float:
        def cost_at(sizes: Context) -> float:
            return self._cost_for(schedule, min(sizes.points(self._gemm.m), self._most_rows))

        return costs.over_likely_sizes(self._context, cost_at)

    def cost_at(self, schedule: BlockSchedule, sizes: Context) -> float:
        return self._cost_for(schedule, sizes.points(self._gemm.m))

    def packing(self, schedule: BlockSchedule) -> None:
        return None

    def build(self, schedule: BlockSchedule) -> Plan:
        gemm, context = self._gemm, self._context
        loops = BlockLoops(gemm, schedule, self._products[schedule.instruction], context.target)
        cycles = self._cost_for(schedule, schedule.rows) / self._tiles_across(schedule)
        return loops.write(context.points(gemm.m), cycles)

    def _tile_shapes(self, products: Products) -> Iterator[tuple[int, int]]:
        """A power of two of vectors, so that they make a part of a panel, or whole panels."""
        target, instruction = self._context.target, products.instruction
        widest = min(_MOST_STREAMS * PANEL, 2 * self._columns)
        for rows, registers in costs.tile_shapes(target, instruction, self._most_rows):
            vectors, rest = divmod(registers, products.registers)
            is_narrow = vectors == 1 or vectors * self._lanes <= widest
            if not rest and vectors.bit_count() == 1 and is_narrow:
                yield rows, vectors

    def _tiles_in_block(self, rows: int) -> int:
        """Their rows stay in the second-level cache, while all the weights pass."""
        gemm, (fewest, most) = self._gemm, _TILES_IN_BLOCK
        depth = gemm.k[0].extent
        row_bytes = 4 * int(gemm.activations.length(depth) if gemm.activations else depth)
        fitting = self._context.target.core.level_2_bytes // 3 // (rows * row_bytes)
        return min(max(fitting, fewest), most)

    def _tiles_across(self, schedule: BlockSchedule) -> int:
        return math.ceil(self._columns / (schedule.vectors * self._lanes))

    def _cost_for(self, schedule: BlockSchedule, rows: int) -> float:
        target, encoding = self._context.target, self._gemm.matrix.encoding
        products, prices = self._products[schedule.instruction], target.core.prices
        steps, vectors = encoding.blocks * products.steps, schedule.vectors
        registers = vectors * products.registers
        each = costs.of_tiles(target, products.instruction, rows, schedule.rows, registers, steps)
        tiles = math.ceil(rows / schedule.rows)
        operands = tiles * vectors * products.unpacking + rows / products.instruction.left_lanes
        each += steps * operands * prices.unpacking
        each += rows * vectors * encoding.blocks * prices.scaled_vector
        streams = math.ceil(vectors * self._lanes / PANEL)
        weights = self._columns * encoding.depth * encoding.bits / 8
        weights *= 1 + prices.lone_stream / streams
        return costs.with_streaming(target, self._tiles_across(schedule) * each, weights)
