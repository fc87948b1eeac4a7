"""Exact sums from an instruction that adds pairs of byte products in 16 bits, for any weights.

A pair can saturate only if its weights have one sign and a large sum. Its second element is then
*flipped*: since `x * w = (255 - x) * -w + 255 * w`, the weight is negated, the byte is inverted,
and the accumulator starts from the rest. Inverting takes an operation, so each panel's few steps
that have such a pair come first, with masks, and the others follow without.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.long_sums import Span
from bevel.compiler.backends.common.nest import Axes, DerivedNest, Nest, axis
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.backends.cpu.gemm.microkernel import (
    Accumulators,
    Microkernel,
    add_products,
    steps_in,
)
from bevel.compiler.ir import loops
from bevel.compiler.ir.arithmetic import (
    absolute,
    broadcast,
    cast,
    reduce,
    reinterpret,
    select,
    vector_of,
)
from bevel.compiler.ir.encodings import LARGEST_PAIR, DotStep
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import bind
from bevel.support.types import INDEX, INT32, UINT8, UINT16, UINT32, Array, DataType

_PAIRS_IN_WORD = 16


def flipped_sum(weight: Expression, k: Axes) -> Expression:
    """What flipping leaves out of a column's sum."""
    *outer, run = k
    pair = axis("pair", run.extent // 2)
    first, second = (bind(weight, {run: 2 * pair + at}) for at in (0, 1))
    term = select(absolute(first + second) > LARGEST_PAIR, second, 0)
    return reduce(Reduction.SUM, term, [*outer, pair]) * int(UINT8.highest)


def flipped_panels(packed: Nest, steps: int, width: int) -> tuple[Nest, Nest]:
    """The weights in their new order, and a *guide* for each run of `steps` in each panel.

    A guide has the number of steps that have masks, the order of the steps, and for each of them a
    bit for each pair, from which its masks are made.
    """
    runs = int(points_in(packed.axes)) // (steps * width * 4)
    shape, guides = (runs, steps, width, 2, 2), Buffer("guides", _type_of_guides(steps))
    return (
        DerivedNest.of(packed, shape, _weights, packed.output, runs * steps * width * 4),
        DerivedNest.of(packed, shape, _guides, guides, runs * guide_size(steps, width)),
    )


def guide_size(steps: int, width: int) -> int:
    return 1 + steps + steps * _words_in_step(width)


def _type_of_guides(steps: int) -> DataType:
    return UINT16 if steps <= UINT16.highest else UINT32


def _words_in_step(width: int) -> int:
    return math.ceil(2 * width / _PAIRS_IN_WORD)


def _sorted(weights: Array) -> tuple[Array, Array, Array]:
    """`weights` are by run, step, column, pair and element. Gives the order of the steps, and in
    that order the weights and the pairs to flip."""
    flips = np.abs(weights[..., 0].astype(np.int16) + weights[..., 1]) > LARGEST_PAIR
    order = np.argsort(~flips.any((2, 3)), axis=1, kind="stable")
    places = np.arange(len(order))[:, None], order
    return order, weights[places], flips[places]


def _weights(weights: Array) -> Array:
    _, weights, flips = _sorted(weights)
    weights[..., 1][flips] *= -1
    return weights


def _guides(weights: Array) -> Array:
    (runs, steps, width, *_), (order, _, flips) = weights.shape, _sorted(weights)
    pairs = np.zeros((runs, steps, _words_in_step(width) * _PAIRS_IN_WORD), bool)
    pairs[..., : 2 * width] = flips.reshape(runs, steps, -1)
    words = np.packbits(pairs.reshape(runs, -1), axis=1, bitorder="little").view(np.uint16)
    return np.column_stack([flips.any((2, 3)).sum(1), order, words])


def _mask(guide: Buffer, place: Expression, first: int, count: int) -> Expression:
    """Has the second byte set in each of `count` pairs that is flipped."""
    lanes = Lanes.full(count)
    words = cast(guide.read(place + (first + lanes.position) // _PAIRS_IN_WORD), UINT16)
    bits = vector_of([constant(1 << (first + at) % _PAIRS_IN_WORD, UINT16) for at in range(count)])
    second_byte = broadcast(constant(0xFF00, UINT16), count)
    return reinterpret(select((lanes.vectorize(words) & bits).equals(bits), second_byte, 0), INT32)


@dataclass(frozen=True)
class FlippingMicrokernel(Microkernel):
    guides: Buffer  # Of this panel.

    def _run(
        self,
        emitter: Emitter,
        accumulators: Accumulators,
        rows: list[Buffer],
        stride: Expression,
        position: Expression,
        span: Span,
    ) -> None:
        """Always a whole one."""
        steps = int(steps_in(self.instruction, self.k)[-1])
        lanes = Lanes.full(self.instruction.lanes)
        size = guide_size(steps, width := self.vectors * lanes.width)
        guide = emitter.point(
            Buffer("guide", self.guides.dtype), self.guides, position // steps * size
        )
        count = emitter.let(cast(guide.read(0), INDEX), "count")

        def operands(step: Expression) -> tuple[list[Expression], list[Expression]]:
            offset = 4 * emitter.let(cast(guide.read(1 + step), INDEX), "place")
            lefts = self._load_rows(emitter, rows, offset, Lanes.full(self.instruction.depth))
            return lefts, self._columns(self.panel, (position + step) * self.step_size)

        # A vector at a time, since the registers would not hold all of a step's masks and weights.
        for vector, totals in enumerate(zip(*accumulators, strict=True)):
            for step in emitter.loop("step", steps, 0, count):
                place, (lefts, rights) = 1 + steps + step * _words_in_step(width), operands(step)
                mask = _mask(guide, place, 2 * vector * lanes.width, 2 * lanes.width)
                self._add_flipped(emitter, totals, lefts, emitter.let(mask, "mask"), rights[vector])
                if not vector:
                    self._fetch(emitter, position + step)
        for step in emitter.loop("step", steps, count):
            lefts, rights = operands(step)
            self._step(emitter, accumulators, lefts, 0, rights)
            self._fetch(emitter, position + step)

    def _add_flipped(
        self,
        emitter: Emitter,
        totals: Sequence[Expression],
        lefts: list[Expression],
        mask: Expression,
        right: Expression,
    ) -> None:
        assert self.instruction.dot
        step, right = DotStep(self.instruction.dot, None), emitter.let(right, "right")
        for total, left in zip(totals, lefts, strict=True):
            add_products(emitter, self.instruction, step, [total], [(mask ^ left, right)])

    def _fetch(self, emitter: Emitter, step: Expression) -> None:
        if ahead := self.lookahead:
            emitter.add(loops.Prefetch(ahead.buffer, emitter.lower(step * ahead.stride)))
