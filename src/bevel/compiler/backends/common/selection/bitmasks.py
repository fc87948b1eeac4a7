"""Finds the points of an axis that pass a test, with one branch for each group of 32.

Vectors make the tests, and each result is one bit of a word. So points that fail cost a fraction of
a cycle, and only those that pass are visited one by one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.vectors import Lanes, vector_steps
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    broadcast,
    cast,
    lane,
    reinterpret,
    select,
    shuffle,
    vector_of,
)
from bevel.compiler.ir.expression import ZERO, Expression, constant
from bevel.compiler.ir.rewrite import bind
from bevel.support.types import FLOAT32, INDEX, INT32, UINT32
from bevel.targets import Target

_NO_BITS = constant(0, UINT32)


def group_size(target: Target) -> int:
    """A microcontroller's is one vector, since each is a copy of the test's code."""
    return 32 if target.isa.has_vectors and not target.is_bare_metal else target.isa.lanes


class Group(NamedTuple):
    start: Expression
    bits: Expression  # A mutable word, with a bit for each point that passes.
    is_last: Expression

    def passing(self, emitter: Emitter) -> Iterator[Expression]:
        """Loops over those points, in order."""
        bits = self.bits
        for _ in emitter.loop_while(~bits.equals(0)):
            step = _trailing_zeros(bits) if group_size(emitter.target) > 1 else ZERO
            yield emitter.let(self.start + step, "point")
            emitter.assign(bits, bits & (bits - 1) if step is not ZERO else _NO_BITS)


def tested_groups(
    emitter: Emitter, test: Expression, axis: Expression, stop: Expression
) -> Iterator[Group]:
    """Loops over the groups of `axis` before `stop`."""
    size, width = group_size(emitter.target), emitter.target.isa.lanes
    count = index.ceiling_divide(stop, size)
    for number in emitter.loop("group", index.ceiling_divide(axis.extent, size), 0, count):
        start, bits = number * size, emitter.mutable(broadcast(_NO_BITS, width), "bits")
        for is_whole in emitter.branch(start + size <= stop):
            for first, lanes in _vectors(emitter, size, None if is_whole else stop % size):
                passes = lanes.vectorize(bind(test, {axis: start + first + lanes.position}))
                emitter.assign(bits, bits | select(passes, _bits_for(lanes, first), 0))
        yield Group(start, emitter.mutable(_joined(bits), "word"), number.equals(count - 1))


def _vectors(
    emitter: Emitter, size: int, rest: Expression | None
) -> Iterator[tuple[Expression, Lanes]]:
    """Where each vector of a group starts. Those of a whole group are written out."""
    width = emitter.target.isa.lanes
    if rest is None:
        full = Lanes.full(width, emitter.target.isa.has_shuffles)
        yield from ((constant(first), full) for first in range(0, size, width))
        return
    for at, lanes in vector_steps(emitter, rest, width, ZERO, index.ceiling_divide(rest, width)):
        yield at - lanes.position, lanes


def _bits_for(lanes: Lanes, first: Expression) -> Expression:
    bits = [constant(1 << number, UINT32) for number in range(lanes.width)]
    own = lanes.or_else(vector_of(bits), _NO_BITS) if lanes.width > 1 else bits[0]
    return own << cast(first, UINT32)


def _joined(bits: Expression) -> Expression:
    """The union of the lanes. Each step folds one half onto the other."""
    while (half := bits.lanes // 2) > 1:
        bits = shuffle(bits, bits, range(half)) | shuffle(bits, bits, range(half, 2 * half))
    return lane(bits, 0) | lane(bits, 1) if half else bits


def _trailing_zeros(bits: Expression) -> Expression:
    """The exponent of the lowest bit, as a float. Not every CPU has an instruction for it."""
    lowest = cast(reinterpret(bits & -bits, INT32), FLOAT32)
    return cast((reinterpret(lowest, INT32) >> 23 & 0xFF) - 127, INDEX)
