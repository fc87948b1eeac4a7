"""How rows are cut into register tiles, and those into blocks."""

from __future__ import annotations

import math

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import minimum, select
from bevel.compiler.ir.expression import Expression


class RowTiles:
    """Tiles differ by at most one row. A last one of a row or two would have too few sums to hide
    the latency of each. Blocks are made equal in the same spirit."""

    def __init__(self, rows: Expression, tallest: int, most_in_block: int) -> None:
        self._rows, self._tallest = rows, tallest
        self.count = index.ceiling_divide(rows, tallest)
        self.blocks = index.ceiling_divide(self.count, most_in_block)
        self.in_block = index.ceiling_divide(self.count, self.blocks)
        self._short = rows // self.count
        self._tall_tiles = rows - self._short * self.count

    def top(self, tile: Expression) -> Expression:
        """The first row. For the tile after the last, it is the number of rows."""
        return tile * self._short + minimum(tile, self._tall_tiles)

    def height(self, tile: Expression) -> Expression:
        return select(tile < self._tall_tiles, self._short + 1, self._short)

    def heights(self) -> list[int]:
        """All that `height` can be."""
        rows = self._rows.known
        if rows is None:
            return list(range(self._tallest, 0, -1))
        count = max(int(self.count), 1)
        return sorted({rows // count, math.ceil(rows / count)} - {0}, reverse=True)

    def first_in(self, block: Expression) -> Expression:
        """Also for the block after the last."""
        return minimum(block * self.in_block, self.count)
