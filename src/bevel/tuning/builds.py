"""Builds one model again and again, with other schedules."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace

from bevel.artifact import Artifact
from bevel.compiler import build_artifact, packed_weights
from bevel.dump import Dump
from bevel.ir.expression import symbols_in
from bevel.ir.graph import Graph, Tensor
from bevel.kernels import by_cost
from bevel.kernels.generator import Context
from bevel.kernels.workloads import Offer, Workload
from bevel.lowering import Lowered, lower, lower_again
from bevel.lowering.fitting import lower_to_fit
from bevel.lowering.record_migration import about
from bevel.progress import silent
from bevel.targets import Target
from bevel.toolchain.build import Compilers, chosen_compilers

Choices = Mapping[str, Offer]  # By the workload's key. All others keep their default.


@dataclass(frozen=True)
class Build:
    timed: Artifact
    checked: Artifact  # The same kernels and weights, with each workload's result as an output.
    keys: list[str | None]  # The workload of each kernel call.


class Builder:
    def __init__(self, graph: Graph, target: Target, compilers: Compilers | None = None) -> None:
        self._compilers, self._turn = compilers, threading.Lock()
        lowered = lower_to_fit(graph, Context(target, graph.dimensions), by_cost)
        self._graph, self._context, self.target = lowered.graph, lowered.context, target
        self.calls = lowered.calls
        self.workloads: dict[str, Workload] = {}
        self.results: dict[str, str] = {}  # Each one's output in a checked build, in running order.
        self.about: dict[str, str] = {}
        self._exposed = self._expose(lowered)
        self.default = self._finish(lowered)

    def build(self, choices: Choices) -> Build:
        """One at a time, since each takes all cores."""
        with self._turn:
            return self._finish(self._lower(choices))

    def _lower(self, choices: Choices) -> Lowered:
        def choose(workload: Workload) -> Offer:
            """Layers may share a key and differ, so each is built by an offer of its own."""
            choice = choices.get(workload.key)
            return (choice and workload.offers.get(choice.name)) or workload.default

        return lower(self._graph, self._context, choose)

    def _expose(self, lowered: Lowered) -> Graph:
        """A workload whose result cannot be looked at is not tuned."""
        graph = self._graph
        names = {tensor: name for name, tensor in graph.outputs.items()}
        for call in lowered.calls:
            workload, tensor = call.workload, call.output
            if (
                workload
                and workload.key not in self.workloads
                and call.is_last
                and self._can_expose(tensor)
            ):
                self.workloads[workload.key] = workload
                self.results[workload.key] = names.setdefault(tensor, f"\0{tensor.name}")
                self.about[workload.key] = about(call.origins)
        return replace(graph, outputs={name: tensor for tensor, name in names.items()})

    def _can_expose(self, tensor: Tensor) -> bool:
        is_planned = all(size in self._graph.dimensions for size in symbols_in(*tensor.shape))
        return is_planned and tensor not in self._graph.state

    def _finish(self, lowered: Lowered) -> Build:
        weights, again = packed_weights(lowered), lower_again(self._exposed, self._context, lowered)
        before = chosen_compilers.set(self._compilers)
        try:
            timed, checked = (
                build_artifact(one, Dump(None), silent, weights=weights) for one in (lowered, again)
            )
        finally:
            chosen_compilers.reset(before)
        return Build(
            timed, checked, [call.workload.key if call.workload else None for call in lowered.calls]
        )
