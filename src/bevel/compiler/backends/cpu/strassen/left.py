"""The seven left operands, which a kernel of their own makes while it screens the rows.

A row's *magnitude* is what it can add to any product: the sum of its absolute values, each times
the largest weights that it meets. Rows are divided by theirs, so that neither of a pair swamps the
other. A row passes if enough of its magnitude goes into its own results, through many channels.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.nest import BuiltNest, Plan, coordinates
from bevel.compiler.backends.common.reduce import joined_lanes
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.backends.cpu.row_tiles import RowTiles
from bevel.compiler.backends.cpu.strassen.quarters import PRODUCTS, RUN, BalancedGemm, combined
from bevel.compiler.ir.arithmetic import (
    absolute,
    broadcast,
    minimum,
    multiply_add,
    select,
)
from bevel.compiler.ir.expression import Expression, Index, Reduction, constant, variable
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import bind
from bevel.support.types import FLOAT32
from bevel.targets import Target

_LEAST_OWN = 1 / 10  # Of a row's magnitude. An ordinary row has a half.
_MOST_FROM_ONE = _LEAST_OWN / 16  # Since a few channels alone might all meet weights near 0.
_LEAST_SHARE = 2.0**-30  # So that a value which meets only zeros is bounded too.
_RANGE = 2.0**80  # Of magnitudes, either way. Within it, nothing overflows or is lost.


class LeftOperands:
    """A plane for each product, in the order that it is read: by tile, run of K and row.

    The rows' magnitudes come last.
    """

    def __init__(self, balanced: BalancedGemm, tiles: RowTiles, tallest: int) -> None:
        self._balanced, self._gemm, self._half = balanced, balanced.gemm, balanced.half
        self._tiles, self._tallest = tiles, tallest
        self.buffer = Buffer(f"lefts_by_{tallest}", FLOAT32)  # Equal nests share one kernel.
        # With one more run, the planes fall in different sets of the cache.
        self._plane = tiles.count * tallest * self._half + RUN

    def place(self, product: Index, tile: Expression, row: Index, step: Expression) -> Expression:
        run = tile * (self._half // RUN) + step // RUN
        return self._plane * product + (run * self._tallest + row) * RUN + step % RUN

    def magnitude(self, row: Expression) -> Expression:
        """It is 0 for a row that has not passed."""
        return self.buffer.read(self._plane * len(PRODUCTS) + row)

    def preparation(self, target: Target) -> BuiltNest:
        emitter, tiles = Emitter(target, self.buffer), self._tiles
        for (tile,) in emitter.tasks([tiles.count]):
            for row in emitter.loop("row", self._tallest, 0, tiles.height(tile)):
                self._write_pair(emitter, tile, row)
        work = 4 * len(PRODUCTS) * self._tallest * self._half // self._gemm.instruction.lanes
        plan = Plan(emitter.kernel("quarters", "Strassen's left operands", tiles.count, work))
        # In terms that layers with the same input share, so that they share the kernel too.
        gemm, scales = self._gemm, self._balanced.shares
        row, channel = (
            variable(name, points_in(axes)) for name, axes in (("m", gemm.m), ("k", gemm.k))
        )
        reads = bind(gemm.left, coordinates(row, gemm.m) | coordinates(channel, gemm.k))
        parent = replace(gemm.nest, constants=frozenset([scales]))
        size = self._plane * len(PRODUCTS) + 2 * self._balanced.pairs
        return BuiltNest.of(plan, (size,), parent, reads * scales.read(channel))

    def _write_pair(self, emitter: Emitter, tile: Expression, row: Expression) -> None:
        first = emitter.let(2 * (self._tiles.top(tile) + row), "first")
        rows = [first, minimum(first + 1, points_in(self._gemm.m) - 1)]
        magnitudes = self._magnitudes(emitter, rows)
        factors = [emitter.let(1 / one, "factor") for one in magnitudes]
        own = self._accumulators(emitter, "own")
        for step, values, scales in self._steps(emitter, rows):
            quarters = [emitter.let(one * factors[at // 2]) for at, one in enumerate(values)]
            for number, product in enumerate(PRODUCTS):
                place = self.place(number, tile, row, step)
                emitter.store(self.buffer, place, combined(product.left, quarters))
            for at, total in enumerate(own):
                share = absolute(quarters[at]) * scales[at % 2]
                emitter.assign(total, total + select(share < _MOST_FROM_ONE, share, _MOST_FROM_ONE))
        for at, (size, share) in enumerate(zip(magnitudes, _by_row(emitter, own), strict=True)):
            passes = (share >= _LEAST_OWN) & (size < _RANGE) & (size > 1 / _RANGE)
            place = self._plane * len(PRODUCTS) + first + at
            emitter.store(self.buffer, place, select(passes, size, 0))

    def _magnitudes(self, emitter: Emitter, rows: list[Expression]) -> list[Expression]:
        totals = self._accumulators(emitter, "magnitude")
        for _, values, (first, second) in self._steps(emitter, rows):
            both = emitter.let(first + second + _LEAST_SHARE)
            for total, value in zip(totals, values, strict=True):
                emitter.assign(total, multiply_add(absolute(value), both, total))
        return _by_row(emitter, totals)

    def _accumulators(self, emitter: Emitter, hint: str) -> list[Expression]:
        """One for each quarter."""
        zero = broadcast(constant(0, FLOAT32), self._gemm.instruction.lanes)
        return [emitter.mutable(zero, hint) for _ in range(4)]

    def _steps(
        self, emitter: Emitter, rows: list[Expression]
    ) -> Iterator[tuple[Expression, list[Expression], list[Expression]]]:
        """Along half of K. Yields a vector of each quarter, and the scales of both halves."""
        gemm, lanes = self._gemm, Lanes.full(self._gemm.instruction.lanes)
        lines = [bind(gemm.left, coordinates(row, gemm.m)) for row in rows]
        for run in emitter.loop("run", self._half // RUN):
            for start in range(0, RUN, lanes.width):
                channels = [run * RUN + start + lanes.position + at for at in (0, self._half)]
                loads = [bind(line, coordinates(one, gemm.k)) for line in lines for one in channels]
                loads += map(self._balanced.shares.read, channels)
                vectors = [emitter.let(lanes.vectorize(one)) for one in loads]
                yield run * RUN + start, vectors[:4], vectors[4:]


def _by_row(emitter: Emitter, quarters: list[Expression]) -> list[Expression]:
    """Adds up the lanes of both halves of each row."""
    rows = [emitter.let(first + second) for first, second in (quarters[:2], quarters[2:])]
    return list(map(emitter.let, joined_lanes(emitter, Reduction.SUM, rows)))
