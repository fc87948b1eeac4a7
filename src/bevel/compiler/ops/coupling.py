"""Probabilities of classes, from those between each two of them."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.compiler.ir.arithmetic import absolute, cast, reduce, select
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import control, movement, reduction
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.support.types import FLOAT32, INT32

_MOST_SWEEPS = 100
_SETTLED = 0.005  # Over the number of classes.


def coupled(builder: Builder, shares: Tensor) -> Tensor:
    """The probabilities p that fit pairwise shares best, which minimize p'Qp.

    This is the second method of Wu, Lin and Weng (2004). libsvm stops it early, so the same
    steps are taken here: coordinate descent, until a row's gradient is nearly level.
    """
    rows, classes, _ = shares.shape
    other = builder.axis(classes)

    def entry(at: Indices) -> Expression:
        row, i, j = at
        lost = shares[row, other, i]
        diagonal = reduce(Reduction.SUM, lost * lost, [other])
        return select(i.equals(j), diagonal, -(shares[row, j, i] * shares[at]))

    q = builder.compute(shares.shape, entry)

    def slack(p: Tensor, gradient: Tensor) -> Tensor:
        products = map_elements(builder, Expression.__mul__, p, gradient)
        level = reduction.reduce_axes(builder, products, [1], Reduction.SUM)
        return map_elements(builder, Expression.__sub__, level, gradient)

    def state_of(p: Tensor) -> list[Tensor]:
        gradient = builder.compute(
            p.shape, lambda at: reduce(Reduction.SUM, q[(*at, other)] * p[at[0], other], [other])
        )
        gaps = map_elements(builder, absolute, slack(p, gradient))
        worst = reduction.reduce_axes(builder, gaps, [1], Reduction.PEAK)
        pending = map_elements(
            builder, lambda one: cast(one >= _SETTLED / int(classes), INT32), worst
        )
        return [p, gradient, pending, reduction.reduce_all(builder, pending, Reduction.MAXIMUM)]

    def descend(i: Expression, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        p, gradient = carried
        gaps = slack(p, gradient)
        step = builder.compute((rows, 1), lambda at: gaps[at[0], i] / q[at[0], i, i])
        unit = builder.compute([classes], lambda at: cast(at[0].equals(i), FLOAT32))
        directions = (p, unit), (gradient, movement.pick(builder, q, 1, i))
        return [
            map_elements(builder, lambda x, way, far: (x + far * way) / (1 + far), *one, step)
            for one in directions
        ], []

    def sweep(sweeps: Expression, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (better, _), _ = control.repeat(builder, classes, state[:2], descend)
        kept = map_elements(
            builder, lambda flag, *both: select(flag > 0, *both), state[2], better, state[0]
        )
        return state_of(kept), []

    def is_unsettled(sweeps: Expression, state: Sequence[Tensor]) -> Expression:
        return (sweeps < _MOST_SWEEPS) & (state[3][()] > 0)

    uniform = builder.compute((rows, classes), lambda _: constant(1 / int(classes), FLOAT32))
    return control.loop(builder, state_of(uniform), is_unsettled, sweep)[0][0]
