"""A workload is a nest with all the ways to build it. Tuning records choose among those."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from bevel.kernels.attention import AttentionGenerator, as_attention
from bevel.kernels.blocking import ContractionGenerator
from bevel.kernels.contraction import as_contraction
from bevel.kernels.generator import Context, Generator, Plan
from bevel.kernels.lines import LineChain, LinesGenerator
from bevel.kernels.maps import MapGenerator
from bevel.kernels.nest import ChainNest, Nest, normalise
from bevel.kernels.staged import StagedGenerator, as_staged
from bevel.kernels.winograd import WinogradGenerator, as_window
from bevel.kernels.workload_key import key_of


class Offer(NamedTuple):
    generator: Generator[Any]
    schedule: Any

    @property
    def fields(self) -> dict[str, Any]:
        """As a record has it."""
        kind = type(self.schedule).__name__.removesuffix("Schedule").lower()
        return {"kind": kind, **asdict(self.schedule)}

    @property
    def name(self) -> str:
        return name_of(self.fields)

    def cost(self) -> float:
        return self.generator.cost(self.schedule)

    def build(self) -> Plan:
        return self.generator.build(self.schedule)


def name_of(fields: dict[str, Any]) -> str:
    return json.dumps(fields, sort_keys=True)


class Workload:
    def __init__(self, nest: Nest, context: Context) -> None:
        self.nest, self.context = nest, context
        self._generators = list(_generators(nest, context))

    @functools.cached_property
    def key(self) -> str:
        """The same in every process, and for the same layer in every model."""
        return key_of(self.nest, self.context)

    @functools.cached_property
    def default(self) -> Offer:
        offers = (Offer(one, schedule) for one in self._generators for schedule in one.schedules())
        return min(offers, key=Offer.cost)

    @functools.cached_property
    def offers(self) -> dict[str, Offer]:
        """All that the tuner may try, by name."""
        offers = (Offer(one, each) for one in self._generators for each in one.all_schedules())
        return {offer.name: offer for offer in offers}


def _generators(nest: Nest, context: Context) -> Iterator[Generator[Any]]:
    if isinstance(nest, LineChain):
        yield LinesGenerator(nest, context)
        return
    if isinstance(nest, ChainNest):
        attention = as_attention(nest, context)
        assert attention
        yield AttentionGenerator(attention, context)
        return
    if context.target.is_bare_metal:
        nest = normalise(nest, context)
        operands = as_staged(nest)
        yield StagedGenerator(operands, context) if operands else MapGenerator(nest, context)
        return
    if window := as_window(nest, context):
        yield WinogradGenerator(window, context)
    nest = normalise(nest, context)
    contraction = as_contraction(nest, context)
    yield ContractionGenerator(contraction, context) if contraction else MapGenerator(nest, context)
