"""Reductions and softmax."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.open_lengths import up_to_rank, with_length_among
from bevel.compiler.ir.arithmetic import absolute, cast
from bevel.compiler.ir.expression import Expression, Reduction
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import reduction
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import convert, log, map_elements, square_root
from bevel.compiler.ops.movement import remove_axes, reshape
from bevel.support.types import FLOAT64, INT64

Reducer = Callable[[Builder, Tensor, Collection[int]], Tensor]
Function = Callable[[Expression], Expression]


def _reducer(
    kind: Reduction, before: Function | None = None, after: Function | None = None
) -> Reducer:
    def reducer(builder: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
        terms = map_elements(builder, before, x) if before else x
        total = reduction.reduce_axes(builder, terms, axes, kind)
        return map_elements(builder, after, total) if after else total

    return reducer


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": _reducer(Reduction.SUM, absolute),
    "ReduceL2": _reducer(Reduction.SUM, lambda x: x * x, square_root),
    "ReduceLogSum": _reducer(Reduction.SUM, after=log),
    "ReduceLogSumExp": reduction.log_sum_exp,
    "ReduceMax": _reducer(Reduction.MAXIMUM),
    "ReduceMean": reduction.mean,
    "ReduceMin": _reducer(Reduction.MINIMUM),
    "ReduceProd": _reducer(Reduction.PRODUCT),
    "ReduceSum": _reducer(Reduction.SUM),
    "ReduceSumSquare": _reducer(Reduction.SUM, lambda x: x * x),
}

# What these work in for integers, since a step on the way may not fit where the result does.
_TYPES_FOR_INTEGERS = {
    "ReduceL2": FLOAT64,
    "ReduceLogSum": FLOAT64,
    "ReduceLogSumExp": FLOAT64,
    "ReduceMean": INT64,
}


@operator(*_REDUCERS)
@with_length_among(1, up_to_rank)
def _reduce(call: OnnxCall) -> Tensor:
    return _reduced(call, call[0], _REDUCERS[call.operator])


@operator("Log")
def _log(call: OnnxCall) -> Tensor | Sequence[Tensor]:
    """Step by step, `log(sum(exp(x)))` would overflow, underflow, and lose a result near 0."""
    total = call.producer(0, "ReduceSum")
    if total and (terms := total.producer(0, "Exp")):
        over_axes = with_length_among(1, up_to_rank)
        return over_axes(lambda one: _reduced(one, terms[0], reduction.log_sum_exp))(total)
    return map_elements(call.builder, log, call[0])


def _reduced(call: OnnxCall, x: Tensor, reducer: Reducer) -> Tensor:
    builder = call.builder
    default = [] if call.attribute("noop_with_empty_axes") else range(x.rank)
    chosen, shape = call.axes(1, x.rank, default), x.shape
    if (axes := chosen.known) is None:
        x, axes = chosen.moved_last(x), list(range(x.rank, 2 * x.rank))
    if x.dtype.is_integer and (wide := _TYPES_FOR_INTEGERS.get(call.operator)):
        wide = x.dtype if wide.is_integer and x.dtype.size == wide.size else wide
        result = reducer(builder, map_elements(builder, lambda value: cast(value, wide), x), axes)
        result = map_elements(builder, lambda value: convert(value, x.dtype), result)
    else:
        result = reducer(builder, x, axes)
    is_kept = call.attribute("keepdims")
    return reshape(
        builder, result, chosen.resized(shape, 1) if is_kept else chosen.removed_from(shape)
    )


@operator("LogCumSumExp")
def _running_log_sum_exp(call: OnnxCall) -> Tensor:
    return reduction.running_log_sum_exp(call.builder, call[0], call.axis(call[0].rank))


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: OnnxCall) -> Tensor:
    reducer = _REDUCERS["ReduceMax" if call.operator == "GlobalMaxPool" else "ReduceMean"]
    return reducer(call.builder, call[0], range(2, call[0].rank))


@operator("ArgMax", "ArgMin")
def _position_of_extreme(call: OnnxCall) -> Tensor:
    axis, is_last = call.axis(call[0].rank), bool(call.attribute("select_last_index"))
    kind = Reduction.MAXIMUM if call.operator == "ArgMax" else Reduction.MINIMUM
    result = reduction.position_of_extreme(call.builder, call[0], axis, kind, last=is_last)
    return result if call.attribute("keepdims") else remove_axes(call.builder, result, [axis])


@operator("Softmax", "LogSoftmax")
def _softmax(call: OnnxCall) -> Tensor:
    axis = call.axis(call[0].rank)
    axes = [axis] if call.opset >= 13 else range(axis, call[0].rank)
    if call.operator == "LogSoftmax":
        return reduction.log_softmax(call.builder, call[0], axes)
    return reduction.softmax(call.builder, call[0], axes)
