"""Runs models on the samples: for statistics, and for errors against the float model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bevel.compiler.pipeline import compile_model
from bevel.datafiles.samples import Samples
from bevel.errors import InputError
from bevel.options import CompileOptions
from bevel.quantization.layers import FloatLayer
from bevel.quantization.ranges import Statistics
from bevel.runtime import Model
from bevel.runtime.model import load_model
from bevel.support.progress import Progress
from bevel.support.types import Array


def loaded(model: object, options: CompileOptions) -> Model:
    return load_model(compile_model(model, options), options.threads, None)


def empty_statistics(layers: Sequence[FloatLayer]) -> dict[str, Statistics]:
    axes: dict[str, set[int]] = defaultdict(set)
    for layer in layers:
        axes[layer.inputs[0]].update([layer.weights.input_axis] if layer.weights else [])
    return {name: Statistics(axes[name]) for one in layers for name in one.tensors}


def gather_statistics(
    exposed: Model,
    layers: Sequence[FloatLayer],
    samples: Samples,
    numbers: Sequence[int],
    progress: Progress,
) -> dict[str, Statistics]:
    statistics = empty_statistics(layers)
    for done, number in enumerate(numbers):
        progress("calibrating", done, len(numbers))
        feed = samples[number]
        tensors = feed | exposed._run_tensors(feed)
        for name, one in statistics.items():
            if not one.add(tensors[name]):
                raise InputError(
                    f"{samples.labels[number]}: the float model gives NaN or infinity in {name!r}. "
                    "Leave that sample out, or keep the layers around that tensor in float."
                )
    return statistics


class Errors:
    """For each tensor, the root mean square of the differences over that of the right values."""

    def __init__(self) -> None:
        self._sums: dict[str, Array] = defaultdict(lambda: np.zeros(2))

    def add(self, actual: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
        for name in actual.keys() & expected.keys():
            ours, right = actual[name], expected[name]
            if ours.shape != right.shape:
                self._sums[name] += 1e30
            elif right.dtype.kind == "f":
                kept = np.isfinite(right)
                self._sums[name] += [_squares(ours[kept] - right[kept]), _squares(right[kept])]
            else:  # Such as a class: the share that differ.
                self._sums[name] += [np.count_nonzero(ours != right), right.size]

    def of(self, name: str) -> float:
        wrong, whole = self._sums[name]
        error = math.sqrt(wrong / whole) if whole else float(wrong > 0)
        return error if math.isfinite(error) else 1e6

    def worst(self, names: Iterable[str]) -> float:
        return max(map(self.of, names))


def _squares(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())
