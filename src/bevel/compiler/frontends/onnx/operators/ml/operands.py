"""What the operators of `ai.onnx.ml` are given: rows of features, and arrays as attributes."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from bevel.compiler.frontends.onnx.call import OnnxCall
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import movement
from bevel.compiler.ops.elementwise import convert, map_elements
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, Array, DataType


def converted(call: OnnxCall, x: Tensor, dtype: DataType) -> Tensor:
    if x.dtype is dtype:
        return x
    return map_elements(call.builder, lambda one: convert(one, dtype), x)


def rows(call: OnnxCall, dtype: DataType = FLOAT32) -> Tensor:
    """The first input as a matrix. A vector is one row."""
    x = converted(call, call[0], dtype)
    if x.rank not in (1, 2):
        raise ModelError(f"its input must have one or two dimensions, not {x.rank}")
    return x if x.rank == 2 else movement.insert_axes(call.builder, x, [0])


def array(call: OnnxCall, name: str, dtype: DTypeLike = np.float32, *lengths: int) -> Array:
    """An attribute that is a list, a tensor or absent. With `lengths`, it must have one of them."""
    given = call.attribute(f"{name}_as_tensor") or call.attribute(name, [])
    values = given if isinstance(given, list) else call.scope.array(given)
    result = np.asarray(values, dtype).ravel()
    if lengths and len(result) not in lengths:
        raise ModelError(f"its {name} has {len(result)} elements, not {lengths[-1]}")
    return result


def matrix(call: OnnxCall, name: str, height: int) -> Array:
    values = array(call, name)
    if height < 1 or not len(values) or len(values) % height:
        raise ModelError(f"the {len(values)} elements of its {name} do not make {height} rows")
    return values.reshape(height, -1)


def class_labels(call: OnnxCall, name: str) -> Array:
    """Strings have become integers by now; see `bevel.compiler.frontends.onnx.labels`."""
    labels = array(call, name, np.int64)
    if not len(labels):
        raise ModelError(f"it lacks the attribute {name!r}")
    return labels
