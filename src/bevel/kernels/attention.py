"""Attention as one kernel: a product, a kernel over its rows, and a product with those rows.

No spelling is recognised. Scales and masks are already the first product's epilogue, and a guard
against NaN is part of the kernel over rows. A task takes a block of rows through all three, each
written by its usual generator, so that the scores never leave its scratch memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bevel import limits
from bevel.ir import index, loops
from bevel.ir.arithmetic import maximum, minimum
from bevel.ir.expression import TRUE, Expression, Opcode, find, symbol, symbols_in
from bevel.ir.graph import points_in
from bevel.ir.loops import ALIGNMENT, Buffer
from bevel.ir.rewrite import rewrite_loads
from bevel.kernels import costs
from bevel.kernels.blocked_loops import BlockedLoops, ContractionSchedule
from bevel.kernels.contraction import Contraction, as_contraction
from bevel.kernels.emitter import Emitter
from bevel.kernels.generator import Context, Plan
from bevel.kernels.map_loops import outer_axes
from bevel.kernels.maps import MapGenerator, MapSchedule
from bevel.kernels.nest import Axes, Nest, normalise
from bevel.kernels.row_tiles import RowTiles

_TILES_IN_BLOCK = (2, 4, 8, 16)
# Where the block's scores would start, were they all stored. The parts take it from each offset.
_START = symbol("block_start", "the block's start", limits.TENSOR_BYTES)


@dataclass(frozen=True)
class ChainNest(Nest):
    """Three nests, each the only reader of the one before. Its own fields are the last one's."""

    parts: tuple[Nest, ...]

    @classmethod
    def of(cls, parts: Sequence[Nest]) -> ChainNest:
        last, constants = parts[-1], frozenset().union(*(part.constants for part in parts))
        return cls(last.output, last.axes, last.offset, last.value, constants, tuple(parts))


@dataclass(frozen=True)
class Attention:
    scores: Contraction
    weights: Nest
    mixing: Contraction

    @property
    def keys(self) -> Expression:
        return points_in(self.scores.columns)

    @property
    def rows(self) -> Expression:
        return points_in(self.scores.rows)


@dataclass(frozen=True)
class AttentionSchedule:
    rows: int  # Of the register tiles of both products.
    score_vectors: int
    mixing_vectors: int
    tiles_in_block: int


def as_attention(chain: ChainNest, context: Context) -> Attention | None:
    """None unless all three go through the same rows in the same order."""
    first, weights, last = (normalise(part, context) for part in chain.parts)
    scores, mixing = as_contraction(first, context), as_contraction(last, context)
    if not (scores and mixing and len(scores.columns) == len(mixing.depth) == 1):
        return None
    attention, lines = Attention(scores, weights, mixing), outer_axes(weights)
    guard, offset = mixing.left.operands
    is_in_step = (
        first.offset is _flat((*scores.batch, *scores.rows, *scores.columns))
        and weights.axes[:-1] == lines
        and weights.offset is _flat(weights.axes)
        and _reads_own_lines(weights, first.output, attention.keys)
        and (guard, mixing.left.attribute) == (TRUE, weights.output)
        and offset is _flat((*mixing.batch, *mixing.rows, *mixing.depth))
        and points_in(mixing.rows) is attention.rows
        and weights.axes[-1].extent is attention.keys is mixing.depth[0].extent
    )
    is_planned = all(one in context.typical_sizes for one in symbols_in(attention.keys))
    return attention if is_in_step and is_planned else None


def _flat(axes: Axes) -> Expression:
    return index.flatten(axes, [axis.extent for axis in axes])


def _reads_own_lines(nest: Nest, buffer: Buffer, length: Expression) -> bool:
    start = _flat(nest.axes[:-1]) * length
    loads = (load for load in find(Opcode.LOAD, nest.value) if load.attribute == buffer)
    places = (load.operands[1] - start for load in loads)
    return all(one.opcode is Opcode.VARIABLE and one.extent is length for one in places)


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
            depth, columns = sizes.points(part.depth), sizes.points(part.columns)
            each = costs.of_tiles(target, part.instruction, rows, schedule.rows, vectors, depth)
            cycles += each * math.ceil(columns / (vectors * part.instruction.lanes))
            operands += size * depth * columns
        height, line = (
            min(schedule.rows * schedule.tiles_in_block, rows),
            sizes.typical(attention.keys) * size,
        )
        spilled = min(max(2 * height * line / target.level_2_bytes - 0.6, 0), 1)
        fetched = operands * math.ceil(rows / height) + spilled * 6 * rows * line
        return sizes.points(attention.scores.batch) * costs.with_streaming(
            target, cycles, 0, fetched
        )

    def build(self, schedule: AttentionSchedule) -> Plan:
        attention, emitter = (
            self._attention,
            Emitter(self._target, self._attention.mixing.nest.output),
        )
        plans, tiles = (
            self._parts(schedule),
            RowTiles(attention.rows, schedule.rows, schedule.tiles_in_block),
        )
        preparations = [
            _renamed(one, at) for at, plan in enumerate(plans) for one in plan.preparations
        ]
        dtype, size = attention.weights.output.dtype, self._block_size(schedule)
        held = {
            nest.output: emitter.temporary("scores", nest.output.dtype, 0, size * at)
            for at, nest in enumerate((attention.scores.nest, attention.weights))
        }
        extents = [points_in(attention.scores.batch), tiles.blocks]
        for matrix, block in emitter.tasks(extents):
            first, end = (
                matrix * attention.rows + tiles.top(tiles.first_in(block + at)) for at in (0, 1)
            )
            emitter.add(loops.Let(_START, emitter.lower(first * attention.keys)))
            number = matrix * tiles.blocks + block
            spans = [
                [
                    (number + at)
                    * tiles.in_block
                    * _panels(attention.scores, schedule.score_vectors)
                    for at in (0, 1)
                ],
                [first, end],
                [
                    (number + at)
                    * tiles.in_block
                    * _panels(attention.mixing, schedule.mixing_vectors)
                    for at in (0, 1)
                ],
            ]
            for at, (plan, span) in enumerate(zip(plans, spans, strict=True)):
                prepared = {one.output: _renamed(one, at).output for one in plan.preparations}
                emitter.invoke(plan.kernel, held | prepared, *span)
        tasks = index.product(extents)
        work = maximum(
            minimum(attention.rows, schedule.rows * schedule.tiles_in_block) * attention.keys * 4, 1
        )
        return Plan(
            emitter.kernel("attention", schedule, tasks, work, 2 * size * dtype.size), preparations
        )

    def _block_size(self, schedule: AttentionSchedule) -> Expression:
        """Of its scores, in elements."""
        rows = minimum(self._attention.rows, schedule.rows * schedule.tiles_in_block)
        return index.ceiling_divide(rows * self._attention.keys, ALIGNMENT) * ALIGNMENT

    def _parts(self, schedule: AttentionSchedule) -> list[Plan]:
        scores, weights, mixing = (
            self._attention.scores,
            self._attention.weights,
            self._attention.mixing,
        )

        def product(contraction: Contraction, vectors: int) -> Plan:
            tile = ContractionSchedule(schedule.rows, vectors, schedule.tiles_in_block)
            return BlockedLoops(contraction, tile, self._target).write()

        scores = replace(scores, nest=replace(scores.nest, offset=scores.nest.offset - _START))
        value = _within_block(weights.value, scores.nest.output)
        weights = replace(weights, offset=weights.offset - _START, value=value)
        mixing = replace(mixing, left=_within_block(mixing.left, weights.output))
        return [
            product(scores, schedule.score_vectors),
            MapGenerator(weights, self._context).build(MapSchedule(len(weights.axes) - 1)),
            product(mixing, schedule.mixing_vectors),
        ]


def _within_block(root: Expression, buffer: Buffer) -> Expression:
    def shift(load: Expression) -> Expression:
        guard, offset = load.operands
        return buffer.read(offset - _START, guard) if load.attribute == buffer else load

    return rewrite_loads(root, shift)


def _panels(contraction: Contraction, vectors: int) -> Expression:
    return index.ceiling_divide(
        points_in(contraction.columns), vectors * contraction.instruction.lanes
    )


def _renamed(preparation: Nest, part: int) -> Nest:
    """Each part has names of its own."""
    output = preparation.output
    return replace(preparation, output=output._replace(name=f"{output.name}_for_{part}"))
