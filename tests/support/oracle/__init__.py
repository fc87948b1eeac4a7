"""The fuzzer's test oracle: what each element of a result may be, whatever its neighbours hold.

It runs the graph in float64, and then again in float32 with a random error in each operation, as
large as a good kernel's can be. An element may be as far from the first as those trials put it.
So cancellation and steps widen the bounds of the elements that they reach, and of no others.
"""

import numpy as np

from tests.support.oracle.interpreter import evaluate
from tests.support.oracle.roughening import Exact, Rough, UndefinedError

TRIALS = 64  # At most: bounds only widen, so the first trial that admits the results is the last.
MARGIN = 2  # Times the farthest trial.


class Bounds:
    """Of one output."""

    def __init__(self, exact):
        self.exact, self.dtype = exact.data, exact.dtype
        self.spread = np.zeros(self.exact.shape)  # Infinite for an element with no one value.
        self.has_one_shape = True

    def widen(self, trial):
        if trial.shape != self.exact.shape:
            self.has_one_shape = False
            return
        distance = np.abs(trial - self.exact) if trial.dtype.kind == "f" else np.inf
        distance = np.where(np.isnan(distance), np.inf, distance)
        self.spread = np.maximum(self.spread, np.where(_same(trial, self.exact), 0, distance))

    def fault_in(self, result):
        if result.dtype != self.dtype:
            return f"is {result.dtype}, not {self.dtype}"
        if not self.has_one_shape:
            return None
        if result.shape != self.exact.shape:
            return f"has the shape {result.shape}, not {self.exact.shape}"
        result = result.astype(self.exact.dtype)
        is_right = _same(result, self.exact) | np.isinf(self.spread)
        if self.exact.dtype.kind == "f":
            low, high = (self._stored(self.exact + way * self.spread) for way in (-MARGIN, MARGIN))
            is_right |= (low <= result) & (result <= high)
        if is_right.all():
            return None
        excess = np.abs(result.astype(float) - self.exact) / self.spread
        at = np.unravel_index(np.where(is_right, -1, excess).argmax(), result.shape)
        return (
            f"is wrong in {np.sum(~is_right)} of {result.size} elements: {list(map(int, at))} is "
            f"{result[at]:.9g}, not {self.exact[at]:.9g} within {MARGIN * self.spread[at]:.2g}"
        )

    def _stored(self, values):
        return np.asarray(values).astype(self.dtype).astype(float)


def _same(first, second):
    return (first == second) | ((first != first) & (second != second))


@np.errstate(all="ignore")
def fault_in(results, model, feed):
    """What is wrong with a model's results, or None."""
    bounds = {name: Bounds(one) for name, one in evaluate(model, feed, Exact()).items()}
    if list(results) != list(bounds):
        return f"the outputs are {list(results)}, not {list(bounds)}"
    for trial in range(TRIALS):
        faults = {name: one.fault_in(results[name]) for name, one in bounds.items()}
        bounds = {name: one for name, one in bounds.items() if faults[name]}
        if not bounds:
            return None
        try:
            for name, value in evaluate(model, feed, Rough(trial), bounds).items():
                bounds[name].widen(value.data)
        except UndefinedError:
            return None  # A rounding error decides whether the graph has a result at all.
    return next(f"{name} {faults[name]}" for name in bounds)
