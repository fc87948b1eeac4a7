"""Attention as one kernel: a GEMM, a kernel over its rows, and a GEMM with those rows.

No spelling is recognized. Scales and masks are already the first GEMM's epilogue, and a guard
against NaN is part of the kernel over rows. A task takes a block of rows through all three, each
written by its usual generator, so that the scores never leave its scratch memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from bevel.compiler.backends.common import costs
from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.map_loops import outer_axes
from bevel.compiler.backends.common.maps import MapGenerator, MapSchedule
from bevel.compiler.backends.common.nest import (
    Axes,
    GroupNest,
    Nest,
    Plan,
    normalize,
    parts_together,
)
from bevel.compiler.backends.cpu.gemm_loops import GemmLoops, GemmSchedule
from bevel.compiler.backends.cpu.row_tiles import RowTiles
from bevel.compiler.backends.cpu.tiling import TiledGemm, as_tiled_gemm
from bevel.compiler.ir import index, loops
from bevel.compiler.ir.arithmetic import maximum, minimum
from bevel.compiler.ir.expression import (
    TRUE,
    Expression,
    Load,
    Variable,
    find_all,
    symbol,
    symbols_in,
)
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import ALIGNMENT, Buffer
from bevel.compiler.ir.remarks import holds, remark
from bevel.compiler.ir.rewrite import rewrite_loads
from bevel.support import limits

_TILES_IN_BLOCK = (2, 4, 8, 16)
_FIRST_LINE = symbol("first_line", "the block's first row", limits.TENSOR_BYTES)


@dataclass(frozen=True)
class Attention:
    scores: TiledGemm
    weights: Nest
    mixing: TiledGemm

    @property
    def keys(self) -> Expression:
        return points_in(self.scores.n)

    @property
    def pitch(self) -> Expression:
        """From one row of a block's scores to the next: whole cache lines."""
        multiple = ALIGNMENT // self.weights.output.dtype.size
        return index.ceiling_divide(self.keys, multiple) * multiple

    @property
    def rows(self) -> Expression:
        return points_in(self.scores.m)


@dataclass(frozen=True)
class AttentionSchedule:
    kind: ClassVar = "attention"
    rows: int  # Of the register tiles of both GEMMs.
    score_vectors: int
    mixing_vectors: int
    tiles_in_block: int


def as_attention(chain: GroupNest, context: Context) -> Attention | None:
    """None unless all three go through the same rows in the same order."""
    first, weights, last = (normalize(part, context) for part in chain.parts)
    scores, mixing = as_tiled_gemm(first, context), as_tiled_gemm(last, context)
    if not (scores and mixing and len(scores.n) == len(mixing.k) == 1):
        remark("no attention kernel: its ends are not two GEMMs that share one axis of keys")
        return None
    attention, lines = Attention(scores, weights, mixing), outer_axes(weights)
    guard, offset = mixing.left.guard, mixing.left.offset
    is_in_step = (
        first.offset is _flat((*scores.batch, *scores.m, *scores.n))
        and weights.axes[:-1] == lines
        and weights.offset is _flat(weights.axes)
        and _reads_own_lines(weights, first.output, attention.keys)
        and (guard, mixing.left.source) == (TRUE, weights.output)
        and offset is _flat((*mixing.batch, *mixing.m, *mixing.k))
        and points_in(mixing.batch) is points_in(scores.batch)  # Not a slice of the first few.
        and points_in(mixing.m) is attention.rows
        and weights.axes[-1].extent is attention.keys is mixing.k[0].extent
    )
    is_plain = not (first.output.encoding or weights.output.encoding)
    is_planned = all(one in context.typical_sizes for one in symbols_in(attention.keys))
    suits = (
        holds(is_in_step, "no attention kernel: its nodes do not take the same rows in turn")
        and holds(is_planned, "no attention kernel: the number of keys depends on data")
        and holds(
            is_plain and scores.instruction is mixing.instruction,
            "no attention kernel: the scores are quantized, or the GEMMs differ in type",
        )
    )
    return attention if suits else None


def _flat(axes: Axes) -> Expression:
    return index.flatten(axes, [axis.extent for axis in axes])


def _reads_own_lines(nest: Nest, buffer: Buffer, length: Expression) -> bool:
    start = _flat(nest.axes[:-1]) * length
    loads = (load for load in find_all(Load, nest.value) if load.source == buffer)
    places = (load.offset - start for load in loads)
    return all(isinstance(one, Variable) and one.extent is length for one in places)


class AttentionGenerator:
    def __init__(self, attention: Attention, context: Context) -> None:
        self._attention, self._context, self._target = attention, context, context.target

    def schedules(self) -> Iterator[AttentionSchedule]:
        most_rows = max(self._context.likely_values(self._attention.rows))
        shapes = list(
            costs.tile_shapes(self._target, self._attention.scores.instruction, most_rows)
        )
        for rows in dict.fromkeys(rows for rows, _ in shapes):
            widths = [vectors for tallest, vectors in shapes if tallest >= rows]
            for tiles in _TILES_IN_BLOCK:
                yield from (AttentionSchedule(rows, a, b, tiles) for a in widths for b in widths)

    def all_schedules(self) -> Iterator[AttentionSchedule]:
        return self.schedules()

    def cost(self, schedule: AttentionSchedule) -> float:
        return costs.over_likely_sizes(self._context, lambda sizes: self._cost(schedule, sizes))

    def _cost(self, schedule: AttentionSchedule, sizes: Context) -> float:
        """Each block reads all keys and values, while its scores should stay in the cache."""
        attention, target, cycles, operands = self._attention, self._target, 0.0, 0
        rows, size = sizes.typical(attention.rows), attention.scores.instruction.dtype.size
        widths = (schedule.score_vectors, schedule.mixing_vectors)
        for part, vectors in zip((attention.scores, attention.mixing), widths, strict=True):
            depth, columns = sizes.points(part.k), sizes.points(part.n)
            each = costs.of_tiles(target, part.instruction, rows, schedule.rows, vectors, depth)
            cycles += each * math.ceil(columns / (vectors * part.instruction.lanes))
            operands += size * depth * columns
        height, line = (
            min(schedule.rows * schedule.tiles_in_block, rows),
            sizes.typical(attention.keys) * size,
        )
        spilled = min(max(2 * height * line / target.core.level_2_bytes - 0.6, 0), 1)
        fetched = operands * math.ceil(rows / height) + spilled * 6 * rows * line
        return sizes.points(attention.scores.batch) * costs.with_streaming(
            target, cycles, 0, fetched
        )

    def build(self, schedule: AttentionSchedule) -> Plan:
        attention, plans = self._attention, self._parts(schedule)
        emitter = Emitter(self._target, attention.mixing.nest.output)
        tiles = RowTiles(attention.rows, schedule.rows, schedule.tiles_in_block)
        height = minimum(attention.rows, schedule.rows * schedule.tiles_in_block)
        size, dtype = height * attention.pitch, attention.weights.output.dtype
        held = {
            nest.output: emitter.temporary("scores", dtype, 0, size * at)
            for at, nest in enumerate((attention.scores.nest, attention.weights))
        }
        names, preparations = parts_together(plans)
        extents = [points_in(attention.scores.batch), tiles.blocks]
        for matrix, block in emitter.tasks(extents):
            first, end = (self._first_tasks(schedule, tiles, matrix, block + at) for at in (0, 1))
            emitter.add(loops.Let(_FIRST_LINE, emitter.lower(first[1])))
            for plan, renamed, *span in zip(plans, names, first, end, strict=True):
                emitter.invoke(plan.kernel, held | renamed, *span)
        tasks, work = index.product(extents), maximum(height * attention.keys * 4, 1)
        kernel = emitter.kernel("attention", schedule, tasks, work, 2 * size * dtype.size)
        return Plan(kernel, preparations)

    def _first_tasks(
        self, schedule: AttentionSchedule, tiles: RowTiles, matrix: Expression, block: Expression
    ) -> list[Expression]:
        """Of a block, in each of the three parts."""
        attention, before = self._attention, (matrix * tiles.blocks + block) * tiles.in_block
        return [
            before * _panels(attention.scores, schedule.score_vectors),
            matrix * attention.rows + tiles.top(tiles.first_in(block)),
            before * _panels(attention.mixing, schedule.mixing_vectors),
        ]

    def _parts(self, schedule: AttentionSchedule) -> list[Plan]:
        attention = self._attention
        scores, weights, mixing = attention.scores, attention.weights, attention.mixing

        def gemm_plan(gemm: TiledGemm, vectors: int) -> Plan:
            tile = GemmSchedule(schedule.rows, vectors, schedule.tiles_in_block)
            return GemmLoops(gemm, tile, self._target).write()

        def shift(lines: Axes) -> Expression:
            """From a place in all the scores, were they stored, to that in the block."""
            return (_flat(lines) - _FIRST_LINE) * attention.pitch - _flat(lines) * attention.keys

        offset = scores.nest.offset + shift((*scores.batch, *scores.m))
        scores = replace(scores, nest=replace(scores.nest, offset=offset))
        moved = shift(weights.axes[:-1])
        value = _shifted(weights.value, scores.nest.output, moved)
        weights = replace(weights, offset=weights.offset + moved, value=value)
        left = _shifted(mixing.left, weights.output, shift((*mixing.batch, *mixing.m)))
        return [
            gemm_plan(scores, schedule.score_vectors),
            MapGenerator(weights, self._context).build(MapSchedule(len(weights.axes) - 1)),
            gemm_plan(replace(mixing, left=Load.of(left)), schedule.mixing_vectors),
        ]


def _shifted(root: Expression, buffer: Buffer, shift: Expression) -> Expression:
    def move(load: Load) -> Expression:
        return buffer.read(load.offset + shift, load.guard) if load.source == buffer else load

    return rewrite_loads(root, move)


def _panels(gemm: TiledGemm, vectors: int) -> Expression:
    width = vectors * gemm.instruction.lanes
    return index.ceiling_divide(points_in(gemm.n), width)
