"""What all depth-first fusion shares: which lines a line reads, and a node for one line.

A *line* is a tensor at one position of one axis: a row of a feature map, or an item of a batch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.expression import (
    ONE,
    ZERO,
    Expression,
    Load,
    Symbol,
    constant,
    find_all,
)
from bevel.compiler.ir.graph import Compute, Tensor, tensor_of
from bevel.compiler.ir.rewrite import bind, rewrite_loads


class ReceptiveField(NamedTuple):
    """Line `n` of a node reads lines `n * stride + low` to `n * stride + high` of a source."""

    stride: int
    low: int
    high: int

    @property
    def lines(self) -> int:
        return self.high - self.low + 1


ELEMENTWISE = ReceptiveField(1, 0, 0)


def receptive_field(position: Expression, axis: Expression) -> ReceptiveField | None:
    """Of an index along one of its node's axes. None unless it is a fixed window that slides."""
    stride, first = index.stride_along(position, axis), bind(position, {axis: ZERO})
    if stride is None or (stride.known or 0) < 1 or first.sources or find_all(Symbol, first):
        return None
    return ReceptiveField(int(stride), *index.bounds(first))


def halos(windows: Sequence[ReceptiveField]) -> list[int]:
    """For each node of a chain, how many of its lines two neighbouring lines of the last share."""
    shared = [0]
    for window in reversed(windows):
        shared.insert(0, shared[0] * window.stride + max(window.lines - window.stride, 0))
    return shared


def outermost_axis(tensor: Tensor) -> int | None:
    """As it is stored, so that each line is contiguous."""
    order = tensor.order or range(tensor.rank)
    return next((at for at in order if tensor.shape[at] is not ONE), None)


@dataclass(frozen=True)
class Ring:
    """A line buffer: it holds the last few lines of a tensor, in place of them all."""

    whole: Tensor
    axis: int
    lines: int
    first: int = 0  # The line that takes the first slot.

    @cached_property
    def tensor(self) -> Tensor:
        shape = list(self.whole.shape)
        shape[self.axis] = constant(self.lines)
        return replace(self.whole, shape=tuple(shape))

    def slot(self, line: Expression) -> Expression:
        return (line - self.first) % self.lines


def sliced(node: Compute, axis: int, line: Expression, rings: Mapping[Tensor, Ring]) -> Compute:
    """The node for one line of an axis. It reads and writes `rings` in place of their tensors."""

    def through_ring(access: Load) -> Expression:
        if not (ring := rings.get(tensor_of(access))):
            return access
        indices = list(access.indices)
        indices[ring.axis] = ring.slot(indices[ring.axis])
        return load(ring.tensor, indices, access.guard)

    own, corner = rings.get(node.output), list(node.corner or [ZERO] * len(node.axes))
    corner[axis] += own.slot(line) if own else line
    return replace(
        node,
        output=own.tensor if own else node.output,
        axes=(*node.axes[:axis], ZERO, *node.axes[axis + 1 :]),
        value=rewrite_loads(bind(node.value, {node.axes[axis]: line}), through_ring),
        corner=tuple(corner),
    )
