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
from bevel.compiler.ir.arithmetic import absolute, cast, reduce, select
from bevel.compiler.ir.encodings import LARGEST_PAIR, DotStep
from bevel.compiler.ir.expression import Expression, Reduction
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import bind
from bevel.support.types import INDEX, INT32, UINT8, Array

_LINE = loops.ALIGNMENT // INT32.size


def flipped_sum(weight: Expression, k: Axes) -> Expression:
    """What flipping leaves out of a column's sum."""
    *outer, run = k
    pair = axis("pair", run.extent // 2)
    first, second = (bind(weight, {run: 2 * pair + at}) for at in (0, 1))
    term = select(absolute(first + second) > LARGEST_PAIR, second, 0)
    return reduce(Reduction.SUM, term, [*outer, pair]) * int(UINT8.highest)


def flipped_panels(packed: Nest, steps: int, width: int) -> tuple[Nest, Nest]:
    """The weights in their new order, and a *guide* for each run of `steps` in each panel.

    A guide has each step's offset in the row, the number of steps that have masks, and those masks.
    """
    runs = int(points_in(packed.axes)) // (steps * width * 4)
    shape, guides = (runs, steps, width, 2, 2), Buffer("guides", INT32)
    return (
        DerivedNest.of(packed, shape, _weights, packed.output, runs * steps * width * 4),
        DerivedNest.of(packed, shape, _guides, guides, runs * guide_size(steps, width)),
    )


def guide_size(steps: int, width: int) -> int:
    return _first_mask(steps) + steps * width


def _first_mask(steps: int) -> int:
    return (steps // _LINE + 1) * _LINE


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
    guides = np.zeros((runs, guide_size(steps, width)), np.int32)
    guides[:, :steps], guides[:, steps] = 4 * order, flips.any((2, 3)).sum(1)
    masks = guides[:, _first_mask(steps) :].view(np.uint8)
    masks[:, 1::2] = flips.reshape(runs, -1) * np.uint8(255)
    return guides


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
        *runs, steps = map(int, steps_in(self.instruction, self.k))
        lanes = Lanes.full(self.instruction.lanes)
        size = guide_size(steps, width := self.vectors * lanes.width)
        guide = emitter.point(Buffer("guide", INT32), self.guides, position // steps * size)
        count = emitter.let(cast(guide.read(steps), INDEX), "count")

        def operands(step: Expression) -> tuple[list[Expression], list[Expression]]:
            offset = emitter.let(cast(guide.read(step), INDEX), "offset")
            lefts = self._load_rows(emitter, rows, offset, Lanes.full(self.instruction.depth))
            return lefts, self._columns(self.panel, (position + step) * self.step_size)

        # A vector at a time, since the registers would not hold all of a step's masks and weights.
        for vector, totals in enumerate(zip(*accumulators, strict=True)):
            for step in emitter.loop("step", steps, 0, count):
                place, (lefts, rights) = _first_mask(steps) + step * width, operands(step)
                mask = lanes.vectorize(guide.read(place + vector * lanes.width + lanes.position))
                self._add_flipped(emitter, totals, lefts, emitter.let(mask, "mask"), rights[vector])
                if self.lookahead and not vector:  # With the same masks of the next panel.
                    emitter.add(
                        loops.Prefetch(guide, emitter.lower(place + math.prod(runs) * size))
                    )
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
