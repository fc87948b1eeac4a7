"""How far a tensor is from the reference's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bevel.support.types import Array


def relative_error(actual: Any, expected: Any) -> float:
    """See `Difference.error`. Each may be whatever `Model.run` gives for an output."""
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        return _between_arrays(actual, expected)
    if not (isinstance(actual, list) and isinstance(expected, list)):
        return 0 if actual is expected is None else math.inf
    if len(actual) != len(expected):
        return math.inf
    if not all(isinstance(one, dict) for one in (*actual, *expected)):
        return max(map(relative_error, actual, expected))
    if any(ours.keys() != theirs.keys() for ours, theirs in zip(actual, expected, strict=True)):
        return math.inf
    return _between_arrays(
        *(
            np.array([row[key] for row in side for key in sorted(row)])
            for side in (actual, expected)
        )
    )


def _between_arrays(actual: Array, expected: Array) -> float:
    if expected.dtype.kind in "OU":  # Strings.
        return 0 if np.array_equal(actual, expected) else math.inf
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    is_approximate = np.isfinite(expected) & ("float" in expected.dtype.name)
    exact = ~is_approximate
    if not np.array_equal(actual[exact], expected[exact], equal_nan=True):
        return math.inf
    ours, theirs = (array[is_approximate].astype(np.float64) for array in (actual, expected))
    gap, largest = (float(np.abs(values).max(initial=0)) for values in (ours - theirs, theirs))
    return gap / (largest or 1) if math.isfinite(gap) else math.inf
