"""Operators whose indices or sizes come from data."""

from __future__ import annotations

import operator as python

from bevel.errors import ModelError, UnsupportedError
from bevel.frontends.onnx.call import Call, operator, refuses
from bevel.ir.arithmetic import cast, identity, load, maximum, minimum, select
from bevel.ir.expression import ONE, ZERO, Expression, Reduction
from bevel.ir.graph import Indices, Tensor
from bevel.ir.types import BOOL, INDEX, INT64
from bevel.ops import compaction, indexing, movement
from bevel.ops.elementwise import remainder
from bevel.ops.sizes import normal_axis, replaced

_MERGES: dict[str, indexing.Merge] = {
    "none": lambda _, update: update,
    "add": python.add,
    "mul": python.mul,
    "max": maximum,
    "min": minimum,
}

refuses("The mean.", "ScatterElements", "ScatterND")


@operator("Gather")
def _gather(call: Call) -> Tensor:
    return indexing.gather(call.builder, call[0], call[1], call.axis(call[0].rank))


@operator("GatherElements")
def _gather_elements(call: Call) -> Tensor:
    return indexing.gather_elements(call.builder, call[0], call[1], call.axis(call[0].rank))


@operator("GatherND")
def _gather_tuples(call: Call) -> Tensor:
    return indexing.gather_tuples(call.builder, call[0], call[1], call.attribute("batch_dims", 0))


@operator("ScatterElements", "Scatter")
def _scatter_elements(call: Call) -> Tensor:
    axis = call.axis(call[0].rank)
    return indexing.scatter_elements(call.builder, call[0], call[1], call[2], axis, _merge(call))


@operator("ScatterND")
def _scatter_tuples(call: Call) -> Tensor:
    return indexing.scatter_tuples(call.builder, call[0], call[1], call[2], _merge(call))


def _merge(call: Call) -> indexing.Merge:
    merge = call.choice("reduction", _MERGES, "none")
    if call[0].dtype is BOOL and merge in (python.add, python.mul):
        raise UnsupportedError("bool elements cannot be added or multiplied")
    return merge


@operator("NonZero")
def _nonzero(call: Call) -> Tensor:
    return compaction.nonzero(call.builder, call[0])


@operator("CumSum", "CumProd")
def _running(call: Call) -> Tensor:
    builder, x = call.builder, call[0]
    (given,) = call.integers(1) or []
    axis = normal_axis(given, x.rank)
    kind = Reduction.SUM if call.operator == "CumSum" else Reduction.PRODUCT
    is_reversed, extent = call.attribute("reverse"), x.shape[axis]
    if is_reversed:
        x = movement.narrow(builder, x, axis, extent - 1, extent, -1)
    if call.attribute("exclusive"):
        none = (ZERO,) * x.rank
        x = movement.pad(
            builder,
            x,
            replaced(none, axis, ONE),
            replaced(none, axis, -ONE),
            identity(kind, x.dtype),
        )
    x = indexing.running(builder, x, axis, kind)
    return movement.narrow(builder, x, axis, extent - 1, extent, -1) if is_reversed else x


@operator("ReverseSequence")
def _reverse_each(call: Call) -> Tensor:
    builder, x, lengths = call.builder, call[0], call[1]
    batch, time = call.attribute("batch_axis"), call.attribute("time_axis")
    if {batch, time} != {0, 1}:
        raise ModelError("its axes of batch and of time must be 0 and 1")
    builder.require_same_shape(lengths.shape, (x.shape[batch],))
    indexing.require_lengths(builder, lengths, x.shape[time])

    def element(at: Indices) -> Expression:
        length = cast(lengths[at[batch]], INDEX)
        return x[replaced(at, time, select(at[time] < length, length - 1 - at[time], at[time]))]

    return builder.compute(x.shape, element)


@operator("TensorScatter")
def _write_into_cache(call: Call) -> Tensor:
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
            indexing.require_lengths(builder, starts, room - count)

    def element(at: Indices) -> Expression:
        size = cast(maximum(room, 1), INT64)
        start = remainder(starts[at[0]], size, sign_of_divisor=True) if starts else 0
        step = cast(at[axis], INT64) - start
        step = select(step < 0, step + size, step)
        is_new = step < cast(count, INT64)
        return select(is_new, load(update, replaced(at, axis, cast(step, INDEX)), is_new), past[at])

    return builder.compute(past.shape, element)
