"""The loops of an attention. A task takes a block of rows through all three parts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.long_sums import Span
from bevel.compiler.backends.common.maps.generator import MapGenerator, MapSchedule
from bevel.compiler.backends.common.nest import Axes, Plan, flat_position, parts_together
from bevel.compiler.backends.cpu.attention.masks import Mask, as_mask
from bevel.compiler.backends.cpu.attention.recognition import Attention
from bevel.compiler.backends.cpu.attention.softmax import SoftmaxLoops
from bevel.compiler.backends.cpu.gemm.loops import GemmLoops, GemmSchedule
from bevel.compiler.backends.cpu.gemm.row_tiles import RowTiles
from bevel.compiler.backends.cpu.gemm.tiling import TiledGemm
from bevel.compiler.ir import index, loops
from bevel.compiler.ir.arithmetic import maximum, minimum, select
from bevel.compiler.ir.expression import FALSE, TRUE, ZERO, Expression, Load, constant, symbol
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import rewrite_loads
from bevel.support import limits

_SCORING, _MIXING, _WEIGHING = range(3)  # The parts. A softmax does without the last.
_FIRST_LINE = symbol("first_line", "the block's first row", limits.TENSOR_BYTES)
_VISIBLE = symbol("visible", "the keys that the block can see", limits.TENSOR_BYTES)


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
        self._softmax = attention.softmax
        self._mask = as_mask(attention)
        plans = [self._scores(), self._mixing(), *([] if self._softmax else [self._weights()])]
        names, self._preparations = parts_together(plans)
        height = constant(schedule.rows * schedule.tiles_in_block)
        if context.is_planned(attention.rows):
            height = minimum(attention.rows, height)
        self._size, self._dtype = height * attention.pitch, attention.weights.output.dtype
        first = self._emitter.temporary("scores", self._dtype, 0, ZERO)
        second = (
            first
            if self._softmax
            else self._emitter.temporary("weights", self._dtype, 0, self._size)
        )
        self._held = {attention.scores.nest.output: first, attention.weights.output: second}
        self._parts = [
            (plan.kernel, self._held | own) for plan, own in zip(plans, names, strict=True)
        ]

    def write(self) -> Plan:
        emitter, tiles, schedule = self._emitter, self._tiles, self._schedule
        extents = [points_in(self._attention.scores.batch), tiles.blocks]
        if self._mask:
            self._mask.declare(emitter)
        for matrix, block in emitter.tasks(extents):
            first, end = (emitter.let(tiles.top(tiles.first_in(block + at))) for at in (0, 1))
            lines = matrix * self._attention.rows + first, matrix * self._attention.rows + end
            emitter.add(loops.Let(_FIRST_LINE, emitter.lower(lines[0])))
            number = matrix * tiles.blocks + block
            if self._mask:
                self._weigh_visible(self._mask, number, matrix, (first, end), lines)
            else:
                self._weigh(number, lines, self._attention.keys)
            mixing = self._attention.mixing
            self._multiply(_MIXING, mixing, schedule.mixing_vectors, number, points_in(mixing.n))
        scratch = len(set(self._held.values())) * self._size * self._dtype.size
        tasks, work = index.product(extents), maximum(self._size * 4, 1)
        return Plan(emitter.kernel("attention", schedule, tasks, work, scratch), self._preparations)

    def _weigh_visible(
        self, mask: Mask, block: Expression, matrix: Expression, rows: Span, lines: Span
    ) -> None:
        """Where a row turns out to see no key at all, the hidden ones count after all."""
        emitter, keys = self._emitter, self._attention.keys
        visible, is_due = mask.visible(emitter, matrix, rows), emitter.mutable(TRUE, "is_due")
        for _ in emitter.loop_while(is_due):
            self._weigh(block, lines, visible)
            emitter.assign(is_due, FALSE)
            for peak in self._softmax_loops(lines).peaks():
                emitter.assign(is_due, is_due | mask.doubts(peak))
            emitter.assign(is_due, is_due & (visible < keys))
            emitter.assign(visible, select(is_due, keys, visible))
        emitter.add(loops.Let(_VISIBLE, visible))

    def _weigh(self, block: Expression, lines: Span, keys: Expression) -> None:
        """The scores for the first `keys`, and their weights."""
        vectors = self._schedule.score_vectors
        self._multiply(_SCORING, self._attention.scores, vectors, block, keys)
        if self._softmax:
            self._softmax_loops(lines).write(keys)
        else:
            self._emitter.invoke(*self._parts[_WEIGHING], *lines)

    def _softmax_loops(self, lines: Span) -> SoftmaxLoops:
        assert self._softmax
        held = self._held[self._softmax.scores]
        return SoftmaxLoops(self._emitter, self._softmax, held, self._attention.pitch, lines)

    def _multiply(
        self, part: int, gemm: TiledGemm, vectors: int, block: Expression, columns: Expression
    ) -> None:
        """The first columns of one of the GEMMs, for a block that is counted through the batch."""
        width, in_block = vectors * gemm.instruction.lanes, self._tiles.in_block
        first = block * index.ceiling_divide(points_in(gemm.n), width) * in_block
        end = first + index.ceiling_divide(columns, width) * in_block
        self._emitter.invoke(*self._parts[part], first, end)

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
        if self._softmax:
            start = (flat_position(lines) - _FIRST_LINE) * self._attention.pitch
            mixing = self._softmax.finished_by(mixing, held, start)
        loops = self._loops(mixing, self._schedule.mixing_vectors)
        return loops.write(_VISIBLE if self._mask else None)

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
