"""A model on a device. The device holds its code and weights, and this side its plans and state."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from bevel.artifact import Artifact, Manifest
from bevel.artifact.decoder import growing_axes
from bevel.artifact.memory import allocate, empty
from bevel.artifact.plans import RunPlan
from bevel.devices import Device
from bevel.devices.device import AgentDevice
from bevel.devices.module import AgentJob, AgentModule, BoundJob, CacheStep, Kept, Schedule
from bevel.runtime import arrays
from bevel.runtime.binding import Binding
from bevel.runtime.measuring import AgentMeasurement, Measurement
from bevel.runtime.session import SEED_BYTES, Session, closed, fresh_seed
from bevel.support.machine import require_memory
from bevel.support.progress import Progress
from bevel.support.types import Array

_MOST_PLANS_KEPT = 256


class RemoteSession(Session):
    def __init__(self, manifest: Manifest, threads: int, device: Device) -> None:
        self.manifest, self.device = manifest, device
        self._state = self._new_state()
        super().__init__(manifest, threads)
        self._bound: dict[str, Any] = {}  # By their inputs' names.
        self._plans: dict[tuple[int, ...], RunPlan] = {}
        self._takes = [(info.name, info.shape, np.dtype(info.type)) for info in manifest.inputs]

    def run(self, inputs: Any, out: Any) -> dict[str, Array]:
        if self._state is None and self._binding is None:
            return self._run(inputs, out)
        with self._turn:
            if not (binding := self._binding):
                return self._run(inputs, out)
            given, reused = binding.named(inputs, out)
            feed = {**(self._bound or self._beginnings(binding, given)), **given}
            results = self._run_bound(feed, reused, binding)
            self._bound = {info.name: results.pop(name) for name, info in binding.inputs.items()}
            return results

    def measurement(self, inputs: Any, schedule: Schedule, progress: Progress) -> Measurement:
        """With a state of its own, so that measuring does not change what `run` gives next."""
        dense, dimensions = arrays.prepare_inputs(self.manifest, inputs)
        job = AgentJob(self.plan(dimensions), dense, self._new_state())
        return self._measurement(job, schedule, progress)

    def step_measurement(
        self, inputs: Any, past: int, schedule: Schedule, progress: Progress
    ) -> Measurement:
        """Of a decoder. Each run grows a cache of its own in place, from `past` tokens of zeros."""
        growing, names = growing_axes(self.manifest), [one.name for one in self.manifest.outputs]
        shapes = {name: inputs[name].shape for name in growing}
        given, dimensions = arrays.prepare_inputs(self.manifest, inputs, shapes)
        ordered = self._in_order(inputs, given, growing)
        outputs = {one.input: names.index(one.output) for one in self.manifest.caches}
        sources = [outputs[name] if name in growing else -1 for name, *_ in self._takes]
        step = CacheStep(past, sources) if growing else None
        job = AgentJob(self.plan(dimensions), ordered, self._new_state(), step)
        return self._measurement(job, schedule, progress)

    @abstractmethod
    def _run(self, inputs: Any, out: Any) -> dict[str, Array]: ...

    def _run_bound(self, inputs: dict[str, Any], out: Any, binding: Binding) -> dict[str, Any]:
        """What it returns for a bound output need only serve as an input of the next call."""
        return self._run(inputs, out)

    @abstractmethod
    def _measurement(
        self, job: AgentJob, schedule: Schedule, progress: Progress
    ) -> Measurement: ...

    @abstractmethod
    def _make_plan(self, dimensions: tuple[int, ...]) -> RunPlan: ...

    def _rebind(self, binding: Binding | None) -> None:
        self._bound = {}

    def _clear(self) -> None:
        self._bound = {}
        if self._state is not None:
            self._state[SEED_BYTES:] = 0

    def _seed(self, seed: int) -> None:
        if self._state is not None:
            _put_seed(self._state, seed)

    def _cache_length(self) -> int:
        growing = self._binding.growing if self._binding and self._bound else {}
        return max((self._bound[name].shape[axis] for name, axis in growing.items()), default=0)

    def _new_state(self) -> Array | None:
        if not self.manifest.state_bytes:
            return None
        _put_seed(state := allocate(self.manifest.state_bytes, "the model's state"), fresh_seed())
        return state

    def _beginnings(self, binding: Binding, given: Mapping[str, Any]) -> dict[str, Any]:
        """Zeros. A dynamic dimension that no given input has, such as the cache's length, is 0."""
        sizes = arrays.sizes_in(self.manifest, given)
        return {
            info.name: np.full(arrays.shape_of(info, sizes), info.zero_point or 0, info.type)
            for info in binding.inputs.values()
        }

    def plan(self, dimensions: tuple[int, ...]) -> RunPlan:
        plan = self._plans.get(dimensions)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[dimensions] = self._make_plan(dimensions)
        return plan

    def _prepared(self, inputs: Any) -> tuple[list[Array], tuple[int, ...]]:
        """A small model runs in microseconds, so inputs that are just right take a short way."""
        takes = self._takes
        named = {takes[0][0]: inputs} if type(inputs) is np.ndarray and takes else inputs
        if type(named) is dict and len(named) == len(takes):
            ready = []
            for name, shape, dtype in takes:
                array = named.get(name)
                if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                    break
                if not ((flags := array.flags).c_contiguous and flags.aligned):
                    break
                ready.append(array)
            else:
                return ready, ()
        return arrays.prepare_inputs(self.manifest, inputs)

    def _in_order(
        self, inputs: Mapping[str, Any], dense: Sequence[Array], elsewhere: Container[str]
    ) -> list[Any]:
        remaining = iter(dense)
        return [inputs[name] if name in elsewhere else next(remaining) for name, *_ in self._takes]

    def _outputs(
        self, plan: RunPlan, out: Any, inputs: Sequence[Array], elsewhere: Container[str] = ()
    ) -> list[Array | None]:
        """None for those whose size depends on data, or that will lie `elsewhere`."""
        if out is None and plan.small_outputs:
            return list(itertools.starmap(np.empty, plan.small_outputs))
        reused = {} if out is None else arrays.by_name(out, self.manifest.outputs, "output")
        if len(reused) < len(plan.output_shapes):
            require_memory(plan.output_bytes, "holding the outputs")
        outputs: list[Array | None] = []
        for info, shape in zip(self.manifest.outputs, plan.output_shapes, strict=True):
            if info.name in reused:
                others = [*inputs, *(one for one in outputs if one is not None)]
                form = self.manifest.output_forms.get(info.name)
                outputs.append(arrays.check_output(reused[info.name], info, shape, others, form))
            elif -1 in shape or info.name in elsewhere:
                outputs.append(None)
            else:
                outputs.append(empty(shape, info.type, "an output"))
        return outputs


class DeviceSession(RemoteSession):
    def __init__(
        self,
        artifact: Artifact,
        threads: int,
        device: AgentDevice,
        owns_device: bool,
        progress: Progress,
    ) -> None:
        super().__init__(artifact.manifest, threads, device)
        self._owns_device = owns_device
        self._open: AgentModule | None = AgentModule(device, artifact, threads, progress)
        self._names = [info.name for info in self.manifest.outputs]
        self._reserved = 0  # Tokens.
        self._last_sent: list[tuple[int, ...]] = []  # The shapes that the last bound run was given.

    def _run(self, inputs: Any, out: Any) -> dict[str, Array]:
        given, dimensions = self._prepared(inputs)
        plan = self.plan(dimensions)
        job = AgentJob(plan, given, self._state)
        results = self._module.run(job, self._outputs(plan, out, given))
        return dict(zip(self._names, results, strict=True))

    def _run_bound(self, inputs: dict[str, Any], out: Any, binding: Binding) -> dict[str, Any]:
        shapes = {name: one.shape for name, one in inputs.items() if isinstance(one, Kept)}
        given, dimensions = arrays.prepare_inputs(self.manifest, inputs, shapes)
        ordered = self._in_order(inputs, given, shapes)
        is_kept = [name in binding.inputs for name in self._names]
        if binding.growing and not self._bound:
            self._module.reserve(self._reserved, empties=True)
        # Each token has new sizes, and a plan would double its round trips. Only a run that may
        # need more memory than the last has to be planned.
        sent = [array.shape for array in given]
        is_step = binding.growing.keys() & shapes.keys() and _is_no_larger(sent, self._last_sent)
        plan = None if is_step and out is None else self.plan(dimensions)
        outputs = self._outputs(plan, out, given, binding.inputs) if plan else [None] * len(is_kept)
        job = BoundJob(dimensions, plan, ordered, self._state, is_kept)
        results = self._module.run_bound(job, outputs)
        self._last_sent = sent
        return dict(zip(self._names, results, strict=True))

    def _rebind(self, binding: Binding | None) -> None:
        super()._rebind(binding)
        self._reserved = 0

    def _reserve(self, tokens: int, needed: int, purpose: str) -> None:
        self._module.require_memory(needed, purpose)
        self._module.reserve(tokens, empties=False)
        self._reserved = tokens

    def _truncate(self, tokens: int) -> None:
        if self._bound:
            kept = self._module.truncate(list(self._bound.values()), tokens)
            self._bound = dict(zip(self._bound, kept, strict=True))

    def _measurement(self, job: AgentJob, schedule: Schedule, progress: Progress) -> Measurement:
        return AgentMeasurement(self._module, job, schedule, progress)

    def close(self) -> None:
        module, self._open = self._open, None
        if module:
            (module.device if self._owns_device else module).close()

    def _make_plan(self, dimensions: tuple[int, ...]) -> RunPlan:
        return self._module.plan(dimensions)

    @property
    def _module(self) -> AgentModule:
        module = self._open
        if module is None:
            raise closed()
        return module


def _is_no_larger(shapes: Sequence[tuple[int, ...]], before: Sequence[tuple[int, ...]]) -> bool:
    """But for one more position, as a mask gains with each token."""
    sizes, earlier = ([size for shape in side for size in shape] for side in (shapes, before))
    return len(sizes) == len(earlier) and all(
        size <= other + 1 for size, other in zip(sizes, earlier, strict=True)
    )


def _put_seed(state: Array, seed: int) -> None:
    state[:SEED_BYTES] = list(seed.to_bytes(SEED_BYTES, "little"))
