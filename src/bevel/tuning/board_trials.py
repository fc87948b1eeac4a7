"""Trials on a microcontroller, where memory is short and each change of model wears the flash."""

from __future__ import annotations

import bisect
from collections.abc import Mapping

from bevel.checking import relative_error
from bevel.devices import Device
from bevel.devices.module import Sample, Schedule
from bevel.errors import OutOfMemoryError
from bevel.results import DEFAULT_TOLERANCE
from bevel.runtime import Model
from bevel.support.progress import silent
from bevel.support.types import Array
from bevel.tuning.builds import Choices, TrialBuild, TrialBuilder
from bevel.tuning.trials import Rejected, Trials

_MOST_ROUNDS = 3  # Nothing else runs there, so counts hardly vary.


class BoardTrials(Trials):
    """A kernel that hangs needs no timeout here: the board falls silent, having named it."""

    def __init__(self, builder: TrialBuilder, device: Device, threads: int) -> None:
        builder.backend.require_fit(builder.default.timed.manifest)
        super().__init__(builder, device, threads)

    def check(self, build: TrialBuild, choices: Choices) -> None:
        """Where the board cannot hold each layer's result, only the model's outputs are seen."""
        if rejection := self._flaw(build, choices):
            raise Rejected(self._culprit(choices), rejection.outcome)

    def _flaw(self, build: TrialBuild, choices: Choices) -> Rejected | None:
        """One that no single candidate can be blamed for yet."""
        try:
            self._builder.backend.require_fit(build.timed.manifest)
            with self._blaming(build, choices):
                results = self._results(build)
        except OutOfMemoryError:
            return Rejected("", None)
        if results.keys() & self._expected.keys() >= set(self._builder.results.values()):
            self._compare(results, choices)
        names = (output.name for output in build.timed.manifest.outputs)
        errors = (relative_error(results[name], self._expected[name]) for name in names)
        return Rejected("", "wrong") if max(errors, default=0) > DEFAULT_TOLERANCE else None

    def _culprit(self, choices: Choices) -> str:
        """The first that spoils a build, as they are added from the most important down."""
        keys = sorted(choices, key=lambda key: -self.shares[key])

        def is_flawed(last: int) -> bool:
            some = {key: choices[key] for key in keys[: last + 1]}
            return self._flaw(self._builder.build(some), some) is not None

        return keys[bisect.bisect_left(range(len(keys) - 1), True, key=is_flawed)]

    def _results(self, build: TrialBuild) -> Mapping[str, Array]:
        try:
            model = self._load(build.checked)
        except OutOfMemoryError:
            model = self._load(build.timed)
        with model:
            return self._run(model)

    def _pairs(self, model: Model, rounds: int) -> list[tuple[Sample, Sample]]:
        """The rival is not flashed again."""
        repeat = 1 if self._device.info.is_emulated else min(rounds, _MOST_ROUNDS)
        return [(sample, self._rival_sample) for sample in self._samples(model, repeat)]

    def _sample(self, model: Model) -> Sample:
        return self._samples(model, 1)[0]

    def _samples(self, model: Model, repeat: int) -> list[Sample]:
        with model._measuring(self._feed, Schedule(repeat=repeat), silent) as measurement:
            return measurement.samples_by_kernel()
