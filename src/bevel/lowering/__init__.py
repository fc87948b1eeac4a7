"""From a graph to a module: kernels for the nodes, places for the tensors, and entry points."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bevel.ir.graph import Graph, Require
from bevel.ir.loops import Kernel, Module
from bevel.kernels import Chooser
from bevel.kernels.generator import Context
from bevel.lowering.entry import EntryWriter
from bevel.lowering.stand_ins import StandIns
from bevel.lowering.static import StaticStorage
from bevel.lowering.steps import Call, Step, StepWriter
from bevel.lowering.storage import Storage


@dataclass
class Lowered:
    graph: Graph
    context: Context
    module: Module
    storage: Storage
    calls: list[Call]  # By the numbers that the module reports.
    failures: list[Require]
    steps: list[Step]


def lower(graph: Graph, context: Context, choose: Chooser) -> Lowered:
    writer = StepWriter(context, choose, StandIns(graph))
    steps = list(writer.steps(graph.nodes))
    return _assemble(graph, context, steps, writer.kernels)


def lower_again(graph: Graph, context: Context, before: Lowered) -> Lowered:
    """For the same nodes with other outputs. The kernels, and the weights' places, are the same."""
    return _assemble(graph, context, before.steps, before.module.kernels)


def _assemble(
    graph: Graph, context: Context, steps: list[Step], kernels: Sequence[Kernel]
) -> Lowered:
    storage = (StaticStorage if context.target.is_bare_metal else Storage)(graph, steps, context)
    entry = EntryWriter(graph, steps, storage, context.target)
    plan, run = entry.plan(), entry.run()
    module = Module(graph.open_dimensions, kernels, plan, run, storage.heap_blocks)
    return Lowered(graph, context, module, storage, entry.calls, entry.failures, steps)
