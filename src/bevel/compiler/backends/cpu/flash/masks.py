"""Finds the keys that a row cannot see, so that they need not be multiplied.

No mask is recognized. The score is worked out with its dot product replaced by bounds, and a key
is *hidden* if it is then vastly negative. Its weight is exactly 0, provided that the operands keep
to those bounds, that the values are finite, and that the row sees some other key.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.cpu.flash.recognition import PRODUCT, SoftmaxAttention
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import all_of
from bevel.compiler.ir.expression import FALSE, TRUE, ZERO, Expression, Opcode, constant, find, walk
from bevel.compiler.ir.rewrite import bind, substitute

Ranges = Mapping[Expression, tuple[Expression, Expression]]  # The first and last of each axis.

LARGEST_SQUARES = 2.0**60  # Of the operands' sums of squares, and so of any product.
LEAST_PEAK = -1e28  # Of a row beside whose peak no hidden key counts.
_HIDDEN = -1e29
# The operands in which each operation is monotonic.
_MONOTONIC = {
    Opcode.ADD: (0, 1),
    Opcode.SUBTRACT: (0, 1),
    Opcode.MULTIPLY: (0, 1),
    Opcode.MULTIPLY_ADD: (0, 1, 2),
    Opcode.DIVIDE: (0,),
    Opcode.SELECT: (1, 2),
    Opcode.TANH: (0,),
}


def is_hidden(attention: SoftmaxAttention) -> Expression:
    """At a row and a key. It is FALSE where the score has no mask."""
    score = attention.score
    if attention.position not in score.variables or not _is_monotonic(score, PRODUCT):
        return FALSE
    bounds = (constant(sign * 2 * LARGEST_SQUARES, PRODUCT.dtype) for sign in (-1, 1))
    low, high = (substitute(score, {PRODUCT: bound}) < _HIDDEN for bound in bounds)
    return low & high


def versions(emitter: Emitter, score: Expression, ranges: Ranges) -> Iterator[Expression]:
    """Yields the score without its tests of positions where all those hold, and then as it is."""
    margins = _extreme_margins(score, ranges, is_least=True)
    for is_inside in emitter.branch(all_of(margin >= 0 for margin in margins.values())):
        yield substitute(score, dict.fromkeys(margins, TRUE)) if is_inside else score


def is_outside(is_hidden: Expression, ranges: Ranges) -> Expression:
    """Whether a test of positions is enough to hide all that is in the ranges."""
    margins = _extreme_margins(is_hidden, ranges, is_least=False)
    return ~all_of(
        margin >= 0
        for test, margin in margins.items()
        if substitute(is_hidden, {test: FALSE}) is TRUE
    )


def _extreme_margins(
    root: Expression, ranges: Ranges, *, is_least: bool
) -> dict[Expression, Expression]:
    """For each test `margin >= 0` that is linear in the ranges' axes, its least or greatest."""
    margins = {}
    for test in find(Opcode.NONNEGATIVE, root):
        (margin,) = test.operands
        strides = {axis: index.stride_along(margin, axis) for axis in ranges if axis is not ZERO}
        steps = {axis: one.known for axis, one in strides.items() if one is not None}
        if len(steps) == len(strides) and None not in steps.values() and any(steps.values()):
            ends = {
                axis: ranges[axis][((step or 0) < 0) == is_least] for axis, step in steps.items()
            }
            margins[test] = bind(margin, ends)
    return margins


def _is_monotonic(root: Expression, along: Expression) -> bool:
    while root is not along:
        ways = [at for at, one in enumerate(root.operands) if along in walk([one])]
        if len(ways) != 1 or ways[0] not in _MONOTONIC.get(root.opcode, ()):
            return False
        root = root.operands[ways[0]]
    return True
