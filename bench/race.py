"""Times engines side by side, so that whatever slows the machine slows them all.

Each runs in a process of its own on the same cores, and is stopped while the others take their
turns. So its threads may spin as they like, and still take nothing from the others.
"""

import multiprocessing
import operator
import os
import signal
import statistics
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from bench.engines import Engine, Feed, Runner

_WARM_UP_SECONDS = 0.04
_TURN_SECONDS = 0.12


@dataclass
class Result:
    outputs: list[np.ndarray]
    turns: list[float] = field(default_factory=list)  # The median seconds in each.

    @property
    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.turns)

    def over(self, other: "Result") -> float:
        """Round by round, since a shared machine changes its speed from one second to the next."""
        return statistics.median(map(operator.truediv, self.turns, other.turns))


def race(
    engines: Mapping[str, Engine], path: Path, feed: Feed, threads: int, rounds: int
) -> dict[str, Result]:
    spawner, lanes, results = multiprocessing.get_context("spawn"), [], {}
    with ExitStack() as cleanup:
        for name, engine in engines.items():
            ours, theirs = spawner.Pipe()
            process = spawner.Process(target=_compete, args=(engine, path, feed, threads, theirs))
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            theirs.close()
            results[name] = Result(ours.recv())
            os.kill(process.pid, signal.SIGSTOP)
            lanes.append((process.pid, ours, results[name]))
        for _ in range(rounds):
            lanes.reverse()  # No engine always follows the same other.
            for process_id, pipe, result in lanes:
                os.kill(process_id, signal.SIGCONT)
                pipe.send(None)
                result.turns.append(statistics.median(pipe.recv()))
                os.kill(process_id, signal.SIGSTOP)
    return results


def in_heats(
    engines: Mapping[str, Engine], path: Path, feed: Feed, threads: int, rounds: int, heats: int
) -> dict[str, Result]:
    """Several races in new processes, pooled.

    A model that is bound by memory runs faster or slower with where its process's pages fell, and
    more rounds in one process do not average that out.
    """
    first, *others = (race(engines, path, feed, threads, rounds) for _ in range(heats))
    for name, result in first.items():
        result.turns += [turn for other in others for turn in other[name].turns]
    return first


def _compete(engine: Engine, path: Path, feed: Feed, threads: int, pipe: Connection) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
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
