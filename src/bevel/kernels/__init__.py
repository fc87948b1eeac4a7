"""From a nest of loops over flat buffers to a kernel, through the cheapest schedule."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from bevel.kernels.attention import AttentionGenerator, ChainNest, as_attention
from bevel.kernels.blocking import ContractionGenerator
from bevel.kernels.contraction import as_contraction
from bevel.kernels.generator import Context, Generator, Plan
from bevel.kernels.maps import MapGenerator
from bevel.kernels.nest import BuiltNest, Nest, ScanNest, ScatterNest, normalise
from bevel.kernels.sequential import build_scan, build_scatter
from bevel.kernels.winograd import WinogradGenerator, as_window


def generate(nest: Nest, context: Context) -> Plan:
    if isinstance(nest, BuiltNest):
        return nest.plan
    if isinstance(nest, ScanNest):
        return build_scan(nest, context)
    if isinstance(nest, ScatterNest):
        return build_scatter(nest, context)
    offers = [(one, schedule) for one in _generators(nest, context) for schedule in one.schedules()]
    generator, schedule = min(offers, key=lambda offer: offer[0].cost(offer[1]))
    return generator.build(schedule)


def _generators(nest: Nest, context: Context) -> Iterator[Generator[Any]]:
    if isinstance(nest, ChainNest):
        attention = as_attention(nest, context)
        assert attention
        yield AttentionGenerator(attention, context)
        return
    if window := as_window(nest, context):
        yield WinogradGenerator(window, context)
    nest = normalise(nest, context)
    contraction = as_contraction(nest, context)
    yield ContractionGenerator(contraction, context) if contraction else MapGenerator(nest, context)
