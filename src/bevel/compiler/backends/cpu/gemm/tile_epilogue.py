"""Takes the sums of one tile of a GEMM through its epilogue."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.epilogue import CHAINS, has_long_chain, write_results
from bevel.compiler.backends.common.nest import coordinates
from bevel.compiler.backends.common.vectors import Lanes, vector_steps
from bevel.compiler.backends.cpu.gemm.tiling import TiledGemm
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import minimum
from bevel.compiler.ir.expression import TRUE, ZERO, Expression, constant
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import ALIGNMENT, Buffer, Prefetch, buffer_of
from bevel.compiler.ir.patterns import loads_in
from bevel.compiler.ir.rewrite import bind

Place = tuple[Expression, Expression]  # A row and a column of a tile.


@dataclass(frozen=True)
class TileEpilogue:
    emitter: Emitter
    gemm: TiledGemm
    width: int  # Of a panel.
    batch: dict[Expression, Expression]
    top: Expression
    panel: Expression

    @property
    def is_whole(self) -> Expression:
        """Whether the panel has all its columns."""
        columns = points_in(self.gemm.n)
        return TRUE if columns % self.width is ZERO else self.panel < columns // self.width

    def from_registers(self, totals: list[list[Expression]]) -> None:
        """For a whole panel. `totals` are by row and vector."""
        lanes = Lanes.full(self.gemm.instruction.lanes)
        places = itertools.product(map(constant, range(len(totals))), self._columns)
        self._write(lanes, list(zip(places, itertools.chain(*totals), strict=True)))

    def from_memory(self, sums: Buffer, height: Expression, tallest: int, is_whole: bool) -> None:
        """One short loop serves tiles of every height."""
        emitter, full = self.emitter, Lanes.full(self.gemm.instruction.lanes)

        def write(lanes: Lanes, places: list[Place]) -> None:
            loads = (
                lanes.vectorize(sums.read(row * self.width + column)) for row, column in places
            )
            self._write(lanes, list(zip(places, map(emitter.let, loads), strict=True)))

        if is_whole and has_long_chain(self.gemm.nest):
            count = min(math.ceil(CHAINS / len(self._columns)), tallest)
            for group in emitter.loop("rows", tallest, 0, index.ceiling_divide(height, count)):
                others = (minimum(group * count + at, height - 1) for at in range(1, count))
                write(full, list(itertools.product([group * count, *others], self._columns)))
            return
        for row in emitter.loop("row", tallest, 0, height):
            if is_whole:
                write(full, [(row, column) for column in self._columns])
                continue
            rest = points_in(self.gemm.n) % self.width
            end = index.ceiling_divide(rest, full.width)
            for column, lanes in vector_steps(emitter, rest, full.width, ZERO, end):
                write(lanes, [(row, column)])

    def prefetch(self, height: Expression, tallest: int) -> None:
        """Asks for the results' cache lines, and for those of a residual."""
        emitter, gemm, nest = self.emitter, self.gemm, self.gemm.nest
        places = [
            (buffer_of(one), one.offset) for one in loads_in(nest.value) if not one.offset.sources
        ]
        for row in emitter.loop("row", tallest, 0, height):
            for buffer, offset in (nest.output, nest.offset), *places:
                if offset.variables.issuperset((*gemm.m, *gemm.n)):
                    for column in range(0, self.width, ALIGNMENT // buffer.raw.dtype.size):
                        place = bind(offset, self._point((row, constant(column))))
                        emitter.add(Prefetch(buffer.raw, emitter.lower(place)))

    def _point(self, place: Place) -> dict[Expression, Expression]:
        at = self.batch | coordinates(self.top + place[0], self.gemm.m)
        return at | coordinates(self.panel * self.width + place[1], self.gemm.n)

    @property
    def _columns(self) -> list[Expression]:
        """Of each vector in a whole panel."""
        lanes = Lanes.full(self.gemm.instruction.lanes)
        return [start + lanes.position for start in range(0, self.width, lanes.width)]

    def _write(self, lanes: Lanes, totals: list[tuple[Place, Expression]]) -> None:
        gemm, sums = self.gemm, [(self._point(place), total) for place, total in totals]
        write_results(self.emitter, gemm.nest, gemm.reduction, lanes, sums)
