"""Support vector machines, with libsvm's layout of coefficients and its probabilities."""

from __future__ import annotations

import numpy as np

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.operators.ml import operands, scores
from bevel.compiler.frontends.onnx.operators.ml.linear import affine
from bevel.compiler.ir.arithmetic import cast, clamp, load, reduce, select
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import linear, movement, reduction
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.coupling import coupled
from bevel.compiler.ops.elementwise import exp, map_elements, power, sigmoid, tanh
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, INDEX, INT32, Array

_KERNELS = {name: name for name in ("LINEAR", "POLY", "RBF", "SIGMOID")}
_LEAST_PROBABILITY = 1e-7


def _kernel_values(call: OnnxCall, count: int) -> Tensor:
    """Of each row with each support vector."""
    builder, x, name = call.builder, operands.rows(call), call.choice("kernel_type", _KERNELS)
    vectors = builder.constant(operands.matrix(call, "support_vectors", count).T)
    parameters = operands.array(call, "kernel_params", np.float32, 0, 3).tolist()
    gamma, offset, degree = parameters or (0, 0, 0)
    if name == "RBF":  # From differences: a GEMM would lose digits far from the origin.
        builder.require_same_shape(x.shape[1:], vectors.shape[:1])
        feature = builder.axis(vectors.shape[0])

        def squared_distance(at: Indices) -> Expression:
            gap = x[at[0], feature] - vectors[feature, at[1]]
            return reduce(Reduction.SUM, gap * gap, [feature])

        distances = builder.compute((x.shape[0], count), squared_distance)
        return map_elements(builder, lambda one: exp(one * -gamma), distances)

    def shaped(product: Expression) -> Expression:
        inner = product * gamma + offset
        return tanh(inner) if name == "SIGMOID" else power(inner, constant(degree, FLOAT32))

    products = linear.matmul(builder, x, vectors)
    return products if name == "LINEAR" else map_elements(builder, shaped, products)


def _without_vectors(call: OnnxCall, height: int) -> Tensor:
    call.ignore("kernel_type", "kernel_params", "support_vectors", "prob_a", "prob_b")
    weights = operands.matrix(call, "coefficients", height)
    return affine(call, operands.rows(call), weights, operands.array(call, "rho")[:1])


@operator("ai.onnx.ml.SVMRegressor")
def _regress(call: OnnxCall) -> Tensor:
    call.ignore("post_transform")  # As ONNX Runtime does.
    if count := call.attribute("n_supports"):
        weights = operands.array(call, "coefficients", np.float32, count)[None]
        result = affine(call, _kernel_values(call, count), weights, operands.array(call, "rho")[:1])
    else:
        result = _without_vectors(call, 1)
    if not call.attribute("one_class"):
        return result
    return map_elements(call.builder, lambda x: select(x > 0, constant(1, FLOAT32), -1), result)


@operator("ai.onnx.ml.SVMClassifier")
def _classify(call: OnnxCall) -> list[Tensor]:
    builder, labels = call.builder, operands.class_labels(call, "classlabels_ints")
    counts = operands.array(call, "vectors_per_class", np.int64, 0, len(labels))
    if not counts.any():
        return _classify_without_vectors(call, labels)
    if len(labels) < 2 or counts.min() < 0:
        raise ModelError(f"its classes cannot have {counts.tolist()} support vectors")
    margins = _margins(call, counts)
    wins = map_elements(builder, lambda one: cast(one > 0, INT32), margins)
    votes = _between_classes(builder, wins, len(labels))
    votes = movement.pick(builder, reduction.reduce_axes(builder, votes, [2], Reduction.SUM), 2, 0)
    label = scores.best_label(builder, votes, labels)
    if call.attribute("prob_a"):
        return [label, scores.transformed(call, _probabilities(call, margins, len(labels)))]
    call.ignore("prob_b")
    if len(labels) > 2:
        return [label, scores.transformed(call, margins)]
    is_plain = scores.transform_of(call) == "NONE"
    return [label, scores.both_classes(call, margins, is_probability=not is_plain)]


def _classify_without_vectors(call: OnnxCall, labels: Array) -> list[Tensor]:
    builder, raw = call.builder, _without_vectors(call, len(labels))
    label = scores.best_label(builder, raw, labels)
    if len(labels) == 2 and not call.attribute("prob_a"):
        top = reduction.reduce_axes(builder, raw, [1], Reduction.PEAK)
        is_positive, best = operands.array(call, "coefficients").min() >= 0, label

        def chosen(at: Indices) -> Expression:
            is_second = top[at[0], 0] >= 0.5 if is_positive else top[at[0], 0] > 0
            return select(is_second, int(labels[1]), best[at])

        label = builder.compute(best.shape, chosen)
    return [label, scores.transformed(call, raw)]


def _margins(call: OnnxCall, counts: Array) -> Tensor:
    """For each pair of classes. Each class's vectors have a coefficient against every other."""
    builder, classes, total = call.builder, len(counts), int(counts.sum())
    values = _kernel_values(call, total)
    is_real = np.arange(counts.max()) < counts[:, None]
    places, weights = np.full(is_real.shape, -1, np.int32), np.zeros((*is_real.shape, classes - 1))
    places[is_real] = range(total)
    given = operands.array(call, "coefficients", np.float32, (classes - 1) * total)
    weights[is_real] = given.reshape(classes - 1, total).T
    table = builder.constant(places)

    def by_class(at: Indices) -> Expression:
        place = table[at[0], at[2]]
        return load(values, (at[1], cast(place, INDEX)), place >= 0)

    padded = builder.compute((classes, values.shape[0], is_real.shape[1]), by_class)
    sums = linear.matmul(builder, padded, builder.constant(weights.astype(np.float32)))
    pairs = builder.constant(np.array(np.triu_indices(classes, 1), np.int32))
    rho = builder.constant(operands.array(call, "rho", np.float32, int(pairs.shape[1])))

    def margin(at: Indices) -> Expression:
        first, second = (cast(pairs[side, at[1]], INDEX) for side in (0, 1))
        return sums[first, at[0], second - 1] + sums[second, at[0], first] + rho[at[1]]

    return builder.compute((values.shape[0], rho.shape[0]), margin)


def _between_classes(builder: Builder, shares: Tensor, classes: int) -> Tensor:
    """(row, class, other class), from the share that the first of each pair gets out of 1."""
    places, upper = np.zeros((classes, classes), np.int32), np.triu_indices(classes, 1)
    places[upper] = places.T[upper] = range(len(upper[0]))
    table = builder.constant(places)

    def element(at: Indices) -> Expression:
        first = shares[at[0], cast(table[at[1:]], INDEX)]
        return select(at[1] < at[2], first, select(at[1] > at[2], 1 - first, 0))

    return builder.compute((shares.shape[0], classes, classes), element)


def _probabilities(call: OnnxCall, margins: Tensor, classes: int) -> Tensor:
    """By Platt's scaling of each pair."""
    builder, pairs = call.builder, int(margins.shape[1])
    slopes, offsets = (
        builder.constant(operands.array(call, name, np.float32, pairs))
        for name in ("prob_a", "prob_b")
    )

    def share(margin: Expression, slope: Expression, offset: Expression) -> Expression:
        value = sigmoid(-(margin * slope + offset))
        return clamp(value, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)

    shares = map_elements(builder, share, margins, slopes, offsets)
    return coupled(builder, _between_classes(builder, shares, classes))
