"""Operators that rank or choose elements by their values."""

from __future__ import annotations

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, maximum, minimum, select
from bevel.compiler.ir.expression import ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import compaction, indexing, movement, reduction, sorting, suppression
from bevel.compiler.ops.sizes import as_index, clamp_size, normal_axis, replaced
from bevel.support.types import FLOAT32, INDEX, INT64


@operator("TopK")
def _extremes(call: OnnxCall) -> list[Tensor]:
    builder, x, axis = call.builder, call[0], call.axis(call[0].rank)
    call.ignore("sorted")  # It only allows another order.
    asked = constant(call.attribute("k")) if call.opset < 10 else as_index(call.scalar(1))
    order = [*(one for one in range(x.rank) if one != axis), axis]
    rows, largest = movement.transpose(builder, x, order), bool(call.attribute("largest", 1))
    found = sorting.positions_of_extremes(
        builder, rows, builder.dimension(clamp_size(asked)), largest
    )
    found = movement.transpose(builder, found, [order.index(one) for one in range(x.rank)])
    return [
        builder.compute(found.shape, lambda at: x[replaced(at, axis, cast(found[at], INDEX))]),
        found,
    ]


def _along_axis_or_flat(call: OnnxCall) -> tuple[Tensor, int]:
    x, axis = call[0], call.attribute("axis")
    return (
        (movement.reshape(call.builder, x, [x.size]), 0)
        if axis is None
        else (x, normal_axis(axis, x.rank))
    )


@operator("Unique")
def _distinct(call: OnnxCall) -> list[Tensor]:
    builder, (x, axis) = call.builder, _along_axis_or_flat(call)
    rows = movement.transpose(builder, x, [axis, *(one for one in range(x.rank) if one != axis)])
    rows = movement.reshape(builder, rows, [rows.shape[0], index.product(rows.shape[1:])])
    found = sorting.distinct_rows(builder, rows, is_sorted=bool(call.attribute("sorted")))
    return [sorting.taken(builder, x, axis, found.firsts), *found]


@operator("Compress")
def _compress(call: OnnxCall) -> Tensor:
    builder, (x, axis) = call.builder, _along_axis_or_flat(call)
    builder.require_same_shape(call[1].shape, (call[1].size,))
    return indexing.gather(builder, x, compaction.nonzero_positions(builder, call[1]), axis)


@operator("Hardmax")
def _first_maximum(call: OnnxCall) -> Tensor:
    builder, x, axis = call.builder, call[0], call.axis(call[0].rank)
    if call.opset < 13:
        x = movement.reshape(builder, x, [*x.shape[:axis], index.product(x.shape[axis:])])
    best = reduction.position_of_extreme(builder, x, axis, Reduction.MAXIMUM, last=False)

    def element(at: Indices) -> Expression:
        return cast(best[replaced(at, axis, ZERO)].equals(cast(at[axis], INT64)), x.dtype)

    return movement.reshape(builder, builder.compute(x.shape, element), call[0].shape)


@operator("NonMaxSuppression")
def _suppress(call: OnnxCall) -> Tensor:
    builder, boxes, scores = call.builder, call[0], call[1]
    (batch, _, count), is_centred = (
        scores.shape,
        call.choice("center_point_box", {0: False, 1: True}),
    )
    builder.require_same_shape(boxes.shape, (batch, count, constant(4)))
    most, overlap = call.optional_scalar(2), call.optional_scalar(3)
    limits = suppression.Limits(
        constant(0, INT64) if most is None else most,
        constant(0, FLOAT32) if overlap is None else overlap,
        call.optional_scalar(4),
    )
    is_share = (limits.overlap >= 0) & (limits.overlap <= 1)
    builder.require(is_share, "its threshold for overlap is not from 0 to 1")

    def edge(at: Indices) -> Expression:
        first, second = (boxes[at[0], at[2], at[1] % 2 + shift] for shift in (0, 2))
        if is_centred:
            return select(at[1] < 2, first - second / 2, first + second / 2)
        return select(at[1] < 2, minimum(first, second), maximum(first, second))

    return suppression.surviving_boxes(
        builder, builder.compute([batch, 4, count], edge), scores, limits
    )
