"""Types that are stored, but not computed in: floats of 8 bits or fewer, and integers under 8.

A tensor of one is a float32 or an 8-bit integer in the graph. It has its own bits only as an input
or an output, one element to a byte.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from bevel.compiler.ir.arithmetic import (
    absolute,
    cast,
    clamp,
    is_nan,
    minimum,
    reinterpret,
    select,
)
from bevel.compiler.ir.elementary import with_sign_of
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ops.elementwise import convert
from bevel.support.types import FLOAT32, FLOAT64, INT8, INT32, UINT8, DataType

_FRACTION_BITS, _BIAS = 23, 127  # Of float32.


@dataclass(frozen=True)
class Narrow:
    name: str  # As NumPy has it, once ml_dtypes is imported.
    wide: DataType = FLOAT32

    def __str__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.name)

    def rounded(self, x: Expression, saturates: bool = False) -> Expression:
        """Any number as the nearest one of this type, in `wide`."""
        raise NotImplementedError

    def encode(self, x: Expression) -> Expression:
        """The bits of what has been `rounded`."""
        raise NotImplementedError

    def decode(self, bits: Expression) -> Expression:
        raise NotImplementedError


class NarrowInteger(Narrow):
    @property
    def limits(self) -> tuple[int, int]:
        facts = ml_dtypes.iinfo(self.numpy)  # type: ignore[no-untyped-call]
        return facts.min, facts.max

    def rounded(self, x: Expression, saturates: bool = False) -> Expression:
        """As in ONNX Runtime: a float's ties go away from 0, and what does not fit wraps."""
        whole = convert(x, INT32)
        if x.dtype.is_float:
            fraction = x - cast(whole, x.dtype)
            whole += cast(fraction >= 0.5, INT32) - cast(fraction <= -0.5, INT32)
        return self.decode(whole)

    def encode(self, x: Expression) -> Expression:
        low, high = self.limits
        return cast(cast(x, INT32) & high - low, UINT8)

    def decode(self, bits: Expression) -> Expression:
        low, high = self.limits
        return cast((cast(bits, INT32) - low & high - low) + low, self.wide)


@dataclass(frozen=True)
class NarrowFloat(Narrow):
    # Which bits are no number: as in IEEE 754, all ones, what would be -0, or none.
    nan: Literal["ieee", "ones", "sign", "none"] = "ieee"

    @property
    def _facts(self) -> Any:
        return ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]

    @property
    def _sign(self) -> int:
        return int(2 ** (self._facts.bits - 1))

    @property
    def _infinity(self) -> int:
        return int(self._sign - 2**self._facts.nmant)

    @property
    def _shift(self) -> int:
        return int(_FRACTION_BITS - self._facts.nmant)

    @property
    def _rebias(self) -> int:
        """What float32's bits are more, for a normal number."""
        return int(_BIAS - 1 + self._facts.minexp) << _FRACTION_BITS

    def rounded(self, x: Expression, saturates: bool = False) -> Expression:
        """Adding a large power of two leaves just the bits that fit, with ties to even."""
        x, largest = _as_float(x), float(self._facts.max)
        size, integer = minimum(absolute(x), 2 * largest), x.dtype.as_integer(signed=True)
        fraction_bits, least = np.finfo(x.dtype.numpy).nmant, float(self._facts.smallest_normal)
        octave = reinterpret(reinterpret(size, integer) & -(2**fraction_bits), x.dtype)
        shifter = select(octave < least, least, octave) * 2.0 ** (fraction_bits - self._facts.nmant)
        size = size + shifter - shifter
        beyond = {"ieee": math.inf, "none": largest}.get(self.nan, math.nan)
        size = select(largest < size, largest if saturates else beyond, size)
        result = cast(with_sign_of(x, size), FLOAT32)
        if self.nan == "none":
            return select(is_nan(x), 0, result)
        return result + 0 if self.nan == "sign" else result

    def encode(self, x: Expression) -> Expression:
        size, facts = absolute(x), self._facts
        is_normal = size >= float(facts.smallest_normal)
        steps = select(size < float(facts.smallest_normal), size, 0) / float(
            facts.smallest_subnormal
        )
        normal = reinterpret(size, INT32) - self._rebias >> self._shift
        bits = select(
            size.equals(math.inf), self._infinity, select(is_normal, normal, cast(steps, INT32))
        )
        bits |= reinterpret(x, INT32) >> 31 & self._sign
        not_a_number = self._sign if self.nan == "sign" else self._sign - 1
        return cast(select(is_nan(x), not_a_number, bits), UINT8)

    def decode(self, bits: Expression) -> Expression:
        bits, facts = cast(bits, INT32), self._facts
        size = bits & self._sign - 1
        normal = reinterpret((size << self._shift) + self._rebias, FLOAT32)
        subnormal = cast(size, FLOAT32) * float(facts.smallest_subnormal)
        value = select(size < 2**facts.nmant, subnormal, normal)
        if self.nan == "ieee":
            value = select(size.equals(self._infinity), math.inf, value)
            value = select(size > self._infinity, math.nan, value)
        elif self.nan != "none":
            is_no_number = (
                size.equals(self._sign - 1) if self.nan == "ones" else bits.equals(self._sign)
            )
            value = select(is_no_number, math.nan, value)
        return select((bits & self._sign).equals(0), value, -value)


class PowerOfTwo(Narrow):
    """The exponent of a float32 by itself, as a scale for a block of narrow floats."""

    # What is added to the bits before the fraction is dropped.
    ROUNDINGS = (("up", 2**_FRACTION_BITS - 1), ("nearest", 2 ** (_FRACTION_BITS - 1)), ("down", 0))

    def rounded(self, x: Expression, saturates: bool = False, carry: int = 0) -> Expression:
        size, least = absolute(cast(x, FLOAT32)), 2.0**-_BIAS
        exponent = reinterpret(minimum(size, 2.0**_BIAS), INT32) + carry >> _FRACTION_BITS
        is_outside = (size < least) | (size > 2.0**_BIAS)
        result = self.decode(select(size <= least, 0, clamp(exponent, 0, 254)))
        return select(is_nan(size) if saturates else is_nan(size) | is_outside, math.nan, result)

    def encode(self, x: Expression) -> Expression:
        return cast(reinterpret(x, INT32) >> _FRACTION_BITS, UINT8)

    def decode(self, bits: Expression) -> Expression:
        bits = cast(bits, INT32)
        value = reinterpret(bits << _FRACTION_BITS, FLOAT32)
        return select(bits.equals(255), math.nan, select(bits.equals(0), 2.0**-_BIAS, value))


def _as_float(x: Expression) -> Expression:
    """Without a first rounding that could tip the second."""
    return x if x.dtype.is_float else cast(x, FLOAT32 if x.dtype.size <= 2 else FLOAT64)


NARROW_TYPES = (
    NarrowFloat("float8_e5m2"),
    NarrowFloat("float8_e4m3fn", nan="ones"),
    NarrowFloat("float8_e4m3fnuz", nan="sign"),
    NarrowFloat("float8_e5m2fnuz", nan="sign"),
    NarrowFloat("float4_e2m1fn", nan="none"),
    PowerOfTwo("float8_e8m0fnu"),
    *(NarrowInteger(f"int{bits}", INT8) for bits in (2, 4)),
    *(NarrowInteger(f"uint{bits}", UINT8) for bits in (2, 4)),
)
