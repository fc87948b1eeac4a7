"""QLinearAdd and its kin, and GEMMs with a float result."""

from __future__ import annotations

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.integers import Scaled
from bevel.compiler.frontends.onnx.operators.microsoft.fusions import plus
from bevel.compiler.frontends.onnx.operators.quantization import (
    integer_matmul,
    quantized_dynamically,
)
from bevel.compiler.frontends.onnx.operators.window import windows_of
from bevel.compiler.ir.arithmetic import select
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import movement, reduction, window
from bevel.compiler.ops.elementwise import map_elements, sigmoid
from bevel.compiler.ops.sizes import normal_axis


def _real(call: OnnxCall, position: int, x: Tensor | None = None) -> Tensor:
    """An operand that its scale and its zero point follow."""
    integers, zero_point = call.scope.integers, call.optional(position + 2)
    scale = movement.reshape(call.builder, call[position + 1], [])
    zero_point = zero_point and movement.reshape(call.builder, zero_point, [])
    return integers.real(Scaled(integers.centre(x or call[position], zero_point), scale, 8))


def _stored(call: OnnxCall, x: Tensor, position: int, like: Tensor) -> Tensor:
    """By the scale at a position, and the zero point after it."""
    scale, zero_point = (
        movement.reshape(call.builder, call[position], []),
        call.optional(position + 1),
    )
    zero_point = zero_point and movement.reshape(call.builder, zero_point, [])
    return call.scope.integers.quantize(x, scale, zero_point, (zero_point or like).dtype)


@operator("com.microsoft.QLinearAdd")
def _add(call: OnnxCall) -> Tensor:
    return _stored(call, call.scope.integers.add(_real(call, 0), _real(call, 3)), 6, call[0])


@operator("com.microsoft.QLinearMul")
def _multiply(call: OnnxCall) -> Tensor:
    product = map_elements(call.builder, Expression.__mul__, _real(call, 0), _real(call, 3))
    return _stored(call, product, 6, call[0])


@operator("com.microsoft.QLinearSigmoid")
def _sigmoid(call: OnnxCall) -> Tensor:
    return _stored(call, map_elements(call.builder, sigmoid, _real(call, 0)), 3, call[0])


@operator("com.microsoft.QLinearLeakyRelu")
def _leaky_relu(call: OnnxCall) -> Tensor:
    alpha = call.attribute("alpha", 0.01)
    result = map_elements(call.builder, lambda x: select(x < 0, x * alpha, x), _real(call, 0))
    return _stored(call, result, 3, call[0])


@operator("com.microsoft.QLinearSoftmax")
def _softmax(call: OnnxCall) -> Tensor:
    rank, axis = call[0].rank, normal_axis(call.attribute("axis", -1), call[0].rank)
    axes = [axis] if call.attribute("opset") >= 13 else range(axis, rank)
    return _stored(call, reduction.softmax(call.builder, _real(call, 0), axes), 3, call[0])


@operator("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
def _average(call: OnnxCall) -> Tensor:
    builder, rank, is_last = call.builder, call[0].rank, call.attribute("channels_last")
    x = _real(
        call,
        0,
        movement.transpose(builder, call[0], [0, rank - 1, *range(1, rank - 1)])
        if is_last
        else None,
    )
    if "Global" in call.operator:
        x = reduction.mean(builder, x, range(2, rank))
    else:
        windows = windows_of(call.with_first_input(x), call.attribute("kernel_shape"))
        x = window.average_pool(
            builder, x, windows, counts_padding=bool(call.attribute("count_include_pad"))
        )
    x = movement.transpose(builder, x, [0, *range(2, rank), 1]) if is_last else x
    return _stored(call, x, 3, call[0])


@operator("com.microsoft.QLinearConcat")
def _concatenate(call: OnnxCall) -> Tensor:
    starts = range(2, len(call.inputs()), 3)
    parts = [_stored(call, _real(call, at), 0, call[2]) for at in starts]
    return movement.concatenate(call.builder, parts, call.axis(call[2].rank))


@operator("com.microsoft.QLinearWhere")
def _where(call: OnnxCall) -> Tensor:
    return _stored(
        call,
        map_elements(call.builder, select, call[0], _real(call, 1), _real(call, 4)),
        7,
        call[1],
    )


def float_matmul(
    call: OnnxCall,
    left: list[Tensor | None],
    right: list[Tensor | None],
    bias: Tensor | None = None,
) -> Scaled:
    """Each side is an operand, its scale and its zero point. The right one's may be by column."""
    (x, scale, zero_point), (weights, scales, zero_points) = left, right
    assert x and scale and weights and scales
    sums = integer_matmul(call, (x, zero_point), (weights, zero_points), bias)
    scale = movement.reshape(call.builder, scale, [])
    scales = movement.reshape(call.builder, scales, []) if scales.size.known == 1 else scales
    return Scaled(sums, map_elements(call.builder, Expression.__mul__, scale, scales), 32)


@operator("com.microsoft.MatMulIntegerToFloat")
def _integer_matmul(call: OnnxCall) -> Tensor:
    product = float_matmul(
        call, [call[0], call[2], call.optional(4)], [call[1], call[3], call.optional(5)]
    )
    return plus(call, call.scope.integers.real(product), call.optional(6))


@operator("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(call: OnnxCall) -> Tensor:
    product = float_matmul(
        call, [*quantized_dynamically(call, call[0])], [call[1], call[2], call.optional(3)]
    )
    return plus(call, call.scope.integers.real(product), call.optional(4))


@operator("com.microsoft.QGemm")
def _general_matmul(call: OnnxCall) -> Tensor:
    builder, alpha = call.builder, call.attribute("alpha", 1)
    left, right = (
        movement.transpose(builder, call[at], [1, 0] if call.attribute(name) else [0, 1])
        for at, name in ((0, "transA"), (3, "transB"))
    )
    sums, scale, bits = float_matmul(
        call, [left, call[1], call[2]], [right, call[4], call[5]], call.optional(6)
    )
    scale = map_elements(builder, lambda one: one * alpha, scale)
    result = call.scope.integers.real(Scaled(sums, scale, bits))
    return _stored(call, result, 7, call[0]) if call.optional(7) else result
