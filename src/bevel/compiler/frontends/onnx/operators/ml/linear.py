"""Linear models."""

from __future__ import annotations

import numpy as np

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.operators.ml import operands, scores
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import linear
from bevel.compiler.ops.elementwise import map_elements
from bevel.support.types import Array


def affine(call: OnnxCall, x: Tensor, weights: Array, offsets: Array) -> Tensor:
    """`weights` have a row for each result. There may be no offsets."""
    builder = call.builder
    result = linear.matmul(builder, x, builder.constant(weights.T))
    if not len(offsets):
        return result
    return map_elements(builder, Expression.__add__, result, builder.constant(offsets))


@operator("ai.onnx.ml.LinearRegressor")
def _regress(call: OnnxCall) -> Tensor:
    targets = call.attribute("targets")
    weights = operands.matrix(call, "coefficients", targets)
    intercepts = operands.array(call, "intercepts", np.float32, 0, targets)
    return scores.transformed(call, affine(call, operands.rows(call), weights, intercepts))


@operator("ai.onnx.ml.LinearClassifier")
def _classify(call: OnnxCall) -> list[Tensor]:
    call.ignore("multi_class")  # It says how the model was trained.
    builder, labels = call.builder, operands.class_labels(call, "classlabels_ints")
    counts = (0, 1, 2) if len(labels) == 2 else (0, len(labels))
    intercepts = operands.array(call, "intercepts", np.float32, *counts)
    weights = operands.matrix(call, "coefficients", len(intercepts) or len(labels))
    raw = affine(call, operands.rows(call), weights, intercepts)
    if len(weights) > 1:
        return [scores.best_label(builder, raw, labels), scores.transformed(call, raw)]
    label = builder.compute(
        raw.shape[:1], lambda at: scores.binary_label(raw[at[0], 0] > 0, labels)
    )
    if len(labels) == 2:
        return [label, scores.both_classes(call, raw, is_probability=True)]
    return [label, scores.transformed(call, raw)]
