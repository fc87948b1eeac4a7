"""A model on a microcontroller. The host asks for each run, and the board counts it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bevel import targets
from bevel.artifact import Artifact
from bevel.artifact.plans import RunPlan
from bevel.devices.boards.device import BoardDevice
from bevel.devices.boards.module import BoardModule, Runner
from bevel.devices.module import AgentJob, Sample, Schedule
from bevel.errors import InputError
from bevel.results import Profile, Timing
from bevel.runtime.binding import Binding
from bevel.runtime.measuring import Measurement, profile_rows
from bevel.runtime.remote import RemoteSession
from bevel.runtime.session import closed
from bevel.support import limits
from bevel.support.progress import Progress
from bevel.support.types import Array


class BoardSession(RemoteSession):
    def __init__(
        self,
        artifact: Artifact,
        threads: int,
        device: BoardDevice,
        owns_device: bool,
        progress: Progress,
    ) -> None:
        if threads != 1:
            raise InputError(
                f"a microcontroller runs one thread, not {threads}. Leave threads out."
            )
        super().__init__(artifact.manifest, threads, device)
        self._owns_device = owns_device
        self._bound: dict[str, Array] = {}  # This side keeps them, by their inputs' names.
        self._open: BoardModule | None = BoardModule(device, artifact, progress)

    def _run(self, inputs: Any, out: Any) -> dict[str, Array]:
        given, dimensions = self._prepared(inputs)
        plan = self.plan(dimensions)
        outputs = [one for one in self._outputs(plan, out, given) if one is not None]
        self._module.run(AgentJob(plan, given, self._state), outputs)
        return {info.name: one for info, one in zip(self.manifest.outputs, outputs, strict=True)}

    def _run_bound(self, given: Mapping[str, Any], out: Any, binding: Binding) -> dict[str, Array]:
        results = self._run({**(self._bound or self._beginnings(binding, given)), **given}, out)
        self._bound = {name: results.pop(output) for output, name in binding.pairs.items()}
        return results

    def _forget_bound(self) -> None:
        self._bound = {}

    def _measurement(self, job: AgentJob, schedule: Schedule, progress: Progress) -> Measurement:
        return BoardMeasurement(self._module, job, schedule, progress)

    def close(self) -> None:
        module, self._open = self._open, None
        if module and self._owns_device:
            module.device.close()

    def _make_plan(self, dimensions: tuple[int, ...]) -> RunPlan:
        sizes = [int(size) for info in self.manifest.outputs for size in info.shape]
        return RunPlan.of(self.manifest, dimensions, self.manifest.typical_arena_bytes, 0, sizes)

    @property
    def _module(self) -> BoardModule:
        module = self._open
        if module is None:
            raise closed()
        return module


class BoardMeasurement(Measurement):
    """Seconds are counts at the board's clock rate. Under an emulator, that rate is nominal."""

    def __init__(
        self, module: BoardModule, job: AgentJob, schedule: Schedule, progress: Progress
    ) -> None:
        super().__init__(module.manifest, job, schedule, progress)
        self._module, self._hertz = module, module.device._board.clock_hz

    def benchmark(self) -> Timing:
        with self._keeping_samples():
            return self._timing(self._take_samples(by_kernel=False))

    def samples_by_kernel(self) -> list[Sample]:
        return self._take_samples(by_kernel=True)

    def profile(self, counters: Sequence[str]) -> Profile:
        with self._keeping_samples():
            samples = self.samples_by_kernel()
        device = self._module.device
        tallies = np.median([sample.tallies for sample in samples], 0)
        rows = profile_rows(self._manifest, tallies, {device._unit: tallies[:, 0] * self._hertz})
        others = ", ".join(name for name in counters if name != device._unit)
        notes = (f"No {others}: this board counts only {device._unit}.",) * bool(others)
        operations, read = _peaks_in_a_cycle(targets.resolve(device.target))
        peaks = self._hertz * operations, self._hertz * read, self._hertz * read
        return Profile(tuple(rows), self._timing(samples), *peaks, notes=notes)

    def _take_samples(self, by_kernel: bool) -> list[Sample]:
        samples, schedule = list[Sample](), self._schedule
        with self._module.using(self._activity, self._progress) as runner:
            number = self._warm_up(runner)
            while len(samples) < schedule.repeat:
                runner.rest(schedule.cooldown)
                runs = [self._run(runner, by_kernel) for _ in range(number)]
                seconds = float(np.mean([run.seconds for run in runs]))
                tallies = np.mean([run.tallies for run in runs], 0)
                self._keep(samples, Sample(number, seconds, tallies))
        return samples

    def _warm_up(self, runner: Runner) -> int:
        """Watched, so that a failure names its layer. Returns the number of runs for a sample."""
        self._progress("warming up", 0, self._schedule.repeat)
        runner.put_state(self._job)
        runner.restore_inputs(self._job)
        count = runner.start(first_tallied=0)
        enough = math.ceil(self._schedule.least_time * self._hertz / max(count.whole, 1))
        return max(self._schedule.number, min(enough, limits.RUNS))

    def _run(self, runner: Runner, by_kernel: bool) -> Sample:
        """The whole is counted in a run of its own, with nothing between its kernels."""
        runner.restore_inputs(self._job)
        seconds = runner.start().whole / self._hertz
        if not by_kernel:
            return Sample(1, seconds, np.empty((0, 3)))
        assert self._manifest.static
        columns = (
            runner.count_kernels(self._job) / self._hertz,
            [call.typical_operations for call in self._manifest.kernels],
            [call.traffic_bytes for call in self._manifest.static.calls],
        )
        return Sample(1, seconds, np.column_stack(columns))

    def _timing(self, samples: Sequence[Sample]) -> Timing:
        device = self._module.device
        count = round(float(np.median([sample.seconds for sample in samples])) * self._hertz)
        facts = {device._unit: count, "clock_hz": self._hertz}
        return self._timing_on(device, 1, samples, self._module.ram_bytes, **facts)


def _peaks_in_a_cycle(target: targets.Target) -> tuple[float, float]:
    """Operations, and bytes read: the core's widest multiply-add, or its widest load."""
    return max(
        2 * one.lanes * one.depth for one in target.isa.instructions
    ), target.isa.vector_bytes
