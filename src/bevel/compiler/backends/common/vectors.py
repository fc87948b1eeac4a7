"""Vectorization: one expression for several neighbouring points of an axis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.shuffles import picked
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    all_of,
    broadcast,
    cast,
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
    Load,
    Opcode,
    Reduce,
    constant,
    find_all,
    make,
    variable,
    walk,
)
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.rewrite import bind, rebuild, substitute
from bevel.support.types import INDEX, INT32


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
    has_shuffles: bool = True

    @classmethod
    def full(cls, width: int, has_shuffles: bool = True) -> Lanes:
        return cls(width, constant(width), has_shuffles)

    @property
    def is_full(self) -> bool:
        return self.count.known == self.width

    @property
    def position(self) -> Expression:
        """The variable that stands for the lane in a scalar expression."""
        return ZERO if self.width == 1 else variable("lane", self.count.known or self.width)

    def vectorize(
        self, root: Expression, vectors: Mapping[Expression, Expression] | None = None
    ) -> Expression:
        """`vectors` gives the values of scalars in `root` that differ from lane to lane."""
        position = self.position
        if self.width == 1:
            return substitute(root, vectors) if vectors else root
        # As loads of a lane, those look like anything else that varies.
        marks = {one: Buffer(f"{one}", one.dtype).read(position) for one in vectors or {}}
        given = {marks[one]: vector for one, vector in (vectors or {}).items()}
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
                done[node] = self._lane_by_lane(node)
            else:
                done[node] = self._operation(node, [done[operand] for operand in node.operands])
        return broadcast(done[root], self.width)

    def or_else(self, vector: Expression, fill: Expression) -> Expression:
        """`vector`, with `fill` in the lanes that are not in use."""
        if self.is_full:
            return vector
        numbers = vector_of([constant(number, INT32) for number in range(self.width)])
        return select(numbers < cast(self.count, INT32), vector, fill)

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
                emitter.store(buffer, self._at(offset, constant(number)), lane(held, number))

    def cover(self, offset: Expression) -> Cover | None:
        """Where the lanes' elements lie so near that shuffling beats loading them one by one."""
        if not self.has_shuffles or not self.count.known:
            return None
        terms = index.terms_of(offset).items()
        pattern = index.combine(term for term in terms if self.position in term[0].variables)
        if pattern.variables != {self.position} or pattern.sources:
            return None
        first = self._at(pattern, ZERO)
        places = [self._at(pattern, constant(at)) - first for at in range(int(self.count))]
        if not all(place.is_constant for place in places):
            return None
        cover = _cover(list(map(int, places)), self.width)
        return cover if 2 * len(cover.starts) <= len(places) else None

    def _at(self, node: Expression, number: Expression) -> Expression:
        return bind(node, {self.position: number})

    def _start_if_contiguous(self, offset: Expression) -> Expression | None:
        start = offset - self.position
        return None if self.position in start.variables else start

    def _load(self, node: Load) -> Expression:
        guard, offset = node.guard, node.offset
        start = self._start_if_contiguous(offset)
        if self.position in guard.variables:
            return self._lane_by_lane(node)
        if start is not None:
            return self._vector_load(node, guard, start)
        if cover := self.cover(offset):
            first = self._at(offset, ZERO)
            loads = [cover.lanes._vector_load(node, guard, first + at) for at in cover.starts]
            return picked(loads, cover.positions)
        stride = index.stride_along(offset, self.position)
        if (
            stride is None
            or stride.opcode is not Opcode.SELECT
            or stride.operands[1:] != (ZERO, ONE)
        ):
            return self._lane_by_lane(node)
        # An axis that may turn out to be broadcast.
        is_still, start = stride.operands[0], self._at(offset, ZERO)
        single = broadcast(rebuild(node, (guard & is_still, start)), self.width)
        return select(is_still, single, self._vector_load(node, guard & ~is_still, start))

    def _vector_load(self, load: Load, guard: Expression, start: Expression) -> Expression:
        operands = (guard, start, self.count)
        return make(Opcode.VECTOR_LOAD, load.dtype, operands, load.source, self.width)

    def _lane_by_lane(self, node: Expression) -> Expression:
        last = self.count - 1
        return vector_of([self._at(node, minimum(number, last)) for number in range(self.width)])

    def _operation(self, node: Expression, operands: list[Expression]) -> Expression:
        if node.opcode is not Opcode.DIVIDE or node.dtype.is_float:
            return rebuild(node, operands)
        left, right = (broadcast(operand, self.width) for operand in operands)
        return vector_of([lane(left, number) / lane(right, number) for number in range(self.width)])


def _is_by_position(node: Expression) -> bool:
    """Whether a node is worked out from indices, which are never vectors."""
    if node.opcode is Opcode.REDUCE:
        return False
    return node.dtype is INDEX or any(operand.dtype is INDEX for operand in node.operands)


def vector_steps(
    emitter: Emitter, extent: Expression, width: int, first: Expression, end: Expression
) -> Iterator[tuple[Expression, Lanes]]:
    """Covers the vectors from `first` up to `end` of an axis, of which the last may be partial.

    Yields the axis's value, in terms of the lane, and the lanes in use.
    """
    whole, rest = extent // width, extent % width
    full = Lanes.full(width, emitter.target.isa.has_shuffles)
    partial = replace(full, count=rest)
    for step in emitter.loop("step", whole, first, minimum(end, whole)):
        yield step * width + full.position, full
    reaches_tail = TRUE if end is index.ceiling_divide(extent, width) else end > whole
    for _ in emitter.when(reaches_tail & (rest > 0)):
        yield whole * width + partial.position, partial


def split_at_borders(
    emitter: Emitter, values: list[Expression], lanes: Lanes
) -> Iterator[list[Expression]]:
    """Padding along the vector needs a test in each lane, but only in vectors that meet it.

    Yields `values` without those tests, where all pass, and then as they are.
    """
    guards = [load.guard for load in find_all(Load, *values)]
    tests = {
        test: _least(test.operands[0], lanes.position, values)
        for guard in guards
        for test in conjuncts(guard)
        if test.opcode is Opcode.NONNEGATIVE and lanes.position in test.variables
    }
    settled = {test: least for test, least in tests.items() if least is not None}
    for is_inside in emitter.branch(all_of(least >= 0 for least in settled.values())):
        passed = dict.fromkeys(settled if is_inside else (), TRUE)
        yield [substitute(value, passed) for value in values]


def _least(margin: Expression, position: Expression, values: list[Expression]) -> Expression | None:
    """The least `margin` over the lanes and over any window, if it is linear in them."""
    windows = {axis for node in find_all(Reduce, *values) for axis in node.axes}
    return least_margin(margin, {position, *windows})


def least_margin(margin: Expression, axes: set[Expression]) -> Expression | None:
    for axis in margin.variables & axes:
        stride = index.stride_along(margin, axis)
        if stride is None or stride.known is None:
            return None
        margin = bind(margin, {axis: axis.extent - 1 if stride.known < 0 else constant(0)})
    return margin
