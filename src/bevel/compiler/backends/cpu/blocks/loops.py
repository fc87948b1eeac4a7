"""The loops around the microkernel for block-quantized weights: tasks and the epilogue."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.nest import Plan, coordinates
from bevel.compiler.backends.cpu.blocks.microkernel import BlockMicrokernel
from bevel.compiler.backends.cpu.blocks.products import Products
from bevel.compiler.backends.cpu.blocks.recognition import BlockGemm
from bevel.compiler.backends.cpu.gemm.row_tiles import RowTiles
from bevel.compiler.backends.cpu.gemm.tile_epilogue import TileEpilogue
from bevel.compiler.ir.arithmetic import minimum
from bevel.compiler.ir.blocks import PANEL
from bevel.compiler.ir.expression import Expression, Index, constant
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import bind
from bevel.support.types import FLOAT32
from bevel.targets import Target


@dataclass(frozen=True)
class BlockSchedule:
    kind: ClassVar = "blocks"
    instruction: str
    rows: int  # Of a register tile.
    vectors: int
    tiles_in_block: int  # Of those that pass over the same columns in turn.
    lookahead: int  # In cache lines: how far ahead in a panel the weights are asked for.


class BlockLoops:
    """A task is one tile. Its columns are one *strip*, which is a panel or a part of one, or else
    several whole panels. Those lie far apart, since several streams come from memory faster."""

    def __init__(
        self, gemm: BlockGemm, schedule: BlockSchedule, products: Products, target: Target
    ) -> None:
        self._gemm, self._schedule, self._products = gemm, schedule, products
        self._emitter = Emitter(target, gemm.nest.output)
        columns = schedule.vectors * gemm.instruction.lanes
        self._width = min(columns, PANEL)  # Of a strip.
        self._streams = columns // self._width
        self._strips = math.ceil(int(points_in(gemm.n)) / self._width)
        self._in_stream = math.ceil(self._strips / self._streams)

    def write(self, cycles_in_tile: float) -> Plan:
        gemm, schedule, emitter = self._gemm, self._schedule, self._emitter
        tiles = RowTiles(points_in(gemm.m), schedule.rows, schedule.tiles_in_block)
        for _, first, first_tile, span in tiles.passes(emitter, [], constant(self._in_stream)):
            strips = (self._strip(first, stream) for stream in range(self._streams))
            columns = [emitter.let(minimum(one, self._strips - 1)) * self._width for one in strips]
            microkernel = BlockMicrokernel(
                emitter, gemm, self._products, columns, self._width, schedule.lookahead
            )
            for number in emitter.loop("tile", tiles.in_block, *span):
                self._write_tile(microkernel, tiles, first_tile + number, first)
        tasks = tiles.blocks * self._in_stream * tiles.in_block
        kernel = emitter.kernel("blocks", schedule, tasks, math.ceil(cycles_in_tile))
        return Plan(kernel, gemm.preparations)

    def _strip(self, first: Expression, stream: Index) -> Expression:
        """Past the last, that one is worked out again, but not stored."""
        return first + stream * self._in_stream

    def _write_tile(
        self, microkernel: BlockMicrokernel, tiles: RowTiles, tile: Expression, first: Expression
    ) -> None:
        gemm, emitter, tallest = self._gemm, self._emitter, self._schedule.rows
        top, size = emitter.let(tiles.top(tile), "top"), tallest * self._width
        sums = emitter.temporary("sums", FLOAT32, self._streams * size, None)
        for applies, offsets in tiles.variants(tile):
            for _ in emitter.when(applies):
                points = (coordinates(top + row, gemm.m) for row in offsets)
                microkernel.emit([bind(gemm.left.offset, at) for at in points], sums, size)
        for stream in emitter.loop("stream", self._streams):
            strip = self._strip(first, stream)
            for _ in emitter.when(strip < self._strips):
                own = emitter.point(Buffer("sums", FLOAT32), sums, stream * size)
                epilogue = TileEpilogue(emitter, gemm, self._width, {}, top, strip)
                for is_whole in emitter.branch(epilogue.is_whole):
                    epilogue.from_memory(own, tiles.height(tile), tallest, is_whole)
