"""TVM's wrapper around an executor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bevel.compat.tvm import nd
from bevel.compat.tvm.runtime import BenchmarkResult, Executor, ProfileReport
from bevel.errors import InputError

__all__ = ["GraphModule"]


class GraphModule:
    def __init__(self, module: Executor) -> None:
        if not isinstance(module, Executor):
            raise InputError('GraphModule takes what library["default"](device) gives.')
        self.module, self.time_evaluator = module, module.time_evaluator
        self.get_input, self.get_num_inputs = module.get_input, module.get_num_inputs
        self.get_output, self.get_num_outputs = module.get_output, module.get_num_outputs
        self.get_input_index, self._model = module.get_input_index, module._model

    def __getitem__(self, key: str) -> Callable[..., Any]:
        return self.module[key]

    def set_input(self, key: str | int | None = None, value: Any = None, **params: Any) -> None:
        for name, given in (*([] if key is None else [(key, value)]), *params.items()):
            self.module.set_input(name, given)

    def run(self, **input_dict: Any) -> None:
        self.set_input(**input_dict)
        self.module.run()

    def get_input_info(self) -> tuple[dict[str, tuple[int | str, ...]], dict[str, str]]:
        inputs = self._model.inputs
        return {one.name: one.shape for one in inputs}, {one.name: one.type for one in inputs}

    def benchmark(
        self,
        device: nd.Device | None = None,
        func_name: str = "run",
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: float | None = None,
        limit_zero_time_iterations: int = 100,
        end_to_end: bool = False,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
        **inputs: Any,
    ) -> BenchmarkResult:
        if end_to_end:
            raise InputError("Bevel times on the device. For the link too, time run() yourself.")
        self.set_input(**inputs)
        return self.time_evaluator(
            func_name,
            device,
            number,
            repeat,
            min_repeat_ms or 0,
            cooldown_interval_ms=cooldown_interval_ms,
            repeats_to_cooldown=repeats_to_cooldown,
        )()

    def profile(
        self, collectors: Sequence[object] | None = None, **input_dict: Any
    ) -> ProfileReport:
        if collectors:
            raise InputError("for hardware counters, use bevel.load and profile(counters=True).")
        self.set_input(**input_dict)
        return ProfileReport(self._model.profile(self.module._inputs))
