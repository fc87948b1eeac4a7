"""A GEMM's right operand that is stored more narrowly than its instruction takes it.

A microkernel can widen halves and bytes in its registers, but does so again for each tile. Where
many tiles share a panel, a thread widens it once into its scratch memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.legalize import legalize
from bevel.compiler.backends.common.long_sums import Span
from bevel.compiler.backends.common.nest import Nest, coordinates
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.backends.cpu.gemm.microkernel import read_wide
from bevel.compiler.backends.cpu.gemm.tiling import TiledGemm
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast
from bevel.compiler.ir.blocks import decode_blocks
from bevel.compiler.ir.encodings import offset_of
from bevel.compiler.ir.expression import TRUE, ZERO, Access, Expression, Opcode, constant, walk
from bevel.compiler.ir.graph import Point, points_in
from bevel.compiler.ir.loops import ALIGNMENT, Buffer
from bevel.compiler.ir.rewrite import bind, guarded, rewrite
from bevel.support.types import INT32
from bevel.targets import Target


class WidePanel:
    """At the start of scratch memory. The thread's mark says which part of which panel it holds,
    so that is widened only once, however few tasks the thread takes at a time."""

    def __init__(self, emitter: Emitter, gemm: TiledGemm, width: int, packed: Nest | None) -> None:
        """Without `packed` panels, it reads the right operand where that lies."""
        self._emitter, self._gemm, self._width, self._packed = emitter, gemm, width, packed
        instruction, dtype = gemm.instruction, gemm.instruction.right
        self._step_size, self._steps = width * instruction.depth, index.product(gemm.steps)
        self._lanes = Lanes.full(math.gcd(self._step_size, instruction.lanes * 4 // dtype.size))
        end = ALIGNMENT + self._steps * self._step_size * dtype.size  # The mark comes first.
        self.end = end // instruction.dtype.size  # Counted in accumulators.
        self._mark = emitter.temporary("mark", INT32, 1, ZERO)
        self.buffer = emitter.temporary("wide", dtype, 0, constant(ALIGNMENT // dtype.size))

    def fill(self, part: Expression, batch: Point, panel: Expression, span: Span) -> None:
        """For a span of K's outermost axis. `part` is a number that stands for all the rest."""
        emitter, inner = self._emitter, index.product(self._gemm.steps[1:])
        own_mark, steps = cast(part + 1, INT32), [bound * inner for bound in span]
        for _ in emitter.when(~self._mark.read(ZERO).equals(own_mark)):
            emitter.store(self._mark, 0, own_mark)
            for is_whole in emitter.branch(self._is_whole(panel)):
                for step in emitter.loop("step", self._steps, *steps):
                    for start, vector in self._vectors(batch, panel, step, is_whole):
                        emitter.store(self.buffer, step * self._step_size + start, vector)

    def _is_whole(self, panel: Expression) -> Expression:
        columns = points_in(self._gemm.n)
        is_filled = self._packed or columns % self._width is ZERO
        return TRUE if is_filled else (panel + 1) * self._width <= columns

    def _vectors(
        self, batch: Point, panel: Expression, step: Expression, is_whole: bool
    ) -> Iterator[tuple[int, Expression]]:
        gemm, lanes = self._gemm, self._lanes
        for start in range(0, self._step_size, lanes.width):
            within = start + lanes.position
            if self._packed:
                place = [*batch.values(), panel, step, within]
                panels = index.ceiling_divide(points_in(gemm.n), self._width)
                extents = [*(one.extent for one in batch), panels, self._steps]
                offset = index.flatten(place, [*extents, constant(self._step_size)])
                element = _element(self._packed.output, offset, gemm)
            else:
                column = panel * self._width + within
                point = batch | coordinates(column, gemm.n) | coordinates(step, gemm.k)
                exists = TRUE if is_whole else column < points_in(gemm.n)
                # Decoded first, while its offset still shows which part is the column.
                element = guarded(exists, bind(decode_blocks(gemm.right), point))
            yield start, lanes.vectorize(element)


def _element(packed: Buffer, offset: Expression, gemm: TiledGemm) -> Expression:
    return read_wide(packed.raw, offset, gemm.instruction.right, offset_of(packed.encoding))


def widening_operations(gemm: TiledGemm, vectors: int, target: Target) -> int:
    """For a vector of a panel, beyond the one load that a wide one takes."""
    lanes = Lanes.full(gemm.instruction.lanes)
    if gemm.is_packed:
        packed = Buffer("packed", gemm.right.dtype, gemm.narrow)
        element = _element(packed, lanes.position, gemm)
    else:  # The second panel has columns that lie as evenly as any.
        point = coordinates((vectors * lanes.width + lanes.position) % points_in(gemm.n), gemm.n)
        element = bind(decode_blocks(gemm.right), point)
    vector = rewrite(lanes.vectorize(element), lambda node: legalize(target, node))
    free = Opcode.BROADCAST, Opcode.REINTERPRET
    work = (one for one in walk([vector]) if one.lanes > 1 or isinstance(one, Access))
    return sum(one.opcode not in free for one in work) - 1
