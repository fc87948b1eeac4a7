"""A short form for sums of 8-bit numbers, which is proved against the long one on every input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from bevel.compiler.ir.arithmetic import cast, clamp
from bevel.compiler.ir.evaluate import evaluate
from bevel.compiler.ir.expression import Expression, variable
from bevel.support.types import INT32, Array

Binary = Callable[[Expression, Expression], Expression]
Range = tuple[int, int]

_MOST_PAIRS = 2**16
_MOST_BITS = 30
_NUDGES = 0, -1, 1, -2, 2  # Of each factor. They move the few sums that lie near a step.


def shortened(
    exact: Binary, slopes: Sequence[float], inputs: Sequence[Range], limits: Range
) -> Binary:
    """`(x * a + y * b + c) >> bits`, if one equals `exact` within `limits`. Otherwise `exact`.

    `slopes` are the real factors of x and y that `exact` stands for.
    """
    largest = sum(
        abs(one) * max(-low, high) for one, (low, high) in zip(slopes, inputs, strict=True)
    )
    bits = min(math.floor(math.log2(2**31 / (largest + 2))), _MOST_BITS)
    if bits < 1 or math.prod(high - low + 1 for low, high in inputs) > _MOST_PAIRS:
        return exact
    x, y, wanted = _table(exact, inputs, limits)
    for first, second in itertools.product(
        *([round(slope * 2**bits) + nudge for nudge in _NUDGES] for slope in slopes)
    ):
        products = x * first + y * second
        addend = _addend_for(products, wanted, bits, limits)
        if addend is not None and np.abs(products).max() + abs(addend) < 2**31:
            return _affine(first, second, addend, bits)
    return exact


def _affine(first: int, second: int, addend: int, bits: int) -> Binary:
    return lambda x, y: x * first + y * second + addend >> bits


def _table(exact: Binary, inputs: Sequence[Range], limits: Range) -> tuple[Array, Array, Array]:
    """Each x down the rows, each y along the columns, and the results."""
    axes = [variable(name, high - low + 1) for name, (low, high) in zip("xy", inputs, strict=True)]
    operands = (cast(axis, INT32) + low for axis, (low, _) in zip(axes, inputs, strict=True))
    results = evaluate(clamp(exact(*operands), *limits), axes)
    x, y = (np.arange(low, high + 1, dtype=np.int64) for low, high in inputs)
    return x[:, None], y, results.astype(np.int64)


def _addend_for(products: Array, wanted: Array, bits: int, limits: Range) -> int | None:
    """Each result bounds it from both sides, but for those that the limits would bring back."""
    shortfalls = (wanted << bits) - products
    least = shortfalls.max(where=wanted > limits[0], initial=0)
    most = shortfalls.min(where=wanted < limits[1], initial=0) + 2**bits - 1
    return int(least) if least <= most else None
