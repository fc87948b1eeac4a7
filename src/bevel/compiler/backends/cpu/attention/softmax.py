"""A softmax between two GEMMs. Its exponentials replace the scores, and are not normalized: the
second GEMM has far fewer results to multiply by each row's *factor*."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.long_sums import Span
from bevel.compiler.backends.common.nest import Nest, coordinates
from bevel.compiler.backends.common.reduce import emit_reductions, runs_along
from bevel.compiler.backends.common.vectors import Lanes, vector_steps
from bevel.compiler.backends.cpu.gemm.tiling import TiledGemm
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    absolute,
    all_of,
    cast,
    is_nan,
    maximum,
    reduce,
    reinterpret,
    select,
)
from bevel.compiler.ir.expression import (
    ZERO,
    Expression,
    Load,
    Opcode,
    Reduce,
    Reduction,
    variable,
)
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.patterns import reductions_in
from bevel.compiler.ir.rewrite import bind, rewrite_loads, substitute
from bevel.support.types import FLOAT32, INT32

STATISTICS = 3  # Of a row, which lie after its weights.
_FACTOR, _TOTAL, _PEAK = range(STATISTICS)
_EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True)
class Softmax:
    """The nest is `weight * factor`, perhaps with a guard against NaN."""

    nest: Nest
    scores: Buffer
    peak: Reduce
    total: Reduce
    weight: Expression
    factor: Expression

    @property
    def keys(self) -> Expression:
        return self.nest.axes[-1].extent

    @property
    def headroom(self) -> Expression:
        """Weights add up to as much as their number, so the values are made that much smaller.

        It is rounded up to a power of two, which scales them exactly.
        """
        bits = reinterpret(cast(maximum(2 * self.keys - 1, 1), FLOAT32), INT32)
        return cast(reinterpret(bits & _EXPONENT_BITS, FLOAT32), self.factor.dtype)

    def finished_by(self, mixing: TiledGemm, held: Buffer, start: Expression) -> TiledGemm:
        """The second GEMM with the factor, where a row's weights begin at `start`."""
        whole = mixing.reduction * held.read(start + self.keys + _FACTOR)
        value = substitute(mixing.nest.value, {mixing.reduction: whole})
        return replace(mixing, nest=replace(mixing.nest, value=value), scale=1 / self.headroom)


class SoftmaxLoops:
    """For a block of rows. Each step has a loop over them all, so that short rows overlap."""

    def __init__(
        self, emitter: Emitter, softmax: Softmax, held: Buffer, pitch: Expression, lines: Span
    ) -> None:
        self._emitter, self._softmax = emitter, softmax
        self._held, self._pitch, self._lines = held, pitch, lines

    def write(self, keys: Expression) -> None:
        """For the first `keys` of each row."""
        emitter, softmax, key = self._emitter, self._softmax, variable("key", keys)
        for whole, slot in (softmax.peak, _PEAK), (softmax.total, _TOTAL):
            for line, start in self._rows():
                term = self._in_row(bind(whole.term, {whole.axes[0]: key}), line, start)
                part = reduce(whole.kind, term, [key])
                keep = functools.partial(self._store, start)
                emit_reductions(emitter, [part], {part: keep} if whole is softmax.total else {})
                emitter.store(self._held, start + softmax.keys + slot, part)
        for line, start in self._rows():
            self._write_factor(line, start, keys)

    def peaks(self) -> Iterator[Expression]:
        """Loops over them."""
        return (self._statistic(start, _PEAK) for _, start in self._rows())

    def _write_factor(self, line: Expression, start: Expression, keys: Expression) -> None:
        """Unless all is finite, a guard has to see the weights, so they are normalized here."""
        emitter, softmax = self._emitter, self._softmax
        factor = emitter.let(self._in_row(softmax.factor, line, start), "factor")
        sizes = self._statistic(start, _TOTAL), absolute(factor) * softmax.headroom
        is_finite = emitter.let(all_of(one < math.inf for one in sizes), "is_finite")
        whole = select(is_finite, factor, 1) * softmax.headroom
        emitter.store(self._held, start + softmax.keys + _FACTOR, whole)
        for _ in emitter.when(~is_finite):
            width = emitter.target.isa.lanes
            for at, lanes in vector_steps(
                emitter, keys, width, ZERO, index.ceiling_divide(keys, width)
            ):
                parts = {softmax.weight: self._held.read(start + at), softmax.factor: factor}
                self._store(
                    start, at, lanes, lanes.vectorize(substitute(softmax.nest.value, parts))
                )

    def _rows(self) -> Iterator[tuple[Expression, Expression]]:
        """Yields a row's number among all, and its start in the block."""
        count = points_in(self._softmax.nest.axes[:-1])
        for line in self._emitter.loop("line", count, *self._lines):
            yield line, (line - self._lines[0]) * self._pitch

    def _in_row(self, root: Expression, line: Expression, start: Expression) -> Expression:
        softmax = self._softmax

        def in_block(load: Load) -> Expression:
            place = load.offset - line * softmax.keys + start
            return self._held.read(place, load.guard) if load.source == softmax.scores else load

        slots = {softmax.peak: _PEAK, softmax.total: _TOTAL}
        known: dict[Expression, Expression] = {
            whole: self._emitter.let(self._statistic(start, slot))
            for whole, slot in slots.items()
            if whole in reductions_in(root)
        }
        point = coordinates(line, softmax.nest.axes[:-1])
        return rewrite_loads(bind(substitute(root, known), point), in_block)

    def _statistic(self, start: Expression, slot: int) -> Expression:
        return self._held.read(start + self._softmax.keys + slot)

    def _store(self, start: Expression, at: Expression, lanes: Lanes, weights: Expression) -> None:
        lanes.store(self._emitter, self._held, start + at, weights)


def as_softmax(nest: Nest, scores: Buffer, lanes: int) -> Softmax | None:
    product, key, reductions = _unguarded(nest.value), nest.axes[-1], reductions_in(nest.value)
    kinds = [(one.kind, [axis.extent for axis in one.axes]) for one in reductions]
    if product.opcode is not Opcode.MULTIPLY or kinds != [
        (Reduction.PEAK, [key.extent]),
        (Reduction.SUM, [key.extent]),
    ]:
        return None
    (weight, factor), (peak, total) = product.operands, reductions
    score, term = (bind(one.term, {one.axes[0]: key}) for one in reductions)
    is_softmax = (
        weight is term
        and weight.opcode is Opcode.EXP_OF_NONPOSITIVE
        and (lowered := weight.operands[0]).opcode is Opcode.SUBTRACT
        and lowered.operands[0] is score
        and key not in lowered.operands[1].variables | factor.variables
    )
    is_long = runs_along(total, lanes)
    return Softmax(nest, scores, peak, total, weight, factor) if is_softmax and is_long else None


def _unguarded(value: Expression) -> Expression:
    """Without a replacement of NaN by a constant."""
    if value.opcode is not Opcode.SELECT:
        return value
    condition, fill, usual = value.operands
    return usual if condition is is_nan(usual) and fill.is_constant else value
