"""Numbers at even steps."""

from __future__ import annotations

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import absolute, cast, maximum, minimum, select
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import ceiling, convert
from bevel.compiler.ops.sizes import as_index, clamp_size
from bevel.support.types import INDEX, INT64, UINT64


def progression(builder: Builder, start: Expression, limit: Expression, step: Expression) -> Tensor:
    """It ends before `limit`."""
    builder.require(~step.equals(0), "its step is 0")
    count = builder.dimension(maximum(_length(start, limit, step), 0))
    return builder.compute([count], lambda at: start + cast(at[0], step.dtype) * step)


def _length(start: Expression, limit: Expression, step: Expression) -> Expression:
    if step.dtype.is_float:
        return clamp_size(cast(convert(ceiling((limit - start) / step), INT64), INDEX))
    if not any(one.sources for one in (start, limit, step)):  # Sizes, which should simplify.
        distance, stride = as_index(limit) - as_index(start), as_index(step)
        if max(map(abs, index.bounds(distance))) < 2**62 or distance.is_constant:
            return index.ceiling_divide(
                select(stride < 0, -distance, distance), maximum(stride, -stride)
            )
    # Unsigned, the distance between any two values fits.
    low, high = select(step < 0, limit, start), select(step < 0, start, limit)
    span, pace = cast(high, UINT64) - cast(low, UINT64), cast(absolute(cast(step, INT64)), UINT64)
    count = select(low < high, minimum((span - 1) / pace, 2**60) + 1, 0)
    return cast(count, INDEX)
