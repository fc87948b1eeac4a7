"""A module, with all that went into it."""

from __future__ import annotations

from dataclasses import dataclass

from bevel.compiler.backends.common.context import Context
from bevel.compiler.ir.graph import Graph, Require
from bevel.compiler.ir.loops import KernelModule
from bevel.compiler.lowering.steps import LoweredCall, Step
from bevel.compiler.lowering.storage import Storage


@dataclass
class Lowered:
    graph: Graph
    context: Context
    module: KernelModule
    storage: Storage
    calls: list[LoweredCall]  # By the numbers that the module reports.
    failures: list[Require]
    steps: list[Step]
