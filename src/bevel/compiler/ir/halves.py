"""Casts between float32 and the half types, in integer operations, for targets without them.

They give the bits that the instructions for float16 do: a NaN keeps what fits of its payload, and
becomes quiet.
"""

from __future__ import annotations

from bevel.compiler.ir.arithmetic import absolute, cast, is_nan, minimum, reinterpret, select
from bevel.compiler.ir.expression import Expression, constant
from bevel.support.types import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT16, UINT32, DataType

# Of float16.
_SIGN, _INFINITY, _QUIET, _LEAST_NORMAL = 0x8000, 0x7C00, 0x200, 0x400
_SHIFT = 13  # How many more bits float32's fraction has.
_REBIAS = 112 << 23  # What float32's exponent is more.
_SUBNORMAL_SHIFTER = 0.5  # Its last place is the least subnormal float16.


def written_out(x: Expression, dtype: DataType) -> Expression:
    """`cast(x, dtype)`, where one of the two types is float32 and the other a half."""
    if dtype is FLOAT32:
        bits = cast(reinterpret(x, UINT16), INT32)
        return reinterpret(bits << 16 if x.dtype is BFLOAT16 else _from_float16(bits), FLOAT32)
    return reinterpret(cast(_to_float16(x) if dtype is FLOAT16 else _to_bfloat16(x), UINT16), dtype)


def _from_float16(bits: Expression) -> Expression:
    size, shifter = bits & _SIGN - 1, constant(_SUBNORMAL_SHIFTER, FLOAT32)
    subnormal = reinterpret(size | reinterpret(shifter, INT32), FLOAT32) - shifter
    rebias = select(size < _INFINITY, constant(_REBIAS, INT32), 2 * _REBIAS)
    normal = (select(size > _INFINITY, size | _QUIET, size) << _SHIFT) + rebias
    return select(size < _LEAST_NORMAL, reinterpret(subnormal, INT32), normal) | (bits ^ size) << 16


def _to_float16(x: Expression) -> Expression:
    size, shifter = reinterpret(absolute(x), INT32), constant(_SUBNORMAL_SHIFTER, FLOAT32)
    subnormal = reinterpret(absolute(x) + shifter, INT32) - reinterpret(shifter, INT32)
    normal = minimum(_to_nearest_even(size - _REBIAS, _SHIFT), _INFINITY)
    number = select(size < _REBIAS + (_LEAST_NORMAL << _SHIFT), subnormal, normal)
    not_a_number = size >> _SHIFT & _SIGN - 1 | _QUIET
    return select(is_nan(x), not_a_number, number) | reinterpret(x, INT32) >> 16 & _SIGN


def _to_bfloat16(x: Expression) -> Expression:
    return select(is_nan(x), 0x7FC0, _to_nearest_even(reinterpret(x, UINT32), 16))


def _to_nearest_even(bits: Expression, dropped: int) -> Expression:
    return (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped
