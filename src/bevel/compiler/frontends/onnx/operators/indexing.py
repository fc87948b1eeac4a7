"""Operators whose indices or sizes come from data."""

from __future__ import annotations

import operator as python
from collections.abc import Callable

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.open_lengths import with_length_among
from bevel.compiler.ir.arithmetic import cast, maximum, minimum, select
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Scatter, Tensor, axes_for
from bevel.compiler.ops import compaction, indexing, movement
from bevel.compiler.ops.elementwise import map_elements, remainder
from bevel.compiler.ops.sizes import replaced
from bevel.errors import ModelError
from bevel.support.types import BOOL, FLOAT64, INDEX, INT64, UINT64

_MERGES: dict[str, indexing.Merge] = {
    "none": lambda _, update: update,
    "add": python.add,
    "mul": python.mul,
    "max": maximum,
    "min": minimum,
}
_MERGES_OF_BOOLS: dict[str, indexing.Merge] = {**_MERGES, "add": maximum, "mul": minimum}

# From the data, the updates and the way to merge them.
Scattering = Callable[[Tensor, Tensor, indexing.Merge], Tensor]


@operator("Gather")
def _gather(call: OnnxCall) -> Tensor:
    return indexing.gather(call.builder, call[0], call[1], call.axis(call[0].rank))


@operator("GatherElements")
def _gather_elements(call: OnnxCall) -> Tensor:
    return indexing.gather_elements(call.builder, call[0], call[1], call.axis(call[0].rank))


@operator("GatherND")
@with_length_among(1, lambda call: range(1, call[0].rank - call.attribute("batch_dims", 0) + 1))
def _gather_tuples(call: OnnxCall) -> Tensor:
    return indexing.gather_tuples(call.builder, call[0], call[1], call.attribute("batch_dims", 0))


@operator("ScatterElements", "Scatter")
def _scatter_elements(call: OnnxCall) -> Tensor:
    builder, axis = call.builder, call.axis(call[0].rank)
    return _scattered(
        call, lambda x, new, merge: indexing.scatter_elements(builder, x, call[1], new, axis, merge)
    )


@operator("ScatterND")
@with_length_among(1, lambda call: [call[0].rank + call[1].rank - 1 - call[2].rank])
def _scatter_tuples(call: OnnxCall) -> Tensor:
    return _scattered(
        call, lambda x, new, merge: indexing.scatter_tuples(call.builder, x, call[1], new, merge)
    )


def _scattered(call: OnnxCall, scatter: Scattering) -> Tensor:
    is_bool = call[0].dtype is BOOL
    if call.attribute("reduction") == "mean" and not is_bool:
        return _scattered_mean(call, scatter)
    return scatter(
        call[0], call[2], call.choice("reduction", _MERGES_OF_BOOLS if is_bool else _MERGES, "none")
    )


def _scattered_mean(call: OnnxCall, scatter: Scattering) -> Tensor:
    """Of each element and its updates. That of integers is rounded down."""
    builder, dtype = call.builder, call[0].dtype

    def total(term: Callable[[Expression], Expression]) -> Tensor:
        return scatter(
            map_elements(builder, term, call[0]), map_elements(builder, term, call[2]), python.add
        )

    counts = total(lambda _: constant(1, INT64))
    if dtype.is_float:
        sums = total(lambda x: cast(x, FLOAT64))
        return map_elements(builder, lambda x, n: cast(x / cast(n, FLOAT64), dtype), sums, counts)

    def mean(high: Expression, low: Expression, count: Expression) -> Expression:
        """By long division, from the sums of both halves, since the whole sum may not fit."""
        rest = remainder(high, count, sign_of_divisor=True)
        return cast(((high - rest) / count << 32) + ((rest << 32) + low) / count, dtype)

    wide = INT64 if dtype.is_signed else UINT64
    highs = total(lambda x: cast(cast(x, wide) >> 32, INT64))
    return map_elements(builder, mean, highs, total(lambda x: cast(x, INT64) & 2**32 - 1), counts)


@operator("NonZero")
def _nonzero(call: OnnxCall) -> Tensor:
    return compaction.nonzero(call.builder, call[0])


@operator("CumSum", "CumProd")
@with_length_among(1, lambda _: [1])
def _running(call: OnnxCall) -> Tensor:
    builder, x, axes = call.builder, call[0], call.axes(1, call[0].rank)
    if axes.known is None:
        lines = movement.reshape(builder, x, axes.around(x.shape))
        return movement.reshape(builder, _running_along(call, lines, 1), x.shape)
    (axis,) = axes.known
    return _running_along(call, x, axis)


def _running_along(call: OnnxCall, x: Tensor, axis: int) -> Tensor:
    return indexing.running(
        call.builder,
        x,
        axis,
        Reduction.SUM if call.operator == "CumSum" else Reduction.PRODUCT,
        is_reversed=bool(call.attribute("reverse")),
        is_exclusive=bool(call.attribute("exclusive")),
    )


@operator("ReverseSequence")
def _reverse_each(call: OnnxCall) -> Tensor:
    batch, time = call.attribute("batch_axis"), call.attribute("time_axis")
    if {batch, time} != {0, 1}:
        raise ModelError("its axes of batch and of time must be 0 and 1")
    return indexing.reverse_each(call.builder, call[0], call[1], batch, time)


@operator("TensorScatter")
def _write_into_cache(call: OnnxCall) -> Tensor:
    builder, past, update, starts = call.builder, call[0], call[1], call.optional(2)
    axis, wraps = call.axis(past.rank), call.choice("mode", {"linear": False, "circular": True})
    room, count = past.shape[axis], update.shape[axis]
    builder.require_same_shape(replaced(update.shape, axis), replaced(past.shape, axis))
    builder.require(count <= room, "{} new entries do not fit a cache of {}", count, room)
    if axis == 0:
        raise ModelError("its axis cannot be that of the batch")
    if starts:
        builder.require_same_shape(starts.shape, past.shape[:1])
        if not wraps:
            message = "a write at position {} does not fit the cache, which takes it from 0 to {}"
            indexing.require_lengths(builder, starts, room - count, message)

    at, size = axes_for(update.shape), cast(maximum(room, 1), INT64)
    position = cast(at[axis], INT64)
    if starts:
        start = remainder(builder.resolve(starts[at[0]]), size, sign_of_divisor=True)
        position = select(start + position < size, start + position, start + position - size)
    present, place = builder.materialize(past), replaced(at, axis, cast(position, INDEX))
    builder.add(Scatter(present, at, builder.resolve(update[at]), place))
    return present
