"""The map generator, with the prices of flash and RAM."""

from __future__ import annotations

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.costs import CYCLES_FOR_RAM
from bevel.compiler.backends.common.maps.generator import MapGenerator, MapSchedule
from bevel.compiler.backends.common.nest import Nest
from bevel.compiler.ir.expression import walk

_BYTES_OF_CODE = 2  # For each node of an expression.


class SmallMapGenerator(MapGenerator):
    _test_of_padding = 2.0
    _has_threads = False

    def __init__(self, nest: Nest, context: Context) -> None:
        super().__init__(nest, context)
        isa = context.target.isa  # A window's weights and the pointers want registers too.
        spare = isa.registers - (3 if isa.has_vectors else 8)
        self._largest_block = min(max(spare, 3), self._largest_block)

    def cost(self, schedule: MapSchedule) -> float:
        """Each point of a block is a copy of the code, and so is a last vector that is partial."""
        nest, context = self._nest, self._context
        is_partial = context.points([self._axis(schedule.vector_axis)]) % self._width
        copies = schedule.block * (2 if is_partial and schedule.vector_axis is not None else 1)
        operations = sum(bool(node.operands) for node in walk([nest.value]))
        flash = _BYTES_OF_CODE * operations * copies * context.cycles_for_flash
        # Out of order, the output cannot lie over the input.
        is_in_order = schedule.vector_axis in (None, len(nest.axes) - 1)
        ram = 0 if is_in_order else CYCLES_FOR_RAM * context.points(nest.axes)
        return super().cost(schedule) + (flash + ram)
