"""The two arithmetics in which the oracle's formulas run: exact, and with a kernel's errors.

Errors are in units of half the last place of 1, times a magnitude: by default the value's own.
"""

import numpy as np

FUNCTION = 16  # The units that exp, erf and the like may be off by.
LONGEST_SUM = 400  # With the oracle's margins, 1e-4 of the sum of the terms' magnitudes.
_AMPLITUDE = 2  # So that the trials cross any step that a kernel's error can.
_UNITS = {np.float32: 2.0**-24, np.float64: 2.0**-46}  # The oracle itself errs in float64.
_ANYTHING = [np.nan, np.inf, -np.inf, 0, 1, -1]


class UndefinedError(Exception):
    """The specification gives these operands no result."""


class Exact:
    has_errors = False
    precision = np.float32  # Of the node at hand.

    def __call__(self, value, units=0, magnitude=None):
        """The result of one operation. With no units, it is correctly rounded."""
        return value

    def summed(self, total, operands, count):
        """A sum of `count` terms in any order. `total` is linear in each of its operands."""
        return total(*operands)

    def either(self, usual, other):
        """Where runtimes may choose."""
        return usual

    def unspecified(self, value, where):
        return value


class Rough(Exact):
    has_errors = True

    def __init__(self, trial):
        self._random = np.random.default_rng(trial)
        # Without noise, what is nearly equal becomes equal, as it does in a kernel.
        self._amplitude = 0 if trial == 8 else _AMPLITUDE

    def __call__(self, value, units=0, magnitude=None):
        if np.any(units):
            error = units * _UNITS[self.precision] * (value if magnitude is None else magnitude)
            value = np.where(np.isfinite(value), value + error * self._noise(value), value)
        value = np.asarray(value).astype(self.precision).astype(float)
        if self._random.random() < 0.5:  # As NEON does on Armv7.
            value = np.where(np.abs(value) < np.finfo(self.precision).tiny, 0 * value, value)
        return value

    def summed(self, total, operands, count):
        limits, magnitude = np.finfo(self.precision), total(*map(np.abs, operands))
        underflow = (magnitude > 0) * (count * float(limits.tiny) / _UNITS[self.precision])
        value = self(total(*operands), min(4 + count / 8, LONGEST_SUM), magnitude + underflow)
        if np.all(magnitude <= limits.max):
            return value
        # Whether the finite terms overflow on their way depends on their order.
        finite = (np.where(np.isfinite(one), np.abs(one), 0) for one in operands)
        return self.unspecified(value, total(*finite) > limits.max)

    def either(self, usual, other):
        return other if self._random.random() < 0.5 else usual

    def unspecified(self, value, where):
        is_float = np.asarray(value).dtype.kind == "f"
        return np.where(where, self._random.choice(_ANYTHING if is_float else 2), value)

    def _noise(self, value):
        """Often the same along some axes, since equal values have equal errors, which add up."""
        shape = [size if self._random.random() < 0.7 else 1 for size in np.shape(value)]
        noise = self._random.random(shape) - 0.5
        return self._amplitude * (noise + np.copysign(0.5, noise))
