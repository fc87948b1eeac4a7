"""The loops of an attention. A task takes a block of rows through all three parts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.maps.generator import MapGenerator, MapSchedule
from bevel.compiler.backends.common.nest import Axes, Plan, flat_position, parts_together
from bevel.compiler.backends.cpu.attention.recognition import Attention
from bevel.compiler.backends.cpu.gemm.loops import GemmLoops, GemmSchedule
from bevel.compiler.backends.cpu.gemm.row_tiles import RowTiles
from bevel.compiler.backends.cpu.gemm.tiling import TiledGemm
from bevel.compiler.ir import index, loops
from bevel.compiler.ir.arithmetic import maximum, minimum
from bevel.compiler.ir.expression import ZERO, Expression, Load, constant, symbol
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import rewrite_loads
from bevel.support import limits

_SCORING, _MIXING, _WEIGHING = range(3)  # The parts.
_FIRST_LINE = symbol("first_line", "the block's first row", limits.TENSOR_BYTES)


@dataclass(frozen=True)
class AttentionSchedule:
    kind: ClassVar = "attention"
    rows: int  # Of the register tiles of both GEMMs.
    score_vectors: int
    mixing_vectors: int
    tiles_in_block: int


class BlockLoops:
    def __init__(self, attention: Attention, schedule: AttentionSchedule, context: Context) -> None:
        self._attention, self._schedule, self._context = attention, schedule, context
        self._emitter = Emitter(context.target, attention.mixing.nest.output)
        self._tiles = RowTiles(attention.rows, schedule.rows, schedule.tiles_in_block)
        plans = [self._scores(), self._mixing(), self._weights()]
        names, self._preparations = parts_together(plans)
        height = constant(schedule.rows * schedule.tiles_in_block)
        if context.is_planned(attention.rows):
            height = minimum(attention.rows, height)
        self._size, self._dtype = height * attention.pitch, attention.weights.output.dtype
        first = self._emitter.temporary("scores", self._dtype, 0, ZERO)
        second = self._emitter.temporary("weights", self._dtype, 0, self._size)
        self._held = {attention.scores.nest.output: first, attention.weights.output: second}
        self._parts = [
            (plan.kernel, self._held | own) for plan, own in zip(plans, names, strict=True)
        ]

    def write(self) -> Plan:
        emitter, tiles, schedule = self._emitter, self._tiles, self._schedule
        extents = [points_in(self._attention.scores.batch), tiles.blocks]
        for matrix, block in emitter.tasks(extents):
            first, end = (emitter.let(tiles.top(tiles.first_in(block + at))) for at in (0, 1))
            lines = matrix * self._attention.rows + first, matrix * self._attention.rows + end
            emitter.add(loops.Let(_FIRST_LINE, emitter.lower(lines[0])))
            number = matrix * tiles.blocks + block
            self._multiply(_SCORING, self._attention.scores, schedule.score_vectors, number)
            emitter.invoke(*self._parts[_WEIGHING], *lines)
            self._multiply(_MIXING, self._attention.mixing, schedule.mixing_vectors, number)
        scratch = 2 * self._size * self._dtype.size
        tasks, work = index.product(extents), maximum(self._size * 4, 1)
        return Plan(emitter.kernel("attention", schedule, tasks, work, scratch), self._preparations)

    def _multiply(self, part: int, gemm: TiledGemm, vectors: int, block: Expression) -> None:
        """One of the GEMMs, for a block that is counted through the batch."""
        panels = index.ceiling_divide(points_in(gemm.n), vectors * gemm.instruction.lanes)
        tasks = panels * self._tiles.in_block
        self._emitter.invoke(*self._parts[part], block * tasks, (block + 1) * tasks)

    def _scores(self) -> Plan:
        scores = self._attention.scores
        offset = scores.nest.offset + self._shift((*scores.batch, *scores.m))
        scores = replace(scores, nest=replace(scores.nest, offset=offset))
        return self._loops(scores, self._schedule.score_vectors).write()

    def _weights(self) -> Plan:
        weights = self._attention.weights
        shift = self._shift(weights.axes[:-1])
        value = _shifted(weights.value, self._attention.scores.nest.output, shift)
        weights = replace(weights, offset=weights.offset + shift, value=value)
        return MapGenerator(weights, self._context).build(MapSchedule(len(weights.axes) - 1))

    def _mixing(self) -> Plan:
        mixing, held = self._attention.mixing, self._attention.weights.output
        lines = (*mixing.batch, *mixing.m)
        mixing = replace(mixing, left=Load.of(_shifted(mixing.left, held, self._shift(lines))))
        return self._loops(mixing, self._schedule.mixing_vectors).write()

    def _loops(self, gemm: TiledGemm, vectors: int) -> GemmLoops:
        tile = GemmSchedule(self._schedule.rows, vectors, self._schedule.tiles_in_block)
        return GemmLoops(gemm, tile, self._context.target)

    def _shift(self, lines: Axes) -> Expression:
        """From a place in all the scores, were they stored, to that in the block."""
        line, attention = flat_position(lines), self._attention
        return (line - _FIRST_LINE) * attention.pitch - line * attention.keys


def _shifted(root: Expression, buffer: Buffer, shift: Expression) -> Expression:
    def move(load: Load) -> Expression:
        return buffer.read(load.offset + shift, load.guard) if load.source == buffer else load

    return rewrite_loads(root, move)
