"""What a tensor has held over all samples, and the grid of integers to cover it with."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bevel.support.types import Array

METHODS = ("least-error", "percentile", "min-max")
_BINS = 8192
_CANDIDATES = 2.0 ** -np.linspace(0, 6, 97)  # Shares of the extreme to clip at.


class Grid(NamedTuple):
    """Signed integers. Those of 16 bits have no zero point, as TFLite requires."""

    scale: float
    zero_point: int
    bits: int

    @classmethod
    def covering(cls, low: float, high: float, bits: int) -> Grid:
        reach = max(-low, high) / (2**15 - 1) if bits == 16 else (high - low) / 255
        scale = float(np.float32(max(reach, 1e-20) if reach else 1 / 255))
        return cls(scale, 0 if bits == 16 else min(round(-low / scale), 255) - 128, bits)

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return np.dtype(f"int{self.bits}")

    @property
    def limits(self) -> tuple[int, int]:
        """Less the zero point."""
        half = 2 ** (self.bits - 1)
        return -half - self.zero_point, half - 1 - self.zero_point


class _Mean:
    def __init__(self) -> None:
        self.sums: Array = np.zeros(())
        self.rows = 0

    def add(self, values: Array) -> None:
        self.sums = self.sums + values.sum(tuple(range(values.ndim - 1)), np.float64)
        self.rows += values.size // values.shape[-1]


class Statistics:
    """A histogram that is even around 0. It doubles its reach as needed, so one pass will do."""

    def __init__(self, channel_axes: Iterable[int]) -> None:
        self.low = self.high = self._reach = 0.0
        self._counts = np.zeros(_BINS, np.int64)
        self._means: dict[int, _Mean] = {axis: _Mean() for axis in channel_axes}

    def add(self, values: Array) -> bool:
        """Returns whether all were finite."""
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if not np.isfinite([low, high]).all():
            return False
        self.low, self.high = min(self.low, low), max(self.high, high)
        self._widen(max(-low, high))
        kept = values[values != 0]  # Every grid has 0.
        if kept.size:
            bins = (kept / np.float32(self._reach) + 1) * (_BINS / 2)
            self._counts += np.bincount(
                np.minimum(bins.astype(np.int32), _BINS - 1), minlength=_BINS
            )
        for axis, mean in self._means.items() if values.size else ():
            mean.add(np.moveaxis(values, axis, -1))
        return True

    def channel_means(self, axis: int) -> Array | None:
        mean = self._means[axis]
        return mean.sums / mean.rows if mean.rows else None

    def grid(self, bits: int, method: str, percentile: float) -> Grid:
        if method == "min-max" or not self._counts.any():
            return Grid.covering(self.low, self.high, bits)
        if method == "percentile":
            return Grid.covering(*self._percentiles(percentile), bits)
        # 16 bits have steps to spare, and other samples may reach further.
        return (
            self._least_error() if bits == 8 else Grid.covering(2 * self.low, 2 * self.high, bits)
        )

    def _widen(self, size: float) -> None:
        self._reach = self._reach or size
        while self._reach < size:
            halved = self._counts.reshape(-1, 2).sum(1)
            self._counts, self._reach = np.pad(halved, _BINS // 4), 2 * self._reach

    def _percentiles(self, percentile: float) -> tuple[float, float]:
        edges, below = np.linspace(-self._reach, self._reach, _BINS + 1), np.cumsum(self._counts)
        tail = below[-1] * (1 - percentile / 100)
        first, last = (
            np.searchsorted(below, tail, "right"),
            np.searchsorted(below, below[-1] - tail),
        )
        return float(np.clip(edges[first], self.low, 0)), float(
            np.clip(edges[last + 1], 0, self.high)
        )

    def _least_error(self) -> Grid:
        """Of squares: values within the range are off by part of a step, and the rest are cut."""
        used = np.flatnonzero(self._counts)
        values, counts = ((used + 0.5) / (_BINS / 2) - 1) * self._reach, self._counts[used]
        lows, highs = self.low * _CANDIDATES[:, None], self.high * _CANDIDATES[:, None]
        cut_below, cut_above = (
            np.maximum(lows - values, 0) ** 2 @ counts,
            np.maximum(values - highs, 0) ** 2 @ counts,
        )
        rounding = ((highs.T - lows) / 255) ** 2 / 12 * counts.sum()
        errors = cut_below[:, None] + cut_above + rounding
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return Grid.covering(lows[low, 0], highs[high, 0], 8)
