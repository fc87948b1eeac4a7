"""Times engines side by side, so that whatever slows the machine slows them all.

Each runs in a process of its own on the same cores, and is stopped while the others take their
turns. So its threads may spin as they like, and still take nothing from the others.
"""

import multiprocessing
import os
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil

from bench.engines import Engine, Feed, Runner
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


def race(
    engines: Sequence[Engine], path: Path, feed: Feed, threads: int, rounds: int
) -> list[Result]:
    spawner, lanes, results = multiprocessing.get_context("spawn"), [], []
    with ExitStack() as cleanup:
        for engine in engines:
            ours, theirs = spawner.Pipe()
            process = spawner.Process(target=_compete, args=(engine, path, feed, threads, theirs))
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            theirs.close()
            results.append(Result(ours.recv()))
            runner = psutil.Process(process.pid)
            runner.suspend()
            lanes.append((runner, ours, results[-1]))
        for _ in range(rounds):
            lanes.reverse()  # No engine always follows the same other.
            for runner, pipe, result in lanes:
                runner.resume()
                pipe.send(None)
                result.turns.append(statistics.median(pipe.recv()))
                runner.suspend()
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


def _compete(engine: Engine, path: Path, feed: Feed, threads: int, pipe: Connection) -> None:
    if _CAN_PIN:
        psutil.Process().cpu_affinity(cores()[:threads])
    run = engine(path, threads)
    pipe.send([np.array(output) for output in run(feed)])
    while True:
        pipe.recv()
        _time(run, feed, _WARM_UP_SECONDS)
        pipe.send(_time(run, feed, _TURN_SECONDS))


def _time(run: Runner, feed: Feed, seconds: float) -> list[float]:
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        run(feed)
        marks.append(time.perf_counter())
    return np.diff(marks).tolist()
