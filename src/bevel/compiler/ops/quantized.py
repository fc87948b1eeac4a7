"""What quantized operators of both formats share.

A quantized tensor is *centred* in the graph: an int32 that has lost its zero point. So padding is
plain 0, and sums of products need no correction. `passes.encodings` stores it narrowly again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from bevel.compiler.ir.arithmetic import apply, cast, clamp, select
from bevel.compiler.ir.expression import Expression, Opcode, Reduction
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.reduction import reduce_axes
from bevel.support.types import INT32, INT64, DataType

Multiplication = Callable[[Tensor, Tensor], Tensor]


def centre(builder: Builder, stored: Tensor, zero_point: int) -> Tensor:
    return map_elements(builder, lambda x: shifted(cast(x, INT32), -zero_point), stored)


def uncentre(builder: Builder, centred: Tensor, zero_point: int, dtype: DataType) -> Tensor:
    return map_elements(builder, lambda x: cast(shifted(x, zero_point), dtype), centred)


def shifted(x: Expression, amount: int) -> Expression:
    return x + amount if amount else x


def centred_range(dtype: DataType, zero_point: int) -> tuple[int, int]:
    return int(dtype.lowest) - zero_point, int(dtype.highest) - zero_point


def round_within(x: Expression, low: int, high: int) -> Expression:
    """A float32 to the nearest int32 in a range, with halves to the even one. NaN is `low`."""
    return apply(Opcode.ROUND_WITHIN, x, low, high)


def round_away_within(x: Expression, low: int, high: int) -> Expression:
    """As `round_within`, with halves away from zero."""
    nearest = round_within(x, low, high)
    excess = x - cast(nearest, x.dtype)
    up, down = excess.equals(0.5) & (x > 0), excess.equals(-0.5) & (x < 0)
    return clamp(nearest + cast(up, INT32) - cast(down, INT32), low, high)


def extremes(builder: Builder, x: Tensor, axes: Collection[int]) -> list[Tensor]:
    """The least and the greatest, widened to hold 0. NaN is passed over."""
    negated = map_elements(builder, Expression.__neg__, x)
    below, above = (reduce_axes(builder, one, axes, Reduction.PEAK) for one in (negated, x))
    return [
        map_elements(builder, lambda size: select(size > 0, -size, 0), below),
        map_elements(builder, lambda size: select(size > 0, size, 0), above),
    ]


def wide_sums(
    builder: Builder, multiply: Multiplication, left: Tensor, right: Tensor, depth: Expression
) -> Tensor:
    """Sums of `depth` products of 16 and 8 bits, exactly, as int64.

    Where int32 could overflow, each half of the left operand has a GEMM of its own.
    """

    def widened(tensor: Tensor) -> Tensor:
        return map_elements(builder, lambda x: cast(x, INT64), tensor)

    terms = depth.known or 2**31
    if terms * 2**16 * 2**8 < 2**31:
        return widened(multiply(left, right))
    if terms * 2**8 * 2**8 >= 2**31:
        return multiply(widened(left), widened(right))
    upper, lower = (
        map_elements(builder, lambda x: x >> 8, left),
        map_elements(builder, lambda x: x & 255, left),
    )
    halves = (widened(multiply(half, right)) for half in (upper, lower))
    return map_elements(builder, lambda high, low: high * 256 + low, *halves)
