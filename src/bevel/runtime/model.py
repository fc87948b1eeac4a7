"""A model that is ready to run."""

from __future__ import annotations

import numbers
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from bevel.artifact import Artifact, TensorInfo, read_artifact
from bevel.artifact.memory import allocate
from bevel.errors import ArtifactError, InputError
from bevel.ir.types import Array
from bevel.progress import Progress, silent
from bevel.runtime import arrays, interface
from bevel.runtime.measurements import Profile, ProfileRow, Timing
from bevel.runtime.session import Session
from bevel.targets import host

_ENTROPY_BYTES = 8


def load(artifact: Artifact | str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Loads an artifact, or its file, into this process. `threads` defaults to the usable cores."""
    count = host.thread_count(threads)
    if isinstance(artifact, str | os.PathLike):
        artifact = read_artifact(artifact)
    if not isinstance(artifact, Artifact):
        raise ArtifactError(
            f"load takes an Artifact or the path of one, not {type(artifact)}. "
            "Make one from a model with bevel.compile."
        )
    return Model(Session(artifact, count))


class Model:
    """What `bevel.load` returns. Several threads may run it at once, unless it has state."""

    def __init__(self, session: Session) -> None:
        if not isinstance(session, Session):
            raise InputError("a Model comes from bevel.load.")
        self._manifest, self._threads = session.manifest, session.threads
        self._session = session
        self._state = self._new_state()
        self._turn = threading.Lock()
        _all_models.add(self)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._manifest.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._manifest.outputs

    @property
    def threads(self) -> int:
        return self._threads

    def run(self, inputs: Any = None, *, out: Any = None) -> dict[str, Array]:
        """Runs the model on a dict of arrays by name, or on a bare array if it has one input.

        `out` names, in the same way, arrays to write outputs into in place of new ones.
        """
        if self._state is None:
            return self._session.run(inputs, out, None)
        with self._turn:
            return self._session.run(inputs, out, self._state)

    def benchmark(self, inputs: Any = None, *, repeat: int = 20) -> Timing:
        """Times `repeat` runs after a warm-up. Inputs that are not given are made up."""
        return self._benchmark(inputs, repeat, silent)

    def profile(self, inputs: Any = None, *, repeat: int = 10) -> Profile:
        """Times each kernel: the median of `repeat` runs after a warm-up."""
        return self._profile(inputs, repeat, silent)

    def close(self) -> None:
        """Frees the threads, the code and the memory."""
        self._session.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        sides = (", ".join(map(arrays.describe, side)) for side in (self.inputs, self.outputs))
        return f"<bevel.Model: {' -> '.join(sides)}>"

    def __reduce__(self) -> NoReturn:
        raise InputError("a Model cannot be pickled. Save its artifact, and load that there.")

    def _new_state(self) -> Array | None:
        if not self._manifest.state_bytes:
            return None
        state = allocate(self._manifest.state_bytes, "the model's state")
        _reseed(state)
        return state

    def _benchmark(self, inputs: Any, repeat: int, progress: Progress) -> Timing:
        feed = self._feed(inputs)
        return _timing(
            [seconds for seconds, _ in self._measure(feed, repeat, progress, False)], feed
        )

    def _profile(self, inputs: Any, repeat: int, progress: Progress) -> Profile:
        feed, manifest = self._feed(inputs), self._manifest
        samples, tallies = zip(*self._measure(feed, repeat, progress, True), strict=True)
        rows = []
        for call, (seconds, operations, size) in zip(
            manifest.kernels, np.median(tallies, 0), strict=True
        ):
            nodes = [manifest.nodes[position] for position in call.nodes]
            names, operators = tuple(n.name for n in nodes), tuple(n.operator for n in nodes)
            figures = float(seconds), int(operations), int(size)
            rows.append(ProfileRow(call.function, names, operators, call.shape, *figures))
        cores = min(self._threads, host.usable_cores())
        peak = interface.runtime().functions.bevel_measure_peak() * cores
        return Profile(tuple(rows), _timing(list(samples), feed), peak)

    def _feed(self, inputs: Any) -> dict[str, Array]:
        """Converted once, so that conversion is not timed."""
        given = arrays.made_up_inputs(self._manifest, inputs)
        dense, _ = arrays.prepare_inputs(self._manifest, given)
        return {info.name: array for info, array in zip(self.inputs, dense, strict=True)}

    def _measure(
        self, feed: dict[str, Array], repeat: int, progress: Progress, by_kernel: bool
    ) -> Iterator[tuple[float, Array]]:
        """With a state of its own, so that measuring does not change what `run` gives next."""
        if not isinstance(repeat, numbers.Integral) or repeat < 1:
            raise InputError(f"repeat must be a whole number from 1 up, not {repeat!r}.")
        session, state = self._session, self._new_state()
        progress("timing", 0, repeat)
        session.run(feed, None, state)
        for done in range(1, repeat + 1):
            tallies = np.zeros((len(self._manifest.kernels) if by_kernel else 0, 3))
            start = time.perf_counter()
            session.run(feed, None, state, tallies if by_kernel else None)
            yield time.perf_counter() - start, tallies
            progress("timing", done, repeat)


def _timing(samples: list[float], feed: dict[str, Array]) -> Timing:
    return Timing(tuple(samples), {name: array.shape for name, array in feed.items()})


def _reseed(state: Array) -> None:
    state[:_ENTROPY_BYTES] = list(os.urandom(_ENTROPY_BYTES))


def _after_fork() -> None:
    """A thread that held a lock is gone now, and no two processes should draw the same numbers."""
    for model in _all_models:
        model._turn = threading.Lock()
        if model._state is not None:
            _reseed(model._state)


_all_models: weakref.WeakSet[Model] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
