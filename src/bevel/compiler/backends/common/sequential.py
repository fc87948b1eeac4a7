"""Kernels in which each step depends on the one before: scans and scatters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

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
_VECTORS_IN_A_WIDE_ROW = 8
_NARROW_ROWS_AT_A_TIME = 16

AnyNest = TypeVar("AnyNest", ScanNest, ScatterNest)


def build_scan(nest: ScanNest, context: Context) -> Plan:
    split, width = nest.axes.index(nest.along) + 1, context.target.isa.lanes
    if width == 1 or (points_in(nest.axes[split:]).known or width) < width // 2:
        return _scan_along(nest, context)
    inner = normalize(replace(nest, axes=nest.axes[split:]), context)
    merged = replace(nest, axes=nest.axes[:split] + inner.axes)
    return _scan_across(replace(merged, offset=inner.offset, value=inner.value), context)


def _scan_across(nest: ScanNest, context: Context) -> Plan:
    """A task takes a strip of the last axis down the scanned one. Each lane has its own total."""
    emitter, width = Emitter(context.target, nest.output), context.target.isa.lanes
    *others, column = [axis for axis in nest.axes if axis is not nest.along]
    vectors, length = index.ceiling_divide(column.extent, width), nest.along.extent
    strip = min(index.bounds(vectors)[1], _BYTES_IN_A_STRIP // (width * nest.value.dtype.size))
    extents = [*(axis.extent for axis in others), index.ceiling_divide(vectors, strip)]
    is_long = nest.kind is Reduction.SUM and nest.value.dtype.is_float and is_long_sum(length)
    for *point, part in emitter.tasks(extents):
        first, end = part * strip, minimum((part + 1) * strip, vectors)
        errors = is_long and emitter.temporary("errors", nest.value.dtype, strip * width, None)
        for rows in _blocks_of_rows(emitter, length, vectors):
            for position, lanes in vector_steps(emitter, column.extent, width, first, end):
                at = dict(zip([*others, column], [*point, position], strict=True))
                error = (errors, position - first * width) if errors else None
                _scan_down(emitter, _at(nest, at), lanes, rows, error)
    work = length * strip * _CYCLES_IN_A_STEP
    return Plan(emitter.kernel("scan", "across", index.product(extents), work))


def _blocks_of_rows(emitter: Emitter, length: Expression, vectors: Expression) -> Iterator[Span]:
    """Wide rows go one by one, as memory lies. A narrow one would then wait for its last store."""
    for is_wide in emitter.branch(vectors >= _VECTORS_IN_A_WIDE_ROW):
        height = 1 if is_wide else _NARROW_ROWS_AT_A_TIME
        for block in emitter.loop("block", index.ceiling_divide(length, height)):
            top = block * height
            yield top, top + 1 if is_wide else minimum(top + height, length)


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
    emitter, isa = Emitter(context.target, nest.output), context.target.isa
    extent = nest.along.extent
    others = [axis for axis in nest.axes if axis is not nest.along]
    is_sum_of_row = nest.kind is Reduction.SUM and nest.along is nest.axes[-1]
    fills_vector = (extent.known or isa.lanes) >= isa.lanes
    width = isa.lanes if is_sum_of_row and fills_vector and isa.has_shuffles else 1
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
    _scatter(emitter, nest)
    return Plan(emitter.kernel("scatter", "in order", ONE, ONE))


def _scatter(emitter: Emitter, nest: ScatterNest) -> None:
    """In row-major order. A last axis whose points write neighbouring elements goes by vectors."""
    if not nest.axes:
        emitter.store(nest.output, nest.offset, nest.value)
        return
    axis, width = nest.axes[0], emitter.target.isa.lanes
    if len(nest.axes) > 1 or index.stride_along(nest.offset, axis) is not ONE:
        for counter in emitter.loop("point", axis.extent):
            _scatter(emitter, _at(nest, {axis: counter}))
        return
    offset = emitter.let(nest.offset - axis, "row") + axis
    row = replace(nest, offset=offset, value=substitute(nest.value, {nest.offset: offset}))
    end = index.ceiling_divide(axis.extent, width)
    for position, lanes in vector_steps(emitter, axis.extent, width, ZERO, end):
        piece = _at(row, {axis: position})
        lanes.store(emitter, nest.output, piece.offset, lanes.vectorize(piece.value))


def _at(nest: AnyNest, point: Mapping[Expression, Expression]) -> AnyNest:
    """What is left of a nest once some of its axes have values."""
    axes = tuple(axis for axis in nest.axes if axis not in point)
    return replace(nest, axes=axes, offset=bind(nest.offset, point), value=bind(nest.value, point))
