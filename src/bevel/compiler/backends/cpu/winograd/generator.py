"""Which patch, tile and blocks to take, and what each would cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from bevel.compiler.backends.common import costs
from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.nest import Plan
from bevel.compiler.backends.cpu.winograd.matrices import POINTS, TAPS
from bevel.compiler.backends.cpu.winograd.patch_loops import PatchLoops
from bevel.compiler.backends.cpu.winograd.patches import WinogradSchedule, patches_in
from bevel.compiler.backends.cpu.winograd.window import DenseWindow
from bevel.compiler.ir.remarks import holds

_FEWEST_CHANNELS = 16  # With fewer, the transforms cost more than they save.
_SIDES_FOR_INTEGERS = (2, 3)  # The next one's weights would not fit in 16 bits.
_COLUMNS_IN_GROUP = 64
_TILES_IN_BLOCK = (2, 3, 4, 6, 9, 14)
_IDLE_SHARE_OF_A_TASK = 0.5  # What threads lose by not ending together.


class WinogradGenerator:
    def __init__(self, window: DenseWindow, context: Context) -> None:
        self._window, self._context, self._target = window, context, context.target
        self._channels, self._columns = int(window.channel.extent), int(window.column.extent)
        self._patches = {side: patches_in(window, side) for side in POINTS}
        self._steps, self._operand_bytes = window.steps, window.operands.size
        self._prices = context.target.core.prices

    def schedules(self) -> Iterator[WinogradSchedule]:
        fewest = min(self._channels, self._columns)
        if not holds(fewest >= _FEWEST_CHANNELS, "not Winograd: there are too few channels"):
            return
        instruction = self._window.instruction
        for side in POINTS if instruction.dtype.is_float else _SIDES_FOR_INTEGERS:
            patches = max(self._context.likely_values(self._patches[side]))
            for (rows, vectors), most, is_staged in itertools.product(
                costs.tile_shapes(self._target, instruction, patches),
                _TILES_IN_BLOCK,
                (False, True),
            ):
                panels = math.ceil(self._columns / (vectors * instruction.lanes))
                widest = max(_COLUMNS_IN_GROUP // (vectors * instruction.lanes), 1)
                for in_group in (one for one in range(1, widest + 1) if panels % one == 0):
                    yield WinogradSchedule(side, rows, vectors, most, in_group, is_staged)

    def all_schedules(self) -> Iterator[WinogradSchedule]:
        return self.schedules()

    def cost(self, schedule: WinogradSchedule) -> float:
        return costs.over_likely_sizes(self._context, lambda sizes: self._cost(schedule, sizes))

    def build(self, schedule: WinogradSchedule) -> Plan:
        loops = PatchLoops(self._window, schedule, self._context)
        return loops.write(self._cost(schedule, self._context))

    def _cost(self, schedule: WinogradSchedule, sizes: Context) -> float:
        target, instruction = self._target, self._window.instruction
        patches, span = sizes.typical(self._patches[schedule.side]), schedule.side + TAPS - 1
        width = schedule.vectors * instruction.lanes
        panels = math.ceil(self._columns / width)
        groups = panels // schedule.panels_in_group
        blocks = math.ceil(math.ceil(patches / schedule.rows) / schedule.tiles_in_block)
        one_panel = costs.of_tiles(
            target, instruction, patches, schedule.rows, schedule.vectors, self._steps
        )
        each = self._operand_bytes * span**2 * self._channels
        weights, inputs = each * panels * width, each * patches
        products = 4 * span**2 * schedule.panels_in_group * width * patches
        # What does not stay in the second-level cache comes from the next one, again and again.
        held = (inputs + products) / blocks + min(weights, target.core.level_2_bytes / 4)
        misses = min(max(held / target.core.level_2_bytes - 0.6, 0), 1)
        again = misses * (inputs + inputs * groups + 2 * products * groups) / blocks
        # Only the first block's arithmetic can hide the weights' way from memory.
        arithmetic, is_held = (
            span**2 * panels * one_panel / blocks,
            weights < target.core.level_2_bytes / 2,
        )
        cycles = costs.with_streaming(target, arithmetic, weights, again)
        cycles += (blocks - 1) * costs.with_streaming(
            target, arithmetic, 0, again + weights * (not is_held)
        )
        cycles += self._transforms(schedule, patches, groups)
        if schedule.is_staged:
            cycles += inputs / 64 * self._prices.shared_line
        tasks = blocks * (groups if schedule.is_staged else 1)
        return cycles * (1 + _IDLE_SHARE_OF_A_TASK / tasks)

    def _transforms(self, schedule: WinogradSchedule, patches: int, groups: int) -> float:
        span, lanes = schedule.side + TAPS - 1, self._window.instruction.lanes
        vectors = 2 * span * self._channels * self._operand_bytes / 4
        vectors += (span + schedule.side) * self._columns
        passes = 2 * span + (span + schedule.side) * groups
        return patches * (
            span * vectors / lanes * self._prices.transformed_vector
            + passes * self._prices.starting_pass
        )
