"""Stream compaction: where a tensor's elements are not zero."""

from __future__ import annotations

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, maximum, reduce, reinterpret, select
from bevel.compiler.ir.expression import ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Shape, Tensor
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.selection import position_type, select_positions
from bevel.support.types import BOOL, INDEX, INT64


def nonzero_positions(builder: Builder, x: Tensor) -> Tensor:
    """In row-major order. They are counted first, so only the result takes memory."""
    if x.size is ZERO:
        return builder.compute([0], lambda _: constant(0, INT64))
    axes = [builder.axis(extent) for extent in x.shape]
    marks = cast(_is_set(x[axes]), position_type(x.size))
    total = builder.compute([], lambda _: reduce(Reduction.SUM, marks, axes))
    found = select_positions(
        builder,
        (x.size,),
        builder.dimension(cast(total[()], INDEX)),
        where=lambda at: _is_set(x[index.unflatten(at[0], x.shape)]),
    )
    return found.positions(builder)


def _is_set(x: Expression) -> Expression:
    """By its bits, so that both passes agree where only vectors flush subnormal numbers."""
    if x.dtype.is_float:
        x = reinterpret(x, x.dtype.as_integer(signed=False)) << 1
    return cast(x, BOOL)


def nonzero(builder: Builder, x: Tensor) -> Tensor:
    """The indices of the elements that are not zero, one column for each."""
    found = nonzero_positions(builder, x)

    def coordinate(at: Indices) -> Expression:
        result = constant(0)
        for axis, value in enumerate(indices_at(found[at[1]], x.shape)):
            result = select(at[0] >= axis, value, result)
        return cast(result, INT64)

    return builder.compute([x.rank, found.size], coordinate)


def indices_at(position: Expression, shape: Shape) -> Indices:
    """The maximum shows that the divisions have no sign, which makes them shorter."""
    return tuple(index.unflatten(maximum(cast(position, INDEX), 0), shape))
