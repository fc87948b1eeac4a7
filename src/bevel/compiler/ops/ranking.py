"""The largest elements along an axis."""

from __future__ import annotations

from bevel.compiler.ir.arithmetic import cast, is_nan, reduce, reinterpret, select
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import control
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.movement import transpose
from bevel.errors import UnsupportedError
from bevel.support.types import FLOAT32, INT32, INT64

_LAST = 2**31 - 1


def positions_of_largest(
    builder: Builder, x: Tensor, count: Expression, *, is_reversed: bool = False
) -> Tensor:
    """Along the last axis, from the largest down. Of equal ones, the earlier comes first."""
    *outer, extent = x.shape
    builder.require((count >= 0) & (count <= extent), "{} of {} were asked for", count, extent)
    keys = builder.compute(x.shape, lambda at: _key(x[at], at[-1], is_reversed))
    along = builder.axis(extent)

    def take_next(_: Expression, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        def largest_below(at: Indices) -> Expression:
            key = keys[(*at, along)]
            return reduce(
                Reduction.MAXIMUM, select(key < carried[0][at], key, INT64.lowest), [along]
            )

        best = builder.compute(outer, largest_below)
        return [best], [map_elements(builder, lambda key: cast(_LAST - (key & _LAST), INT32), best)]

    start = builder.compute(outer, lambda _: constant(INT64.highest, INT64))
    _, (positions,) = control.repeat(builder, count, [start], take_next)
    return transpose(builder, positions, [*range(1, x.rank), 0])


def _key(value: Expression, position: Expression, is_reversed: bool) -> Expression:
    """One integer that is ordered as the value is, and that no other position has."""
    if value.dtype is FLOAT32:
        bits = reinterpret(value + 0, INT32)  # The sum makes -0 equal to 0.
        value = select(is_nan(value), _LAST, bits ^ (bits >> 31 & _LAST))
    elif value.dtype.size > INT32.size:
        raise UnsupportedError(f"ranking is supported up to 32 bits, not for {value.dtype}")
    ordinal = -cast(value, INT64) if is_reversed else cast(value, INT64)
    return (ordinal << 31) + (_LAST - cast(position, INT64))
