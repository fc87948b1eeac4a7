"""From a graph to a module: kernels for the nodes, places for the tensors, and entry points."""

from __future__ import annotations

from dataclasses import dataclass

from bevel.ir.graph import Graph, Require
from bevel.ir.loops import Module
from bevel.kernels.generator import Context
from bevel.lowering.entry import EntryWriter
from bevel.lowering.steps import Call, StepWriter
from bevel.lowering.storage import Storage
from bevel.lowering.weights import Weights


@dataclass
class Lowered:
    module: Module
    weights: Weights
    state_bytes: int
    typical_arena_bytes: int
    calls: list[Call]  # By the numbers that the module reports.
    failures: list[Require]


def lower(graph: Graph, context: Context) -> Lowered:
    writer = StepWriter(context)
    steps = list(writer.steps(graph.nodes))
    storage = Storage(graph, steps, context)
    entry = EntryWriter(graph, steps, storage, context.target)
    plan, run = entry.plan(), entry.run()
    module = Module(list(graph.dimensions), writer.kernels, plan, run, storage.heap_blocks)
    sizes = (storage.state_bytes, storage.typical_arena_bytes)
    return Lowered(module, storage.weights, *sizes, entry.calls, entry.failures)
