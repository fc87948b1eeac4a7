"""Experimental operators that left the standard, and that ONNX Runtime runs up to opset 9."""

from __future__ import annotations

import numpy as np

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import movement
from bevel.compiler.ops.elementwise import map_elements, softplus, tanh
from bevel.errors import ModelError


def _operand(call: OnnxCall, rank: int | None = None) -> Tensor:
    x = call[0]
    if not x.dtype.is_float or rank not in (None, x.rank):
        raise ModelError(f"its input cannot be of {x.dtype} and rank {x.rank}")
    return x


@operator("Affine")
def _affine(call: OnnxCall) -> Tensor:
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 0.0)
    return map_elements(call.builder, lambda x: x * alpha + beta, _operand(call))


@operator("Scale")
def _scale(call: OnnxCall) -> Tensor:
    scale = call.attribute("scale", 1.0)
    return map_elements(call.builder, lambda x: x * scale, _operand(call))


@operator("ParametricSoftplus", "ScaledTanh")
def _scaled_activation(call: OnnxCall) -> Tensor:
    alpha, beta = (float(call.attribute(one)) for one in ("alpha", "beta"))
    function = tanh if call.operator == "ScaledTanh" else softplus
    return map_elements(call.builder, lambda x: function(x * beta) * alpha, _operand(call))


@operator("ImageScaler")
def _scale_image(call: OnnxCall) -> Tensor:
    builder, x, scale = call.builder, _operand(call, 4), call.attribute("scale", 1.0)
    biases = np.array(call.attribute("bias") or [0], x.dtype.numpy).reshape(-1, 1, 1)
    bias = movement.fitted(builder, builder.constant(biases), x.shape)
    return map_elements(builder, lambda one, shift: one * scale + shift, x, bias)


@operator("Crop")
def _crop(call: OnnxCall) -> Tensor:
    """`scale` is the height and the width of the result, in place of the far borders."""
    builder, x, sizes = call.builder, _operand(call, 4), call.attribute("scale")
    left, top, right, bottom = call.attribute("border")
    for axis, near, far in (2, top, bottom), (3, left, right):
        extent = x.shape[axis]
        size: Expression = constant(sizes[axis - 2]) if sizes else extent - near - far
        builder.require((size + near <= extent) & (near >= 0), "it reaches past {}", extent)
        x = movement.narrow(builder, x, axis, near, builder.dimension(size))
    return x
