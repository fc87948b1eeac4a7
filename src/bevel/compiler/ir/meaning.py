"""What each operation computes, in NumPy. Constants are folded with this and nothing else."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bevel.compiler.ir.expression import Opcode
from bevel.support.types import Array, DataType


def _divide(dividend: Array, divisor: Array) -> Any:
    if dividend.dtype.kind == "f":
        return dividend / divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor


def _multiply_add(left: Array, right: Array, addend: Array) -> Any:
    wide = np.float64 if left.dtype == np.float32 else np.longdouble
    return left.astype(wide) * right + addend


_FUNCTIONS: dict[Opcode, Callable[..., Any]] = {
    Opcode.ADD: np.add,
    Opcode.SUBTRACT: np.subtract,
    Opcode.MULTIPLY: np.multiply,
    Opcode.MULTIPLY_ADD: _multiply_add,
    Opcode.DIVIDE: _divide,
    Opcode.FLOOR_DIVIDE: np.floor_divide,
    Opcode.NEGATE: np.negative,
    Opcode.MINIMUM: np.minimum,
    Opcode.MAXIMUM: np.maximum,
    Opcode.SQUARE_ROOT: np.sqrt,
    Opcode.FLOOR: np.floor,
    Opcode.ROUND_EVEN: np.rint,
    Opcode.ROUND_WITHIN: lambda x, low, high: np.rint(np.fmin(np.fmax(x, low), high)),
    Opcode.MULTIPLY_HIGH: lambda left, right: (left.astype(np.int64) * right + 2**30) >> 31,
    Opcode.BIT_AND: np.bitwise_and,
    Opcode.BIT_OR: np.bitwise_or,
    Opcode.BIT_XOR: np.bitwise_xor,
    Opcode.SHIFT_LEFT: np.left_shift,
    Opcode.SHIFT_RIGHT: np.right_shift,
    Opcode.LESS: np.less,
    Opcode.LESS_EQUAL: np.less_equal,
    Opcode.EQUAL: np.equal,
    Opcode.NONNEGATIVE: lambda index: index >= 0,
    Opcode.AND: np.logical_and,
    Opcode.NOT: np.logical_not,
    Opcode.SELECT: np.where,
    Opcode.SHORTCUT: np.where,
    Opcode.CAST: lambda value: value,
}


def has_meaning(opcode: Opcode) -> bool:
    return opcode in _FUNCTIONS or opcode is Opcode.REINTERPRET


def compute(opcode: Opcode, dtype: DataType, *operands: Array) -> Array:
    """The result, of type `dtype`, of one operation on arrays that broadcast together."""
    if opcode is Opcode.REINTERPRET:
        return operands[0].view(dtype.numpy)
    with np.errstate(all="ignore"):
        return np.asarray(_FUNCTIONS[opcode](*operands)).astype(dtype.numpy, copy=False)
