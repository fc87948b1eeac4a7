"""A float GEMM's right operand that is stored narrowly, in whatever encoding.

A microkernel can widen halves in its registers, but does so again for each tile. Where many tiles
share a panel, a thread widens it once into its scratch memory.
"""

from __future__ import annotations

from collections.abc import Iterator

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.legalize import legalize
from bevel.compiler.backends.common.long_sums import Span
from bevel.compiler.backends.common.nest import Nest, coordinates
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.backends.cpu.gemm.tiling import TiledGemm
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast
from bevel.compiler.ir.blocks import decode_blocks
from bevel.compiler.ir.expression import TRUE, ZERO, Access, Expression, Opcode, constant, walk
from bevel.compiler.ir.graph import Point, points_in
from bevel.compiler.ir.loops import ALIGNMENT, Buffer
from bevel.compiler.ir.rewrite import bind, guarded, rewrite
from bevel.support.types import FLOAT32, INT32
from bevel.targets import Target

_BEFORE_PANEL = ALIGNMENT // FLOAT32.size  # Room for the mark.


class WidePanel:
    """At the start of scratch memory. The thread's mark says which part of which panel it holds,
    so that is widened only once, however few tasks the thread takes at a time."""

    def __init__(self, emitter: Emitter, gemm: TiledGemm, width: int, packed: Nest | None) -> None:
        """Without `packed` panels, it reads the right operand where that lies."""
        self._emitter, self._gemm, self._width, self._packed = emitter, gemm, width, packed
        self._lanes = Lanes.full(gemm.instruction.lanes)
        self.end = points_in(gemm.k) * width + _BEFORE_PANEL  # In elements.
        self._mark = emitter.temporary("mark", INT32, 1, ZERO)
        self.buffer = emitter.temporary("wide", FLOAT32, 0, constant(_BEFORE_PANEL))

    def fill(self, part: Expression, batch: Point, panel: Expression, span: Span) -> None:
        """For a span of K's outermost axis. `part` is a number that stands for all the rest."""
        emitter, (_, *inner) = self._emitter, self._gemm.k
        own_mark, steps = cast(part + 1, INT32), [bound * points_in(inner) for bound in span]
        for _ in emitter.when(~self._mark.read(ZERO).equals(own_mark)):
            emitter.store(self._mark, 0, own_mark)
            for is_whole in emitter.branch(self._is_whole(panel)):
                for step in emitter.loop("step", points_in(self._gemm.k), *steps):
                    for start, vector in self._vectors(batch, panel, step, is_whole):
                        emitter.store(self.buffer, step * self._width + start, vector)

    def _is_whole(self, panel: Expression) -> Expression:
        columns = points_in(self._gemm.n)
        is_filled = self._packed or columns % self._width is ZERO
        return TRUE if is_filled else (panel + 1) * self._width <= columns

    def _vectors(
        self, batch: Point, panel: Expression, step: Expression, is_whole: bool
    ) -> Iterator[tuple[int, Expression]]:
        gemm, lanes = self._gemm, self._lanes
        for start in range(0, self._width, lanes.width):
            within = start + lanes.position
            if self._packed:
                place = [*batch.values(), panel, step, within]
                panels = index.ceiling_divide(points_in(gemm.n), self._width)
                extents = [*(one.extent for one in batch), panels, points_in(gemm.k)]
                offset = index.flatten(place, [*extents, constant(self._width)])
                element = self._packed.output.read(offset)
            else:
                column = panel * self._width + within
                point = batch | coordinates(column, gemm.n) | coordinates(step, gemm.k)
                exists = TRUE if is_whole else column < points_in(gemm.n)
                element = decode_blocks(guarded(exists, bind(gemm.right, point)))
            yield start, lanes.vectorize(element)


def widening_operations(gemm: TiledGemm, vectors: int, target: Target) -> int:
    """For a vector of a panel, beyond the one load that a float32 takes."""
    lanes = Lanes.full(gemm.instruction.lanes)
    if gemm.is_packed:
        element = Buffer("packed", FLOAT32, gemm.narrow).read(lanes.position)
    else:  # The second panel has columns that lie as evenly as any.
        point = coordinates((vectors * lanes.width + lanes.position) % points_in(gemm.n), gemm.n)
        element = decode_blocks(bind(gemm.right, point))
    vector = rewrite(lanes.vectorize(element), lambda node: legalize(target, node))
    free = Opcode.BROADCAST, Opcode.REINTERPRET
    work = (one for one in walk([vector]) if one.lanes > 1 or isinstance(one, Access))
    return sum(one.opcode not in free for one in work) - 1
