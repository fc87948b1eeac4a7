"""The epilogue of a GEMM whose result is stored along M, as one with channels first is.

The sums of a whole block wait on the stack. They are then transposed, a strip of columns at a time,
so that the epilogue's vectors lie along M and each column is stored as one run.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from bevel.compiler.backends.common import shuffles
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.epilogue import write_result
from bevel.compiler.backends.common.gemm import is_contiguous
from bevel.compiler.backends.common.long_sums import Span
from bevel.compiler.backends.common.nest import coordinates
from bevel.compiler.backends.common.vectors import Lanes, vector_steps
from bevel.compiler.backends.cpu.gemm.tiling import TiledGemm
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import maximum, minimum, select
from bevel.compiler.ir.expression import ONE, ZERO, Expression
from bevel.compiler.ir.graph import Point, points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.patterns import loads_in

MOST_WAITING_SUMS = 8192


def suits_transposing(gemm: TiledGemm) -> bool:
    """Not if the epilogue would then gather more operands than it now scatters results."""
    along = gemm.stored_m
    if index.bounds(points_in(along))[1] < 2 * gemm.instruction.lanes:
        return False
    offsets = (one.offset for one in loads_in(gemm.nest.value) if one.variables.intersection(along))
    return sum(is_contiguous(offset, gemm.n) for offset in offsets) <= 1


@dataclass(frozen=True)
class TransposedEpilogue:
    emitter: Emitter
    gemm: TiledGemm
    width: int  # Of a panel.
    height: int  # Of the tallest block, in whole vectors.

    def memory_for_sums(self) -> Buffer:
        return self.emitter.temporary(
            "sums", self.gemm.instruction.dtype, self.height * self.width, None
        )

    def write(self, sums: Buffer, rows: Span, batch: Point, panel: Expression) -> None:
        """`sums` has `width` for each of `rows`."""
        emitter, lanes = self.emitter, self.gemm.instruction.lanes
        top, bottom = rows
        count = minimum(points_in(self.gemm.n) - panel * self.width, self.width)
        count = emitter.let(select(top < bottom, count, 0), "columns")
        strip = emitter.temporary("strip", sums.dtype, lanes * self.height, None)
        for number in emitter.loop(
            "strip", self.width // lanes, 0, index.ceiling_divide(count, lanes)
        ):
            self._transpose(sums, number * lanes, bottom - top, strip)
            for within in emitter.loop("column", lanes, 0, minimum(count - number * lanes, lanes)):
                column = coordinates(panel * self.width + number * lanes + within, self.gemm.n)
                self._write_column(strip, within * self.height - top, rows, batch | column)

    def _transpose(self, sums: Buffer, first: Expression, rows: Expression, strip: Buffer) -> None:
        emitter, lanes = self.emitter, Lanes.full(self.gemm.instruction.lanes)
        side = lanes.width
        for square in emitter.loop(
            "square", self.height // side, 0, index.ceiling_divide(rows, side)
        ):
            starts = ((square * side + row) * self.width + first for row in range(side))
            loads = [
                emitter.let(lanes.vectorize(sums.read(one + lanes.position))) for one in starts
            ]
            for column, vector in enumerate(shuffles.transposed(loads)):
                emitter.store(strip, column * self.height + square * side, vector)

    def _write_column(self, strip: Buffer, origin: Expression, rows: Span, column: Point) -> None:
        """A block may reach into several runs, such as the images of a batch."""
        emitter, gemm, (top, bottom) = self.emitter, self.gemm, rows
        along = gemm.stored_m
        outer, length = gemm.m[: -len(along)], points_in(along)
        runs = (top // length, index.ceiling_divide(bottom, length)) if outer else (ZERO, ONE)
        for run in emitter.loop("run", points_in(outer), *runs):
            first = emitter.let(maximum(top - run * length, 0), "first")
            count = emitter.let(minimum(bottom - run * length, length) - first, "count")
            point = column | coordinates(run, outer)
            width = gemm.instruction.lanes
            end = index.ceiling_divide(count, width)
            for at, lanes in vector_steps(emitter, count, width, ZERO, end):
                total = lanes.vectorize(strip.read(origin + run * length + first + at))
                place = point | coordinates(first + at, along)
                write_result(emitter, gemm.nest, gemm.reduction, place, lanes, total)


def transposed_epilogue(
    emitter: Emitter, gemm: TiledGemm, width: int, rows: int
) -> TransposedEpilogue | None:
    """For blocks of at most so many rows, if it suits the GEMM."""
    lanes = gemm.instruction.lanes
    if rows * width > MOST_WAITING_SUMS or lanes == 1 or not suits_transposing(gemm):
        return None
    return TransposedEpilogue(emitter, gemm, width, math.ceil(rows / lanes) * lanes)
