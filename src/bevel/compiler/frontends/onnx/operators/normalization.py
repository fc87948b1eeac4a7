"""Normalization."""

from __future__ import annotations

import operator as python

import onnx

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.types import ElementType, element_type
from bevel.compiler.ir.arithmetic import absolute, cast, multiply_add, reduce, select
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import reduction
from bevel.compiler.ops.elementwise import map_elements, power, square_root
from bevel.compiler.ops.movement import fitted, pad, reshape
from bevel.compiler.ops.sizes import normal_axes, normal_axis, replaced
from bevel.errors import ModelError


def _as_type_of(call: OnnxCall, tensor: Tensor, like: Tensor) -> Tensor:
    return map_elements(call.builder, lambda x: cast(x, like.dtype), tensor)


def _per_channel(call: OnnxCall, position: int, like: Tensor) -> Tensor:
    """An operand with one value for each channel of `like`, shaped to broadcast against it."""
    channels = like.shape[1:2] or (ONE,)
    call.builder.require_same_shape(call[position].shape, channels)
    values = _as_type_of(call, call[position], like)
    return reshape(call.builder, values, [*channels, *[ONE] * (like.rank - 2)])


def _per_element(call: OnnxCall, position: int, like: Tensor) -> Tensor:
    """Likewise, with one for each element of an item."""
    call.builder.require_same_shape(call[position].shape, like.shape[1:])
    return _as_type_of(call, call[position], like)


@operator("BatchNormalization")
def _batch_normalization(call: OnnxCall) -> list[Tensor]:
    builder, x, epsilon, kept = (
        call.builder,
        call[0],
        call.attribute("epsilon"),
        call.attribute("momentum"),
    )
    shaped = _per_channel if call.attribute("spatial", 1) else _per_element
    scale, shift, mean, variance = (shaped(call, position, x) for position in range(1, 5))
    running = []
    if call.attribute("training_mode", call.outputs_wanted > 1):  # It is new in opset 14.
        axes, before = [0, *range(2, x.rank)] if shaped is _per_channel else [0], (mean, variance)
        mean = reduction.mean(builder, x, axes)
        variance = reduction.mean(
            builder, map_elements(builder, lambda v, m: (v - m) * (v - m), x, mean), axes
        )
        for old, new, given in zip(before, (mean, variance), (call[3], call[4]), strict=True):
            blend = map_elements(builder, lambda a, b: a * kept + b * (1 - kept), old, new)
            running.append(_as_type_of(call, reshape(builder, blend, given.shape), given))
        if call.opset < 14:  # For the saved variance, ONNX Runtime gives the inverse deviation.
            inverse = map_elements(builder, lambda v: 1 / square_root(v + epsilon), variance)
            running += [reshape(builder, one, call[3].shape) for one in (mean, inverse)]
    factor = map_elements(builder, lambda s, v: s / square_root(v + epsilon), scale, variance)
    offset = map_elements(builder, lambda b, m, f: b - m * f, shift, mean, factor)
    return [map_elements(builder, multiply_add, x, factor, offset), *running]


@operator("InstanceNormalization")
def _instance_normalization(call: OnnxCall) -> Tensor:
    x, epsilon = call[0], call.attribute("epsilon")
    standard, _, _ = reduction.standardize(call.builder, x, range(2, x.rank), epsilon)
    scale, shift = _per_channel(call, 1, x), _per_channel(call, 2, x)
    return map_elements(call.builder, multiply_add, standard, scale, shift)


@operator("GroupNormalization")
def _group_normalization(call: OnnxCall) -> Tensor:
    call.ignore("stash_type")
    builder, x, groups = call.builder, call[0], call.attribute("num_groups")
    if groups < 1:
        raise ModelError(f"there cannot be {groups} groups")
    grouped = reshape(builder, x, replaced(x.shape, 1, constant(groups), x.shape[1] // groups))
    epsilon = call.attribute("epsilon")
    standard, _, _ = reduction.standardize(builder, grouped, range(2, grouped.rank), epsilon)
    if call.opset >= 21:  # Before that, the scale and the shift had one value for each group.
        standard = reshape(builder, standard, x.shape)
    scale, shift = _per_channel(call, 1, standard), _per_channel(call, 2, standard)
    return reshape(builder, map_elements(builder, multiply_add, standard, scale, shift), x.shape)


def _stash_type(call: OnnxCall) -> ElementType:
    """It is only that of outputs: statistics are worked out in float32, or the input's float64."""
    return element_type(call.attribute("stash_type", onnx.TensorProto.FLOAT))


@operator("LayerNormalization")
def _layer_normalization(call: OnnxCall) -> list[Tensor]:
    builder, x = call.builder, call[0]
    axes = range(call.axis(x.rank), x.rank)
    result, *statistics = reduction.standardize(builder, x, axes, call.attribute("epsilon"))
    scale = fitted(builder, call[1], x.shape)
    if (shift := call.optional(2)) is None:
        result = map_elements(builder, python.mul, result, scale)
    else:
        result = map_elements(builder, multiply_add, result, scale, fitted(builder, shift, x.shape))
    return [result, *(call.types.converted(one, _stash_type(call)) for one in statistics)]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def _root_mean_square_normalization(call: OnnxCall) -> Tensor:
    call.ignore("stash_type")
    builder, x = call.builder, call[0]
    axes = range(normal_axis(call.attribute("axis", -1), x.rank), x.rank)
    factor = reduction.inverse_root_mean_square(builder, x, axes, call.attribute("epsilon", 1e-5))
    scale = fitted(builder, call[1], x.shape)
    return map_elements(builder, lambda v, f, s: cast(v * f, s.dtype) * s, x, factor, scale)


@operator("MeanVarianceNormalization")
def _mean_variance_normalization(call: OnnxCall) -> Tensor:
    """Before opset 29 its function body takes the squared mean from the mean square."""
    builder, x, epsilon = call.builder, call[0], call.attribute("epsilon", 1e-9)
    given, is_scaled = call.attribute("axes") or range(x.rank), True
    if call.opset < 9:  # ONNX Runtime's own, from before the standard had it.
        given = [axis for axis in range(x.rank) if axis != 1 or call.attribute("across_channels")]
        is_scaled = call.attribute("normalize_variance", 1)
    axes = normal_axes(given, x.rank)
    centred = map_elements(builder, python.sub, x, reduction.mean(builder, x, axes))
    if not is_scaled:
        return centred
    variance = reduction.mean(builder, map_elements(builder, lambda v: v * v, centred), axes)
    return map_elements(builder, lambda c, v: c / (square_root(v) + epsilon), centred, variance)


@operator("LpNormalization")
def _norm_normalization(call: OnnxCall) -> Tensor:
    builder, x = call.builder, call[0]
    is_euclidean = call.choice("p", {1: False, 2: True})
    terms = map_elements(builder, lambda v: v * v if is_euclidean else absolute(v), x)
    total = reduction.reduce_axes(builder, terms, [call.axis(x.rank)], Reduction.SUM)
    norm = map_elements(builder, square_root, total) if is_euclidean else total
    return map_elements(builder, lambda v, n: select(n.equals(0), 0, v / n), x, norm)


@operator("LRN")
def _local_response_normalization(call: OnnxCall) -> Tensor:
    builder, x, size = call.builder, call[0], call.attribute("size")
    alpha, beta, bias = (call.attribute(name) for name in ("alpha", "beta", "bias"))
    if size < 1 or x.rank < 2:
        raise ModelError(f"a size of {size} does not fit an input of rank {x.rank}")
    none = (ZERO,) * x.rank
    before, after = (replaced(none, 1, constant(amount // 2)) for amount in (size - 1, size))
    padded, tap = pad(builder, x, before, after), builder.axis(size)

    def element(at: Indices) -> Expression:
        neighbour = padded[replaced(at, 1, at[1] + tap)]
        energy = multiply_add(
            reduce(Reduction.SUM, neighbour * neighbour, [tap]), alpha / size, bias
        )
        if beta == 0.75:  # The usual value, which two square roots give far faster than a power.
            return x[at] / (square_root(energy) * square_root(square_root(energy)))
        return x[at] / power(energy, constant(beta, x.dtype))

    return builder.compute(x.shape, element)
