"""Operators that make a tensor out of attributes or sizes."""

from __future__ import annotations

import numpy as np

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.open_lengths import RANKS, with_length_among
from bevel.compiler.frontends.onnx.types import element_type
from bevel.compiler.ir.arithmetic import cast, select
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops.elementwise import convert
from bevel.compiler.ops.progressions import progression
from bevel.compiler.ops.sizes import as_index, clamp_size, replaced
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import INT64


@operator("Constant")
def _constant(call: OnnxCall) -> Tensor:
    if (tensor := call.attribute("value")) is not None:
        return call.types.constant(call.scope.array(tensor))
    for kind, dtype in ("float", np.float32), ("int", np.int64):
        for name in f"value_{kind}", f"value_{kind}s":
            if (value := call.attribute(name)) is not None:
                return call.builder.constant(np.array(value, dtype))
    raise UnsupportedError("only numbers are supported as its value")


@operator("ConstantOfShape")
@with_length_among(0, lambda _: RANKS)
def _constant_of_shape(call: OnnxCall) -> Tensor:
    tensor = call.attribute("value")
    data = np.zeros(1, np.float32) if tensor is None else call.scope.array(tensor)
    fill = call.types.constant(data.reshape(()))
    shape = map(call.builder.dimension, call.builder.indices(call[0]))
    return call.types.declare(call.builder.compute(shape, lambda _: fill[()]), call.types.of(fill))


@operator("Shape")
def _shape(call: OnnxCall) -> Tensor:
    sizes = call[0].shape[call.attribute("start") : call.attribute("end")]
    if not sizes:
        return call.builder.constant(np.zeros(0, np.int64))
    return call.builder.from_elements([cast(size, INT64) for size in sizes], [len(sizes)])


@operator("Size")
def _size(call: OnnxCall) -> Tensor:
    return call.builder.from_elements([cast(call[0].size, INT64)], [])


@operator("Range")
def _range(call: OnnxCall) -> Tensor:
    call.ignore("stash_type")  # Narrow floats are always worked out in float32.
    return progression(call.builder, *(call.scalar(position) for position in range(3)))


@operator("EyeLike")
def _eye(call: OnnxCall) -> Tensor:
    if call[0].rank != 2:
        raise ModelError(f"its input has rank {call[0].rank}, not 2")
    code, shift = call.attribute("dtype"), clamp_size(call.attribute("k"))
    kind = call.types.of(call[0]) if code is None else element_type(code)

    def element(at: Indices) -> Expression:
        return cast((at[0] + shift).equals(at[1]), kind.wide)

    return call.types.declare(call.builder.compute(call[0].shape, element), kind)


@operator("OneHot")
def _one_hot(call: OnnxCall) -> Tensor:
    builder, indices, values, axis = call.builder, call[0], call[2], call.axis(call[0].rank + 1)
    builder.require_same_shape(values.shape, (constant(2),))
    depth = builder.dimension(clamp_size(as_index(convert(call.scalar(1), INT64))))

    def element(at: Indices) -> Expression:
        chosen = convert(indices[replaced(at, axis)], INT64)
        if call.opset >= 11:
            chosen = select(chosen < 0, chosen + cast(depth, INT64), chosen)
        return select(chosen.equals(cast(at[axis], INT64)), values[1], values[0])

    return builder.compute((*indices.shape[:axis], depth, *indices.shape[axis:]), element)
