"""Which tile and blocks to take for Strassen's method, and what each would cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from bevel.compiler.backends.common import costs
from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.dispatch import DispatchGenerator
from bevel.compiler.backends.common.generator import Generator
from bevel.compiler.backends.common.nest import Plan
from bevel.compiler.backends.cpu.gemm.generator import GemmGenerator
from bevel.compiler.backends.cpu.strassen.product_loops import ProductLoops
from bevel.compiler.backends.cpu.strassen.quarters import (
    PRODUCTS,
    RUN,
    BalancedGemm,
    StrassenSchedule,
)
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import buffer_of
from bevel.support.types import FLOAT32

_TILES_IN_BLOCK = (8, 20)  # The least and the most.
_LEFT_BYTES = 6 * 2**20  # Of a block, which each thread holds.
_TUNED_TILES_IN_BLOCK = (10, 20, 40)
_SHORTEST_SLICE, _MOST_SLICES = 128, 16
_QUARTERS_IN_CACHE = 6  # Two slices, their difference, the next two, and room for the rows.


def strassen_generator(balanced: BalancedGemm, context: Context) -> Generator[Any]:
    """With few rows it is far slower than a direct GEMM, so a dynamic M chooses between them."""
    rows, strassen = points_in(balanced.gemm.m), StrassenGenerator(balanced, context)
    if rows.is_constant:
        return strassen
    return DispatchGenerator(rows, GemmGenerator(balanced.gemm, context), strassen, context)


class StrassenGenerator:
    def __init__(self, balanced: BalancedGemm, context: Context) -> None:
        self._balanced, self._context, self._target = balanced, context, context.target
        self._instruction, self._prices = balanced.gemm.instruction, context.target.core.prices
        self._columns = context.points(balanced.gemm.n)

    def schedules(self) -> Iterator[StrassenSchedule]:
        for rows, vectors in self._tile_shapes():
            quarter_bytes = self._balanced.half * vectors * self._instruction.lanes * FLOAT32.size
            least = _QUARTERS_IN_CACHE * quarter_bytes / self._target.core.level_2_bytes
            slices = next((one for one in self._slices() if one >= least), self._slices()[-1])
            tile_bytes = len(PRODUCTS) * rows * self._balanced.half * FLOAT32.size
            tiles = min(max(_LEFT_BYTES // tile_bytes, _TILES_IN_BLOCK[0]), _TILES_IN_BLOCK[1])
            yield StrassenSchedule(rows, vectors, tiles, slices)

    def all_schedules(self) -> Iterator[StrassenSchedule]:
        for (rows, vectors), tiles, slices in itertools.product(
            self._tile_shapes(), _TUNED_TILES_IN_BLOCK, self._slices()
        ):
            yield StrassenSchedule(rows, vectors, tiles, slices)

    def cost(self, schedule: StrassenSchedule) -> float:
        return costs.over_likely_sizes(self._context, lambda sizes: self.cost_at(schedule, sizes))

    def cost_at(self, schedule: StrassenSchedule, sizes: Context) -> float:
        """The slowest thread's cycles, times the threads. For a direct GEMM, whose tasks are
        single tiles with nothing to make first, that is just the sum of its work."""
        pairs, threads = sizes.typical(self._balanced.pairs), sizes.threads
        blocks = math.ceil(pairs / schedule.rows / schedule.tiles_in_block)
        tasks = blocks * math.ceil(self._columns / (2 * schedule.vectors * self._instruction.lanes))
        multiplying = math.ceil(tasks / threads) * self._of_task(schedule, pairs, blocks)
        lefts = _blocks_met(blocks, threads) * self._of_left_operands(pairs / blocks, threads)
        stored = buffer_of(self._balanced.gemm.right).raw.dtype
        weights = min(blocks, threads) * 2 * self._balanced.half * self._columns * stored.size
        cycles = costs.with_streaming(self._target, threads * multiplying, weights)
        return (cycles + threads * lefts) * (1 + self._prices.strassen_margin)

    def packing(self, schedule: StrassenSchedule) -> int:
        return schedule.vectors

    def build(self, schedule: StrassenSchedule) -> Plan:
        return ProductLoops(self._balanced, schedule, self._context).write()

    def _of_task(self, schedule: StrassenSchedule, pairs: int, blocks: int) -> float:
        half, vectors, slices = self._balanced.half, schedule.vectors, schedule.slices
        tiles = slices * costs.of_tiles(
            self._target, self._instruction, pairs, schedule.rows, vectors, half // slices
        )
        sums = pairs * vectors * self._prices.summed_vector
        differences = half * vectors * self._prices.subtracted_vector
        return len(PRODUCTS) * ((tiles + sums) / blocks + differences)

    def _of_left_operands(self, pairs: float, threads: int) -> float:
        """No multiplying hides the wait for rows that another core has written."""
        steps, prices = pairs * self._balanced.half, self._prices
        waiting = 4 * steps / RUN * prices.shared_line if threads > 1 else 0
        return len(PRODUCTS) * steps / self._instruction.lanes * prices.screened_vector + waiting

    def _tile_shapes(self) -> Iterator[tuple[int, int]]:
        pairs = max(self._context.likely_values(self._balanced.pairs))
        return costs.tile_shapes(self._target, self._instruction, pairs)

    def _slices(self) -> list[int]:
        """The numbers of equal slices that half of K can be cut into."""
        half = self._balanced.half
        return [
            count
            for count in range(1, _MOST_SLICES + 1)
            if half % (count * RUN) == 0 and half // count >= _SHORTEST_SLICE
        ]


def _blocks_met(blocks: int, threads: int) -> int:
    """The most that one thread's range of tasks overlaps. It makes the left operands of each."""
    return math.ceil((blocks - math.gcd(blocks, threads)) / threads) + 1
