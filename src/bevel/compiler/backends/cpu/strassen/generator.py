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
from bevel.compiler.backends.cpu.gemm import GemmGenerator
from bevel.compiler.backends.cpu.strassen.product_loops import ProductLoops
from bevel.compiler.backends.cpu.strassen.quarters import (
    PRODUCTS,
    RUN,
    BalancedGemm,
    StrassenSchedule,
)
from bevel.compiler.ir.graph import points_in
from bevel.support.types import FLOAT32

_TILES_IN_BLOCK = (8, 20)  # The least and the most.
_LEFT_BYTES = 6 * 2**20  # Of a block, which each thread holds.
_TUNED_TILES_IN_BLOCK = (10, 20, 40)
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
        self._instruction, self._columns = (
            balanced.gemm.instruction,
            context.points(balanced.gemm.n),
        )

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

    def packing(self, schedule: StrassenSchedule) -> int:
        return schedule.vectors

    def build(self, schedule: StrassenSchedule) -> Plan:
        return ProductLoops(self._balanced, schedule, self._context).write()

    def _tile_shapes(self) -> Iterator[tuple[int, int]]:
        pairs = max(self._context.likely_values(self._balanced.pairs))
        return costs.tile_shapes(self._target, self._instruction, pairs)

    def _slices(self) -> list[int]:
        """The numbers of equal slices that half of K can be cut into."""
        half = self._balanced.half
        return [
            count for count in range(1, 17) if half % (count * RUN) == 0 and half // count >= 128
        ]

    def cost_at(self, schedule: StrassenSchedule, sizes: Context) -> float:
        target, instruction, half = self._target, self._instruction, self._balanced.half
        prices, pairs, vectors = (
            target.core.prices,
            sizes.typical(self._balanced.pairs),
            schedule.vectors,
        )
        panels = math.ceil(self._columns / (2 * vectors * instruction.lanes))
        blocks = math.ceil(pairs / schedule.rows / schedule.tiles_in_block)
        depth = half // schedule.slices
        each = schedule.slices * costs.of_tiles(
            target, instruction, pairs, schedule.rows, vectors, depth
        )
        each += blocks * half * vectors * prices.subtracted_vector
        each += pairs * vectors * prices.summed_vector
        lefts = pairs * half / instruction.lanes * prices.screened_vector
        weights = 2 * half * self._columns * FLOAT32.size
        cycles = costs.with_streaming(target, len(PRODUCTS) * panels * each, weights)
        return cycles + len(PRODUCTS) * lefts
