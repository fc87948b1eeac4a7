"""Vectorization: one expression for several neighbouring points of an axis."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bevel.compiler.backends.common.borders import straightened
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.shuffles import picked
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    all_of,
    broadcast,
    cast,
    clamp,
    conjuncts,
    lane,
    minimum,
    select,
    vector_of,
)
from bevel.compiler.ir.expression import (
    ONE,
    TRUE,
    ZERO,
    Expression,
    Index,
    Load,
    Opcode,
    Reduce,
    coerce,
    constant,
    find_all,
    make,
    variable,
    walk,
)
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import bind, rebuild, substitute
from bevel.support.types import INDEX, INT32, INT64, DataType


class Cover(NamedTuple):
    """Contiguous loads that hold the elements of a strided one, and nothing beyond its ends."""

    starts: list[int]  # From the first lane's element.
    lanes: Lanes
    positions: list[int]  # Of each lane's element, among the lanes of those loads.


def _cover(places: list[int], width: int) -> Cover:
    length = min(max(places) - min(places) + 1, width)
    starts: list[int] = []
    found = {}
    for place in sorted(places):
        if not starts or place >= starts[-1] + length:
            starts.append(min(place, max(places) + 1 - length))
        found[place] = (len(starts) - 1) * width + place - starts[-1]
    lanes = Lanes(max(2 ** (length - 1).bit_length(), 2), constant(length))
    return Cover(starts, lanes, [found[places[min(at, len(places) - 1)]] for at in range(width)])


@dataclass(frozen=True)
class Lanes:
    """`width` lanes, of which the first `count` are in use. The rest touch no memory."""

    width: int
    count: Expression
    has_shuffles: bool = True  # As in `InstructionSet`. Without, it writes the least code.

    @classmethod
    def full(cls, width: int, has_shuffles: bool = True) -> Lanes:
        return cls(width, constant(width), has_shuffles)

    @property
    def is_full(self) -> bool:
        return self.count.known == self.width

    @functools.cached_property
    def position(self) -> Expression:
        """The variable that stands for the lane in a scalar expression."""
        return ZERO if self.width == 1 else variable("lane", self.count.known or self.width)

    def vectorize(
        self,
        root: Expression,
        vectors: Mapping[Expression, Expression] | None = None,
        loaded: Mapping[Expression, Expression] | None = None,
    ) -> Expression:
        """`vectors` gives the values of scalars in `root` that differ from lane to lane.

        `loaded` gives those of loads that depend on the lane already.
        """
        position = self.position
        if self.width == 1:
            return substitute(root, vectors) if vectors else root
        # As loads of a lane, those look like anything else that varies.
        marks = {one: Buffer(f"{one}", one.dtype).read(position) for one in vectors or {}}
        given = {marks[one]: vector for one, vector in (vectors or {}).items()} | dict(loaded or {})
        root = substitute(root, marks) if marks else root

        def varies(node: Expression) -> bool:
            return position in node.variables

        done: dict[Expression, Expression] = {}
        for node in walk([root], lambda node: varies(node) and not _is_by_position(node)):
            if not varies(node):
                done[node] = node
            elif type(node) is Load:
                done[node] = given[node] if node in given else self._load(node)
            elif _is_by_position(node):
                done[node] = self._from_indices(node)
            else:
                done[node] = rebuild(node, [done[operand] for operand in node.operands])
        return broadcast(done[root], self.width)

    def or_else(self, vector: Expression, fill: Expression) -> Expression:
        """`vector`, with `fill` in the lanes that are not in use."""
        if self.is_full:
            return vector
        return select(self._numbers(INT32) < cast(self.count, INT32), vector, fill)

    def store(
        self, emitter: Emitter, buffer: Buffer, offset: Expression, vector: Expression
    ) -> None:
        start = self._start_if_contiguous(offset)
        if start is not None:
            emitter.store(buffer, start, vector, self.count)
            return
        held = emitter.let(vector)
        for number in range(int(self.position.extent)):
            for _ in emitter.when(number < self.count):
                emitter.store(buffer, self.at(offset, number), lane(held, number))

    def cover(self, offset: Expression) -> Cover | None:
        """Where the lanes' elements lie so near that shuffling beats loading them one by one."""
        if not self.has_shuffles or not self.count.known:
            return None
        terms = index.terms_of(offset).items()
        pattern = index.combine(term for term in terms if self.position in term[0].variables)
        if pattern.variables != {self.position} or pattern.sources:
            return None
        first = self.at(pattern, 0)
        places = [self.at(pattern, at) - first for at in range(int(self.count))]
        if not all(place.is_constant for place in places):
            return None
        cover = _cover(list(map(int, places)), self.width)
        return cover if 2 * len(cover.starts) <= len(places) else None

    def at(self, node: Expression, number: Index) -> Expression:
        """A scalar, in one lane."""
        return bind(node, {self.position: coerce(number)})

    def each(self, node: Expression) -> list[Expression]:
        """A scalar, in each lane. Those that are not in use repeat the last that is."""
        return [self.at(node, minimum(number, self.count - 1)) for number in range(self.width)]

    def is_scattered(self, offset: Expression) -> bool:
        return self.position in offset.variables and self._start_if_contiguous(offset) is None

    def when_broadcast(self, offset: Expression) -> Expression | None:
        """For a contiguous offset along an axis that may turn out to be broadcast."""
        stride = index.stride_along(offset, self.position)
        if stride is None or stride.opcode is not Opcode.SELECT:
            return None
        return stride.operands[0] if stride.operands[1:] == (ZERO, ONE) else None

    def load_from(self, like: Load, start: Expression, guard: Expression = TRUE) -> Expression:
        """A contiguous load, with the source and the guard of a scalar one."""
        operands = (like.guard & guard, start, self.count)
        return make(Opcode.VECTOR_LOAD, like.dtype, operands, like.source, self.width)

    def _start_if_contiguous(self, offset: Expression) -> Expression | None:
        start = offset - self.position
        return None if self.position in start.variables else start

    def _load(self, node: Load) -> Expression:
        offset = node.offset
        if self.position in node.guard.variables:
            return vector_of(self.each(node))
        if (start := self._start_if_contiguous(offset)) is not None:
            return self.load_from(node, start)
        first = self.at(offset, 0)
        if cover := self.cover(offset):
            loads = [cover.lanes.load_from(node, first + start) for start in cover.starts]
            return picked(loads, cover.positions)
        if (is_still := self.when_broadcast(offset)) is not None:
            single = broadcast(rebuild(node, (node.guard & is_still, first)), self.width)
            return select(is_still, single, self.load_from(node, first, ~is_still))
        return self._gathered(node)

    def _gathered(self, load: Load) -> Expression:
        """Lane by lane, but places that are worked out from data are still vectors until then."""
        places = [one for one in computed_places(load.offset) if self.position in one.variables]
        if not (places and self.is_full and self.has_shuffles):
            return vector_of(self.each(load))
        vectors = {cast(place, INDEX): self.vectorize(place) for place in places}
        elements = []
        for number in range(self.width):
            here = {node: cast(lane(vector, number), INDEX) for node, vector in vectors.items()}
            elements.append(self.at(substitute(load, here), number))
        return vector_of(elements)

    def _from_indices(self, node: Expression) -> Expression:
        """A position is the first lane's plus a constant vector, as a number or in a test."""
        stride = (
            None if node.dtype is INDEX else index.stride_along(node.operands[0], self.position)
        )
        step = stride.known if stride is not None and self.is_full and self.has_shuffles else None
        if node.opcode is Opcode.CAST and node.dtype in (INT32, INT64) and step == 1:
            return self.at(node, 0) + self._numbers(node.dtype)
        if node.opcode is Opcode.NONNEGATIVE and step in (1, -1):
            margin = cast(clamp(self.at(node.operands[0], 0), -self.width, self.width), INT32)
            numbers = self._numbers(INT32)
            return numbers >= -margin if step == 1 else numbers <= margin
        return vector_of(self.each(node))

    def _numbers(self, dtype: DataType) -> Expression:
        return vector_of([constant(number, dtype) for number in range(self.width)])


def computed_places(*offsets: Expression) -> list[Expression]:
    """The integers in them that come from float coordinates, as in sampling."""
    nodes = walk(offsets, lambda node: node.opcode is not Opcode.CAST)
    integers = (node.operands[0] for node in nodes if node.opcode is Opcode.CAST)
    return [one for one in integers if any(part.dtype.is_float for part in walk([one]))]


def _is_by_position(node: Expression) -> bool:
    """Whether a node is worked out from indices, which are never vectors."""
    if node.opcode is Opcode.REDUCE:
        return False
    return node.dtype is INDEX or any(operand.dtype is INDEX for operand in node.operands)


def vector_steps(
    emitter: Emitter,
    extent: Expression,
    width: int,
    first: Expression,
    end: Expression,
    *,
    may_repeat: bool = False,
) -> Iterator[tuple[Expression, Lanes]]:
    """Covers the vectors from `first` up to `end` of an axis, of which the last may be partial.

    Yields the axis's value, in terms of the lane, and the lanes in use. Where points
    `may_repeat`, the last vector is whole if it can be, and overlaps the one before it.
    """
    whole, rest = extent // width, extent % width
    full = Lanes.full(width, emitter.target.isa.has_shuffles)
    partial = replace(full, count=rest)
    for step in emitter.loop("step", whole, first, minimum(end, whole)):
        yield step * width + full.position, full
    reaches_tail = TRUE if end is index.ceiling_divide(extent, width) else end > whole
    for _ in emitter.when(reaches_tail & (rest > 0)):
        if may_repeat and full.has_shuffles and index.is_nonnegative(extent - width):
            yield extent - width + full.position, full
        else:
            yield whole * width + partial.position, partial


def split_at_borders(
    emitter: Emitter, values: list[Expression], lanes: Lanes
) -> Iterator[list[Expression]]:
    """Padding along the vector has to go lane by lane, but only in vectors that meet it.

    Yields `values` with plain loads, where those are right, and then as they are.
    """
    plain: dict[Expression, Expression] = {}
    margins: list[Expression] = []
    axes = {lanes.position, *(axis for node in find_all(Reduce, *values) for axis in node.axes)}
    for bent, straight, needed in _bends(values, lanes):
        least = [one for margin in needed if (one := least_margin(margin, axes)) is not None]
        if needed and len(least) == len(needed):
            plain[bent] = straight
            margins += least
    for is_inside in emitter.branch(all_of(margin >= 0 for margin in margins)):
        yield [substitute(value, plain) for value in values] if is_inside and plain else values


def _bends(
    values: list[Expression], lanes: Lanes
) -> Iterator[tuple[Expression, Expression, Sequence[Expression]]]:
    """Tests and offsets that differ by lane, each with what it is where some margins hold."""
    for load in find_all(Load, *values):
        for test in conjuncts(load.guard):
            if test.opcode is Opcode.NONNEGATIVE and lanes.position in test.variables:
                yield test, TRUE, test.operands
        if lanes.has_shuffles:
            yield load.offset, *straightened(load.offset, lanes.position)


def least_margin(margin: Expression, axes: set[Expression]) -> Expression | None:
    for axis in margin.variables & axes:
        stride = index.stride_along(margin, axis)
        if stride is None or stride.known is None:
            return None
        margin = bind(margin, {axis: axis.extent - 1 if stride.known < 0 else constant(0)})
    return margin
