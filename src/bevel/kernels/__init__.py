"""From a nest of loops over flat buffers to a kernel, through one of its schedules."""

from __future__ import annotations

from collections.abc import Callable

from bevel.kernels.generator import Context, Plan
from bevel.kernels.nest import BuiltNest, Nest, ScanNest, ScatterNest
from bevel.kernels.sequential import build_scan, build_scatter
from bevel.kernels.traversal import TraversalNest, build_traversal
from bevel.kernels.workloads import Offer, Workload

Chooser = Callable[[Workload], Offer]


def by_cost(workload: Workload) -> Offer:
    return workload.default


def generate(nest: Nest, context: Context, choose: Chooser) -> tuple[Plan, Workload | None]:
    """There is no workload where there is only one way."""
    if isinstance(nest, BuiltNest):
        return nest.plan, None
    if isinstance(nest, ScanNest):
        return build_scan(nest, context), None
    if isinstance(nest, TraversalNest):
        return build_traversal(nest, context), None
    if isinstance(nest, ScatterNest):
        return build_scatter(nest, context), None
    workload = Workload(nest, context)
    return choose(workload).build(), workload
