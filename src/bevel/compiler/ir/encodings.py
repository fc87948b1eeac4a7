"""Tensors that are stored more narrowly than they are computed, and instructions that use them so.

Quantized arithmetic is int32 in the graph, and bfloat16 arithmetic is float32. An `Encoding` on a
tensor says how its elements lie in memory. Every load decodes and every store encodes. Only
the GEMM generators look beneath, to feed a `Dot`.
"""

from __future__ import annotations

from typing import NamedTuple

from bevel.compiler.ir.arithmetic import (
    broadcast,
    cast,
    is_nan,
    lane,
    multiply_add,
    reinterpret,
    select,
)
from bevel.compiler.ir.expression import Expression, Opcode, make
from bevel.support.types import FLOAT32, INT32, UINT16, UINT32, DataType, Encoding
from bevel.targets.records import Dot

BFLOAT16 = Encoding(UINT16)  # Of float32: its upper half.


def encode(value: Expression, encoding: Encoding | None) -> Expression:
    if encoding is None:
        return value
    if value.dtype is not FLOAT32:
        return cast(value + encoding.offset if encoding.offset else value, encoding.stored)
    bits = reinterpret(value, UINT32)
    to_nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return cast(select(is_nan(value), 0x7FC0, to_nearest_even), UINT16)


def decode(stored: Expression, encoding: Encoding, dtype: DataType) -> Expression:
    if dtype is FLOAT32:
        return reinterpret(cast(stored, UINT32) << 16, FLOAT32)
    return cast(stored, dtype) - encoding.offset if encoding.offset else cast(stored, dtype)


class DotStep(NamedTuple):
    dot: Dot
    lane: int | None  # The left operand's word that serves all lanes, where it has several.

    @property
    def name(self) -> str:
        return f"{self.dot.name} {self.lane}"


def dot_add(step: DotStep, left: Expression, right: Expression, sums: Expression) -> Expression:
    return make(Opcode.DOT_ADD, sums.dtype, (left, right, sums), step, sums.lanes)


def step_of(node: Expression) -> DotStep:
    assert isinstance(node.attribute, DotStep)
    return node.attribute


def written_out(node: Expression) -> Expression:
    """The meaning of a `Dot` of one row, in plain operations."""
    (left, right, sums), (dot, position) = node.operands, step_of(node)
    assert dot.rows == 1
    if position is not None:
        left = lane(left, position) if left.lanes > 1 else left
    for number in range(dot.depth):
        first, second = (
            _element(words, number, stored, sums.dtype)
            for words, stored in ((left, dot.left), (right, dot.right))
        )
        sums = multiply_add(broadcast(first, sums.lanes), second, sums)
    return sums


def _element(words: Expression, number: int, stored: DataType, dtype: DataType) -> Expression:
    if words.dtype is stored:
        return cast(words, dtype)
    bits = 8 * stored.size
    at_top = reinterpret(words, INT32 if stored.is_signed else UINT32) << 32 - bits * (number + 1)
    element = at_top >> 32 - bits
    return reinterpret(element << 16 if dtype is FLOAT32 else element, dtype)
