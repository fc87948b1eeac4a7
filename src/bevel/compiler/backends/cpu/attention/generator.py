"""Which tiles and blocks to take for an attention, and what each would cost."""

from __future__ import annotations

import math
from collections.abc import Iterator

from bevel.compiler.backends.common import costs
from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.nest import Plan
from bevel.compiler.backends.cpu.attention.block_loops import AttentionSchedule, BlockLoops
from bevel.compiler.backends.cpu.attention.recognition import Attention

_TILES_IN_BLOCK = (2, 4, 8, 16)


class AttentionGenerator:
    def __init__(self, attention: Attention, context: Context) -> None:
        self._attention, self._context, self._target = attention, context, context.target

    def schedules(self) -> Iterator[AttentionSchedule]:
        most_rows = max(self._context.likely_values(self._attention.rows))
        shapes = list(
            costs.tile_shapes(self._target, self._attention.scores.instruction, most_rows)
        )
        for rows in dict.fromkeys(rows for rows, _ in shapes):
            widths = [vectors for tallest, vectors in shapes if tallest >= rows]
            for tiles in _TILES_IN_BLOCK:
                yield from (AttentionSchedule(rows, a, b, tiles) for a in widths for b in widths)

    def all_schedules(self) -> Iterator[AttentionSchedule]:
        return self.schedules()

    def cost(self, schedule: AttentionSchedule) -> float:
        return costs.over_likely_sizes(self._context, lambda sizes: self._cost(schedule, sizes))

    def _cost(self, schedule: AttentionSchedule, sizes: Context) -> float:
        """Each block reads all keys and values, while its scores should stay in the cache."""
        attention, target, cycles, operands = self._attention, self._target, 0.0, 0
        rows, size = sizes.typical(attention.rows), attention.scores.instruction.dtype.size
        widths = (schedule.score_vectors, schedule.mixing_vectors)
        for part, vectors in zip((attention.scores, attention.mixing), widths, strict=True):
            depth, columns = sizes.points(part.k), sizes.points(part.n)
            each = costs.of_tiles(target, part.instruction, rows, schedule.rows, vectors, depth)
            cycles += each * math.ceil(columns / (vectors * part.instruction.lanes))
            operands += size * depth * columns
        height = min(schedule.rows * schedule.tiles_in_block, rows)
        line = sizes.typical(attention.keys) * size
        spilled = min(max(2 * height * line / target.core.level_2_bytes - 0.6, 0), 1)
        fetched = operands * math.ceil(rows / height) + spilled * 6 * rows * line
        return sizes.points(attention.scores.batch) * costs.with_streaming(
            target, cycles, 0, fetched
        )

    def build(self, schedule: AttentionSchedule) -> Plan:
        return BlockLoops(self._attention, schedule, self._context).write()
