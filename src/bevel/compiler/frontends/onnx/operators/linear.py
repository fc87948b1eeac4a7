"""Matrix multiplication."""

from __future__ import annotations

import functools
import re

from bevel.compiler.frontends.onnx.blocks import allows_int8
from bevel.compiler.frontends.onnx.call import OnnxCall, operator, refuses
from bevel.compiler.ir.arithmetic import cast, reduce
from bevel.compiler.ir.expression import Expression, Reduction
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import indexing, linear
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.movement import fitted, transpose
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import INDEX

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"

refuses("Scaling integers. ONNX Runtime has no Gemm of integers.", "Gemm")


@operator("MatMul")
def _matmul(call: OnnxCall) -> Tensor:
    multiply = functools.partial(linear.matmul, call.builder, allows_int8=allows_int8(call))
    if min(call[0].rank, call[1].rank) < 2:
        return multiply(call[0], call[1])
    return call.scope.integers.gemm((call[0], call[1]), multiply, call[1].rank - 1)


@operator("Gemm")
def general_matmul(call: OnnxCall) -> Tensor:
    builder, alpha, beta = call.builder, call.attribute("alpha", 1), call.attribute("beta", 1)
    if call[1].rank != 2 or (call[0].rank != 2 and call.opset < 29):
        raise ModelError(f"its inputs have rank {call[0].rank} and {call[1].rank}, not 2")
    if not call[0].dtype.is_float and (alpha, beta) != (1, 1):
        raise UnsupportedError("for integers, alpha and beta must be 1")

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        matrices = _matrix(call, left, "transA"), _matrix(call, right, "transB")
        return linear.matmul(builder, *matrices, allows_int8=allows_int8(call))

    integers, columns = call.scope.integers, 0 if call.attribute("transB") else 1
    result = integers.gemm((call[0], call[1]), multiply, columns)
    result = result if alpha == 1 else map_elements(builder, lambda x: x * alpha, result)
    if (addend := call.optional(2)) is None or beta == 0:
        return result
    addend = addend if beta == 1 else map_elements(builder, lambda x: x * beta, addend)
    return integers.add_bias(result, addend, lambda one: fitted(builder, one, result.shape))


def _matrix(call: OnnxCall, tensor: Tensor, is_transposed: str) -> Tensor:
    axes = list(range(tensor.rank))
    if not call.attribute(is_transposed):
        return tensor
    return transpose(call.builder, tensor, [*axes[:-2], *reversed(axes[-2:])])


@operator("GroupedMatMul")
def _grouped_matmul(call: OnnxCall) -> Tensor:
    """Its function body copies a whole matrix of weights for each row."""
    builder, x, groups, bias = call.builder, call[0], call[2], call.optional(3)
    weights = _matrix(call, call[1], "transB")
    (rows, depth), (count, _, columns), (_, choices) = x.shape, weights.shape, groups.shape
    builder.require_same_shape((weights.shape[1], groups.shape[0]), (depth, rows))
    indexing.require_in_range(builder, groups, count, from_end=False)
    step = builder.axis(depth)

    def element(at: Indices) -> Expression:
        weight = weights[cast(groups[at[:2]], INDEX), step, at[2]]
        return reduce(Reduction.SUM, x[at[0], step] * weight, [step])

    result = builder.compute((rows, choices, columns), element)
    if not bias:
        return result
    builder.require_same_shape(bias.shape, (count, columns))
    return map_elements(
        builder, Expression.__add__, result, indexing.gather(builder, bias, groups, 0)
    )


@operator("Einsum")
def _einsum(call: OnnxCall) -> Tensor:
    equation, tensors = call.attribute("equation").replace(" ", ""), call.inputs()
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors) or not all(re.fullmatch(_TERM, one) for one in (*terms, result)):
        raise ModelError(f"{equation!r} is not an equation for {len(tensors)} inputs")
    # The axes that an ellipsis stands for are named by characters that no equation can hold.
    hidden = [
        tensor.rank - len(term) + 3 if "..." in term else 0
        for tensor, term in zip(tensors, terms, strict=True)
    ]
    spare = "".join(chr(0x100 + number) for number in range(max(hidden)))
    named = [
        term.replace("...", spare[len(spare) - count :])
        for term, count in zip(terms, hidden, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(
            sorted(one for one in left if one.isalpha() and left.count(one) == 1)
        )
    result = result.replace("...", spare)
    if len(set(result)) < len(result) or not set(result) <= set("".join(named)):
        raise ModelError(f"the result of {equation!r} repeats a letter, or has a new one")
    return linear.einsum(call.builder, list(zip(tensors, named, strict=True)), result)


@operator("Det")
def _determinant(call: OnnxCall) -> Tensor:
    return linear.determinant(call.builder, call[0])
