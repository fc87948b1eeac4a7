"""From scores of (row, class) to what a model gives: transformed scores, and labels."""

from __future__ import annotations

import math
from collections.abc import Callable

from bevel.compiler.frontends.onnx.call import OnnxCall
from bevel.compiler.ir.arithmetic import absolute, cast, is_nan, select
from bevel.compiler.ir.expression import ONE, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import reduction
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import log, map_elements, sigmoid, square_root
from bevel.support.types import INDEX, INT64, Array

_NEGLIGIBLE = 1e-7
_WINITZKI = 0.147  # The constant of his approximation to the inverse of erf.


def _probit(share: Expression) -> Expression:
    """That approximation is good to 0.2%. It is ONNX Runtime's and onnx.reference's."""
    x = share * 2 - 1
    logarithm = log((1 - x) * (1 + x))
    middle = logarithm * 0.5 + 2 / (3.14159 * _WINITZKI)
    size = square_root(square_root(middle * middle - logarithm * (1 / _WINITZKI)) - middle)
    return select(x < 0, -size, size) * math.sqrt(2)


def _softmax_of_nonzero(builder: Builder, x: Tensor) -> Tensor:
    def masked(one: Expression) -> Expression:
        return select(absolute(one) > _NEGLIGIBLE, one, -math.inf)

    return reduction.softmax(builder, map_elements(builder, masked, x), [1])


_TRANSFORMS: dict[str, Callable[[Builder, Tensor], Tensor]] = {  # In the order of their numbers.
    "NONE": lambda builder, x: x,
    "SOFTMAX": lambda builder, x: reduction.softmax(builder, x, [1]),
    "LOGISTIC": lambda builder, x: map_elements(builder, sigmoid, x),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": lambda builder, x: map_elements(builder, _probit, x),
}


def transform_of(call: OnnxCall) -> str:
    names = {name: name for name in _TRANSFORMS}
    is_numbered = isinstance(call.attribute("post_transform"), int)
    return call.choice("post_transform", dict(enumerate(names)) if is_numbered else names)


def transformed(call: OnnxCall, scores: Tensor) -> Tensor:
    """Only the probit applies to a single score."""
    name = transform_of(call)
    is_skipped = scores.shape[1] is ONE and name != "PROBIT"
    return scores if is_skipped else _TRANSFORMS[name](call.builder, scores)


def both_classes(call: OnnxCall, scores: Tensor, *, is_probability: bool) -> Tensor:
    """From the second class's score alone, in column 0. It is a probability, or else a margin."""
    name = transform_of(call)

    def element(at: Indices) -> Expression:
        score = scores[at[0], 0]
        opposite = 1 - score if is_probability and name != "LOGISTIC" else -score
        return select(at[1] > 0, score, opposite)

    pairs = call.builder.compute((scores.shape[0], 2), element)
    return _TRANSFORMS[name](call.builder, pairs) if name in ("LOGISTIC", "PROBIT") else pairs


def best_label(builder: Builder, scores: Tensor, labels: Array) -> Tensor:
    """Of the first highest score. NaN beats nothing, and nothing beats it."""

    def comparable(at: Indices) -> Expression:
        return select(is_nan(scores[at]) & (at[1] > 0), scores.dtype.lowest, scores[at])

    ranked = builder.compute(scores.shape, comparable) if scores.dtype.is_float else scores
    best = reduction.position_of_extreme(builder, ranked, 1, Reduction.MAXIMUM, last=False)
    table = builder.constant(labels)
    return builder.compute(scores.shape[:1], lambda at: table[cast(best[at[0], 0], INDEX)])


def binary_label(is_second: Expression, labels: Array) -> Expression:
    first, second = labels if len(labels) == 2 else (0, 1)
    return select(is_second, constant(second, INT64), constant(first, INT64))
