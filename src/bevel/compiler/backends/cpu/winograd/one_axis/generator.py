"""Which patch, tile and blocks to take, and what each would cost."""

from __future__ import annotations

import math
from collections.abc import Iterator

from bevel.compiler.backends.common import costs
from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.nest import Plan
from bevel.compiler.backends.cpu.winograd.generator import FEWEST_CHANNELS, schedules_for
from bevel.compiler.backends.cpu.winograd.one_axis.patch_loops import OneAxisLoops
from bevel.compiler.backends.cpu.winograd.one_axis.window import OneAxisPatches, OneAxisWindow
from bevel.compiler.backends.cpu.winograd.patches import WinogradSchedule


class OneAxisGenerator:
    def __init__(self, window: OneAxisWindow, context: Context) -> None:
        self._window, self._context = window, context
        self._patches = {side: OneAxisPatches(window, side) for side in window.patch_sides}

    def schedules(self) -> Iterator[WinogradSchedule]:
        for side, patches in self._patches.items():
            if min(int(self._window.channel.extent), patches.products.columns) >= FEWEST_CHANNELS:
                yield from schedules_for(patches.products, side, patches.count, self._context)

    def all_schedules(self) -> Iterator[WinogradSchedule]:
        return self.schedules()

    def cost(self, schedule: WinogradSchedule) -> float:
        return costs.over_likely_sizes(self._context, lambda sizes: self._cost(schedule, sizes))

    def build(self, schedule: WinogradSchedule) -> Plan:
        loops = OneAxisLoops(self._patches[schedule.side], schedule, self._context)
        return loops.write(self._cost(schedule, self._context))

    def _cost(self, schedule: WinogradSchedule, sizes: Context) -> float:
        patches, target = self._patches[schedule.side], self._context.target
        products, prices = patches.products, target.core.prices
        count = math.ceil(sizes.typical(patches.count) / schedule.rows) * schedule.rows
        groups = products.panels(schedule) // schedule.panels_in_group
        inputs = count + schedule.blocks_for(count) * patches.halo
        # The input has a pass for its screening, and the output one for its epilogue.
        vectors = 2 * patches.span * inputs * products.row_length
        vectors += (patches.span + patches.side) * count * products.columns
        passes = 3 * inputs + (1 + patches.side) * count * groups
        transforms = vectors / target.isa.lanes * prices.transformed_vector
        return products.cycles(target, schedule, count) + transforms + passes * prices.starting_pass
