"""How far a kernel's output may lie over an input, from the places that each task really touches.

The kernel's own statements are followed with NumPy, for all tasks at once. So no generator has to
promise an order, and whatever schedule the tuner picks is safe.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bevel.compiler.backends.mcu.overlap import Overlap
from bevel.compiler.ir import loops, meaning
from bevel.compiler.ir.expression import Access, Constant, Expression, Opcode, Sum, walk
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ir.loops import Buffer, Kernel, Statement, buffer_of
from bevel.compiler.lowering.steps import LoweredCall
from bevel.support.types import BOOL, INDEX, Array

_MOST_POINTS = 2**23  # Of one statement. Past that, nothing overlaps.
_CYCLES_IN_A_GROUP = 2000  # Tasks that go backwards are called in groups, as each call has a cost.
_FAR = 2**40


class _Opaque(Exception):
    """A place depends on data, or there are too many."""


class Reach(NamedTuple):
    """For each task, the first byte of a buffer that it touches, and the end of the last."""

    starts: Array
    ends: Array

    def grouped(self, size: int) -> Reach:
        firsts = np.arange(0, len(self.starts), size)
        return Reach(
            np.minimum.reduceat(self.starts, firsts), np.maximum.reduceat(self.ends, firsts)
        )


def overlap_of(
    call: LoweredCall, inputs: Sequence[Tensor]
) -> tuple[int, dict[Tensor, Overlap]] | None:
    """With the number of tasks in each group, if they go backwards."""
    kernel = call.kernel
    reaches = _reaches(kernel, tuple(call.operands.index(one) for one in (call.output, *inputs)))
    if not (reaches and inputs) or len(set(call.operands)) < len(call.operands):
        return None
    group = math.ceil(_CYCLES_IN_A_GROUP / max(int(kernel.work), 1))
    written, *others = reaches
    return group, {
        tensor: Overlap(_lead(written, read), _lag(written.grouped(group), read.grouped(group)))
        for tensor, read in zip(inputs, others, strict=True)
    }


def _lead(written: Reach, read: Reach) -> int:
    """Going forwards, all that has been written must lie below all that is still to be read."""
    still_read = np.minimum.accumulate(read.starts[::-1])[::-1]
    return int(np.max(np.maximum.accumulate(written.ends) - still_read, initial=0))


def _lag(written: Reach, read: Reach) -> int:
    so_far = np.minimum.accumulate(written.starts[::-1])[::-1]
    return int(np.max(np.maximum.accumulate(read.ends) - so_far, initial=0))


@functools.lru_cache(maxsize=64)
def _reaches(kernel: Kernel, positions: tuple[int, ...]) -> list[Reach] | None:
    count = int(kernel.tasks)
    if len(positions) < 2 or kernel.sizes or not 0 < count <= _MOST_POINTS:
        return None
    tasks, buffers = np.arange(count), [kernel.buffers[at] for at in positions]
    reaches = {one: Reach(np.full(count, _FAR), np.full(count, -_FAR)) for one in buffers}
    pointers = {one: _Pointer(reach, np.zeros(count, int)) for one, reach in reaches.items()}
    try:
        _Points(tasks, {loops.FIRST_TASK: tasks, loops.END_TASK: tasks + 1}, pointers).follow(
            kernel.body
        )
    except _Opaque:
        return None
    return list(reaches.values())


class _Pointer(NamedTuple):
    reach: Reach  # Of the buffer that it points into.
    starts: Array  # In bytes.


@dataclass
class _Points:
    """All the times that a block of statements runs."""

    tasks: Array
    values: dict[Expression, Array]  # Of the names that do not depend on data.
    pointers: dict[Buffer, _Pointer]
    movable: set[Buffer] = field(default_factory=set)  # Those whose moves here are accounted for.

    def follow(self, block: list[Statement]) -> None:
        for statement in block:
            for node in walk(loops.expressions_of(statement)):
                if isinstance(node, Access):
                    self._touch(buffer_of(node), *node.operands)
            self._follow(statement)

    def _follow(self, statement: Statement) -> None:
        match statement:
            case loops.Let(name, value, False) if name.dtype in (INDEX, BOOL) and name.lanes == 1:
                if (known := self._evaluate(value)) is not None:
                    self.values[name] = known
            case loops.Store(buffer, offset, _, count):
                self._touch(buffer, None, offset, count)
            case loops.Point(buffer, Buffer() as base, offset) if base in self.pointers:
                self.pointers[buffer] = self._moved(base, self._required(offset))
                self.movable.add(buffer)
            case loops.Advance(buffer, offset) if buffer in self.movable:
                self.pointers[buffer] = self._moved(buffer, self._required(offset))
            case loops.For(body=body) if self._matters(body):
                self._rounds(statement).follow(body)
            case loops.Branch(condition, body, otherwise):
                holds = self._evaluate(condition)
                for side, block in (True, body), (False, otherwise):
                    if self._matters(block):
                        kept = np.arange(len(self.tasks)) if holds is None else holds == side
                        self._at(kept).follow(block)
            case loops.Advance() | loops.Invoke() | loops.Forever() if self._matters([statement]):
                raise _Opaque

    def _matters(self, block: list[Statement]) -> bool:
        return not self.pointers.keys().isdisjoint(loops.free_names(block)[0])

    def _moved(self, buffer: Buffer, elements: Array) -> _Pointer:
        reach, starts = self.pointers[buffer]
        return _Pointer(reach, starts + elements * buffer.dtype.size)

    def _rounds(self, loop: loops.For) -> _Points:
        """The points of its body. Those pointers that it moves are left where it ends."""
        firsts = self._required(loop.start)
        counts = np.maximum(self._required(loop.stop) - firsts, 0)
        if counts.sum() > _MOST_POINTS:
            raise _Opaque
        outer = np.repeat(np.arange(len(counts)), counts)
        inner, rounds = self._at(outer), np.arange(len(outer)) - (counts.cumsum() - counts)[outer]
        inner.values[loop.variable] = firsts[outer] + rounds
        for move in loop.body:
            if isinstance(move, loops.Advance) and move.buffer in self.movable:
                if move.offset.known is None:
                    raise _Opaque
                inner.pointers[move.buffer] = inner._moved(move.buffer, rounds * int(move.offset))
                self.pointers[move.buffer] = self._moved(move.buffer, counts * int(move.offset))
                inner.movable.add(move.buffer)
        return inner

    def _at(self, chosen: Array) -> _Points:
        return _Points(
            self.tasks[chosen],
            {name: values[chosen] for name, values in self.values.items()},
            {
                one: _Pointer(reach, starts[chosen])
                for one, (reach, starts) in self.pointers.items()
            },
        )

    def _touch(
        self,
        buffer: Buffer,
        guard: Expression | None,
        offset: Expression,
        count: Expression | None = None,
    ) -> None:
        if buffer not in self.pointers:
            return
        (reach, base), size = self.pointers[buffer], buffer.dtype.size
        starts = base + self._required(offset) * size
        ends = starts + (1 if count is None else self._required(count)) * size
        holds = None if guard is None else self._evaluate(guard)
        kept = slice(None) if holds is None else holds
        np.minimum.at(reach.starts, self.tasks[kept], starts[kept])
        np.maximum.at(reach.ends, self.tasks[kept], ends[kept])

    def _required(self, root: Expression) -> Array:
        if (values := self._evaluate(root)) is None:
            raise _Opaque
        return values

    def _evaluate(self, root: Expression) -> Array | None:
        """None if it depends on data."""
        done: dict[Expression, Array] = {}
        for node in walk([root]):
            operands = [done[operand] for operand in node.operands]
            if node in self.values:
                done[node] = self.values[node]
            elif isinstance(node, Constant):
                done[node] = node.array
            elif isinstance(node, Sum):
                done[node] = np.asarray(sum(map(np.multiply, operands, node.coefficients)))
            elif node.opcode is Opcode.PRODUCT:
                done[node] = np.asarray(math.prod(operands))
            elif node.lanes == 1 and meaning.has_meaning(node.opcode):
                done[node] = meaning.compute(node.opcode, node.dtype, *operands)
            else:
                return None
        return np.broadcast_to(done[root], self.tasks.shape)
