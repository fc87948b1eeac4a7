"""Operators on quantized tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from bevel.compiler.frontends.onnx.blocks import weights_in_blocks
from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.integers import Scaled, only_value
from bevel.compiler.frontends.onnx.operators.window import convolving, per_channel
from bevel.compiler.frontends.onnx.types import element_type, is_half
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, clamp, select
from bevel.compiler.ir.expression import ONE, Expression, Reduction
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import linear, quantized, reduction
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.integer_sums import Finish, IntegerGemm, reach_of, widened
from bevel.compiler.ops.movement import fitted, remove_axes, reshape
from bevel.compiler.ops.narrow import Narrow, NarrowFloat, NarrowInteger
from bevel.compiler.ops.sizes import normal_axis, replaced
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import FLOAT32, INT64, UINT8, DataType


def _along(call: OnnxCall, parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """One value, or one for each position of an axis, shaped to broadcast against `x`."""
    if parameter.size is ONE:
        return reshape(call.builder, parameter, [])
    axis = normal_axis(axis, x.rank)
    call.builder.require_same_shape(parameter.shape, x.shape[axis : axis + 1])
    return reshape(call.builder, parameter, [parameter.size, *[ONE] * (x.rank - axis - 1)])


def _parameters(call: OnnxCall) -> tuple[Tensor, Tensor | None]:
    """The scale and the zero point of QuantizeLinear or DequantizeLinear."""
    x, block, axis = call[0], call.attribute("block_size", 0), call.attribute("axis", 1)

    def spread(parameter: Tensor) -> Tensor:
        if block <= 0 or (parameter.size is ONE and parameter.rank != x.rank):
            return _along(call, parameter, x, axis)
        along = normal_axis(axis, x.rank)
        blocks = index.ceiling_divide(x.shape[along], block)
        call.builder.require_same_shape(parameter.shape, replaced(x.shape, along, blocks))
        return call.builder.compute(
            x.shape, lambda at: parameter[replaced(at, along, at[along] // block)]
        )

    zero_point = call.optional(2)
    return spread(call.types.converted(call[1], FLOAT32)), zero_point and spread(zero_point)


def _note(call: OnnxCall, stored: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """For the manifest, in case it is an input or an output."""
    pair = only_value(scale), only_value(zero_point)
    call.scope.integers.parameters.setdefault(stored, set()).add(pair)
    return stored


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(call: OnnxCall) -> Tensor:
    (scale, zero_point), named, types = (
        _parameters(call),
        call.attribute("output_dtype", 0),
        call.types,
    )
    saturates, precision = bool(call.attribute("saturate", 1)), call.attribute("precision", 0)
    kind = element_type(named) if named else types.of(call[2]) if zero_point else UINT8
    is_possible = isinstance(kind, Narrow) or (kind.is_integer and kind.size <= 2)
    if not is_possible or (zero_point and types.of(call[2]) is not kind):
        raise ModelError(f"it cannot give {kind}")
    x = types.converted(types.rounded(call[0]), FLOAT32)
    quotient = element_type(precision) if precision else types.of(call[1])
    is_rounded = is_half(quotient) or isinstance(quotient, NarrowFloat)
    if is_rounded or kind.wide.is_float:
        x = map_elements(call.builder, Expression.__truediv__, x, scale)
        x = types.converted(types.converted(x, quotient), FLOAT32) if is_rounded else x
        scale = call.builder.scalar(1, FLOAT32)
    if kind.wide.is_float:
        x = map_elements(call.builder, Expression.__add__, x, zero_point) if zero_point else x
        return types.converted(x, kind, saturates)
    stored = call.scope.integers.quantize(x, scale, zero_point, kind.wide)
    if isinstance(kind, NarrowInteger):
        return types.declare(
            map_elements(call.builder, lambda one: clamp(one, *kind.limits), stored), kind
        )
    return _note(call, stored, call[1], zero_point)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(call: OnnxCall) -> Tensor:
    named = call.attribute("output_dtype", 0)
    kind = element_type(named) if named else call.types.of(call[1])
    if isinstance(kind, DataType) and (weights := weights_in_blocks(call, kind)):
        if kind is FLOAT32 and call.attribute("block_size", 0) <= 0:
            call.scope.integers.note(weights, lambda: _scaled(call))
        return call.types.declare(weights, kind)
    if not call[0].dtype.is_float:
        return call.types.converted(call.scope.integers.real(_scaled(call)), kind)
    (scale, zero_point), x = _parameters(call), call[0]
    x = map_elements(call.builder, Expression.__sub__, x, zero_point) if zero_point else x
    return call.types.converted(map_elements(call.builder, Expression.__mul__, x, scale), kind)


def _scaled(call: OnnxCall) -> Scaled:
    (scale, zero_point), x = _parameters(call), call[0]
    centred = call.scope.integers.centre(_note(call, x, scale, zero_point), zero_point)
    return Scaled(centred, scale, 8 * x.dtype.size)


@operator("DynamicQuantizeLinear")
def _quantize_as_it_comes(call: OnnxCall) -> list[Tensor]:
    return quantized_dynamically(call, call[0])


def quantized_dynamically(call: OnnxCall, x: Tensor) -> list[Tensor]:
    builder = call.builder
    low, high = (reshape(builder, one, []) for one in quantized.extremes(builder, x, range(x.rank)))
    scale = map_elements(builder, lambda a, b: select(a.equals(b), 1, (b - a) / 255), low, high)

    def zero(least: Expression, step: Expression) -> Expression:
        return cast(quantized.round_within(-least / step, 0, 255), UINT8)

    zero_point = map_elements(builder, zero, low, scale)
    return [call.scope.integers.quantize(x, scale, zero_point, UINT8), scale, zero_point]


def _by_row(call: OnnxCall, parameter: Tensor | None, x: Tensor) -> Tensor | None:
    is_vector = parameter is not None and (parameter.rank == 1 or parameter.size is ONE)
    return _along(call, parameter, x, -2) if parameter and is_vector else parameter


def _by_column(call: OnnxCall, parameter: Tensor | None, x: Tensor) -> Tensor | None:
    is_vector = parameter is not None and (parameter.rank == 1 or parameter.size is ONE)
    return _along(call, parameter, x, -1) if parameter and is_vector else parameter


def _centred_matmul(
    call: OnnxCall, left: tuple[Tensor, Tensor | None], right: tuple[Tensor, Tensor | None]
) -> tuple[IntegerGemm, Finish]:
    """Each side is an operand and its zero point. Also returns what is left to do to the sums."""
    builder, integers, x, other = call.builder, call.scope.integers, left[0], right[0]
    zero_point = _by_row(call, left[1], x)
    weights = integers.centre(other, _by_column(call, right[1], other))
    *_, depth, columns = weights.shape if weights.rank > 1 else (weights.size, ONE)
    # Taking an unknown zero point off afterwards leaves the left operand in 8 bits.
    is_deferred = only_value(zero_point) is None and weights.rank == 2 and x.rank >= 2

    def less_zero_point(sums: Tensor) -> Tensor:
        if not (zero_point and is_deferred):
            return sums
        return map_elements(
            builder,
            lambda one, zero, total: one - cast(zero, one.dtype) * total,
            sums,
            zero_point,
            _column_totals(call, weights, sums.dtype),
        )

    rows = integers.centre(x, None if is_deferred else zero_point)
    multiply = functools.partial(linear.matmul, builder)
    return IntegerGemm(multiply, rows, weights, depth, columns), less_zero_point


def _column_totals(call: OnnxCall, weights: Tensor, dtype: DataType) -> Tensor:
    builder = call.builder
    if weights.data is not None:
        return builder.constant(weights.data.sum(0, dtype=dtype.numpy))
    terms = widened(builder, weights) if dtype is INT64 else weights
    return remove_axes(builder, reduction.reduce_axes(builder, terms, [0], Reduction.SUM), [0])


def integer_matmul(
    call: OnnxCall,
    left: tuple[Tensor, Tensor | None],
    right: tuple[Tensor, Tensor | None],
    bias: Tensor | None = None,
) -> Tensor:
    """Sums that do not wrap, to be scaled. Each side is an operand and its zero point."""
    gemm, finish = _centred_matmul(call, left, right)
    return _with_bias(
        call, gemm, finish, bias, lambda one, sums: fitted(call.builder, one, sums.shape)
    )


def _with_bias(
    call: OnnxCall,
    gemm: IntegerGemm,
    finish: Finish,
    bias: Tensor | None,
    shaped: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    def add_bias(sums: Tensor) -> Tensor:
        sums = finish(sums)
        if bias is None:
            return sums
        addend = shaped(bias, sums)
        return map_elements(call.builder, lambda x, more: x + cast(more, x.dtype), sums, addend)

    return call.scope.integers.sums(replace(gemm, bias_reach=reach_of(bias)), add_bias)


@operator("MatMulInteger")
def _matmul_integer(call: OnnxCall) -> Tensor:
    """Its sums wrap at 32 bits, as the specification says."""
    gemm, finish = _centred_matmul(call, (call[0], call.optional(2)), (call[1], call.optional(3)))
    return finish(gemm.multiply(gemm.left, gemm.right))


def _requantized(
    call: OnnxCall, sums: Tensor, first: Tensor | None, second: Tensor | None
) -> Tensor:
    """The end of both QLinear operators, from the scales of their operands."""
    assert first and second
    if any(call.types.of(call[at]) is not call[at].dtype for at in (0, 3, 7)):
        raise UnsupportedError("its operands are supported as int8 and uint8")
    integers, scale = (
        call.scope.integers,
        map_elements(call.builder, Expression.__mul__, first, second),
    )
    step, zero_point = (reshape(call.builder, call[at], []) for at in (6, 7))
    stored = integers.quantize(
        integers.real(Scaled(sums, scale, 32)), step, zero_point, zero_point.dtype
    )
    return _note(call, stored, step, zero_point)


@operator("QLinearMatMul")
def _linear_matmul(call: OnnxCall) -> Tensor:
    sums = integer_matmul(call, (call[0], call[2]), (call[3], call[5]))
    _note(call, call[0], call[1], call[2])
    return _requantized(
        call, sums, _by_row(call, call[1], call[0]), _by_column(call, call[4], call[3])
    )


def _centred_convolution(
    call: OnnxCall, left: tuple[int, int], right: tuple[int, int]
) -> IntegerGemm:
    """Each side is the position of an operand, and that of its zero point."""
    integers, x, weights = call.scope.integers, call[left[0]], call[right[0]]
    first, second = call.optional(left[1]), call.optional(right[1])
    return IntegerGemm(
        convolving(call, weights),
        integers.centre(x, first and reshape(call.builder, first, [])),
        integers.centre(weights, second and _along(call, second, weights, 0)),
        index.product(weights.shape[1:]),
        index.product(weights.shape[:1]),
    )


@operator("ConvInteger")
def _convolution_integer(call: OnnxCall) -> Tensor:
    gemm = _centred_convolution(call, (0, 2), (1, 3))
    return gemm.multiply(gemm.left, gemm.right)


@operator("QLinearConv")
def _linear_convolution(call: OnnxCall) -> Tensor:
    gemm, shaped = (
        _centred_convolution(call, (0, 2), (3, 5)),
        functools.partial(per_channel, call),
    )
    sums = _with_bias(call, gemm, lambda sums: sums, call.optional(8), shaped)
    _note(call, call[0], call[1], call[2])
    return _requantized(
        call, sums, reshape(call.builder, call[1], []), _along(call, call[4], sums, 1)
    )
