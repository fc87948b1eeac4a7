"""A loaded module with its memory and threads: the host's side of the module interface."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ctypes import c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from bevel.artifact import Artifact, Manifest
from bevel.artifact.memory import allocate, empty
from bevel.errors import ArtifactError, BevelError, InputError, OutOfMemoryError
from bevel.ir.types import Array
from bevel.runtime import arrays, interface
from bevel.runtime.heap import Heap
from bevel.runtime.interface import Status
from bevel.targets import host

_MOST_PLANS_KEPT = 256
_RUNNING = "running the model on these inputs"


class Plan(NamedTuple):
    dimensions: ctypes.Array[c_int64]
    arena_bytes: int
    scratch_bytes: int
    output_shapes: list[tuple[int, ...]]  # -1 is a size that depends on data.
    output_bytes: int

    @property
    def working_bytes(self) -> int:
        return self.arena_bytes + self.scratch_bytes


class Loaded(NamedTuple):
    """What must outlive a run, even if another thread closes the model meanwhile."""

    module: interface.Module
    pool: interface.Pool
    weights: Array


class Workspace:
    """What one run at a time needs. It is kept for the next, so that runs allocate only outputs."""

    def __init__(self, manifest: Manifest, loaded: Loaded) -> None:
        self.loaded, self.heap = loaded, Heap()
        self.inputs = (c_void_p * len(manifest.inputs))()
        self.outputs = (c_void_p * len(manifest.outputs))()
        self.output_dimensions = (c_int64 * sum(len(info.shape) for info in manifest.outputs))()
        self.memory = np.empty(0, np.uint8)
        self.plan: Plan | None = None
        self.context = interface.Context(
            size=ctypes.sizeof(interface.Context),
            weights=loaded.weights.ctypes.data,
            inputs=self.inputs,
            outputs=self.outputs,
            output_dimensions=self.output_dimensions,
            parallel_for=interface.address_of("bevel_pool_parallel_for"),
            parallel_for_data=loaded.pool.handle,
            kernel=-1,
        )

    def prepare(self, plan: Plan) -> None:
        if plan.working_bytes > self.memory.size:
            self.plan, self.memory = None, np.empty(0, np.uint8)
            host.require_memory(plan.working_bytes + plan.output_bytes, _RUNNING)
            self.memory = allocate(plan.working_bytes, _RUNNING)
        self.context.dimensions = plan.dimensions
        self.context.arena = self.memory.ctypes.data
        self.context.scratch = self.memory.ctypes.data + plan.arena_bytes
        self.context.scratch_bytes = plan.scratch_bytes
        self.plan = plan

    def run(self, state: Array | None, tallies: Array | None) -> tuple[int, interface.ErrorRecord]:
        context = self.context
        context.state = None if state is None else state.ctypes.data
        if tallies is not None:
            profiler = interface.Profiler(self.loaded.pool.handle, tallies.ctypes.data)
            context = interface.Context.from_buffer_copy(context)
            context.parallel_for = interface.address_of("bevel_profiler_parallel_for")
            context.parallel_for_data = ctypes.addressof(profiler)
        return self.loaded.module.run(context, self.heap), context.error


class Session:
    """Several threads may run it at once, as long as each passes its own state."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        self.manifest, self.threads = artifact._manifest, threads
        require_runnable(self.manifest)
        module, pool = interface.Module(artifact._code), interface.Pool(threads)
        self._open: Loaded | None = Loaded(module, pool, artifact._weights)
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._idle: list[Workspace] = []  # Its pop and append are atomic, so no lock is needed.

    def close(self) -> None:
        self._open = None
        self._idle.clear()

    def plan(self, dimensions: tuple[int, ...]) -> Plan:
        plan = self._plans.get(dimensions)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[dimensions] = self._make_plan(dimensions)
        return plan

    def run(
        self, inputs: Any, out: Any, state: Array | None, tallies: Array | None = None
    ) -> dict[str, Array]:
        """`tallies`, if given, gets each kernel's seconds, operations and bytes added to it."""
        given, dimensions = arrays.prepare_inputs(self.manifest, inputs)
        plan, workspace = self.plan(dimensions), self._take_workspace()
        try:
            if workspace.plan is not plan:
                if plan.working_bytes > workspace.memory.size:
                    self._idle.clear()  # Their memory may be needed.
                workspace.prepare(plan)
            outputs = self._outputs(plan, out, given)
            workspace.inputs[:] = [array.ctypes.data for array in given]
            workspace.outputs[:] = [None if one is None else one.ctypes.data for one in outputs]
            status, record = workspace.run(state, tallies)
            if status:
                raise self._error(status, record)
            return self._results(workspace, outputs)
        finally:
            workspace.heap.blocks.clear()
            self._idle.append(workspace)
            if self._open is None:
                self._idle.clear()
            del workspace  # A traceback keeps this frame, and a notebook keeps its last traceback.

    @property
    def _loaded(self) -> Loaded:
        loaded = self._open
        if loaded is None:
            raise InputError("the model is closed. Load it again.")
        return loaded

    def _take_workspace(self) -> Workspace:
        with suppress(IndexError):
            return self._idle.pop()
        return Workspace(self.manifest, self._loaded)

    def _make_plan(self, dimensions: tuple[int, ...]) -> Plan:
        ranks = sum(len(info.shape) for info in self.manifest.outputs)
        values, sizes = (c_int64 * len(dimensions))(*dimensions), (c_int64 * ranks)()
        needs = interface.Needs(size=ctypes.sizeof(interface.Needs), output_dimensions=sizes)
        if status := self._loaded.module.plan(values, self.threads, needs):
            pairs = zip(self.manifest.dimensions, dimensions, strict=True)
            where = ", ".join(f"{dimension.name}={size}" for dimension, size in pairs)
            raise self._error(status, needs.error, f"the sizes {where}")
        shapes = list(self._shapes(sizes))
        output_bytes = sum(
            math.prod(shape) * np.dtype(info.type).itemsize
            for info, shape in zip(self.manifest.outputs, shapes, strict=True)
            if -1 not in shape
        )
        return Plan(values, needs.arena_bytes, needs.scratch_bytes, shapes, output_bytes)

    def _shapes(self, sizes: ctypes.Array[c_int64]) -> Iterator[tuple[int, ...]]:
        remaining = iter(sizes)
        return (tuple(itertools.islice(remaining, len(one.shape))) for one in self.manifest.outputs)

    def _outputs(self, plan: Plan, out: Any, inputs: Sequence[Array]) -> list[Array | None]:
        """None for those that the run itself allocates."""
        reused = {} if out is None else arrays.by_name(out, self.manifest.outputs, "output")
        if len(reused) < len(plan.output_shapes):
            host.require_memory(plan.output_bytes, "holding the outputs")
        outputs: list[Array | None] = []
        for info, shape in zip(self.manifest.outputs, plan.output_shapes, strict=True):
            if info.name in reused:
                others = [*inputs, *(one for one in outputs if one is not None)]
                outputs.append(arrays.check_output(reused[info.name], info, shape, others))
            else:
                outputs.append(None if -1 in shape else empty(shape, info.type, "an output"))
        return outputs

    def _results(self, workspace: Workspace, outputs: list[Array | None]) -> dict[str, Array]:
        results = {}
        for position, (info, array) in enumerate(zip(self.manifest.outputs, outputs, strict=True)):
            if array is None:
                shape = list(self._shapes(workspace.output_dimensions))[position]
                block = workspace.heap.blocks.get(workspace.outputs[position] or 0)
                array = (
                    empty(shape, info.type, "an output")
                    if block is None
                    else np.ndarray(shape, info.type, block)
                )
            results[info.name] = array
        return results

    def _error(
        self, status: int, record: interface.ErrorRecord, what: str = "these inputs"
    ) -> BevelError:
        if status == Status.OUT_OF_MEMORY:
            return OutOfMemoryError(f"the run could not get {host.show_bytes(record.values[0])}.")
        if status != Status.CHECK_FAILED:
            return ArtifactError("the artifact needs a newer Bevel. Upgrade, or compile it again.")
        failure = self.manifest.failures[record.failure]
        subject = (
            f"the {failure.node.operator} node {failure.node.name!r}"
            if failure.node
            else "the model"
        )
        return InputError(
            f"{subject} cannot take {what}: {failure.message.format(*record.values)}."
        )


def require_runnable(manifest: Manifest) -> None:
    """An instruction that the CPU lacks would end the process, so this comes before any loading."""
    system, cpu = manifest.system, host.cpu()
    remedy = "Compile the model again on this machine, or for a target that it has."
    if (system.operating_system, system.architecture) != ("linux", cpu.architecture):
        raise ArtifactError(
            f"the artifact is for {system.target}, and this is {cpu.architecture} Linux. {remedy}"
        )
    if missing := [feature for feature in system.features if feature not in cpu.features]:
        raise ArtifactError(
            f"the artifact is for {system.target}, whose code needs instructions that this CPU "
            f"lacks: {', '.join(missing)}. {remedy}"
        )
