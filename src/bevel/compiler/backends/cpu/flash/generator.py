"""Which tiles, blocks and chunks to take for a softmax attention, and what each would cost."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from bevel.compiler.backends.common import costs
from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.nest import Plan
from bevel.compiler.backends.cpu.flash.chunks import ChunkLoops, ChunkSchedule
from bevel.compiler.backends.cpu.flash.panels import PanelLoops, PanelSchedule
from bevel.compiler.backends.cpu.flash.recognition import SoftmaxAttention
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import select
from bevel.compiler.ir.expression import FALSE, TRUE, Expression
from bevel.compiler.ir.graph import points_in
from bevel.support.types import FLOAT32

_KEYS_IN_CHUNK = (128, 64, 256)
_KEYS_IN_BLOCK = (96, 48, 192)
_PANELS = (1, 2, 3, 6, 12, 24)
_MOST_VECTORS = 3  # Of a panel.
_MOST_ROWS = 8  # Of a chunk's tile.


@dataclass(frozen=True)
class FlashSchedule:
    """Fewer tokens than a panel has lanes take chunks. A side that cannot happen is None."""

    kind: ClassVar = "flash attention"
    few: ChunkSchedule | None
    many: PanelSchedule | None


class FlashGenerator:
    def __init__(self, attention: SoftmaxAttention, context: Context) -> None:
        self._attention, self._context, self._target = attention, context, context.target
        instruction = context.target.isa.instruction_for(FLOAT32)
        assert instruction
        self._instruction, self._lanes = instruction, context.target.isa.lanes
        self._depth, self._features = int(attention.depth.extent), int(attention.feature.extent)

    def schedules(self) -> Iterator[FlashSchedule]:
        """Chunks are judged by a single token, since that is what they mostly get."""
        rows = self._context.points(self._attention.rows[:-1]) * (self._attention.tokens.known or 1)
        few = min(self._chunks(_KEYS_IN_CHUNK[:1]), key=lambda one: self._of_rows(one, rows))
        return self._paired([few], list(self._panels(_KEYS_IN_BLOCK[:1])))

    def all_schedules(self) -> Iterator[FlashSchedule]:
        return self._paired(list(self._chunks(_KEYS_IN_CHUNK)), list(self._panels(_KEYS_IN_BLOCK)))

    def cost(self, schedule: FlashSchedule) -> float:
        return costs.over_likely_sizes(self._context, functools.partial(self._cost, schedule))

    def build(self, schedule: FlashSchedule) -> Plan:
        attention, few, many = self._attention, schedule.few, schedule.many
        emitter, is_few = Emitter(self._target, attention.nest.output), self._is_few(many)
        sides, preparations, scratch_bytes = [], [], 0
        for side in emitter.branch(is_few):
            if side:
                assert few
                chunks = ChunkLoops(attention, few, self._target)
                preparations.append(chunks.partials(is_few, self._of_rows(few, few.rows)))
                sides.append(chunks.merge(emitter))
            else:
                assert many
                loops = PanelLoops(emitter, attention, many)
                (tasks, panels), scratch_bytes = loops.write(), loops.scratch_bytes
                sides.append((tasks, panels * attention.keys * round(self._of_panel(many))))
        tasks, work = (select(is_few, *pair) for pair in zip(sides[0], sides[-1], strict=True))
        return Plan(emitter.kernel("attention", schedule, tasks, work, scratch_bytes), preparations)

    def _is_few(self, many: PanelSchedule | None) -> Expression:
        return self._attention.tokens < many.vectors * self._lanes if many else TRUE

    def _paired(
        self, chunks: list[ChunkSchedule], panels: list[PanelSchedule]
    ) -> Iterator[FlashSchedule]:
        """Chunks alone are only for few tokens, since their memory grows with tokens times keys."""
        is_few = index.bounds(self._attention.tokens)[1] <= _MOST_VECTORS * self._lanes
        for many in [*panels, None] if is_few else panels:
            fews = [None] if self._is_few(many) is FALSE else chunks
            yield from (FlashSchedule(few, many) for few in fews)

    def _chunks(self, sizes: tuple[int, ...]) -> Iterator[ChunkSchedule]:
        """Besides the sums, registers hold an operand of each row, and one that passes them."""
        most_rows = min(index.bounds(points_in(self._attention.rows))[1], _MOST_ROWS)
        for rows, keys in itertools.product(range(1, max(most_rows, 1) + 1), sizes):
            if fitting := (self._target.isa.registers - rows - 1) // rows:
                yield ChunkSchedule(rows, min(2 ** (fitting.bit_length() - 1), 8), keys)

    def _panels(self, sizes: tuple[int, ...]) -> Iterator[PanelSchedule]:
        for rows, vectors in costs.tile_shapes(self._target, self._instruction, self._features):
            is_filled = index.bounds(self._attention.tokens)[1] >= vectors * self._lanes
            if is_filled and vectors <= _MOST_VECTORS:
                for keys, panels in itertools.product(sizes, _PANELS):
                    yield PanelSchedule(rows, vectors, keys // rows, panels)

    def _cost(self, schedule: FlashSchedule, sizes: Context) -> float:
        """Of all threads together, for as long as the slowest takes."""
        attention, few, many = self._attention, schedule.few, schedule.many
        heads, keys = sizes.points(attention.heads), sizes.typical(attention.keys)
        tokens, prices = sizes.typical(attention.tokens), self._target.core.prices
        if many and tokens >= many.vectors * self._lanes:
            panels = sizes.points(attention.rows[:-1]) * math.ceil(
                tokens / (many.vectors * self._lanes)
            )
            tasks = math.ceil(panels / many.panels)
            each = keys * (panels / tasks * self._of_panel(many) + self._of_copying())
        else:
            assert few
            rows, tasks = sizes.points(attention.rows), math.ceil(keys / few.keys)
            each = keys / tasks * self._of_rows(few, rows) + rows * 2 * prices.joining_lanes
        return math.ceil(heads * tasks / sizes.threads) * sizes.threads * each

    def _of_copying(self) -> float:
        size = (self._depth + self._features) * FLOAT32.size
        return size / self._target.core.last_cache_bytes_per_cycle

    def _of_panel(self, many: PanelSchedule) -> float:
        """For each key."""
        tiles = functools.partial(costs.of_tiles, self._target, self._instruction)
        block, prices = many.rows * many.tiles_in_block, self._target.core.prices
        scores = tiles(block, many.rows, many.vectors, self._depth)
        mixing = tiles(self._features, many.rows, many.vectors, block)
        return (scores + mixing) / block + many.vectors * prices.function

    def _of_rows(self, few: ChunkSchedule, rows: int) -> float:
        """For each key."""
        core, sums = self._target.core, few.rows * few.vectors
        limits = (
            sums / self._instruction.per_cycle,
            (few.rows + few.vectors) / core.loads_per_cycle,
            self._instruction.latency,
        )
        steps = (self._depth + self._features) / self._lanes / few.vectors
        weighing = (core.prices.function + core.prices.joining_lanes) / self._lanes
        step = max(limits) + core.prices.exposed_limits * sum(limits)
        return math.ceil(rows / few.rows) * (steps * step + few.rows * weighing)
