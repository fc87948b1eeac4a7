"""Finds how many keys a block of rows can see, so that the rest need not be multiplied.

No mask is recognized. The score is worked out with its dot product replaced by bounds, and a key
is *hidden* if it is then vastly negative for every row. Its weight is exactly 0, provided that the
operands keep to those bounds, that the values are finite, and that each row sees some other key.
"""

from __future__ import annotations

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.long_sums import Span
from bevel.compiler.backends.common.nest import coordinates, flat_position
from bevel.compiler.backends.common.reduce import emit_reductions, joined_lanes
from bevel.compiler.backends.common.vectors import vector_steps
from bevel.compiler.backends.cpu.attention.recognition import Attention
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import absolute, broadcast, reduce, select
from bevel.compiler.ir.expression import (
    FALSE,
    ONE,
    ZERO,
    Expression,
    Load,
    Opcode,
    Reduction,
    constant,
    local,
    walk,
)
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.rewrite import bind, rewrite_loads, substitute
from bevel.support.types import BOOL, INDEX

_LARGEST_OPERANDS = 2.0**30  # The sum of a head's absolute queries, keys and values.
_LARGEST_PRODUCT = _LARGEST_OPERANDS**2
_HIDDEN, _LEAST_PEAK = -1e29, -1e28
_KEYS_IN_GROUP = 16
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

_CHECKED = local("checked_head", INDEX)
_IS_BOUNDED = local("is_bounded", BOOL)


class Mask:
    def __init__(self, attention: Attention, is_hidden: Expression) -> None:
        """`is_hidden` is in the axes of the first GEMM."""
        self._attention, self._is_hidden = attention, is_hidden

    def declare(self, emitter: Emitter) -> None:
        """What a thread remembers from one block to the next."""
        emitter.declare_mutable(_CHECKED, constant(-1))
        emitter.declare_mutable(_IS_BOUNDED, FALSE)

    def visible(self, emitter: Emitter, head: Expression, rows: Span) -> Expression:
        """A mutable count. The search goes back from the last key, a group at a time."""
        keys, visible = self._attention.keys, emitter.counter("visible")
        emitter.assign(visible, keys)
        goes_on = emitter.mutable(keys > 0, "goes_on")
        for _ in emitter.loop_while(goes_on):
            first = emitter.let((visible - 1) // _KEYS_IN_GROUP * _KEYS_IN_GROUP, "first")
            emitter.assign(goes_on, self._are_hidden(emitter, head, rows, (first, visible)))
            emitter.assign(visible, select(goes_on, first, visible))
            emitter.assign(goes_on, goes_on & (visible > 0))
        for _ in emitter.when((visible < keys) & ~_CHECKED.equals(head)):
            emitter.assign(_IS_BOUNDED, self._size_of_operands(emitter, head) < _LARGEST_OPERANDS)
            emitter.assign(_CHECKED, head)
        emitter.assign(visible, select(_IS_BOUNDED, visible, keys))
        return visible

    def doubts(self, peak: Expression) -> Expression:
        """Whether hidden keys could count beside a row's peak."""
        return ~(peak > _LEAST_PEAK)

    def _are_hidden(self, emitter: Emitter, head: Expression, rows: Span, keys: Span) -> Expression:
        scores, width = self._attention.scores, emitter.target.isa.lanes
        zero = constant(0, scores.reduction.dtype)
        seen = emitter.mutable(broadcast(zero, width), "seen")
        is_shared = self._is_hidden.variables.isdisjoint(scores.m)
        count = emitter.let(keys[1] - keys[0], "count")
        for row in [rows[0]] if is_shared else emitter.loop("row", points_in(scores.m), *rows):
            point = coordinates(head, scores.batch) | coordinates(row, scores.m)
            for at, lanes in vector_steps(
                emitter, count, width, ZERO, index.ceiling_divide(count, width)
            ):
                is_hidden = bind(self._is_hidden, point | {scores.n[0]: keys[0] + at})
                emitter.assign(
                    seen, seen + lanes.or_else(lanes.vectorize(select(is_hidden, zero, 1)), zero)
                )
        return joined_lanes(emitter, Reduction.SUM, [seen])[0].equals(0)

    def _size_of_operands(self, emitter: Emitter, head: Expression) -> Expression:
        scores, mixing = self._attention.scores, self._attention.mixing
        sizes = []
        for load, gemm in (scores.left, scores), (scores.right, scores), (mixing.right, mixing):
            axes = [one for one in (*gemm.m, *gemm.n, *gemm.k) if one in load.variables]
            axes.sort(key=lambda axis: index.stride_along(load.offset, axis) is ONE)
            sizes.append(
                reduce(Reduction.SUM, absolute(bind(load, coordinates(head, gemm.batch))), axes)
            )
        emit_reductions(emitter, sizes)
        return sum(sizes[1:], sizes[0])


def as_mask(attention: Attention) -> Mask | None:
    """None where no key could be hidden."""
    softmax, scores = attention.softmax, attention.scores
    if not softmax or scores.preparations:
        return None
    product = local("product", scores.reduction.dtype)
    plain = substitute(scores.nest.value, {scores.reduction: product})
    point = coordinates(flat_position((*scores.batch, *scores.m)), softmax.nest.axes[:-1])
    term = bind(softmax.peak.term, point | {softmax.peak.axes[0]: scores.n[0]})

    def inlined(load: Load) -> Expression:
        return select(load.guard, plain, 0) if load.source == softmax.scores else load

    score = rewrite_loads(term, inlined)
    if scores.n[0] not in score.variables or not _is_monotonic(score, product):
        return None
    bounds = (constant(sign * _LARGEST_PRODUCT, product.dtype) for sign in (-1, 1))
    low, high = (substitute(score, {product: bound}) < _HIDDEN for bound in bounds)
    return Mask(attention, low & high)


def _is_monotonic(root: Expression, along: Expression) -> bool:
    while root is not along:
        ways = [at for at, one in enumerate(root.operands) if along in walk([one])]
        if len(ways) != 1 or ways[0] not in _MONOTONIC.get(root.opcode, ()):
            return False
        root = root.operands[ways[0]]
    return True
