"""What the tuner finds on ResNet-50, with each build raced against the default."""

import functools
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import onnx

import bevel
from bench import engines, models
from bench.race import race
from bench.ratios import Ratio, steady
from bevel.compiler.backends.common.workloads import Offer

_WRONGNESS = 1.0  # The deviation of the logarithm of the factor that each cost is off by.


def _wrong_cost(offer: Offer) -> float:
    factor = random.Random(offer.name).lognormvariate(0, _WRONGNESS)
    return factor * offer.generator.cost(offer.schedule)


def _misled(path: Path, threads: int, **options: object) -> engines.Runner:
    with mock.patch.object(Offer, "cost", _wrong_cost):
        return engines.bevel(onnx.load(path), threads, **options)  # A path would be cached.


def of_resnet50(budgets: list[str], threads: int, rounds: int) -> Iterator[tuple[object, ...]]:
    """A budget that ends in ! starts from a cost model that is deliberately wrong."""
    yield "budget", "candidates", "kernels improved", "time over the default"
    path, builds, results = models.path_of("resnet50"), {"default": engines.bevel}, {}
    with tempfile.TemporaryDirectory() as folder:
        for budget in budgets:
            records, is_misled = Path(folder, budget), budget.endswith("!")
            with ExitStack() as patches:
                if is_misled:
                    patches.enter_context(mock.patch.object(Offer, "cost", _wrong_cost))
                    builds["none, with wrong costs"] = _misled
                result = bevel.tune(path, records, budget=budget.rstrip("!"), threads=threads)
            label = budget.replace("!", ", with wrong costs")
            builds[label] = functools.partial(
                _misled if is_misled else engines.bevel, records=records
            )
            results[label] = result.measured, f"{result.improved} of {result.workloads}"
        feed = models.inputs_for(onnx.load(path))

        def measure() -> list[Ratio]:
            default, *others = race(list(builds.values()), path, feed, threads, rounds)
            return [Ratio(other.turns, default.turns, digits=3) for other in others]

        ratios = steady(measure)
    for label, ratio in zip(list(builds)[1:], ratios, strict=True):
        yield label, *results.get(label, ("", "")), ratio
