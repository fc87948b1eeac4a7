"""Kernels in which each step depends on the one before: scans and scatters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.long_sums import Span, compensated_sum, running_spans
from bevel.compiler.backends.common.nest import Plan, ScanNest, ScatterNest, normalize
from bevel.compiler.backends.common.vectors import Lanes, split_at_borders, vector_steps
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    accumulate,
    broadcast,
    identity,
    minimum,
    select,
    shuffle,
)
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.patterns import is_long_sum
from bevel.compiler.ir.rewrite import bind, substitute

_CYCLES_IN_A_STEP = 4
_VECTORS_IN_A_STRIP = 64


def build_scan(nest: ScanNest, context: Context) -> Plan:
    split, width = nest.axes.index(nest.along) + 1, context.target.isa.lanes
    if width > 1 and (points_in(nest.axes[split:]).known or width) >= width:
        inner = normalize(replace(nest, axes=nest.axes[split:]), context)
        axes = (*nest.axes[:split], *inner.axes)
        return _scan_across(
            replace(nest, axes=axes, offset=inner.offset, value=inner.value), context
        )
    return _scan_along(nest, context)


def _scan_across(nest: ScanNest, context: Context) -> Plan:
    """A task takes a strip of the last axis down the scanned one. Each lane has its own total."""
    emitter, width = Emitter(context.target, nest.output), context.target.isa.lanes
    *others, column = [axis for axis in nest.axes if axis is not nest.along]
    vectors, kind = index.ceiling_divide(column.extent, width), nest.kind
    strip = min(index.bounds(vectors)[1], _VECTORS_IN_A_STRIP)
    extents = [*(axis.extent for axis in others), index.ceiling_divide(vectors, strip)]
    is_long = kind is Reduction.SUM and nest.value.dtype.is_float and is_long_sum(nest.along.extent)
    above = nest.output.read(bind(nest.offset, {nest.along: nest.along - 1}), nest.along > 0)
    above = select(nest.along > 0, above, identity(kind, nest.value.dtype))
    for *point, part in emitter.tasks(extents):
        first, end = part * strip, minimum((part + 1) * strip, vectors)
        errors = emitter.temporary("errors", above.dtype, strip * width, None) if is_long else None
        for step in emitter.loop("point", nest.along.extent):
            for position, lanes in vector_steps(emitter, column.extent, width, first, end):
                at = dict(zip([*others, nest.along, column], [*point, step, position], strict=True))
                total, term = (lanes.vectorize(bind(one, at)) for one in (above, nest.value))
                if errors:
                    place = position - first * width
                    term += lanes.vectorize(errors.read(place, step > 0))
                    total, error = compensated_sum(emitter, total, term)
                    lanes.store(emitter, errors, place, error)
                else:
                    total = accumulate(kind, total, term)
                lanes.store(emitter, nest.output, bind(nest.offset, at), total)
    work = nest.along.extent * strip * _CYCLES_IN_A_STEP
    return Plan(emitter.kernel("scan", "across", index.product(extents), work))


def _scan_along(nest: ScanNest, context: Context) -> Plan:
    """Only a sum goes by vectors, since a product in another order may overflow before its 0."""
    emitter, extent, isa = (
        Emitter(context.target, nest.output),
        nest.along.extent,
        context.target.isa,
    )
    others = [axis for axis in nest.axes if axis is not nest.along]
    is_sum_of_row = nest.kind is Reduction.SUM and nest.along is nest.axes[-1]
    is_long = (extent.known or isa.lanes) >= isa.lanes
    width = isa.lanes if is_sum_of_row and is_long and isa.has_shuffles else 1
    for point in emitter.tasks([axis.extent for axis in others]):
        total = emitter.mutable(broadcast(identity(nest.kind, nest.value.dtype), width), "total")
        for span, carry in _spans(emitter, nest, total):
            for position, lanes in vector_steps(emitter, extent, width, *span):
                at = dict(zip([*others, nest.along], [*point, position], strict=True))
                for (term,) in split_at_borders(emitter, [bind(nest.value, at)], lanes):
                    result = _advanced(emitter, nest.kind, total, lanes.vectorize(term))
                    result = result if carry is None else carry + result
                    lanes.store(emitter, nest.output, bind(nest.offset, at), result)
    work = index.ceiling_divide(extent, width) * _CYCLES_IN_A_STEP
    return Plan(emitter.kernel("scan", "along", points_in(others), work))


def _spans(
    emitter: Emitter, nest: ScanNest, total: Expression
) -> Iterator[tuple[Span, Expression | None]]:
    steps = index.ceiling_divide(nest.along.extent, total.lanes)
    if nest.kind is Reduction.SUM:
        return running_spans(emitter, total, steps)
    return iter([((ZERO, steps), None)])


def _advanced(
    emitter: Emitter, kind: Reduction, total: Expression, terms: Expression
) -> Expression:
    """The result after each of the terms. Every lane of `total` becomes the last of those."""
    if terms.lanes == 1:
        emitter.assign(total, accumulate(kind, total, terms))
        return total
    sums = emitter.let(_prefix_sums(terms), "sums")
    result = emitter.let(total + sums, "result")
    emitter.assign(total, total + shuffle(sums, sums, [sums.lanes - 1] * sums.lanes))
    return result


def _prefix_sums(terms: Expression) -> Expression:
    """By Sklansky's network. As in a plain loop, a term of 0 leaves the sum exactly as it was."""
    width, zeros = terms.lanes, broadcast(constant(0, terms.dtype), terms.lanes)
    for half in (2**level for level in range(width.bit_length() - 1)):
        lower_ends = [at - at % half - 1 if at & half else width + at for at in range(width)]
        terms += shuffle(terms, zeros, lower_ends)
    return terms


def build_scatter(nest: ScatterNest, context: Context) -> Plan:
    """One task, since two points may write the same element and the later must win."""
    emitter = Emitter(context.target, nest.output)
    for offset, value, lanes in _points(emitter, nest.axes, nest.offset, nest.value):
        lanes.store(emitter, nest.output, offset, lanes.vectorize(value))
    return Plan(emitter.kernel("scatter", "in order", ONE, ONE))


def _points(
    emitter: Emitter, axes: Sequence[Expression], offset: Expression, value: Expression
) -> Iterator[tuple[Expression, Expression, Lanes]]:
    """In row-major order. A last axis whose points write neighbouring elements goes by vectors."""
    if not axes:
        yield offset, value, Lanes.full(1)
        return
    (axis, *rest), width = axes, emitter.target.isa.lanes
    if rest or index.stride_along(offset, axis) is not ONE:
        for counter in emitter.loop("point", axis.extent):
            yield from _points(
                emitter, rest, *(bind(one, {axis: counter}) for one in (offset, value))
            )
        return
    start = emitter.let(offset - axis, "row")
    end = index.ceiling_divide(axis.extent, width)
    for position, lanes in vector_steps(emitter, axis.extent, width, ZERO, end):
        yield (
            start + position,
            bind(substitute(value, {offset: start + axis}), {axis: position}),
            lanes,
        )
