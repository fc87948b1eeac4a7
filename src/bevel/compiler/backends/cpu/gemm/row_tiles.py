"""How rows are cut into register tiles, and those into blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.long_sums import Span
from bevel.compiler.ir import index, loops
from bevel.compiler.ir.arithmetic import maximum, minimum, select
from bevel.compiler.ir.expression import Expression, constant

# How many times smaller than typical a dynamic size can be, and still be at its fastest.
_MARGIN = 8


class RowTiles:
    """Tiles differ by at most one row. A last one of a row or two would have too few sums to hide
    the latency of each. Blocks are made equal in the same spirit."""

    def __init__(
        self,
        rows: Expression,
        tallest: int,
        most_in_block: int,
        typical: float = 0,
        fewest: int = 1,
    ) -> None:
        """A `typical` number of rows that is infinite says that there are never few.

        A dynamic number is never under `fewest`.
        """
        self._rows, self._tallest, self._fewest = rows, tallest, fewest if tallest > 2 else 1
        # From about a tile's height squared on, only the two tallest heights occur.
        self._is_mostly_tall = typical >= _MARGIN * (tallest - 1) ** 2
        self._may_be_few = typical < math.inf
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
        """Those that get code of their own, from the tallest down."""
        rows = self._rows.known
        if rows is None:
            every = list(range(self._tallest, self._fewest - 1, -1))
            shortest = every[2:][-1:] if self._may_be_few else []
            return [*every[:2], *shortest] if self._is_mostly_tall else every
        count = max(int(self.count), 1)
        return sorted({rows // count, math.ceil(rows / count)} - {0}, reverse=True)

    def variants(self, tile: Expression) -> Iterator[tuple[Expression, list[Expression]]]:
        """For each of `heights`, when a tile takes it, and its rows counted from the top.

        A tile whose height has no code takes the next taller, and repeats its last row.
        """
        height, heights = self.height(tile), self.heights()
        for own, lower in zip(heights, [*heights[1:], self._fewest - 1], strict=False):
            rows = list(map(constant, range(own)))
            if self._rows.is_constant or lower == own - 1:
                yield height.equals(own), rows
            else:
                repeated = (minimum(row, height - 1) for row in rows[lower + 1 :])
                yield (height > lower) & (height <= own), [*rows[: lower + 1], *repeated]

    def passes(
        self, emitter: Emitter, batch: Sequence[Expression], panels: Expression
    ) -> Iterator[tuple[list[Expression], Expression, Expression, Span]]:
        """The loop over tasks that are numbered by batch, block, panel and tile.

        A thread does those of one block and one panel together, as a *pass*. Yields its place in
        the batch, its panel, the block's first tile, and a span of tiles counted from there.
        """
        extents, in_block = [*batch, self.blocks, panels], emitter.let(self.in_block, "in_block")
        first, end = loops.FIRST_TASK // in_block, index.ceiling_divide(loops.END_TASK, in_block)
        for number in emitter.loop("pass", index.product(extents), first, end):
            *point, block, panel = index.unflatten(number, extents)
            before, first_tile = number * in_block, block * in_block
            stop = minimum(loops.END_TASK - before, minimum(in_block, self.count - first_tile))
            yield point, panel, first_tile, (maximum(loops.FIRST_TASK - before, 0), stop)

    def first_in(self, block: Expression) -> Expression:
        """Also for the block after the last."""
        return minimum(block * self.in_block, self.count)
