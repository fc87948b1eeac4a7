"""Copies a row of the left operand into scratch memory, as a tile's instruction wants it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.gemm import Gemm
from bevel.compiler.backends.common.nest import Axes, coordinates
from bevel.compiler.backends.common.vectors import Lanes, least_margin
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import all_of, cast, conjuncts, reinterpret
from bevel.compiler.ir.encodings import IntegerEncoding, encode, of_integers
from bevel.compiler.ir.expression import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expression,
    Load,
    Opcode,
    constant,
    variable,
)
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import Buffer, buffer_of
from bevel.compiler.ir.rewrite import bind
from bevel.support.types import INT8, INT16, INT32, UINT8, UINT32, DataType
from bevel.targets import Instruction, Target

_MOST_UNROLLED = 32  # Pieces of a row.
_STARTING_A_RUN = 6  # In instructions.
_WORD = 4


@dataclass(frozen=True)
class Im2col:
    source: Buffer
    k: Axes
    stored: DataType
    encoding: IntegerEncoding | None
    # Whether each word of bytes is split into its even and its odd ones, as two pairs of int16.
    is_shuffled: bool = False

    @classmethod
    def of(cls, gemm: Gemm, instruction: Instruction) -> Im2col | None:
        """None if the instruction cannot hold the elements. Offsets stay: first sums undo them."""
        source = buffer_of(gemm.left)
        encoding, dot, known = of_integers(source.encoding), instruction.dot, (source, gemm.k)
        if not dot:
            return cls(*known, instruction.dtype, None)
        if not encoding or encoding.stored.size > dot.left.size:
            return None
        if dot.right_order and encoding.stored is INT8 and _is_in_words(gemm):
            return cls(
                *known, INT16, IntegerEncoding(INT16, encoding.offset + 128), is_shuffled=True
            )
        if (encoding.stored, dot.left) == (UINT8, INT8):
            return cls(*known, INT8, IntegerEncoding(INT8, encoding.offset - 128))
        fits = encoding.stored is dot.left or encoding.stored.size < dot.left.size
        return cls(*known, dot.left, replace(encoding, stored=dot.left)) if fits else None

    @property
    def is_copy(self) -> bool:
        return self.encoding == self.source.encoding

    def cost(self, target: Target) -> float:
        each = 2 / self._width(target) + 0.75 * self.is_shuffled
        return int(points_in(self.k)) * (each + _STARTING_A_RUN / int(self.k[-1].extent))

    def write(self, emitter: Emitter, left: Expression, rows: Buffer, start: Expression) -> None:
        """Most windows lie inside the feature map. Those need no tests, and have longer runs."""
        guard, offset = (left.guard, left.offset) if isinstance(left, Load) else (FALSE, ZERO)
        for is_inside in emitter.branch(self._is_inside(guard)):
            if is_inside:
                axes, joined = _joined(self.k, offset)
                self._runs(emitter, axes, (TRUE, joined), rows, start)
            else:
                self._runs(emitter, self.k, (guard, offset), rows, start)

    def _is_inside(self, guard: Expression) -> Expression:
        def for_all(test: Expression) -> Expression:
            if test.variables.isdisjoint(self.k):
                return test
            is_order = test.opcode is Opcode.NONNEGATIVE
            least = least_margin(test.operands[0], set(self.k)) if is_order else None
            return FALSE if least is None else least >= 0

        return all_of(map(for_all, conjuncts(guard)))

    def _width(self, target: Target) -> int:
        """How many contiguous elements are moved at once."""
        if self.is_shuffled:
            return _WORD
        is_wide = self.is_copy or target.isa.has_vectors
        return max(target.isa.vector_bytes // self.stored.size, 1) if is_wide else 1

    def _runs(
        self,
        emitter: Emitter,
        axes: Axes,
        place: tuple[Expression, Expression],
        rows: Buffer,
        start: Expression,
    ) -> None:
        *outer, run = axes
        is_whole = run not in place[0].variables and index.stride_along(place[1], run) is ONE
        width = self._width(emitter.target) if is_whole else 1
        pieces = math.ceil(int(run.extent) / width)
        is_short = place[0] is TRUE and int(points_in(outer)) * pieces <= _MOST_UNROLLED
        for at in _points(emitter, outer, is_short):
            guard, offset = (bind(one, at) for one in place)
            first = start + index.flatten([*at.values(), ZERO], [one.extent for one in axes])
            for is_inside in emitter.branch(guard if is_whole else TRUE):
                for position, lanes in _pieces(emitter, int(run.extent), width):
                    here = {run: position + lanes.position}
                    test = FALSE if not is_inside else TRUE if is_whole else bind(guard, here)
                    self._move(emitter, (bind(offset, here), test), lanes, rows, first + position)

    def _move(
        self,
        emitter: Emitter,
        element: tuple[Expression, Expression],
        lanes: Lanes,
        rows: Buffer,
        place: Expression,
    ) -> None:
        (offset, guard), encoding = element, of_integers(self.source.encoding)
        if guard is TRUE and self.is_shuffled:
            word = reinterpret(lanes.vectorize(self.source.raw.read(offset)), UINT32) ^ 0x80808080
            words = emitter.view(rows, INT32, place)
            for half in 0, 1:
                emitter.store(words, half, cast(word >> 8 * half & 0x00FF00FF, INT32))
            return
        if guard is TRUE and encoding and self.encoding and encoding.offset == self.encoding.offset:
            value = cast(self.source.raw.read(offset), self.stored)
        else:
            value = encode(self.source.read(offset, guard), self.encoding)
        emitter.store(rows, place, lanes.vectorize(value), lanes.count)


def _is_in_words(gemm: Gemm) -> bool:
    guard, offset, run = gemm.left.guard, gemm.left.offset, gemm.k[-1]
    is_whole = run not in guard.variables and index.stride_along(offset, run) is ONE
    return is_whole and int(run.extent) % _WORD == 0


def _joined(axes: Axes, offset: Expression) -> tuple[Axes, Expression]:
    """Makes one run of the last axes, as far as they follow each other in memory."""
    while len(axes) > 1:
        *others, outer, inner = axes
        strides = index.stride_along(offset, outer), index.stride_along(offset, inner)
        if strides[0] is not inner.extent or strides[1] is not ONE:
            break
        whole = variable("run", outer.extent * inner.extent)
        axes, offset = (*others, whole), bind(offset, coordinates(whole, (outer, inner)))
    return axes, offset


def _points(
    emitter: Emitter, axes: Sequence[Expression], is_unrolled: bool
) -> Iterator[dict[Expression, Expression]]:
    if not axes:
        yield {}
        return
    extent = int(axes[0].extent)
    for counter in map(constant, range(extent)) if is_unrolled else emitter.loop("tap", extent):
        yield from ({axes[0]: counter} | rest for rest in _points(emitter, axes[1:], is_unrolled))


def _pieces(emitter: Emitter, length: int, width: int) -> Iterator[tuple[Expression, Lanes]]:
    """A last piece that would stick out overlaps the one before it, if there is one."""
    whole, full = length // width, Lanes.full(width)
    unroll = whole if whole <= 12 else 4
    rounds = whole // unroll if whole else 0
    for turn in emitter.loop("turn", rounds):
        yield from (((turn * unroll + at) * width, full) for at in range(unroll))
    yield from ((constant(at * width), full) for at in range(rounds * unroll, whole))
    if length % width and whole:
        yield constant(length - width), full
    elif length % width and emitter.target.isa.has_vectors:
        yield ZERO, Lanes(width, constant(length))
    elif length % width:
        yield from ((constant(at), Lanes.full(1)) for at in range(length))
