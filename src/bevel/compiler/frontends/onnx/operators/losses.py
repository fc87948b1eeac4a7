"""Losses over classes."""

from __future__ import annotations

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.ir.arithmetic import cast, select
from bevel.compiler.ir.expression import TRUE, Expression, Reduction
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import indexing, movement, reduction
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.sizes import normal_axis, replaced
from bevel.support.types import INT64


@operator("SoftmaxCrossEntropyLoss")
def _cross_entropy(call: OnnxCall) -> list[Tensor]:
    log_probabilities = reduction.log_softmax(call.builder, call[0], [normal_axis(1, call[0].rank)])
    return [_loss(call, log_probabilities), log_probabilities]


@operator("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(call: OnnxCall) -> Tensor:
    return _loss(call, call[0])


def _loss(call: OnnxCall, x: Tensor) -> Tensor:
    """An ignored sample adds exactly 0, whatever its scores and the weights hold."""
    builder, ignored, axis = call.builder, call.attribute("ignore_index"), normal_axis(1, x.rank)
    is_mean = call.choice("reduction", {"none": None, "sum": False, "mean": True})
    builder.require_same_shape(call[1].shape, replaced(x.shape, axis))

    def is_counted(target: Expression) -> Expression:
        return TRUE if ignored is None else ~cast(target, INT64).equals(ignored)

    def counted(values: Tensor) -> Tensor:
        return map_elements(
            builder, lambda one, at: select(is_counted(at), one, 0), values, call[1]
        )

    classes = counted(call[1])
    chosen = indexing.gather_elements(builder, x, movement.insert_axes(builder, classes, [1]), 1)
    if table := call.optional(2):
        builder.require_same_shape(table.shape, x.shape[1:2])
    weights = indexing.gather(builder, table, classes, 0) if table else builder.scalar(1, x.dtype)
    chosen = movement.pick(builder, chosen, 1, 0)
    losses = counted(map_elements(builder, lambda one, weight: -one * weight, chosen, weights))
    if is_mean is None:
        return losses
    total = reduction.reduce_all(builder, losses, Reduction.SUM)
    if not is_mean:
        return total
    whole = reduction.reduce_all(builder, counted(weights), Reduction.SUM)
    return map_elements(builder, Expression.__truediv__, total, whole)
