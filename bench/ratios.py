"""Ratios of times with their spread, and the rule for when one is measured again."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

_ATTEMPTS = 3
_WIDEST_SPREAD = 0.15  # Between the quartiles, as a share of the ratio.
_WORST_FIT = 0.05  # Between the ratio and that of the median times, which a table shows beside it.

Figures = TypeVar("Figures", bound=Sequence[object])


class Ratio:
    """Our time over the fastest peer's, round by round, since a shared machine's speed drifts."""

    def __init__(self, ours: Sequence[float], *peers: Sequence[float], digits: int = 2) -> None:
        rounds = max((np.divide(ours, theirs) for theirs in peers), key=np.median)
        self.low, self.median, self.high = np.percentile(rounds, [25, 50, 75])
        self._of_medians = np.median(ours) / min(map(np.median, peers))
        self._digits = digits

    @property
    def disagreement(self) -> float:
        """Above 1, the rounds disagree."""
        spread, misfit = self.high - self.low, abs(self._of_medians - self.median)
        return max(spread / _WIDEST_SPREAD, misfit / _WORST_FIT) / self.median

    def __str__(self) -> str:
        median, low, high = (f"{x:.{self._digits}f}" for x in (self.median, self.low, self.high))
        return f"{median} ({low} to {high}){' †' if self.disagreement > 1 else ''}"


def steady(measure: Callable[[], Figures]) -> Figures:
    """Measures until the ratios among the figures agree, or else gives the steadiest attempt.

    The size of a ratio plays no part in the choice, so repeating favours neither side.
    """
    attempts = [measure()]
    while _disagreement(attempts[-1]) > 1 and len(attempts) < _ATTEMPTS:
        attempts.append(measure())
    return min(attempts, key=_disagreement)


def _disagreement(figures: Sequence[object]) -> float:
    return max(one.disagreement for one in figures if isinstance(one, Ratio))
