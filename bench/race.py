"""Times engines side by side, so that whatever slows the machine slows them all.

Each runs in a process of its own on the same cores, and is stopped while the others take their
turns. So its threads may spin as they like, and still take nothing from the others.
"""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil

from bench.engines import Engine, Feed
from bench.ratios import Ratio, steady
from bevel.checking import relative_error

_WARM_UP_SECONDS = 0.04
_TURN_SECONDS = 0.12
_CAN_PIN = not psutil.MACOS


@dataclass
class Result:
    outputs: list[np.ndarray]
    turns: list[float] = field(default_factory=list)  # The median seconds in each.

    @property
    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.turns)


def error_of(result: Result, reference: Result, tolerance: float = 1e-4) -> str:
    """A time means nothing for a wrong result, so that ends the run."""
    pairs = zip(result.outputs, reference.outputs, strict=True)
    error = np.max([relative_error(ours, theirs) for ours, theirs in pairs])
    if not error <= tolerance:
        raise SystemExit(f"Bevel's outputs differ by {error:.1e} of the largest.")
    return f"{error:.0e}"


def cores() -> list[int]:
    return sorted(psutil.Process().cpu_affinity() if _CAN_PIN else range(os.cpu_count() or 1))


class Lane:
    """An object in a process of its own, which runs only while one of its methods is called."""

    def __init__(self, make: Callable[[], object], threads: int) -> None:
        spawner = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawner.Pipe()
        self._child = spawner.Process(target=_serve, args=(make, threads, theirs))
        self._child.start()
        theirs.close()
        self._process = psutil.Process(self._child.pid)
        self._answer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        self._child.join()

    def call(self, method: str, *arguments: object) -> Any:
        self._process.resume()
        self._pipe.send((method, arguments))
        return self._answer()

    def _answer(self) -> Any:
        answer = self._pipe.recv()
        self._process.suspend()
        return answer


def _serve(make: Callable[[], object], threads: int, pipe: Connection) -> None:
    if _CAN_PIN:
        psutil.Process().cpu_affinity(cores()[:threads])
    served = make()
    pipe.send(None)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(served, method)(*arguments))


def race(
    engines: Sequence[Engine], path: Path, feed: Feed, threads: int, rounds: int
) -> list[Result]:
    with ExitStack() as cleanup:
        makers = (partial(_Competitor, engine, path, feed, threads) for engine in engines)
        lanes = [cleanup.enter_context(Lane(make, threads)) for make in makers]
        results = [Result(lane.call("outputs")) for lane in lanes]
        order = list(zip(lanes, results, strict=True))
        for _ in range(rounds):
            order.reverse()  # No engine always follows the same other.
            for lane, result in order:
                result.turns.append(lane.call("turn"))
    return results


def compare(
    engines: Sequence[Engine],
    path: Path,
    feed: Feed,
    threads: int,
    rounds: int,
    heats: int = 1,
    digits: int = 2,
) -> tuple[Ratio, *tuple[Result, ...]]:
    """The first engine's time over the fastest other's, and then each engine's result.

    Heats are races in new processes, pooled. A model that is bound by memory runs faster or slower
    with where its process's pages fell, and more rounds in one process do not average that out.
    """

    def measure() -> tuple[Ratio, *tuple[Result, ...]]:
        results, *others = (race(engines, path, feed, threads, rounds) for _ in range(heats))
        for at, result in enumerate(results):
            result.turns += [turn for other in others for turn in other[at].turns]
        return Ratio(*(result.turns for result in results), digits=digits), *results

    return steady(measure)


class _Competitor:
    def __init__(self, engine: Engine, path: Path, feed: Feed, threads: int) -> None:
        self._run, self._feed = engine(path, threads), feed

    def outputs(self) -> list[np.ndarray]:
        return [np.array(output) for output in self._run(self._feed)]

    def turn(self) -> float:
        self._time(_WARM_UP_SECONDS)
        return self._time(_TURN_SECONDS)

    def _time(self, seconds: float) -> float:
        marks = [time.perf_counter()]
        while marks[-1] - marks[0] < seconds:
            self._run(self._feed)
            marks.append(time.perf_counter())
        return statistics.median(np.diff(marks))
