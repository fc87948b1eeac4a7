"""Outputs that stay in an agent, and their way into the next job.

A decoder keeps dozens for each token, so their sizes are handled as arrays, and not one by one.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bevel.artifact import Manifest
from bevel.artifact.decoder import growing_axes
from bevel.devices.device import Agent
from bevel.devices.protocol import pack
from bevel.support.types import Array


class Kept(NamedTuple):
    agent: Agent
    sizes: Array  # The dimensions of all outputs in turn.


class Routes:
    """Which outputs a job keeps, and which of its inputs are `fed` by those of the last."""

    def __init__(self, manifest: Manifest, pairs: Mapping[str, str], fed: Container[str]) -> None:
        """`pairs` are from outputs to inputs."""
        inputs, outputs = manifest.inputs, manifest.outputs
        starts = [0, *itertools.accumulate(len(one.shape) for one in outputs)]
        self._spans = list(itertools.starmap(range, itertools.pairwise(starts)))
        kept = {pairs[one.name]: at for at, one in enumerate(outputs) if one.name in pairs}
        self.sources = {one.name: kept[one.name] for one in inputs if one.name in fed}
        self.sent = [one for one in inputs if one.name not in fed]
        self.returned = [at for at, one in enumerate(outputs) if one.name not in pairs]
        caches = {one.output for one in manifest.caches} & pairs.keys()
        # The outputs that each run needs memory for: all but those that grow in place.
        self.written = [at for at, one in enumerate(outputs) if one.name not in caches]
        sources = np.array([self.sources.get(one.name, -1) for one in inputs], np.int64)
        self.table = pack(*sources, *(one.name in pairs for one in outputs))
        self._is_fed = sources >= 0
        growing = growing_axes(manifest).items()
        self._lengths = np.array(
            [starts[kept[name]] + at for name, at in growing if name in kept], int
        )

        # A row for each fed input and a column for each axis. Padding leads to a size of 1.
        infos = [one for one in inputs if one.name in fed]
        shape = len(infos), max((len(one.shape) for one in infos), default=0)
        self._axes, self._dimensions = np.full(shape, -1), np.full(shape, -1)
        self._fixed = np.ones(shape, np.int64)
        for row, info in enumerate(infos):
            for axis, size in enumerate(info.shape):
                self._axes[row, axis] = self._spans[kept[info.name]][axis]
                if isinstance(size, str):
                    self._dimensions[row, axis] = manifest.open_axes[info.name, axis]
                else:
                    self._fixed[row, axis] = size
        self._is_open, self._count = self._dimensions >= 0, len(manifest.dimensions)
        self._item_bytes = np.array([np.dtype(one.type).itemsize for one in infos], np.int64)

    def shape_of(self, output: int, kept: Kept) -> tuple[int, ...]:
        span = self._spans[output]
        return tuple(kept.sizes[span.start : span.stop].tolist())

    def longest(self, kept: Kept) -> int:
        """The length of the caches that grow."""
        return int(kept.sizes[self._lengths].max(initial=0))

    def tables(
        self, kept: Kept | None, settled: Mapping[int, int], sent: Sequence[Array]
    ) -> tuple[Array, Array] | None:
        """The job's dimensions and each input's bytes, or None if the sizes disagree.

        The inputs that are `sent` have `settled` some dimensions.
        """
        shapes = np.append(kept.sizes if kept else 0, 1)[self._axes]
        dimensions = np.zeros(self._count + 1, np.int64)  # Fixed axes go to the last.
        dimensions[self._dimensions] = shapes
        for position, size in settled.items():
            dimensions[position] = size
        if (np.where(self._is_open, dimensions[self._dimensions], self._fixed) != shapes).any():
            return None
        sizes = np.empty(len(self._is_fed), np.int64)
        sizes[self._is_fed] = shapes.prod(1) * self._item_bytes
        sizes[~self._is_fed] = [one.nbytes for one in sent]
        return dimensions[:-1], sizes
