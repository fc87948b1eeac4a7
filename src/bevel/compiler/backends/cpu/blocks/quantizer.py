"""The kernel that works out activations, and stores them as int8 in blocks.

A block's scale is its largest magnitude over 127, and each element goes to the nearest multiple of
that. A block that holds an infinity or NaN gets NaN as its scale.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.maps.generator import MapGenerator, MapSchedule
from bevel.compiler.backends.common.nest import Nest, Plan
from bevel.compiler.backends.common.reduce import emit_reductions, joined_lanes
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.ir.activations import ActivationEncoding
from bevel.compiler.ir.arithmetic import (
    absolute,
    broadcast,
    cast,
    maximum,
    reinterpret,
    select,
    shuffle,
)
from bevel.compiler.ir.expression import ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import bind
from bevel.support.types import FLOAT32, INT8, INT32

_LARGEST = 127
_LEAST_PEAK = 2.0**-120  # Below, the inverse of a scale could overflow, so a block is all 0.
_SHIFTER = constant(1.5 * 2**23, FLOAT32)  # A sum with it has an integer in its lowest bits.
_MOST_UNROLLED = 32  # Elements.


@dataclass(frozen=True)
class QuantizerSchedule:
    kind: ClassVar = "quantizer"


class QuantizerGenerator:
    """A task is a row. Reductions are statistics of that row, as in a normalization."""

    def __init__(self, nest: Nest, context: Context) -> None:
        assert isinstance(nest.output.encoding, ActivationEncoding)
        self._nest, self._context, self._encoding = nest, context, nest.output.encoding
        self._lanes = Lanes.full(context.target.isa.lanes)
        self._unrolled = min(self._encoding.size, _MOST_UNROLLED)

    def schedules(self) -> Iterator[QuantizerSchedule]:
        yield QuantizerSchedule()

    def all_schedules(self) -> Iterator[QuantizerSchedule]:
        return self.schedules()

    def cost(self, schedule: QuantizerSchedule) -> float:
        axes, prices = self._nest.axes, self._context.target.core.prices
        values = MapGenerator(self._nest, self._context).cost(MapSchedule(len(axes) - 1))
        vectors = self._context.points(axes) / self._lanes.width
        return values + vectors * prices.quantized_vector

    def build(self, schedule: QuantizerSchedule) -> Plan:
        nest, encoding, (*rows, along) = self._nest, self._encoding, self._nest.axes
        emitter, output = Emitter(self._context.target, nest.output), nest.output.raw
        for at in emitter.tasks([axis.extent for axis in rows]):
            point = dict(zip(rows, at, strict=True))
            emit_reductions(emitter, [value := bind(nest.value, point)])
            start = encoding.length(bind(nest.offset, point | {along: ZERO}))
            held = emitter.temporary("held", FLOAT32, encoding.size, None)
            for block in emitter.loop("block", along.extent // encoding.size):
                peak = self._hold(emitter, held, value, block * encoding.size)
                self._store(emitter, held, peak, output, start + block * encoding.record_words)
        work = math.ceil(self.cost(schedule) / self._context.points(rows))
        return Plan(emitter.kernel("quantize", schedule, points_in(rows), work))

    def _groups(self, emitter: Emitter) -> Iterator[list[Expression]]:
        """Loops over a block. Yields where a few vectors start."""
        for group in emitter.loop("group", self._encoding.size // self._unrolled):
            starts = range(0, self._unrolled, self._lanes.width)
            yield [group * self._unrolled + start for start in starts]

    def _hold(
        self, emitter: Emitter, held: Buffer, value: Expression, first: Expression
    ) -> Expression:
        """Works out a block. Returns its largest magnitude, by bits, in which NaN is largest."""
        lanes, along = self._lanes, self._nest.axes[-1]
        peaks = emitter.mutable(broadcast(constant(0, INT32), lanes.width), "peaks")
        for starts in self._groups(emitter):
            scalars = (bind(value, {along: first + start + lanes.position}) for start in starts)
            vectors = emitter.interleave(list(map(lanes.vectorize, scalars)))
            for start, vector in zip(starts, vectors, strict=True):
                emitter.store(held, start, vector)
            magnitudes = (reinterpret(absolute(vector), INT32) for vector in vectors)
            emitter.assign(peaks, functools.reduce(maximum, magnitudes, peaks))
        (peak,) = joined_lanes(emitter, Reduction.MAXIMUM, [peaks])
        return emitter.let(reinterpret(peak, FLOAT32), "peak")

    def _store(
        self, emitter: Emitter, held: Buffer, peak: Expression, output: Buffer, record: Expression
    ) -> None:
        lanes, encoding = self._lanes, self._encoding
        inverse = emitter.let(select(peak > _LEAST_PEAK, _LARGEST / peak, 0), "inverse")
        sums = emitter.mutable(broadcast(constant(0, INT32), lanes.width), "sums")
        for starts in self._groups(emitter):
            scaled = (held.read(start + lanes.position) * inverse for start in starts)
            bits = [
                emitter.let(lanes.vectorize(reinterpret(one + _SHIFTER, INT32))) for one in scaled
            ]
            emitter.assign(sums, functools.reduce(operator.add, bits, sums))
            words = reinterpret(cast(_joined(bits), INT8), INT32)
            emitter.store(output, record + starts[0] // 4, words)
        (total,) = joined_lanes(emitter, Reduction.SUM, [sums])
        total = cast(total - reinterpret(_SHIFTER, INT32) * encoding.size, FLOAT32)
        scale = select(peak < math.inf, peak / _LARGEST, math.nan)
        emitter.store(output, record + encoding.scale_word, reinterpret(scale, INT32))
        emitter.store(output, record + encoding.sum_word, reinterpret(total, INT32))


def _joined(vectors: Sequence[Expression]) -> Expression:
    """One after another, as one vector."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = _joined(vectors[: len(vectors) // 2]), _joined(vectors[len(vectors) // 2 :])
    return shuffle(first, second, range(2 * first.lanes))
