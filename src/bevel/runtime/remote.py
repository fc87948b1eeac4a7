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
from bevel.devices.kept import Kept, Routes
from bevel.devices.module import AgentJob, AgentModule, BoundJob, CacheStep, Schedule
from bevel.errors import InputError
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
        self._plans: dict[tuple[int, ...], RunPlan] = {}
        self._takes = [(info.name, info.shape, np.dtype(info.type)) for info in manifest.inputs]

    def run(self, inputs: Any, out: Any) -> dict[str, Array]:
        if self._state is None and self._binding is None:
            return self._run(inputs, out)
        with self._turn:
            if not (binding := self._binding):
                return self._run(inputs, out)
            return self._run_bound(*binding.named(inputs, out), binding)

    def measurement(self, inputs: Any, schedule: Schedule, progress: Progress) -> Measurement:
        """With a state of its own, so that measuring does not change what `run` gives next."""
        dense, dimensions = arrays.prepare_inputs(self.manifest, inputs)
        job = AgentJob(self.plan(dimensions), dense, self._new_state())
        return self._measurement(job, schedule, progress)

    def step_measurement(
        self, inputs: Any, past: int, schedule: Schedule, progress: Progress
    ) -> Measurement:
        """Of a decoder. Each run grows a cache of its own in place, from `past` tokens of zeros."""
        manifest, growing = self.manifest, growing_axes(self.manifest)
        shapes = {name: inputs[name].shape for name in growing}
        given, dimensions = arrays.prepare_inputs(manifest, inputs, shapes)
        dense = iter(given)
        ordered = [inputs[name] if name in growing else next(dense) for name, *_ in self._takes]
        pairs = {one.output: one.input for one in manifest.caches if one.input in growing}
        step = CacheStep(past, Routes(manifest, pairs, growing)) if growing else None
        job = AgentJob(self.plan(dimensions), ordered, self._new_state(), step)
        return self._measurement(job, schedule, progress)

    @abstractmethod
    def _run(self, inputs: Any, out: Any) -> dict[str, Array]: ...

    @abstractmethod
    def _run_bound(
        self, given: Mapping[str, Any], out: Any, binding: Binding
    ) -> dict[str, Array]: ...

    @abstractmethod
    def _forget_bound(self) -> None: ...

    @abstractmethod
    def _measurement(
        self, job: AgentJob, schedule: Schedule, progress: Progress
    ) -> Measurement: ...

    @abstractmethod
    def _make_plan(self, dimensions: tuple[int, ...]) -> RunPlan: ...

    def _rebind(self, binding: Binding | None) -> None:
        self._forget_bound()

    def _clear(self) -> None:
        self._forget_bound()
        if self._state is not None:
            self._state[SEED_BYTES:] = 0

    def _seed(self, seed: int) -> None:
        if self._state is not None:
            _put_seed(self._state, seed)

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

    def _outputs(
        self, plan: RunPlan, out: Any, inputs: Sequence[Array], elsewhere: Container[str] = ()
    ) -> list[Array | None]:
        """None for those whose size depends on data, or that will lie `elsewhere`."""
        if out is None and plan.small_outputs:
            return list(itertools.starmap(np.empty, plan.small_outputs))
        reused = {} if out is None else arrays.by_name(out, self.manifest.outputs, "output")
        if len(reused) < len(plan.output_shapes):
            held = (at for at, one in enumerate(self.manifest.outputs) if one.name not in elsewhere)
            require_memory(plan.bytes_of(self.manifest, held), "holding the outputs")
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
        self._kept: Kept | None = None
        self._routes: dict[frozenset[str], Routes] = {}  # By the names of the inputs that are sent.
        self._reserved = 0  # Tokens.
        self._last_sent: list[tuple[int, ...]] = []  # The shapes that the last bound run was given.

    def _run(self, inputs: Any, out: Any) -> dict[str, Array]:
        given, dimensions = self._prepared(inputs)
        plan = self.plan(dimensions)
        job = AgentJob(plan, given, self._state)
        results = self._module.run(job, self._outputs(plan, out, given))
        return dict(zip(self._names, results, strict=True))

    def _run_bound(self, given: Mapping[str, Any], out: Any, binding: Binding) -> dict[str, Array]:
        if not self._kept:
            given = {**self._beginnings(binding, given), **given}
            if binding.growing:
                self._module.reserve(self._reserved, empties=True)
        job = self._bound_job(given, binding)
        # Each token has new sizes, and a plan would double its round trips. Only a run that may
        # need more memory than the last has to be planned.
        sent, outputs = [array.shape for array in job.sent], None
        is_step = binding.growing and job.kept and _is_no_larger(sent, self._last_sent)
        if out is not None or not is_step:
            job = job._replace(plan=(plan := self.plan(tuple(job.dimensions.tolist()))))
            outputs = self._outputs(plan, out, job.sent, binding.inputs)
        results, self._kept = self._module.run_bound(job, outputs)
        self._last_sent = sent
        return results

    def _bound_job(self, given: Mapping[str, Any], binding: Binding) -> BoundJob:
        routes = self._routes_for(frozenset(given), binding)
        kept = self._kept if routes.sources else None
        if len(routes.sent) == len(given):
            sent, settled = arrays.prepare_some(self.manifest, routes.sent, given)
            if tables := routes.tables(kept, settled, sent):
                return BoundJob(routes, kept, *tables, sent, self._state, None)
        shapes = {name: kept and routes.shape_of(at, kept) for name, at in routes.sources.items()}
        arrays.prepare_inputs(self.manifest, given, shapes)
        raise AssertionError("that names what is missing or does not fit")

    def _routes_for(self, given: frozenset[str], binding: Binding) -> Routes:
        if given not in self._routes:
            fed = set(binding.pairs.values()) - given
            self._routes[given] = Routes(self.manifest, binding.pairs, fed)
        return self._routes[given]

    def _forget_bound(self) -> None:
        self._kept = None

    def _rebind(self, binding: Binding | None) -> None:
        super()._rebind(binding)
        self._routes, self._reserved = {}, 0

    def _cache_length(self) -> int:
        if not (self._kept and self._binding):
            return 0
        routes = self._routes_for(frozenset(), self._binding)
        return routes.longest(self._kept)

    def _reserve(self, tokens: int, needed: int, purpose: str) -> None:
        self._module.require_memory(needed, purpose)
        self._module.reserve(tokens, empties=False)
        self._reserved = tokens

    def _truncate(self, tokens: int) -> None:
        if not (self._kept and self._binding):
            return
        if not (kept := self._module.truncate(self._kept, tokens)):
            pairs, growing = self._binding.pairs, self._binding.growing
            others = [output for output in pairs if pairs[output] not in growing] or list(pairs)
            raise InputError(
                f"the bound outputs {others} cannot be cut back, since they do not just grow. "
                "Reset the model, and give it the tokens again."
            )
        self._kept = kept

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
