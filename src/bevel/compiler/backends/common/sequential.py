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
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.patterns import is_long_sum
from bevel.compiler.ir.rewrite import bind, substitute

_CYCLES_IN_A_STEP = 4
_BYTES_IN_A_STRIP = 8192
_VECTORS_AT_A_TIME = 32


def build_scan(nest: ScanNest, context: Context) -> Plan:
    split, width = nest.axes.index(nest.along) + 1, context.target.isa.lanes
    if width > 1 and (points_in(nest.axes[split:]).known or width) >= width // 2:
        inner = normalize(replace(nest, axes=nest.axes[split:]), context)
        axes = (*nest.axes[:split], *inner.axes)
        return _scan_across(
            replace(nest, axes=axes, offset=inner.offset, value=inner.value), context
        )
    return _scan_along(nest, context)


def _scan_across(nest: ScanNest, context: Context) -> Plan:
    """A task takes a strip of the last axis down the scanned one. Each lane has its own total.

    A wide strip goes row by row, as memory lies. A narrow one would then wait for its last store,
    so it takes several rows at a time.
    """
    emitter, width = Emitter(context.target, nest.output), context.target.isa.lanes
    *others, column = [axis for axis in nest.axes if axis is not nest.along]
    vectors, length = index.ceiling_divide(column.extent, width), nest.along.extent
    strip = min(index.bounds(vectors)[1], _BYTES_IN_A_STRIP // (width * nest.value.dtype.size))
    extents = [*(axis.extent for axis in others), index.ceiling_divide(vectors, strip)]
    height = max(_VECTORS_AT_A_TIME // context.typical(vectors), 1)
    is_long = nest.kind is Reduction.SUM and nest.value.dtype.is_float and is_long_sum(length)
    for *point, part in emitter.tasks(extents):
        first, end = part * strip, minimum((part + 1) * strip, vectors)
        errors = is_long and emitter.temporary("errors", nest.value.dtype, strip * width, None)
        for block in emitter.loop("block", index.ceiling_divide(length, height)):
            rows = block * height, block * height + height
            rows = rows if height == 1 else (rows[0], minimum(rows[1], length))
            for position, lanes in vector_steps(emitter, column.extent, width, first, end):
                at = dict(zip([*others, column], [*point, position], strict=True))
                piece = replace(nest, offset=bind(nest.offset, at), value=bind(nest.value, at))
                error = (errors, position - first * width) if errors else None
                _scan_down(emitter, piece, lanes, rows, error)
    work = length * strip * _CYCLES_IN_A_STEP
    return Plan(emitter.kernel("scan", "across", index.product(extents), work))


def _scan_down(
    emitter: Emitter,
    nest: ScanNest,
    lanes: Lanes,
    rows: Span,
    error: tuple[Buffer, Expression] | None,
) -> None:
    """Goes on from the row above. A long sum keeps what that row rounded off at `error`."""
    has_above = rows[0] > 0
    above = nest.output.read(bind(nest.offset, {nest.along: rows[0] - 1}), has_above)
    above = lanes.vectorize(select(has_above, above, identity(nest.kind, above.dtype)))
    above = emitter.let(above, "above")
    start = lanes.vectorize(error[0].read(error[1], has_above)) if error else above
    total = emitter.mutable(start, "total")
    for row in emitter.loop("point", nest.along.extent, *rows):
        offset, term = (bind(one, {nest.along: row}) for one in (nest.offset, nest.value))
        emitter.assign(total, accumulate(nest.kind, total, lanes.vectorize(term)))
        lanes.store(emitter, nest.output, offset, above + total if error else total)
    if error:
        lanes.store(emitter, *error, compensated_sum(emitter, above, total)[1])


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
