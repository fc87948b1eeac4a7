"""The last stage of a detector: non-maximum suppression, with results of a fixed size."""

from __future__ import annotations

import math
from typing import NamedTuple

from bevel.compiler.frontends.tflite.call import TfliteCall, custom_operator, operator
from bevel.compiler.frontends.tflite.operators.conversion import dequantized
from bevel.compiler.ir.arithmetic import cast, load, maximum, minimum, select
from bevel.compiler.ir.expression import ONE, TRUE, ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import elementwise, movement, reduction, sorting, suppression
from bevel.compiler.ops.suppression import Chosen
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, INDEX, INT32

_DETECTIONS_PER_CLASS = 100


@operator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _suppress(call: TfliteCall) -> list[Tensor]:
    """The second version may also lower a box's score, by its overlap with the chosen ones."""
    builder, boxes, scores, (count,) = call.builder, call[0], call[1], call.sizes(2)
    most_overlap, least_score = call.scalar(call[3]), call.scalar(call[4])
    is_soft = call.operator.endswith("V5")
    sigma = call.scalar(call[5]) if is_soft else constant(0, FLOAT32)
    builder.require(sigma >= 0, "its sigma is below 0")
    builder.require_same_shape(boxes.shape, (*scores.shape, constant(4)))

    def edge(at: Indices) -> Expression:
        ends = boxes[at[1], at[0] % 2], boxes[at[1], at[0] % 2 + 2]
        return select(at[0] < 2, minimum(*ends), maximum(*ends))

    def passing(score: Expression) -> Expression:
        return select(score > least_score, score, -math.inf)

    def rescored(score: Expression, overlap: Expression) -> Expression:
        decayed = score * elementwise.exp(-0.5 / sigma * overlap * overlap)
        return select(
            overlap >= most_overlap, -math.inf, passing(select(sigma > 0, decayed, score))
        )

    edges, most = _edges_in(builder.compute([4, scores.size], edge)), builder.dimension(count)
    if sigma.equals(0) is TRUE:
        limits = suppression.Limits(
            most, lambda score: score > least_score, lambda overlap: overlap >= most_overlap
        )
        one_class = movement.insert_axes(builder, scores, [0])
        chosen = suppression.best_survivors(builder, edges, one_class, limits, most)
    else:
        chosen = suppression.best_in_turn(builder, edges, call.map(passing, scores), most, rescored)
    return [chosen.boxes, *[chosen.scores] * is_soft, chosen.found]


def _edges_in(table: Tensor) -> suppression.Edges:
    return lambda at: [table[side, at[-1]] for side in range(4)]


class _Detections(NamedTuple):
    """`classes` and `scores` have a row for each box."""

    chosen: Chosen
    classes: Tensor
    scores: Tensor


@custom_operator("TFLite_Detection_PostProcess")
def _postprocess(call: TfliteCall) -> list[Tensor]:
    builder, edges, scores = call.builder, _decoded_edges(call), _class_scores(call)
    builder.require_same_shape(scores.shape[1:], edges.shape[1:])
    count, width = (int(call.field(one)) for one in ("max_detections", "max_classes_per_detection"))
    if count < 0 or width < 1:
        raise ModelError(f"it asks for {count} detections of {width} classes each")
    is_regular = call.field("use_regular_nms")
    best = (_by_class if is_regular else _across_classes)(call, edges, scores, count, width)
    stride, total, number = 1 if is_regular else width, count * width, best.chosen.found[()]

    def is_found(row: Expression) -> Expression:
        has_class = row % stride < best.classes.shape[1]
        return has_class & (row // stride < count) & (cast(row // stride, INT32) < number)

    def corner(at: Indices) -> Expression:
        box = load(best.chosen.boxes, [at[1] // stride], is_found(at[1]))
        return load(edges, [at[2], cast(box, INDEX)], is_found(at[1]))

    def listed(rows: Tensor) -> Tensor:
        def element(at: Indices) -> Expression:
            return cast(load(rows, [at[1] // stride, at[1] % stride], is_found(at[1])), FLOAT32)

        return builder.compute([1, total], element)

    return [
        builder.compute([1, total, 4], corner),
        listed(best.classes),
        listed(best.scores),
        builder.compute([1], lambda _: cast(number, FLOAT32)),
    ]


def _decoded_edges(call: TfliteCall) -> Tensor:
    """From each box's shift and growth, relative to its anchor's centre and size."""
    codes, anchors = (dequantized(call, call.value(at)) for at in (0, 2))
    batch, count, length = codes.shape
    call.builder.require(batch.equals(1) & (length >= 4), "it takes one item, with 4 codes a box")
    call.builder.require_same_shape(anchors.shape, (count, constant(4)))
    y, x, height, width = (constant(call.field(f"{one}_scale"), FLOAT32) for one in "yxhw")

    def edge(at: Indices) -> Expression:
        axis, box = at[0] % 2, at[1]
        shift = codes[0, box, axis] / select(axis < 1, y, x)
        growth = elementwise.exp(codes[0, box, axis + 2] / select(axis < 1, height, width))
        size = anchors[box, axis + 2]
        centre, half = shift * size + anchors[box, axis], growth * size * 0.5
        return select(at[0] < 2, centre - half, centre + half)

    return call.builder.compute([4, count], edge)


def _class_scores(call: TfliteCall) -> Tensor:
    """(class, box), without the background if there is one."""
    scores, classes = dequantized(call, call.value(1)), constant(int(call.field("num_classes")))
    batch, boxes, columns = scores.shape
    fits = batch.equals(1) & (classes > 0) & (classes <= columns) & (columns <= classes + 1)
    call.builder.require(fits, "{} scores a box do not fit {} classes", columns, classes)
    return call.builder.compute(
        [classes, boxes], lambda at: scores[0, at[1], at[0] + columns - classes]
    )


def _chosen(call: TfliteCall, edges: Tensor, scores: Tensor, count: int, per_class: int) -> Chosen:
    least, most_overlap = call.field("nms_score_threshold"), call.field("nms_iou_threshold")
    limits = suppression.Limits(
        constant(min(per_class, count)),
        lambda score: score >= least,
        lambda overlap: overlap > most_overlap,
    )
    return suppression.best_survivors(
        call.builder, _edges_in(edges), scores, limits, constant(count)
    )


def _by_class(call: TfliteCall, edges: Tensor, scores: Tensor, count: int, _: int) -> _Detections:
    per_class = int(call.field("detections_per_class", _DETECTIONS_PER_CLASS))
    chosen = _chosen(call, edges, scores, count, per_class)
    columns = (
        movement.reshape(call.builder, one, [count, ONE]) for one in (chosen.classes, chosen.scores)
    )
    return _Detections(chosen, *columns)


def _across_classes(
    call: TfliteCall, edges: Tensor, scores: Tensor, count: int, width: int
) -> _Detections:
    """A box competes with its best score, and then lists its best classes."""
    builder = call.builder
    builder.require(edges.shape[1] > ZERO, "it has no boxes")
    best = reduction.reduce_axes(builder, scores, [0], Reduction.PEAK)
    chosen = _chosen(call, edges, best, count, count)
    rows = movement.transpose(builder, sorting.taken(builder, scores, 1, chosen.boxes), [1, 0])
    classes = sorting.positions_of_extremes(builder, rows, minimum(scores.shape[0], width), True)
    listed = builder.compute(classes.shape, lambda at: rows[at[0], cast(classes[at], INDEX)])
    return _Detections(chosen, classes, listed)
