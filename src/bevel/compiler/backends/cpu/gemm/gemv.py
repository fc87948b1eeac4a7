"""A GEMM's loops for a single row, which waits for memory and not for arithmetic.

A core reads faster from a few distant streams than from one, so a task takes several panels that
lie far apart. They are the panels that more rows would take one at a time.
"""

from __future__ import annotations

from dataclasses import dataclass

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.nest import Nest, coordinates
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.backends.cpu.gemm.microkernel import Microkernel
from bevel.compiler.backends.cpu.gemm.tile_epilogue import TileEpilogue
from bevel.compiler.backends.cpu.gemm.tiling import TiledGemm
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import minimum
from bevel.compiler.ir.expression import ONE, TRUE, ZERO, Expression, Index, constant
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import bind


@dataclass(frozen=True)
class _StreamingMicrokernel(Microkernel):
    """Its vectors are those of several panels, at these distances from its own."""

    distances: list[Expression]

    @property
    def step_size(self) -> int:
        return super().step_size // len(self.distances)

    def _columns(self, panel: Buffer, offset: Expression) -> list[Expression]:
        of_one = super()._columns
        return [vector for far in self.distances for vector in of_one(panel, offset + far)]


def suits_streams(gemm: TiledGemm) -> bool:
    is_plain = not (gemm.batch or gemm.instruction.dot) and gemm.left.guard is TRUE
    return is_plain and gemm.has_weights and gemm.is_packed


class GemvLoops:
    def __init__(self, emitter: Emitter, gemm: TiledGemm, vectors: int, streams: int) -> None:
        self._emitter, self._gemm, self._vectors, self._streams = emitter, gemm, vectors, streams
        self._width = vectors * gemm.instruction.lanes
        self._panels = index.ceiling_divide(points_in(gemm.n), self._width)
        self.tasks = index.ceiling_divide(self._panels, streams)
        self.work = points_in(gemm.k) * vectors * streams

    def write(self, packed: Nest, corrections: Nest | None) -> None:
        emitter, gemm, width = self._emitter, self._gemm, self._width
        for (task,) in emitter.tasks([self.tasks]):
            sums = emitter.temporary("sums", gemm.instruction.dtype, self._streams * width, None)
            for at, total in enumerate(self._sums(task, packed.output.raw, corrections)):
                emitter.store(sums, at * total.lanes, total)
            for stream in emitter.loop("stream", self._streams):
                panel = emitter.let(self._first_panel(stream) + task, "panel")
                own = emitter.point(Buffer("own", sums.dtype), sums, stream * width)
                epilogue = TileEpilogue(emitter, gemm, width, {}, ZERO, panel)
                for _ in emitter.when(panel >= stream * self.tasks):
                    for is_whole in emitter.branch(epilogue.is_whole):
                        epilogue.from_memory(own, ONE, 1, is_whole)

    def _first_panel(self, stream: Index) -> Expression:
        """A stream that would pass the end overlaps the one before, which has those results."""
        return minimum(self.tasks * stream, self._panels - self.tasks)

    def _sums(self, task: Expression, packed: Buffer, corrections: Nest | None) -> list[Expression]:
        emitter, gemm, lanes = self._emitter, self._gemm, Lanes.full(self._gemm.instruction.lanes)
        size = points_in(gemm.k) * self._width

        def start_from(_: int, vector: int) -> Expression:
            if not corrections:
                return lanes.vectorize(constant(0, gemm.instruction.dtype))
            stream, within = divmod(vector, self._vectors)
            column = (self._first_panel(stream) + task) * self._width + within * lanes.width
            return lanes.vectorize(corrections.output.read(column + lanes.position))

        panel = emitter.point(Buffer("panel", packed.dtype), packed, task * size)
        distances = [self._first_panel(stream) * size for stream in range(self._streams)]
        kernel = _StreamingMicrokernel(
            gemm.instruction, self._vectors * self._streams, gemm.k, panel, None, None, distances
        )
        row = bind(gemm.left, coordinates(ZERO, gemm.m))
        return kernel.emit(emitter, [row], (ZERO, gemm.steps[0]), start_from)[0]
