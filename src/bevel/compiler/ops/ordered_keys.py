"""Numbers as integers of the same order, which compare exactly and need no floating-point unit."""

from __future__ import annotations

import numpy as np

from bevel.compiler.ir.arithmetic import cast, reinterpret, select
from bevel.compiler.ir.expression import Expression, Operand, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops.builder import Builder
from bevel.support.types import INDEX, INT32, Array, DataType


def key_of(x: Expression, for_nan: Operand | None = None) -> Expression:
    """Both zeros have the key 0. That of NaN is by default the lowest, which no number has."""
    if not x.dtype.is_float:
        return x
    kind = x.dtype.as_integer(signed=True)
    bits = reinterpret(x, kind)
    size, infinity = bits & kind.highest, reinterpret(constant(np.inf, x.dtype), kind)
    ordered = select(bits < 0, -size, size)
    return select(size > infinity, kind.lowest if for_nan is None else for_nan, ordered)


def sort_key(x: Expression, is_descending: bool = False) -> Expression:
    """Of at least 32 bits, and the least for what comes first. NaN is the largest value."""
    key = key_of(x, x.dtype.as_integer(signed=True).highest)
    key = cast(key, INT32) if key.dtype.size < INT32.size else key
    return key ^ (-1 if key.dtype.is_signed else key.dtype.highest) if is_descending else key


def keys_of(values: Array) -> Array:
    """As `key_of`."""
    if values.dtype.kind != "f":
        return values
    kind = DataType(values.dtype.name).as_integer(signed=True)
    bits = values.view(kind.numpy)
    size = bits & int(kind.highest)
    return np.where(np.isnan(values), kind.lowest, np.where(bits < 0, -size, size))


def look_up(builder: Builder, x: Tensor, keys: Array, values: Array, default: float) -> Tensor:
    """The value for each element's key, by binary search. Of equal keys, the first counts."""
    otherwise = constant(default, DataType(values.dtype.name))
    if not len(keys):
        return builder.compute(x.shape, lambda _: otherwise)
    ordered, firsts = np.unique(keys_of(keys), return_index=True)
    table, results = builder.constant(ordered), builder.constant(values[firsts])

    def found(key: Expression) -> Expression:
        low, count = constant(0, INT32), len(ordered)
        while half := count // 2:
            low, count = (
                select(table[cast(low + half, INDEX)] <= key, low + half, low),
                count - half,
            )
        place = cast(low, INDEX)
        return select(table[place].equals(key), results[place], otherwise)

    return builder.compute(x.shape, lambda at: found(key_of(x[at])))
