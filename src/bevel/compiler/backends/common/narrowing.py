"""Stores clamped integers in 8 or 16 bits, two vectors at a time.

One saturating instruction packs both into a register of int16, and what is left of the clamp and
the offset is then done once for both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.ir.arithmetic import (
    broadcast,
    cast,
    clamp,
    maximum,
    minimum,
    reinterpret,
    shuffle,
    spelled,
)
from bevel.compiler.ir.encodings import encode
from bevel.compiler.ir.expression import Constant, Expression, Opcode, constant
from bevel.compiler.ir.loops import Buffer
from bevel.support.types import FLOAT32, INT16, INT32, INT64, UINT8, DataType
from bevel.targets.records import InstructionSet


class Narrowing(NamedTuple):
    """What is stored is `clamp(wide, low, high) + offset`."""

    wide: Expression  # A float is rounded first.
    low: int
    high: int
    offset: int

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
            both = emitter.let(self._packed(emitter.target.isa, pair, buffer.raw.dtype))
            if others == [first + width]:
                emitter.store(buffer.raw, first, both)
                continue
            for start, half in zip([first, *others], (0, width), strict=False):
                emitter.store(buffer.raw, start, shuffle(both, both, range(half, half + width)))

    def _packed(
        self, isa: InstructionSet, pair: Sequence[Expression], stored: DataType
    ) -> Expression:
        if self.wide.dtype is FLOAT32:
            high = broadcast(constant(self.high, FLOAT32), isa.lanes)
            pair = [spelled(Opcode.ROUND_WITHIN, isa.round_below, one, high) for one in pair]
        fours = reinterpret(spelled(Opcode.PACK, isa.pack, pair[0], pair[-1]), INT64)
        in_order = [*range(0, fours.lanes, 2), *range(1, fours.lanes, 2)]
        both = reinterpret(shuffle(fours, fours, in_order), INT16)
        both = both if self.wide.dtype is FLOAT32 else minimum(both, self.high)
        ends = self.low + self.offset, self.high + self.offset
        if stored is UINT8 and ends == (0, UINT8.highest) and self.offset >= 0:
            return cast(clamp(both + self.offset, *ends), UINT8)  # Another saturating pack.
        return cast(maximum(both, self.low) + self.offset, stored)


def as_narrowing(value: Expression, buffer: Buffer) -> Narrowing | None:
    value = encode(value, buffer.encoding)
    if value.opcode is not Opcode.CAST or value.dtype.size > INT16.size:
        return None
    value, offset = _without(Opcode.ADD, value.operands[0])
    if value.opcode is Opcode.ROUND_WITHIN:
        value, *ends = value.operands
        low, high = (int(Constant.of(end).value) for end in ends)
    else:
        value, most = _without(Opcode.MINIMUM, value)
        value, least = _without(Opcode.MAXIMUM, value)
        if value.dtype is not INT32 or least is None or most is None:
            return None
        low, high = least, most
    fits = INT16.lowest <= low <= high <= INT16.highest and abs(offset or 0) <= INT16.highest
    return Narrowing(value, low, high, offset or 0) if fits else None


def _without(opcode: Opcode, value: Expression) -> tuple[Expression, int | None]:
    """The operand and the constant, if that is the value's last operation."""
    if value.opcode is opcode and (number := value.operands[1].known) is not None:
        return value.operands[0], number
    return value, None
