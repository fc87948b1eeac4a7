"""Lowers a graph in ever thriftier ways, until it fits a microcontroller's RAM."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.mcu.passes.streaming import Streamer
from bevel.compiler.ir.graph import Graph
from bevel.compiler.lowering.module import Lowered

Lower = Callable[[Graph, Context], Lowered]

# For im2col. Less makes microkernels shorter and so every GEMM slower, which streaming does not.
_SCRATCH_LIMITS = (Context.most_scratch_bytes, 500, 0)
_ATTEMPTS = 3


def lower_within(ram: int | None, lower: Lower, graph: Graph, context: Context) -> Lowered:
    """The first that fits or, failing that, the smallest."""
    smallest = lower(graph, context)
    if ram is None or _ram_of(smallest) <= ram:
        return smallest
    for lowered in _attempts(ram, lower, graph, context):
        smallest = min(smallest, lowered, key=_ram_of)
        if _ram_of(smallest) <= ram:
            break
    return smallest


def _attempts(ram: int, lower: Lower, graph: Graph, context: Context) -> Iterator[Lowered]:
    """The streamer's estimate leaves out scratch memory and gaps, so its goal is corrected."""
    streamer = Streamer(graph)
    for most in _SCRATCH_LIMITS:
        goal, thrifty = ram, replace(context, most_scratch_bytes=most)
        for attempt in range(1, _ATTEMPTS + 1):
            yield (lowered := lower(streamer.within(goal), thrifty))
            if goal <= streamer.least:
                break
            excess = _ram_of(lowered) - ram
            goal = streamer.least if attempt == _ATTEMPTS - 1 else goal - 2 * excess


def _ram_of(lowered: Lowered) -> int:
    return lowered.storage.typical_arena_bytes + lowered.storage.state_bytes
