"""Activations, normalization and GEMMs, each with what comes before or after it."""

from __future__ import annotations

from collections.abc import Callable

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.operators.elementwise import function_of
from bevel.compiler.frontends.onnx.operators.linear import general_matmul
from bevel.compiler.frontends.onnx.operators.window import convolution
from bevel.compiler.ir.arithmetic import cast, maximum, minimum, multiply_add
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import elementwise as scalar
from bevel.compiler.ops import indexing, linear, movement, reduction
from bevel.compiler.ops.elementwise import map_elements
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, INT32

_GELUS: dict[str, Callable[[Expression], Expression]] = {
    "com.microsoft.BiasGelu": scalar.gelu,
    "com.microsoft.FastGelu": scalar.gelu_by_tanh,
    "com.microsoft.Gelu": scalar.gelu,
}
_EPSILON = 1e-12
# What may follow a GEMM, with the names of its parameters.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def plus(call: OnnxCall, x: Tensor, addend: Tensor | None) -> Tensor:
    """With an addend that may be absent, and that may not enlarge the result."""
    if addend is None:
        return x
    return map_elements(
        call.builder, Expression.__add__, x, movement.fitted(call.builder, addend, x.shape)
    )


@operator(*_GELUS)
def _gelu(call: OnnxCall) -> Tensor:
    return map_elements(call.builder, _GELUS[call.operator], plus(call, call[0], call.optional(1)))


@operator("com.microsoft.QuickGelu")
def _quick_gelu(call: OnnxCall) -> Tensor:
    alpha = call.attribute("alpha", 1.702)
    return map_elements(call.builder, lambda x: x * scalar.sigmoid(x * alpha), call[0])


def _scaled(call: OnnxCall, x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    scale = movement.fitted(call.builder, scale, x.shape)
    if shift is None:
        return map_elements(call.builder, Expression.__mul__, x, scale)
    return map_elements(
        call.builder, multiply_add, x, scale, movement.fitted(call.builder, shift, x.shape)
    )


@operator("com.microsoft.SkipLayerNormalization")
def _skip_and_normalize(call: OnnxCall) -> list[Tensor]:
    total = plus(call, plus(call, call[0], call[1]), call.optional(4))
    epsilon = call.attribute("epsilon", _EPSILON)
    standard, *statistics = reduction.standardize(call.builder, total, [total.rank - 1], epsilon)
    return [_scaled(call, standard, call[2], call.optional(3)), *statistics, total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_and_scale(call: OnnxCall) -> list[Tensor]:
    builder, total = call.builder, plus(call, plus(call, call[0], call[1]), call.optional(3))
    epsilon = call.attribute("epsilon", _EPSILON)
    factor = reduction.inverse_root_mean_square(builder, total, [total.rank - 1], epsilon)
    result = _scaled(call, map_elements(builder, Expression.__mul__, total, factor), call[2], None)
    return [
        result,
        builder.compute(factor.shape, lambda _: constant(0, total.dtype)),
        factor,
        total,
    ]


@operator("com.microsoft.EmbedLayerNormalization")
def _embed_and_normalize(call: OnnxCall) -> list[Tensor]:
    call.ignore("mask_index_type")  # It only says whether the second output is used.
    return _embedded(call, call.optional(8), lambda _, stored: stored)


@operator("com.microsoft.QEmbedLayerNormalization")
def _embed_integers_and_normalize(call: OnnxCall) -> list[Tensor]:
    def real(position: int, stored: Tensor) -> Tensor:
        scale, zero_point = call.scalar(position + 6), cast(call.scalar(position + 11), FLOAT32)
        return map_elements(call.builder, lambda x: (cast(x, FLOAT32) - zero_point) * scale, stored)

    return _embedded(call, None, real)[:2]


def _embedded(
    call: OnnxCall, places: Tensor | None, real: Callable[[int, Tensor], Tensor]
) -> list[Tensor]:
    """`real` gives the values of what has been read from the operand at a position."""
    builder, tokens, mask = call.builder, call[0], call.optional(7)

    def rows(position: int, indices: Tensor) -> Tensor:
        return real(position, indexing.gather(builder, call[position], indices, 0))

    places = places or builder.compute(tokens.shape[1:], lambda at: cast(at[0], INT32))
    total = plus(call, rows(2, tokens), rows(3, places))
    if segments := call.optional(1):
        total = plus(call, total, rows(4, segments))
    standard, _, _ = reduction.standardize(builder, total, [2], call.attribute("epsilon", _EPSILON))
    flags = map_elements(
        builder, lambda one: cast(one.equals(1) if mask else one < one, INT32), mask or tokens
    )
    lengths = movement.pick(
        builder, reduction.reduce_axes(builder, flags, [1], Reduction.SUM), 1, 0
    )
    return [_scaled(call, standard, real(5, call[5]), real(6, call[6])), lengths, total]


@operator("com.microsoft.FusedMatMul")
def _scaled_matmul(call: OnnxCall) -> Tensor:
    def operand(position: int, letter: str) -> Tensor:
        x, order = call[position], list(range(call[position].rank))
        if call.attribute(f"transBatch{letter}"):
            if x.rank < 3:
                raise ModelError("an operand without a batch cannot have it transposed")
            order = [*order[1:-1], 0, order[-1]]
        if call.attribute(f"trans{letter}"):
            order[-2:] = order[-2:][::-1]
        return movement.transpose(call.builder, x, order)

    alpha = call.attribute("alpha", 1)
    product = linear.matmul(call.builder, operand(0, "A"), operand(1, "B"))
    return map_elements(call.builder, lambda x: x * alpha, product)


@operator("com.microsoft.FusedConv")
def _convolve_and_activate(call: OnnxCall) -> Tensor:
    result = plus(call, convolution(call), call.optional(3))
    name, values = call.attribute("activation"), call.attribute("activation_params", [])
    if name is None:
        return result
    names = call.choice("activation", _ACTIVATIONS | {"Clip": ("min", "max")})
    if len(values) != len(names):
        raise ModelError(f"{name} takes {len(names)} activation_params, not {len(values)}")
    if name == "Clip":
        return map_elements(
            call.builder, lambda x: minimum(maximum(x, values[0]), values[1]), result
        )
    parameters = dict(zip(names, values, strict=True))
    return map_elements(call.builder, function_of(name, parameters.get), result)


@operator("com.microsoft.FusedGemm")
def _multiply_and_activate(call: OnnxCall) -> Tensor:
    result, name = general_matmul(call), call.attribute("activation")
    if name is None:
        return result
    names = call.choice("activation", _ACTIVATIONS)
    parameters = {one: call.attribute(f"activation_{one}") for one in names}
    if missing := [one for one, value in parameters.items() if value is None]:
        raise ModelError(f"it lacks the attribute 'activation_{missing[0]}'")
    return map_elements(call.builder, function_of(name, parameters.get), result)
