"""TVM's modules: a library that makes executors, and an executor with its inputs and outputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bevel.artifact import Artifact, TensorInfo, read_artifact
from bevel.artifact.manifest import fingerprint
from bevel.compat.tvm.nd import Device as Cpu
from bevel.compat.tvm.nd import NDArray
from bevel.devices import Device
from bevel.errors import InputError
from bevel.results import Profile
from bevel.runtime import load
from bevel.support.types import Array

__all__ = ["BenchmarkResult", "Executor", "Library", "ProfileReport", "load_module"]

_FUNCTIONS = (
    "set_input", "run", "get_input", "get_output",
    "get_input_index", "get_num_inputs", "get_num_outputs",
)  # fmt: skip


class BenchmarkResult:
    """In seconds."""

    def __init__(self, results: tuple[float, ...]) -> None:
        self.results = results
        self.mean, self.median, self.std, self.min, self.max = (
            float(figure(results)) for figure in (np.mean, np.median, np.std, np.min, np.max)
        )

    def __repr__(self) -> str:
        names = ("mean", "median", "max", "min", "std")
        return ", ".join(f"{name} {1e3 * getattr(self, name):.4f} ms" for name in names)


class ProfileReport:
    """Bevel's profile, with the methods of TVM's report. The columns are Bevel's."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def table(self, sort: bool = True, aggregate: bool = True, col_sums: bool = True) -> str:
        return self.profile.render("table")

    def csv(self) -> str:
        return self.profile.render("csv")

    def json(self) -> str:
        return self.profile.render("json")

    def __repr__(self) -> str:
        return self.table()


def load_module(path: str | os.PathLike[str], fmt: str = "") -> Library:
    """To run in this process."""
    return Library(read_artifact(path), None)


class Library:
    def __init__(self, artifact: Artifact, device: Device | None) -> None:
        self._artifact, self._device = artifact, device

    def __getitem__(self, name: str) -> Callable[..., Executor]:
        if name == "debug_create":  # Any executor can be profiled.
            return lambda model, cpu: self[model](cpu)
        if name != "default":
            raise InputError(
                f"an artifact holds one model, 'default', and no {name!r}. Where the debug "
                "executor takes a graph, give None."
            )
        return self._executor

    get_function = __getitem__

    def _executor(self, cpu: object) -> Executor:
        if not isinstance(cpu, Cpu) or cpu._session is not self._device:
            source = "remote.cpu() of the session that loaded it" if self._device else "tvm.cpu()"
            raise InputError(f"this module runs on {source}, and not on {cpu!r}.")
        return Executor(self._artifact, self._device)


class Executor:
    """What `library["default"](device)` gives."""

    def __init__(self, artifact: Artifact, device: Device | None) -> None:
        self._model = load(artifact, device=device)
        self._fingerprints = artifact.manifest.fingerprints
        self._inputs: dict[str, Array] = {}
        self._outputs: list[Array] | None = None
        self._cpu = Cpu(device)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in _FUNCTIONS:
            raise InputError(f"an executor has {', '.join(_FUNCTIONS)}, and no {name!r}.")
        function: Callable[..., Any] = getattr(self, name)
        return function

    get_function = __getitem__

    def set_input(self, key: str | int, value: Any) -> None:
        """Weights are compiled in, so they are only compared with those."""
        if isinstance(key, str) and self.get_input_index(key) < 0:
            self._compare_weight(key, np.asarray(value))
        else:
            self._inputs[self._input(key).name] = np.asarray(value).copy()

    def run(self) -> None:
        self._outputs = None  # A run that fails must not leave the last one's.
        self._outputs = list(self._model._run_tensors(self._inputs).values())

    def get_num_inputs(self) -> int:
        return len(self._model.inputs)

    def get_num_outputs(self) -> int:
        return len(self._model.outputs)

    def get_input_index(self, name: str) -> int:
        inputs = enumerate(self._model.inputs)
        return next((at for at, one in inputs if name in (one.name, one.alias)), -1)

    def get_input(self, index: str | int, out: NDArray | None = None) -> NDArray:
        """Scripts read its shape, or copy into it, before they have set it."""
        info = self._input(index)
        if info.name not in self._inputs:
            sizes = [size for size in info.shape if isinstance(size, int)]
            if len(sizes) < len(info.shape):
                raise InputError(f"the input {info.name!r} has no shape yet. Call set_input.")
            self._inputs[info.name] = np.zeros(sizes, info.type)
        return self._as_array(self._inputs[info.name], out)

    def get_output(self, index: str | int, out: NDArray | None = None) -> NDArray:
        position = _position(self._model.outputs, index, "output")
        if self._outputs is None:
            raise InputError("there are no outputs yet. Call run.")
        return self._as_array(self._outputs[position], out)

    def time_evaluator(
        self,
        func_name: str,
        dev: Cpu | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        limit_zero_time_iterations: int = 100,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
        cache_flush_bytes: int = 0,
        f_preproc: str = "",
    ) -> Callable[[], BenchmarkResult]:
        """Inputs that have not been set are made up."""
        if func_name != "run":
            raise InputError(f"only 'run' can be timed, and not {func_name!r}.")
        if cache_flush_bytes or f_preproc:
            raise InputError("Bevel flushes no caches. Leave out cache_flush_bytes and f_preproc.")
        if cooldown_interval_ms and repeats_to_cooldown != 1:
            raise InputError("Bevel rests before every repeat. Leave out repeats_to_cooldown.")

        def evaluate() -> BenchmarkResult:
            timing = self._model.benchmark(
                self._inputs,
                number=number,
                repeat=repeat,
                min_repeat_ms=min_repeat_ms,
                cooldown_ms=cooldown_interval_ms,
            )
            return BenchmarkResult(timing.samples)

        return evaluate

    def _input(self, key: str | int) -> TensorInfo:
        return self._model.inputs[_position(self._model.inputs, key, "input")]

    def _as_array(self, values: Array, out: NDArray | None) -> NDArray:
        return NDArray(values, self._cpu) if out is None else out.copyfrom(values)

    def _compare_weight(self, name: str, given: Array) -> None:
        """TVM renames some weights, so one under another name is known by its values."""
        inputs = [one.name for one in self._model.inputs]
        if name in self._fingerprints:
            if fingerprint(given) != self._fingerprints[name]:
                raise InputError(
                    f"the weight {name!r} is compiled into the artifact, with other values, shape "
                    "or type. To change it, change the model and compile that again."
                )
        elif fingerprint(given) not in self._fingerprints.values():
            raise InputError(
                f"{name!r} is neither an input ({', '.join(inputs)}) nor equal to a weight of the "
                "model. Weights are compiled into the artifact, so leave out those of relay.build."
            )


def _position(tensors: Sequence[TensorInfo], key: str | int, what: str) -> int:
    for position, tensor in enumerate(tensors):
        if key in (position, tensor.name, tensor.alias or tensor.name):
            return position
    known = ", ".join(f"{position} is {one.name}" for position, one in enumerate(tensors))
    raise InputError(f"there is no {what} {key!r}: {known}.")
