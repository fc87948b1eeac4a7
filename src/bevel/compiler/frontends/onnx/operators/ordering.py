"""Operators that rank or choose elements by their values."""

from __future__ import annotations

import math

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, maximum, minimum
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
    most, overlap, least = map(call.optional_scalar, (2, 3, 4))
    most_overlap = constant(0, FLOAT32) if overlap is None else overlap
    is_share = (most_overlap >= 0) & (most_overlap <= 1)
    builder.require(is_share, "its threshold for overlap is not from 0 to 1")
    limits = suppression.Limits(
        ZERO if most is None else maximum(clamp_size(as_index(most)), 0),
        lambda score: score >= -math.inf if least is None else score > least,
        lambda share: share > most_overlap,
    )

    def edges(at: Indices) -> list[Expression]:
        pairs = [(boxes[at[0], at[2], side], boxes[at[0], at[2], side + 2]) for side in (0, 1)]
        if is_centred:
            return [centre + sign * (size / 2) for sign in (-1, 1) for centre, size in pairs]
        return [end(*pair) for end in (minimum, maximum) for pair in pairs]

    return suppression.surviving_boxes(builder, edges, scores, limits)
