"""Fits the cost model's prices to this CPU, and judges them on models that took no part.

Each schedule is timed inside its model, as the tuner does it, so weights are as cold as in use.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace

import numpy as np

import bevel
from bench import models
from bench.page import Rows
from bevel.compiler.backends.common.workloads import Offer, Workload
from bevel.compiler.lowering.backend import Backend
from bevel.compiler.lowering.module import Lowered
from bevel.compiler.pipeline import Pipeline
from bevel.options import CompileOptions
from bevel.targets.prices import Prices
from bevel.tuning.builds import Choices, TrialBuilder
from bevel.tuning.trials import Trials

FITTED = (
    *("resnet18", "mobilenetv2", "mobilenetv2_qdq", "minilm"),
    *("dnsmos_p808", "mp_selfie_segmentation"),
)
HELD_OUT = ("resnet50", "ultraface_RFB_320", "mp_hand_landmark_lite")

_SMALLEST_SHARE = 0.005  # Of a model's time, for a workload to be measured.
_CHEAPEST, _OTHERS = 4, 4  # The schedules that are timed for each: the cheapest, and some by lot.
_DEAREST = 2.5  # Over the cheapest. No prices would make one beyond that the best.
_NOISE = 0.05  # Of a time's logarithm. Errors far beyond it count for less than their squares.
_DOUBT = 0.7  # Of the logarithm of each estimated price.
_STEPS, _NUDGE = 6, 0.02


@dataclass(frozen=True)
class Measured:
    workload: Workload
    backend: Backend
    share: float  # Of its model's time.
    times: dict[str, float]  # By the schedule's name, over the default's.

    def costs(self, prices: Prices) -> np.ndarray:
        nest, context = self.workload.nest, self.workload.context
        context = replace(context, target=context.target.with_core(prices=prices))
        offers = Workload(nest, context, self.backend.generators(nest, context)).shortlist
        return np.array([offers[name].cost() for name in self.times])

    def errors(self, prices: Prices) -> np.ndarray:
        """Of logarithms, less their mean: only the order of a workload's schedules matters."""
        times = np.array(list(self.times.values()))
        errors = np.log(self.costs(prices) / times)
        # A mistake about a slow schedule does little harm.
        weights = (times.min() / times) ** 2
        return (errors - np.average(errors, weights=weights)) * weights

    def time_with(self, prices: Prices) -> float:
        return list(self.times.values())[int(self.costs(prices).argmin())]


class _ShortlistBuilder(TrialBuilder):
    def _lower(self, choices: Choices) -> Lowered:
        def choose(workload: Workload) -> Offer:
            name = choices.get(workload.key, workload.default).name
            return workload.shortlist.get(name, workload.default)

        return self.backend.lower(self._graph, self._context, choose)


def measure(name: str, rounds: int) -> list[Measured]:
    pipeline = Pipeline(CompileOptions.of("host", threads=1))
    builder = _ShortlistBuilder(pipeline, pipeline.optimize(models.path_of(name)))
    times: dict[str, dict[str, float]] = defaultdict(dict)
    with bevel.connect("local") as device, closing(Trials(builder, device, 1)) as trials:
        large = (key for key in builder.workloads if trials.shares[key] >= _SMALLEST_SHARE)
        samples = {key: _sample(builder.workloads[key]) for key in large}
        for place in range(max(map(len, samples.values()))):
            choices = {key: one[place] for key, one in samples.items() if place < len(one)}
            relatives, _ = trials.race(builder.build(choices), choices, rounds, builder.default)
            for key, relative in relatives.items():
                times[key][choices[key].name] = relative
    workloads = {key: builder.workloads[key] for key in times}
    return [
        Measured(one, pipeline.backend, trials.shares[key], {one.default.name: 1.0} | times[key])
        for key, one in workloads.items()
    ]


def _sample(workload: Workload) -> list[Offer]:
    limit = _DEAREST * workload.default.cost()
    rivals = (one for name, one in workload.shortlist.items() if name != workload.default.name)
    ranked = sorted((one for one in rivals if one.cost() < limit), key=Offer.cost)
    rest = ranked[_CHEAPEST:]
    return ranked[:_CHEAPEST] + random.Random(0).sample(rest, min(_OTHERS, len(rest)))


def fit(measured: Sequence[Measured]) -> Prices:
    """Gauss-Newton on the logarithms of the prices, with the estimates as a prior."""
    names, estimates = zip(*asdict(Prices()).items(), strict=True)

    def prices_at(logs: np.ndarray) -> Prices:
        return Prices(**dict(zip(names, map(float, estimates * np.exp(logs)), strict=True)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        prices = prices_at(logs)
        robust = (np.arcsinh(one.errors(prices) / _NOISE) for one in measured)
        weights = (math.sqrt(one.share / mean_share) for one in measured)
        return np.concatenate([*map(np.multiply, robust, weights), logs / _DOUBT])

    mean_share, logs = np.mean([one.share for one in measured]), np.zeros(len(names))
    for _ in range(_STEPS):
        now = residuals(logs)
        slopes = [(residuals(logs + _NUDGE * unit) - now) / _NUDGE for unit in np.eye(len(names))]
        step = np.linalg.lstsq(np.transpose(slopes), -now)[0]
        tries = (logs + step * share for share in (1, 0.5, 0.25, 0))
        logs = min(tries, key=lambda one: np.square(residuals(one)).sum())
    return Prices(**{name: float(f"{one:.3g}") for name, one in asdict(prices_at(logs)).items()})


def of_this_cpu(rounds: int) -> Rows:
    """Each figure is a model's time over its time with the best timed schedule of each layer."""
    yield "model", "in the fit", "schedules timed", "estimated prices", "present", "fitted now"
    measured = {name: measure(name, rounds) for name in (*FITTED, *HELD_OUT)}
    fitted = fit([one for name in FITTED for one in measured[name]])
    for name, layers in measured.items():
        present = layers[0].workload.context.target.core.prices
        regrets = (f"{_regret(layers, one):.3f}" for one in (Prices(), present, fitted))
        yield name, "yes" if name in FITTED else "no", sum(len(x.times) for x in layers), *regrets
    print(f"\nFor bevel/targets/prices.py:\n{fitted}")


def _regret(layers: Sequence[Measured], prices: Prices) -> float:
    def whole(times: Iterator[float]) -> float:
        return 1 + sum(one.share * (time - 1) for one, time in zip(layers, times, strict=True))

    best = whole(min(one.times.values()) for one in layers)
    return whole(one.time_with(prices) for one in layers) / best
