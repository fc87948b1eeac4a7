"""Kernels in which each step depends on the one before: scans and scatters."""

from __future__ import annotations

from collections.abc import Iterator

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.long_sums import running_spans
from bevel.compiler.backends.common.nest import Plan, ScanNest, ScatterNest, coordinates
from bevel.compiler.ir.arithmetic import accumulate, identity
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Reduction
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.rewrite import bind

_CYCLES_IN_A_STEP = 4


def build_scan(nest: ScanNest, context: Context) -> Plan:
    emitter = Emitter(context.target, nest.output)
    others = [axis for axis in nest.axes if axis is not nest.along]
    for point in emitter.tasks([axis.extent for axis in others]):
        total = emitter.mutable(identity(nest.kind, nest.value.dtype), "total")
        for counter, so_far in _steps(emitter, nest, total):
            at = dict(zip([*others, nest.along], [*point, counter], strict=True))
            emitter.assign(total, accumulate(nest.kind, total, bind(nest.value, at)))
            emitter.store(nest.output, bind(nest.offset, at), so_far)
    work = nest.along.extent * _CYCLES_IN_A_STEP
    return Plan(emitter.kernel("scan", "in order", points_in(others), work))


def _steps(
    emitter: Emitter, nest: ScanNest, total: Expression
) -> Iterator[tuple[Expression, Expression]]:
    """Yields the position, and the result there once `total` has taken its term."""
    extent, is_sum = nest.along.extent, nest.kind is Reduction.SUM
    parts = running_spans(emitter, total, extent) if is_sum else [((ZERO, extent), total)]
    for span, so_far in parts:
        for counter in emitter.loop("point", extent, *span):
            yield counter, so_far


def build_scatter(nest: ScatterNest, context: Context) -> Plan:
    """One task, since two points may write the same element and the later must win."""
    emitter = Emitter(context.target, nest.output)
    for counter in emitter.loop("point", points_in(nest.axes)):
        at = coordinates(counter, nest.axes)
        for _ in emitter.when(bind(nest.guard, at)):
            emitter.store(nest.output, bind(nest.offset, at), bind(nest.value, at))
    return Plan(emitter.kernel("scatter", "in order", ONE, ONE))
