"""The loops of reductions, other than contractions.

A reduction whose result is a vector runs *across*: each lane sums its own terms, as in pooling and
depthwise convolution. One whose result is a scalar runs *along* its innermost axis, if that is
contiguous, and joins the lanes at the end, as in softmax.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.long_sums import Span, spans
from bevel.compiler.backends.common.shuffles import folded
from bevel.compiler.backends.common.vectors import Lanes, vector_steps
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import accumulate, all_of, broadcast, conjuncts, identity, lane
from bevel.compiler.ir.elementary import FUNCTIONS
from bevel.compiler.ir.expression import (
    TRUE,
    ZERO,
    Access,
    Expression,
    Index,
    Opcode,
    Reduce,
    Reduction,
    constant,
    walk,
)
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.patterns import loads_in
from bevel.compiler.ir.rewrite import bind, substitute

# Called with the axis's value, the lanes and the vector of terms, to keep them for later.
Keep = Callable[[Expression, Lanes, Expression], None]

LONGEST_UNROLLED = 8
_CHAINS = 4  # Independent partial results, which hide the latency of each step.


def emit_reductions(
    emitter: Emitter,
    roots: Sequence[Expression],
    keeps: dict[Expression, Keep] | None = None,
) -> None:
    """Works out the new reductions in `roots`, but for those that need an outer one's axes."""
    groups: dict[object, list[Reduce]] = defaultdict(list)
    nodes = [n for n in walk(roots, emitter.is_new) if type(n) is Reduce]
    inner = {axis for node in nodes for axis in node.axes}
    for node in nodes:
        if emitter.is_new(node) and inner.isdisjoint(node.variables):
            groups[node.kind, node.lanes, node.axes].append(node)
    isa = emitter.target.isa
    for group in groups.values():
        if group[0].lanes > 1 or not runs_along(group[0], isa.lanes):
            _emit_across(emitter, group)
        elif isa.has_shuffles and len({node.dtype for node in group}) == 1:
            _Along(emitter, group, keeps or {}).emit()
        else:
            for node in group:
                _Along(emitter, [node], keeps or {}).emit()


def runs_along(reduction: Reduce, width: int) -> bool:
    """Whether a reduction to a scalar is worth vectorizing along its innermost axis."""
    innermost = reduction.axes[-1]
    strides = [index.stride_along(load.offset, innermost) for load in loads_in(reduction.term)]
    is_contiguous = any(stride is not None and stride.known == 1 for stride in strides)
    return width > 1 and is_contiguous and (innermost.extent.known or width) > width // 2


def is_costly(value: Expression) -> bool:
    return any(node.opcode in FUNCTIONS for node in walk([value], _is_not_reduction))


def reused_term(reduction: Reduce, value: Expression, row: Expression) -> Expression | None:
    """A costly term that `value` has again along its row, as softmax has its exponentials."""
    term, (axis, *others) = reduction.term, reduction.axes
    if others or axis.extent is not row.extent or term.dtype is not value.dtype:
        return None
    again = bind(term, {axis: row})
    return again if is_costly(term) and again in walk([value]) else None


def _is_not_reduction(node: Expression) -> bool:
    return type(node) is not Reduce


def _start(emitter: Emitter, reduction: Reduce, lanes: int) -> Expression:
    return emitter.mutable(broadcast(identity(reduction.kind, reduction.dtype), lanes), "total")


def _spans(
    emitter: Emitter, kind: Reduction, totals: list[Expression], steps: Expression, terms: Index
) -> Iterator[Span]:
    whole = ZERO, steps
    return spans(emitter, totals, whole, steps, terms) if kind is Reduction.SUM else iter([whole])


def _outer_loops(
    emitter: Emitter,
    kind: Reduction,
    axes: Sequence[Expression],
    count: int,
    terms: list[Expression],
    totals: list[Expression],
) -> Iterator[list[Expression]]:
    """Loops over the first `count` axes. Yields the terms there."""
    if not count:
        yield terms
        return
    axis, *rest = axes
    for start, stop in _spans(emitter, kind, totals, axis.extent, points_in(rest)):
        is_unrolled = (points_in(axes).known or 99) <= emitter.target.core.unrolled_taps
        taps = emitter.loop("tap", axis.extent, start, stop)
        for counter in map(constant, range(int(axis.extent))) if is_unrolled else taps:
            here = [bind(term, {axis: counter}) for term in terms]
            for inside in _skip_padding(emitter, kind, here, frozenset(rest)):
                yield from _outer_loops(emitter, kind, rest, count - 1, inside, totals)


def _skip_padding(
    emitter: Emitter, kind: Reduction, terms: list[Expression], unbound: frozenset[Expression]
) -> Iterator[list[Expression]]:
    """One test passes over a whole row of padding, in place of a test for each element."""
    first, *others = (_conditions_to_count(term, kind) for term in terms)
    common = [
        test
        for test in first
        if unbound.isdisjoint(test.variables) and all(test in other for other in others)
    ]
    for _ in emitter.when(all_of(common)):
        yield [substitute(term, dict.fromkeys(common, TRUE)) for term in terms] if common else terms


def _conditions_to_count(term: Expression, kind: Reduction) -> list[Expression]:
    """Scalar conditions without which a term adds nothing."""
    if term.opcode is Opcode.SELECT:
        condition, _, fill = (_scalar(operand) for operand in term.operands)
        is_neutral = fill is identity(kind, term.dtype) and condition.lanes == 1
        return conjuncts(condition) if is_neutral else []
    factors = term.operands if term.opcode is Opcode.MULTIPLY else (term,)
    loads = [one for one in map(_scalar, factors) if isinstance(one, Access)]
    return [test for load in loads for test in conjuncts(load.guard) if kind is Reduction.SUM]


def _scalar(value: Expression) -> Expression:
    return value.operands[0] if value.opcode is Opcode.BROADCAST else value


def _emit_across(emitter: Emitter, group: list[Reduce]) -> None:
    """Reductions over the same axes share their loops, and so their loads."""
    kind, axes = group[0].kind, group[0].axes
    totals = [_start(emitter, node, node.lanes) for node in group]
    last = axes[-1]
    is_unrolled = (last.extent.known or LONGEST_UNROLLED + 1) <= LONGEST_UNROLLED
    taps: list[dict[Expression, Expression]] = (
        [{last: constant(n)} for n in range(int(last.extent))] if is_unrolled else [{}]
    )
    starts = [node.term for node in group]
    for terms in _outer_loops(emitter, kind, axes, len(axes) - is_unrolled, starts, totals):
        for total, term in zip(totals, terms, strict=True):
            for value in (bind(term, tap) for tap in taps):
                emit_reductions(emitter, [value])
                emitter.assign(total, accumulate(kind, total, value))
    for node, total in zip(group, totals, strict=True):
        emitter.remember(node, total)


class _Along:
    """Reductions to scalars. They share their loops too, and the steps that join their lanes."""

    def __init__(
        self, emitter: Emitter, group: list[Reduce], keeps: dict[Expression, Keep]
    ) -> None:
        self._emitter, self._group, self._keeps = emitter, group, keeps
        self._kind, self._axes, isa = group[0].kind, group[0].axes, emitter.target.isa
        self._full, enough = Lanes.full(isa.lanes, isa.has_shuffles), _CHAINS * isa.lanes
        is_long = (self._axes[-1].extent.known or enough) >= enough
        has_room = not (emitter.target.is_bare_metal and is_costly(group[0].term))
        count = max(_CHAINS // len(group), 1) if is_long and has_room else 1
        self._chains = [[_start(emitter, node, isa.lanes) for node in group] for _ in range(count)]

    def emit(self) -> None:
        emitter, kind, axes = self._emitter, self._kind, self._axes
        totals = [total for chain in self._chains for total in chain]
        starts = [node.term for node in self._group]
        for terms in _outer_loops(emitter, kind, axes, len(axes) - 1, starts, totals):
            for places, lanes in self._steps(totals):
                for number, term in enumerate(terms):
                    self._add(number, term, places, lanes)
        vectors = [emitter.let(_join(kind, list(each))) for each in zip(*self._chains, strict=True)]
        for node, result in zip(self._group, joined_lanes(emitter, kind, vectors), strict=True):
            emitter.remember(node, emitter.let(result, "result"))

    def _steps(self, totals: list[Expression]) -> Iterator[tuple[list[Expression], Lanes]]:
        """Loops along the axis, with a place for each chain, and at last for the first alone."""
        emitter, extent, full = self._emitter, self._axes[-1].extent, self._full
        count, width = len(self._chains), full.width
        rounds = extent // (count * width)
        for start, stop in _spans(emitter, self._kind, totals, rounds, 1):
            for number in emitter.loop("group", rounds, start, stop):
                yield [(number * count + at) * width + full.position for at in range(count)], full
        rest = rounds * count, index.ceiling_divide(extent, width)
        may_repeat = self._kind not in (Reduction.SUM, Reduction.PRODUCT) and not self._keeps
        for place, lanes in vector_steps(emitter, extent, width, *rest, may_repeat=may_repeat):
            yield [place], lanes

    def _add(self, number: int, term: Expression, places: list[Expression], lanes: Lanes) -> None:
        """To one of the reductions."""
        emitter, keep = self._emitter, self._keeps.get(self._group[number])
        vectors = [lanes.vectorize(bind(term, {self._axes[-1]: place})) for place in places]
        emit_reductions(emitter, vectors)
        if is_costly(term) and len(places) > 1:
            vectors = emitter.interleave(vectors)
        elif keep:
            vectors = list(map(emitter.let, vectors))
        for values, place, chain in zip(vectors, places, self._chains, strict=False):
            if keep:
                keep(place, lanes, values)
            terms = lanes.or_else(values, identity(self._kind, term.dtype))
            emitter.assign(chain[number], accumulate(self._kind, chain[number], terms))


def joined_lanes(emitter: Emitter, kind: Reduction, vectors: list[Expression]) -> list[Expression]:
    if emitter.target.isa.has_shuffles:
        return folded(vectors, lambda left, right: emitter.let(accumulate(kind, left, right)))
    return [_join(kind, [lane(one, number) for number in range(one.lanes)]) for one in vectors]


def _join(kind: Reduction, values: list[Expression]) -> Expression:
    """As a tree, so that the steps overlap."""
    while len(values) > 1:
        half = len(values) // 2
        values = list(map(functools.partial(accumulate, kind), values[:half], values[half:]))
    return values[0]
