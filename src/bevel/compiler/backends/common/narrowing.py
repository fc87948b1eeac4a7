"""Stores clamped integers in 8 or 16 bits, two vectors at a time.

One saturating instruction packs both into a register of int16, and what is left of the clamp and
the offset is then done once for both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.ir.arithmetic import apply, cast, clamp, maximum, minimum, shuffle
from bevel.compiler.ir.encodings import encode
from bevel.compiler.ir.expression import Constant, Expression, Opcode
from bevel.compiler.ir.loops import Buffer
from bevel.support.types import INT16, INT32, UINT8, DataType

_LOWEST, _HIGHEST = int(INT16.lowest), int(INT16.highest)


class Narrowing(NamedTuple):
    """What is stored is `clamp(wide, low, high) + offset`."""

    wide: Expression
    low: int
    high: int | None  # Unless `wide` keeps below it already.
    offset: int
    fills_bytes: bool  # Whether that runs from 0 to 255, with an offset that is not negative.

    def store(
        self,
        emitter: Emitter,
        buffer: Buffer,
        starts: Sequence[Expression],
        vectors: Sequence[Expression],
    ) -> None:
        """Vectors of `wide`. An odd one out is packed with itself."""
        width = vectors[0].lanes
        for at in range(0, len(vectors), 2):
            (first, *others), pair = starts[at : at + 2], vectors[at : at + 2]
            both = emitter.let(self._packed(pair[0], pair[-1], buffer.raw.dtype))
            if others == [first + width]:
                emitter.store(buffer.raw, first, both)
                continue
            for start, half in zip([first, *others], (0, width), strict=False):
                emitter.store(buffer.raw, start, shuffle(both, both, range(half, half + width)))

    def _packed(self, first: Expression, second: Expression, stored: DataType) -> Expression:
        both = shuffle(first, second, range(2 * first.lanes))
        both = cast(clamp(both, _LOWEST, _HIGHEST), INT16)
        both = both if self.high is None else minimum(both, self.high)
        if stored is UINT8 and self.fills_bytes:  # The next packing saturates too.
            return cast(clamp(both + self.offset, 0, UINT8.highest), UINT8)
        return cast(maximum(both, self.low) + self.offset, stored)


def as_narrowing(value: Expression, buffer: Buffer) -> Narrowing | None:
    value = encode(value, buffer.encoding)
    if value.opcode is not Opcode.CAST or value.dtype.size > INT16.size:
        return None
    value, offset = _without(Opcode.ADD, value.operands[0])
    if is_rounded := value.opcode is Opcode.ROUND_WITHIN:
        low, high = (int(Constant.of(end).value) for end in value.operands[1:])
        value = apply(Opcode.ROUND_WITHIN, value.operands[0], _LOWEST, high)
    else:
        value, most = _without(Opcode.MINIMUM, value)
        value, least = _without(Opcode.MAXIMUM, value)
        if value.dtype is not INT32 or least is None or most is None:
            return None
        low, high = least, most
    offset = offset or 0
    if not (_LOWEST <= low <= high <= _HIGHEST and abs(offset) <= _HIGHEST):
        return None
    fills_bytes = offset >= 0 and (low + offset, high + offset) == (0, UINT8.highest)
    return Narrowing(value, low, None if is_rounded else high, offset, fills_bytes)


def _without(opcode: Opcode, value: Expression) -> tuple[Expression, int | None]:
    """The operand and the constant, if that is the value's last operation."""
    if value.opcode is opcode and (number := value.operands[1].known) is not None:
        return value.operands[0], number
    return value, None
