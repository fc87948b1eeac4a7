"""The arithmetic of a softmax that sees its scores a part at a time.

Each part keeps a peak, the total of its weights beside that peak, and its sums of weighted values.
Only the finished row is given to the model's own formula, which decides what an empty row gives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.epilogue import write_points
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.backends.cpu.flash.recognition import MIXED, PEAK, TOTAL, SoftmaxAttention
from bevel.compiler.ir.arithmetic import accumulate, apply, cast, maximum, reinterpret, select
from bevel.compiler.ir.expression import Expression, Opcode, Reduction, constant
from bevel.compiler.ir.graph import Point
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import bind, substitute
from bevel.support.types import FLOAT32, INT32

# Peaks start here, so that a score of minus infinity has a weight of 0 even where all are so.
NO_PEAK = constant(np.finfo(np.float32).min, FLOAT32)
NO_SCORE = constant(-math.inf, FLOAT32)
NOTHING = constant(0, FLOAT32)
_EXPONENT_BITS = 0x7F800000


class Vector(NamedTuple):
    """Neighbouring features."""

    start: Expression
    lanes: Lanes

    @property
    def place(self) -> Expression:
        return self.start + self.lanes.position

    def of(self, operand: Expression, axis: Expression) -> Expression:
        """An operand's elements there, and 0 in the lanes past its end."""
        return self.lanes.or_else(self.lanes.vectorize(bind(operand, {axis: self.place})), NOTHING)


def groups(emitter: Emitter, count: int, size: int) -> Iterator[list[Expression]]:
    """Loops over the numbers below `count`, `size` at a time, and then yields the rest."""
    for group in emitter.loop("group", count // size):
        yield [group * size + at for at in range(size)]
    if rest := count % size:
        yield list(map(constant, range(count - rest, count)))


def vector_groups(emitter: Emitter, axis: Expression, size: int) -> Iterator[list[Vector]]:
    """Likewise for the vectors along an axis of a fixed length."""
    width = emitter.target.isa.lanes
    whole, rest = divmod(int(axis.extent), width)
    for numbers in groups(emitter, whole, size):
        yield [Vector(number * width, Lanes.full(width)) for number in numbers]
    if rest:
        yield [Vector(constant(whole * width), Lanes(width, constant(rest)))]


def read(emitter: Emitter, buffer: Buffer, start: Expression) -> Expression:
    """A whole vector."""
    lanes = Lanes.full(emitter.target.isa.lanes)
    return lanes.vectorize(buffer.read(start + lanes.position))


def raised(peak: Expression, score: Expression) -> Expression:
    return accumulate(Reduction.PEAK, peak, score)


def weight_of(score: Expression, peak: Expression) -> Expression:
    return apply(Opcode.EXP_OF_NONPOSITIVE, score - peak)


def for_values(attention: SoftmaxAttention, weight: Expression) -> Expression:
    """A NaN that will count as 0 reaches only the total, so the sums still tell of the values."""
    return raised(NOTHING, weight) if attention.zeroes_nan else weight


def headroom(attention: SoftmaxAttention) -> Expression:
    """Weights add up to as much as their number, so they weigh the values by that much less.

    It is rounded up to a power of two, which scales them exactly.
    """
    bits = reinterpret(cast(maximum(2 * attention.keys - 1, 1), FLOAT32), INT32)
    return reinterpret(bits & _EXPONENT_BITS, FLOAT32)


def final_scale(attention: SoftmaxAttention) -> Expression:
    """What a row's sums are multiplied by, from its PEAK and its TOTAL."""
    peak = select(TOTAL.equals(0), -math.inf, PEAK)
    top = apply(Opcode.EXP_OF_NONPOSITIVE, substitute(attention.lowered_peak, {PEAK: peak}))
    scale = top * substitute(attention.factor, {PEAK: peak, TOTAL: TOTAL * top})
    scale = select(scale.equals(scale), scale, 0) if attention.zeroes_nan else scale
    return select(attention.keys > 0, scale * headroom(attention), 0)


def write_row(
    emitter: Emitter,
    attention: SoftmaxAttention,
    point: Point,
    scale: Expression,
    sums: Callable[[list[Vector]], list[Expression]],
) -> None:
    """`sums` gives the row's for some vectors of features."""
    scale = emitter.let(scale, "scale")
    for vectors in vector_groups(emitter, attention.feature, emitter.target.isa.registers // 2):
        places = [point | {attention.feature: one.place} for one in vectors]
        results = [{MIXED: emitter.let(one * scale)} for one in sums(vectors)]
        points = list(zip(places, results, strict=True))
        write_points(emitter, attention.nest, vectors[0].lanes, points)
