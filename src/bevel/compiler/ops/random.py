"""Random numbers, from a hash of a seed, a count of draws and the element's position.

So they are the same on any number of threads, and the only state is the count.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, reduce
from bevel.compiler.ir.elementary import polynomial
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Copy, Indices, Shape, Tensor
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import log, map_elements, square_root
from bevel.compiler.ops.indexing import running
from bevel.compiler.ops.reduction import softmax
from bevel.support.types import FLOAT32, FLOAT64, INT32, INT64, UINT64, DataType

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def _mix(bits: Expression) -> Expression:
    """The output function of SplitMix64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def draw(
    builder: Builder, shape: Shape, seed: int | None, convert: Callable[[Expression], Expression]
) -> Tensor:
    """`convert` of 64 random bits for each element. Without a seed, the host provides one."""
    count = builder.state(UINT64, [])
    if seed is None:
        start = _mix(builder.graph.entropy[()] + len(builder.graph.state))
    else:
        start = _mix(constant(seed, UINT64))
    current = builder.tensor(UINT64, [])
    builder.add(Copy(count, current))
    builder.add(Copy(map_elements(builder, lambda draws: draws + 1, current), count))
    key = _mix(start + (current[()] + 1) * _GOLDEN_RATIO)
    return builder.compute(
        shape,
        lambda at: convert(_mix(key + cast(index.flatten(at, shape), UINT64) * _GOLDEN_RATIO)),
    )


def _top_bits(bits: Expression, count: int, dtype: DataType) -> Expression:
    return cast(cast(bits >> (64 - count), INT64), dtype)


def uniform(bits: Expression, dtype: DataType) -> Expression:
    """In [0, 1)."""
    precision = 24 if dtype is FLOAT32 else 53
    return _top_bits(bits, precision, dtype) * 2.0**-precision


def normal(bits: Expression, dtype: DataType) -> Expression:
    """By the Box-Muller transform, with the angle folded into a half turn."""
    radius = square_root(log((_top_bits(bits, 40, dtype) + 1) * 2.0**-40) * -2)
    angle = (_top_bits(bits << 40, 24, dtype) - (2.0**23 - 0.5)) * (math.pi * 2.0**-24)
    series = [(-1) ** term / math.factorial(2 * term + 1) for term in range(8)]
    return radius * angle * polynomial(angle * angle, series)


def classes_for(builder: Builder, logits: Tensor, draws: Tensor) -> Tensor:
    """A uniform draw's class is the number of classes whose running weight it has passed."""
    _, classes = logits.shape
    builder.require(classes > 0, "there is no class to draw")
    weights = softmax(builder, map_elements(builder, lambda one: cast(one, FLOAT64), logits), [1])
    totals, each = running(builder, weights, 1, Reduction.SUM), builder.axis(classes - 1)

    def chosen(at: Indices) -> Expression:
        is_passed = totals[at[0], each] <= draws[at] * totals[at[0], classes - 1]
        return reduce(Reduction.SUM, cast(is_passed, INT32), [each])

    return builder.compute(draws.shape, chosen)
