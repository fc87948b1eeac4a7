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
from bevel.compiler.backends.common.nest import Plan, normalize
from bevel.compiler.backends.cpu.blocks.loops import BlockLoops, BlockSchedule
from bevel.compiler.backends.cpu.blocks.products import Products, products_for
from bevel.compiler.backends.cpu.blocks.recognition import BlockGemm
from bevel.compiler.backends.cpu.gemm.generator import GemmGenerator
from bevel.compiler.backends.cpu.gemm.tiling import as_tiled_gemm
from bevel.compiler.ir.blocks import PANEL
from bevel.compiler.ir.graph import points_in

_LOOKAHEAD = 32
_TUNED_LOOKAHEADS = (0, 16, 32, 64)
_TUNED_TILES_IN_BLOCK = (6, 16, 40)
_TILES_IN_BLOCK = (4, 40)  # The least and the most.
_MOST_STREAMS = 4


def block_generators(gemm: BlockGemm, context: Context) -> Iterator[Generator[Any]]:
    """With many rows of floats, the plain GEMM gains, since it widens each weight only once."""
    rows = points_in(gemm.m)
    general = BlockGenerator(gemm, context, max(context.likely_values(rows)))
    tiled = None if gemm.activations else as_tiled_gemm(normalize(gemm.nest, context), context)
    plain = [GemmGenerator(tiled, context)] if tiled else []
    if rows.is_constant or not context.is_planned(rows):
        yield general
        yield from plain
        return
    both = DispatchGenerator(rows, BlockGenerator(gemm, context, 1), general, context)
    yield from (DispatchGenerator(rows, both, one, context) for one in plain)
    yield from (both, general)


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
        return loops.write(cycles)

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
        return max(min(fitting, most, math.ceil(self._most_rows / rows)), fewest)

    def _tiles_across(self, schedule: BlockSchedule) -> int:
        return math.ceil(self._columns / (schedule.vectors * self._lanes))

    def _cost_for(self, schedule: BlockSchedule, rows: int) -> float:
        """Only the first tile waits for the weights."""
        target, encoding = self._context.target, self._gemm.matrix.encoding
        tiles, streams = math.ceil(rows / schedule.rows), schedule.vectors * self._lanes / PANEL
        each = self._tiles_across(schedule) * self._of_tile(schedule, rows / tiles)
        weights = encoding.size_in_bytes(self._columns * encoding.depth)
        slowing = 1 + target.core.prices.lone_stream / math.ceil(streams)
        return costs.with_streaming(target, each, weights * slowing) + (tiles - 1) * each

    def _of_tile(self, schedule: BlockSchedule, height: float) -> float:
        """Unpacking and scaling take the same pipes as multiplying, so their times add up."""
        products, prices = self._products[schedule.instruction], self._context.target.core.prices
        instruction, vectors = products.instruction, schedule.vectors
        height += -height % instruction.rows if instruction.rows > 1 else 0
        operands = vectors * products.unpacking + height / instruction.left_lanes
        step = height * vectors * products.registers / instruction.per_cycle
        step = max(step + operands * prices.unpacking, instruction.latency)
        scaling = prices.scaled_vector + (instruction.rows - 1) * prices.shuffle
        block = products.depth * step + height * vectors * scaling
        ends = prices.starting_tile + height * vectors * prices.finishing_vector
        return self._gemm.matrix.encoding.blocks * block + ends
