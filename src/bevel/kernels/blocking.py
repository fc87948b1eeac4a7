"""The contraction generator: which tile, and which cache blocks around it.

The right operand is packed in panels as wide as a tile, and the rows are cut into blocks of tiles.
Each block meets each panel in turn. If a panel would not stay in cache while the block's tiles
pass over it, the depth is summed in slices.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

from bevel.ir.graph import points_in
from bevel.ir.loops import ALIGNMENT
from bevel.kernels.blocked_loops import BlockedLoops, ContractionSchedule
from bevel.kernels.contraction import Contraction
from bevel.kernels.generator import Context, Plan
from bevel.kernels.tile import steps_in_round

_WIDEST_TILE = 8
_SPARE_REGISTERS = 2  # With fewer, clang spills tiles that hold several elements of each row.
_TILES_IN_BLOCK = (6, 40)  # The least and the most.

# Rough costs, in cycles.
_VECTOR_FROM_LEVEL_2 = 2
_STARTING_A_TILE = 30
_FINISHING_A_VECTOR = 1.5


class ContractionGenerator:
    def __init__(self, contraction: Contraction, context: Context) -> None:
        self._contraction, self._context = contraction, context
        self._row_counts = context.likely_values(points_in(contraction.rows))
        self._columns = context.points(contraction.columns)
        self._depth = context.points(contraction.depth)

    def schedules(self) -> Iterator[ContractionSchedule]:
        target, instruction = self._context.target, self._contraction.instruction
        for vectors in range(1, _WIDEST_TILE + 1):
            # Besides the sums, registers hold one step of the panel, and either one left element
            # or several of each row.
            if instruction.left_lanes == 1:
                fitting = (target.registers - vectors - 1) // vectors
            else:
                each_row = vectors + instruction.left_lanes / instruction.lanes
                fitting = int((target.registers - vectors - _SPARE_REGISTERS) / each_row)
            rows = min(fitting, target.row_registers, max(self._row_counts))
            if rows >= 1:
                yield self._with_blocks(rows, vectors)

    def cost(self, schedule: ContractionSchedule) -> float:
        """Where the rows are open, a tile has to be good for few of them as well as for many."""
        return statistics.geometric_mean(self._cost(schedule, rows) for rows in self._row_counts)

    def _cost(self, schedule: ContractionSchedule, rows: int) -> float:
        instruction, vectors = self._contraction.instruction, schedule.vectors
        tiles = math.ceil(rows / schedule.rows)
        panels = math.ceil(self._columns / (vectors * instruction.lanes))
        height = rows / tiles
        limits = (
            height * vectors / instruction.per_cycle,
            (height / instruction.left_lanes + vectors) / self._context.target.loads_per_cycle,
            vectors * _VECTOR_FROM_LEVEL_2,
            instruction.latency,
        )
        step = max(limits) + 0.03 * sum(limits)  # The other limits never hide completely.
        finishing = height * vectors * _FINISHING_A_VECTOR
        return tiles * panels * (self._depth * step + _STARTING_A_TILE + finishing)

    def build(self, schedule: ContractionSchedule) -> Plan:
        return BlockedLoops(self._contraction, schedule, self._context.target).write()

    def _with_blocks(self, rows: int, vectors: int) -> ContractionSchedule:
        target, instruction = self._context.target, self._contraction.instruction
        line_bytes = self._depth * instruction.dtype.size  # Of one row, or of one column.
        fewest, most = _TILES_IN_BLOCK
        if line_bytes * self._columns <= target.level_2_bytes // 3:
            # All panels stay in cache, so a block is small enough for its rows to stay nearer.
            tiles = min(max(target.level_1_bytes // 2 // (line_bytes * rows), fewest), most)
            return ContractionSchedule(rows, vectors, tiles)
        # Each block has to fetch all panels again, so blocks are large, and fetch ahead.
        if max(self._row_counts) <= rows:  # One tile: the CPU follows its one stream by itself.
            return ContractionSchedule(rows, vectors, most)
        tiles = max(math.ceil(min(self._row_counts) / rows), 2)
        sharing = math.ceil(tiles / math.ceil(tiles / most))
        round_bytes = steps_in_round(instruction) * vectors * target.vector_bytes
        return ContractionSchedule(
            rows,
            vectors,
            most,
            self._slice(line_bytes * vectors * instruction.lanes),
            math.ceil(round_bytes / ALIGNMENT / sharing),
        )

    def _slice(self, panel_bytes: int) -> int | None:
        """This slice and the next, and the rows that pass them, share the second-level cache."""
        slices = math.ceil(panel_bytes / (self._context.target.level_2_bytes / 2.5))
        outermost, *inner = self._contraction.depth
        multiple = 1 if inner else steps_in_round(self._contraction.instruction)
        length = math.ceil(self._context.points([outermost]) / slices / multiple) * multiple
        return length if slices > 1 else None
