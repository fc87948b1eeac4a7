"""Stream compaction: where a tensor's elements are not zero."""

from __future__ import annotations

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, load, select
from bevel.compiler.ir.expression import ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Scatter, Tensor, axes_for
from bevel.compiler.ops import control
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.indexing import running
from bevel.compiler.ops.reduction import reduce_all
from bevel.support.types import BOOL, INDEX, INT32, INT64

_BLOCK = 4096  # Its prefix sums stay in the first cache.


def nonzero_positions(builder: Builder, x: Tensor) -> Tensor:
    """In row-major order. They are ranked one block at a time, so only the result is large."""
    if x.size is ZERO:
        return builder.compute([0], lambda _: constant(0, INT64))
    flags = map_elements(builder, lambda value: cast(cast(value, BOOL), INT64), x)
    count = builder.dimension(cast(reduce_all(builder, flags, Reduction.SUM)[()], INDEX))
    found, none = builder.tensor(INT64, [count]), builder.scalar(0, INT64)
    if x.size.known is not None and x.size.known <= _BLOCK:
        _append(builder, found, none, x, ZERO, x.size.known)
        return found

    def step(block: Expression, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [_append(builder, found, carried[0], x, block * _BLOCK, _BLOCK)], []

    control.repeat(builder, index.ceiling_divide(x.size, _BLOCK), [none], step)
    return found


def _append(
    builder: Builder, found: Tensor, filled: Tensor, x: Tensor, start: Expression, length: int
) -> Tensor:
    """Writes the positions in one block of `x` to `found`. Returns how far that is filled then."""

    def is_set(at: Indices) -> Expression:
        position = start + at[0]
        return cast(load(x, index.unflatten(position, x.shape), position < x.size), BOOL)

    marks = builder.compute([length], lambda at: cast(is_set(at), INT32))
    ranks, axes = running(builder, marks, 0, Reduction.SUM), axes_for([length])
    place = cast(filled[()] + cast(ranks[axes], INT64), INDEX) - 1
    builder.add(Scatter(found, axes, cast(start + axes[0], INT64), (place,), is_set(axes)))
    return builder.compute([], lambda _: filled[()] + cast(ranks[length - 1], INT64))


def nonzero(builder: Builder, x: Tensor) -> Tensor:
    """The indices of the elements that are not zero, one column for each."""
    found = nonzero_positions(builder, x)

    def coordinate(at: Indices) -> Expression:
        result = constant(0)
        for axis, value in enumerate(index.unflatten(cast(found[at[1]], INDEX), x.shape)):
            result = select(at[0] >= axis, value, result)
        return cast(result, INT64)

    return builder.compute([x.rank, found.size], coordinate)
