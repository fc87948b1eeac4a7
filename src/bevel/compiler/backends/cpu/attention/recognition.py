"""Finds whether three nests can share a block of rows."""

from __future__ import annotations

from dataclasses import dataclass

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.maps.loops import outer_axes
from bevel.compiler.backends.common.nest import GroupNest, Nest, flat_position, normalize
from bevel.compiler.backends.cpu.gemm.tiling import TiledGemm, as_tiled_gemm
from bevel.compiler.ir import index
from bevel.compiler.ir.expression import TRUE, Expression, Load, Variable, find_all
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import ALIGNMENT, Buffer
from bevel.compiler.ir.remarks import holds, remark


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
        first.offset is flat_position((*scores.batch, *scores.m, *scores.n))
        and weights.axes[:-1] == lines
        and weights.offset is flat_position(weights.axes)
        and _reads_own_lines(weights, first.output, attention.keys)
        and (guard, mixing.left.source) == (TRUE, weights.output)
        and offset is flat_position((*mixing.batch, *mixing.m, *mixing.k))
        and points_in(mixing.batch) is points_in(scores.batch)  # Not a slice of the first few.
        and points_in(mixing.m) is attention.rows
        and weights.axes[-1].extent is attention.keys is mixing.k[0].extent
    )
    is_plain = not (first.output.encoding or weights.output.encoding)
    is_planned = context.is_planned(attention.keys)
    suits = (
        holds(is_in_step, "no attention kernel: its nodes do not take the same rows in turn")
        and holds(is_planned, "no attention kernel: the number of keys depends on data")
        and holds(
            is_plain and scores.instruction is mixing.instruction,
            "no attention kernel: the scores are quantized, or the GEMMs differ in type",
        )
    )
    return attention if suits else None


def _reads_own_lines(nest: Nest, buffer: Buffer, length: Expression) -> bool:
    start = flat_position(nest.axes[:-1]) * length
    loads = (load for load in find_all(Load, nest.value) if load.source == buffer)
    places = (load.offset - start for load in loads)
    return all(isinstance(one, Variable) and one.extent is length for one in places)
