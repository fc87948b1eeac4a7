"""Functions of narrow integers that are looked up in a table, which is filled when compiling."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bevel.compiler.ir.arithmetic import absolute, cast, clamp, minimum, select
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops.builder import Builder
from bevel.support.types import INDEX, INT32, Array

Function = Callable[[Expression], Expression]

# TFLite's 16-bit sigmoid is tabulated at steps of 1/24. These entries are one above the nearest.
_RAISED_SIGMOIDS = (
    4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40,
    41, 43, 44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255,
)  # fmt: skip


def tabulated(builder: Builder, function: Function, low: int, high: int) -> Function:
    """For arguments from `low` to `high`."""
    table = builder.compute([high - low + 1], lambda at: function(cast(at[0], INT32) + low))
    return lambda x: _entry(table, x - low)


def _entry(table: Tensor, position: Expression) -> Expression:
    return table[cast(clamp(position, 0, int(table.size) - 1), INDEX)]


def round_half_away(values: Array) -> Array:
    rounded: Array = np.trunc(values + np.copysign(0.5, values, dtype=np.float64))
    return rounded.astype(values.dtype)


def interpolated(
    builder: Builder, function: Callable[[Array], Array], span: Array, per_unit: np.float32
) -> Function:
    """TFLite's table of 512 straight pieces for an int16, which stands for the reals in `span`.

    Each point is moved by half the error in the middle of its piece. All steps are in float32.
    """

    def at(points: Array) -> Array:
        with np.errstate(all="ignore"):
            exact = function(points.astype(np.float64)).astype(np.float32) * per_unit
        return np.asarray(np.nan_to_num(exact, nan=-(2**15), posinf=2**24, neginf=-(2**15)))

    step = (span[1] - span[0]) / np.float32(512)
    points = np.append(span[0] + np.arange(512, dtype=np.float32) * step, span[1])
    values = round_half_away(at(points))
    middles = round_half_away((at(points[1:]) + values[:-1]) / 2)
    values[:-1] -= round_half_away((middles - round_half_away(at(points[:-1] + step / 2))) / 2)
    table = builder.constant(np.clip(values, -(2**15), 2**15 - 1).astype(np.int32))

    def look_up(x: Expression) -> Expression:
        base, following = (_entry(table, (x >> 7) + 256 + more) for more in (0, 1))
        return base + ((following - base) * (x & 127) + 64 >> 7)

    return look_up


def _sigmoid_size(builder: Builder, x: Expression, bits: int, beyond: int) -> Expression:
    """Of `abs(x)`, in steps of 1/24 with `bits` of fraction. The result has 16 more."""
    exact = np.rint(2**16 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int32)
    exact[list(_RAISED_SIGMOIDS)] += 1
    table, size = builder.constant(exact), absolute(x)
    base, following = (_entry(table, minimum(size >> bits, 254) + more) for more in (0, 1))
    between = (base << bits) + (size & (1 << bits) - 1) * (following - base)
    return select(size >> bits >= 255, beyond, between)


def sigmoid_of_16_bits(builder: Builder, x: Expression) -> Expression:
    """`x` counts in 1/12288, and the result in 1/32768."""
    size = _sigmoid_size(builder, x, 9, 0x7FFF << 10)
    return select(x >= 0, size + 512, 2**25 + 511 - size) >> 10


def tanh_of_16_bits(builder: Builder, x: Expression) -> Expression:
    """As `sigmoid_of_16_bits`."""
    size = _sigmoid_size(builder, x, 8, 0xFFFF << 8) - 2**23
    return select(x >= 0, size + 128, 127 - size) >> 8
