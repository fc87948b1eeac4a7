"""From a nest of loops over flat buffers to a kernel, through the cheapest schedule."""

from __future__ import annotations

from typing import TypeVar

from bevel.kernels.blocking import ContractionGenerator
from bevel.kernels.contraction import as_contraction
from bevel.kernels.generator import Context, Generator, Plan
from bevel.kernels.maps import MapGenerator
from bevel.kernels.nest import Nest, ScanNest, ScatterNest, normalise
from bevel.kernels.sequential import build_scan, build_scatter

Schedule = TypeVar("Schedule")


def generate(nest: Nest, context: Context) -> Plan:
    if isinstance(nest, ScanNest):
        return build_scan(nest, context)
    if isinstance(nest, ScatterNest):
        return build_scatter(nest, context)
    nest = normalise(nest, context)
    if contraction := as_contraction(nest, context):
        return _build_cheapest(ContractionGenerator(contraction, context))
    return _build_cheapest(MapGenerator(nest, context))


def _build_cheapest(generator: Generator[Schedule]) -> Plan:
    return generator.build(min(generator.schedules(), key=generator.cost))
