"""Multiplies a few words of block-quantized weights by a tile's rows, with one kind of instruction.

The weights are unpacked in registers, and each vector of them then serves all the rows.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.backends.cpu.blocks.recognition import BlockGemm
from bevel.compiler.backends.cpu.gemm.microkernel import Accumulators, add_products
from bevel.compiler.backends.cpu.gemm.paired_microkernel import by_row, pairs_of
from bevel.compiler.ir.arithmetic import broadcast, cast, lane, reinterpret, shuffle
from bevel.compiler.ir.blocks import PANEL, BlockEncoding
from bevel.compiler.ir.encodings import DotStep, dot_add
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.loops import Buffer
from bevel.support.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, DataType
from bevel.targets import Instruction
from bevel.targets.records import Dot, InstructionSet

_GROUP = 4  # Neighbours along K that a shift and a mask get out of a word.
# With numbers of up to 4 bits, the products of so many elements sum to less than 2**15 in pairs.
_MOST_IN_CHUNK = 32
_NIBBLE = 4


class Chunk(NamedTuple):
    """Where the words that are unrolled together begin."""

    rows: Sequence[Buffer]
    columns: Sequence[Buffer]  # Of words, for each vector.
    zeros: Sequence[Expression]  # The zero points of those vectors.


@dataclass(frozen=True)
class Products(ABC):
    instruction: Instruction
    encoding: BlockEncoding
    isa: InstructionSet

    @property
    def words(self) -> int:
        """In a chunk."""
        most, whole = _MOST_IN_CHUNK // self.encoding.per_word, self.encoding.words_in_block
        return max(count for count in range(1, most + 1) if whole % count == 0)

    @property
    def registers(self) -> int:
        """That the sums of one vector of columns take."""
        return 1

    @property
    def steps(self) -> int:
        """How many instructions add to each of those in a block."""
        return self.encoding.words_in_block * self.encoding.per_word // self.instruction.depth

    @property
    def unpacking(self) -> float:
        """The operations that it takes to get the weights of one such step."""
        return 0 if self.encoding.bits == 8 else 1.5

    @property
    def offset(self) -> int:
        """What is taken off each number before it is multiplied."""
        return 0

    def start(self, emitter: Emitter, rows: int, vectors: int) -> Accumulators:
        return self._cleared(emitter, rows, vectors, INT32, self.isa.lanes)

    @abstractmethod
    def add(self, emitter: Emitter, sums: Accumulators, chunk: Chunk) -> None: ...

    def by_row(self, sums: Accumulators) -> Accumulators:
        return sums

    def _cleared(
        self, emitter: Emitter, rows: int, vectors: int, dtype: DataType, lanes: int
    ) -> Accumulators:
        zero = broadcast(constant(0, dtype), lanes)
        return [[emitter.mutable(zero, "part") for _ in range(vectors)] for _ in range(rows)]

    def _word(self, column: Buffer, number: int) -> Expression:
        lanes = Lanes.full(self.isa.lanes)
        return lanes.vectorize(column.read(number * PANEL + lanes.position))

    def _lefts(self, emitter: Emitter, chunk: Chunk, steps: int) -> Iterator[list[Expression]]:
        """For each step, the rows' operands: scalars, or vectors with a lane for it."""
        width = self.instruction.left_lanes
        for start in range(0, steps, width):
            lanes = Lanes(width, constant(min(width, steps - start)))
            loads = [lanes.vectorize(row.read(start + lanes.position)) for row in chunk.rows]
            held = loads if width == 1 else [emitter.let(one, "left") for one in loads]
            yield from itertools.repeat(held, int(lanes.count))


class FloatProducts(Products):
    """Each number is widened and has its zero point taken off, which is exact."""

    @property
    def words(self) -> int:
        return 1

    @property
    def unpacking(self) -> float:
        return 2 + (len(self.encoding.levels) or 2)

    def start(self, emitter: Emitter, rows: int, vectors: int) -> Accumulators:
        return self._cleared(emitter, rows, vectors, FLOAT32, self.isa.lanes)

    def add(self, emitter: Emitter, sums: Accumulators, chunk: Chunk) -> None:
        encoding, width = self.encoding, self.instruction.left_lanes
        for step, lefts in enumerate(self._lefts(emitter, chunk, encoding.per_word)):
            shift = 8 * (step % _GROUP) + encoding.bits * (step // _GROUP)
            numbers = (self._word(one, 0) >> shift & 2**encoding.bits - 1 for one in chunk.columns)
            levels = (encoding.decode(one, FLOAT32) for one in numbers)
            rights = [
                emitter.let(level - zero if encoding.zero else level, "right")
                for level, zero in zip(levels, chunk.zeros, strict=True)
            ]
            for left, totals in zip(lefts, sums, strict=True):
                element = lane(left, step % width) if width > 1 else left
                add_products(
                    emitter, self.instruction, None, totals, [(element, one) for one in rights]
                )
                for total in totals:
                    emitter.pin(total)


class _OfBytes(Products):
    @property
    def _dot(self) -> Dot:
        assert self.instruction.dot
        return self.instruction.dot

    @property
    def _steps_in_chunk(self) -> int:
        return self.words * self.encoding.per_word // _GROUP

    def _bytes(self, column: Buffer, step: int) -> Expression:
        """Four numbers of each column."""
        bits = self.encoding.bits
        word, field = divmod(step, 8 // bits)
        whole = reinterpret(self._word(column, word), UINT8)
        if bits == 8:
            return whole ^ self.offset if self.offset else whole
        return whole >> bits * field & (1 << bits) - 1

    def _add_step(
        self,
        emitter: Emitter,
        sums: Accumulators,
        lefts: Sequence[Expression],
        numbers: Sequence[Expression],
        step: int,
    ) -> None:
        """The numbers are unsigned, so they go on the left where the instruction has that so."""
        instruction, dot = self.instruction, self._dot
        operand = {1: INT8, 2: INT16, 4: INT32}[dot.depth]
        weights = [emitter.let(reinterpret(one, operand), "right") for one in numbers]
        position = step % instruction.left_lanes if instruction.left_lanes > 1 else None
        for left, totals in zip(lefts, sums, strict=True):
            if position is None:
                left = emitter.let(reinterpret(broadcast(left, self.isa.lanes), operand), "left")
            factors = [(one, left) if dot.left is UINT8 else (left, one) for one in weights]
            add_products(emitter, instruction, DotStep(dot, position), totals, factors)


class DotProducts(_OfBytes):
    """Into int32, as with VNNI and SDOT."""

    @property
    def offset(self) -> int:
        return 128 if self.encoding.bits == 8 and self._dot.left is INT8 else 0

    def add(self, emitter: Emitter, sums: Accumulators, chunk: Chunk) -> None:
        for step, lefts in enumerate(self._lefts(emitter, chunk, self._steps_in_chunk)):
            numbers = [self._bytes(one, step) for one in chunk.columns]
            self._add_step(emitter, sums, lefts, numbers, step)


class PairedProducts(DotProducts):
    """Of two rows by two columns, as with SMMLA. It takes two steps at a time."""

    @property
    def unpacking(self) -> float:
        return 2 * super().unpacking + 2

    def start(self, emitter: Emitter, rows: int, vectors: int) -> Accumulators:
        return super().start(emitter, (rows + 1) // 2, 2 * vectors)

    def add(self, emitter: Emitter, sums: Accumulators, chunk: Chunk) -> None:
        lanes, dot = Lanes.full(_GROUP), DotStep(self._dot, None)
        for step in range(0, self._steps_in_chunk, 2):
            half, start = step // 2 % 2, step - step % _GROUP
            loads = (lanes.vectorize(row.read(start + lanes.position)) for row in chunk.rows)
            pairs = pairs_of([reinterpret(one, INT64) for one in loads])
            joined = (reinterpret(shuffle(*pair, [half, half + 2]), INT32) for pair in pairs)
            lefts = [emitter.let(one, "pair") for one in joined]
            for at, (column, first) in enumerate(itertools.product(chunk.columns, (0, 2))):
                both = (reinterpret(self._bytes(column, step + one), INT32) for one in (0, 1))
                order = [first, first + _GROUP, first + 1, first + 1 + _GROUP]
                right = emitter.let(shuffle(next(both), next(both), order), "right")
                for left, totals in zip(lefts, sums, strict=True):
                    emitter.assign(totals[at], dot_add(dot, left, right, totals[at]))

    def by_row(self, sums: Accumulators) -> Accumulators:
        return by_row(sums)


class ShortProducts(_OfBytes):
    """Into int16, which is widened after each chunk. Numbers of 8 bits go a nibble at a time."""

    @property
    def registers(self) -> int:
        return 2 // self._dot.depth

    @property
    def steps(self) -> int:
        return self.encoding.size // _GROUP * len(self._shifts)

    @property
    def unpacking(self) -> float:
        return 1.5

    @property
    def _shifts(self) -> range:
        return range(0, self.encoding.bits, _NIBBLE)

    def add(self, emitter: Emitter, sums: Accumulators, chunk: Chunk) -> None:
        lanes = self.isa.lanes * _GROUP // self._dot.depth
        for shift in self._shifts:
            parts = self._cleared(emitter, len(chunk.rows), len(chunk.columns), INT16, lanes)
            for step, lefts in enumerate(self._lefts(emitter, chunk, self._steps_in_chunk)):
                numbers = [self._bytes(one, step) for one in chunk.columns]
                if len(self._shifts) > 1:
                    numbers = [one >> shift & 2**_NIBBLE - 1 for one in numbers]
                # With nothing to add to yet, the C compiler drops an addition that is in plain C.
                own = (
                    self
                    if step
                    else replace(self, instruction=replace(self.instruction, addition=""))
                )
                own._add_step(emitter, parts, lefts, numbers, step)
            for total, part in zip(itertools.chain(*sums), itertools.chain(*parts), strict=True):
                emitter.assign(total, self._widened(part, 2**shift, total))

    def _widened(self, part: Expression, factor: int, total: Expression) -> Expression:
        """`total`, plus `factor` times the sum of each column's lanes."""
        if part.lanes > 2 * total.lanes:
            even, odd = _alternate_lanes(part)
            part = even + odd
        dots = (one.dot for one in self.isa.instructions if one.dtype is INT32 and one.dot)
        if pairs := [dot for dot in dots if (dot.left, dot.depth) == (INT16, 2)]:
            factors = broadcast(constant(factor * 0x10001, INT32), total.lanes)
            return dot_add(DotStep(pairs[0], None), reinterpret(part, INT32), factors, total)
        even, odd = (cast(one, INT32) for one in _alternate_lanes(part))
        return total + (even + odd) * factor


def _alternate_lanes(vector: Expression) -> list[Expression]:
    return [shuffle(vector, vector, range(first, vector.lanes, 2)) for first in (0, 1)]


def products_for(gemm: BlockGemm, isa: InstructionSet) -> dict[str, Products]:
    """All that can multiply its operands, by the instruction's name."""
    encoding = gemm.matrix.encoding
    if not gemm.activations:
        return {"float": FloatProducts(gemm.instruction, encoding, isa)}
    found: dict[str, Products] = {}
    for one in isa.instructions:
        if not one.dot or one.dot.right is not INT8:
            continue
        if one.dtype is INT16:
            found[one.dot.name] = ShortProducts(one, encoding, isa)
        elif not one.dot.adds_pairs:
            kind = PairedProducts if one.rows == 2 else DotProducts
            found[one.dot.name] = kind(one, encoding, isa)
    return found
