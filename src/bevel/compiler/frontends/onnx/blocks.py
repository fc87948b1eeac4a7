"""Finds the weights that DequantizeLinear can leave in blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx

from bevel.compiler.frontends.onnx import structure
from bevel.compiler.frontends.onnx.call import OnnxCall
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import blocks, indexing
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.sizes import normal_axis
from bevel.support.types import FLOAT32, DataType

_INT8_LEVEL = "4"  # Lower ones allow only half types, which float32 serves for.


def allows_int8(call: OnnxCall) -> bool:
    """By MatMulNBits's attribute. A standard operator has it among its metadata."""
    level = call.attribute("accuracy_level", call.metadata.get("accuracy_level"))
    return str(level) == _INT8_LEVEL


def transient_weights(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Those that only one blocked DequantizeLinear reads.

    Reading one gives each number a byte, so it is read for that node, and let go of after it.
    """
    nodes = (one for one in graph.node if structure.operator_of(one) == "DequantizeLinear")
    blocked = {name for one in nodes if _is_blocked(one) for name in one.input[:1]}
    if not blocked:
        return {}
    uses = Counter(name for node in structure.all_nodes(graph) for name in node.input)
    uses.update(one.name for inner in structure.all_graphs(graph) for one in inner.output)
    return {
        one.name: one for one in graph.initializer if one.name in blocked and uses[one.name] == 1
    }


def _is_blocked(node: onnx.NodeProto) -> bool:
    has_output = bool(node.output and node.output[0])
    return has_output and any(one.name == "block_size" and one.i > 0 for one in node.attribute)


def weights_in_blocks(call: OnnxCall, result: DataType) -> Tensor | None:
    """The result of a DequantizeLinear of weights, or of rows that are gathered from them."""
    if result.wide is not FLOAT32:
        return None
    operands = [one for one in map(call.optional, range(3)) if one]
    axis, size = call.attribute("axis", 1), call.attribute("block_size", 0)
    if call[0].data is not None:
        return _dequantized(call.builder, operands, axis, size, result)
    found = (call.producer(at, "Gather") for at in range(len(operands)))
    gathers = [one for one in found if one and one.axis(one[0].rank) == 0]
    if size <= 0 or len(gathers) < len(operands) or len({one[1] for one in gathers}) > 1:
        return None
    tables, indices = [one[0] for one in gathers], gathers[0][1]
    axis = normal_axis(axis, call[0].rank) - indices.rank + 1
    table = _dequantized(call.builder, tables, axis, size, result) if axis > 0 else None
    return table and indexing.gather(call.builder, table, indices, 0)


def _dequantized(
    builder: Builder, operands: Sequence[Tensor], axis: int, size: int, result: DataType
) -> Tensor | None:
    """None leaves it to the general form, which also names any shape that does not fit."""
    arrays = [one.data for one in operands if one.data is not None]
    if len(arrays) < len(operands) or not blocks.suits_blocks(arrays[0]):
        return None
    numbers, scales, zeros, *_ = *arrays, np.zeros((), np.uint8)
    weights = blocks.Quantized(numbers, scales, zeros, result if result.is_half else None)
    if scales.size == zeros.size == 1 and size <= 0:
        return weights.by_channel(builder, 0)
    axis, shape = normal_axis(axis, numbers.ndim), list(numbers.shape)
    shape[axis] = -(-shape[axis] // max(size, 1))
    if any(list(one.shape) != (shape if size > 0 else [shape[axis]]) for one in arrays[1:]):
        return None
    return weights.by_block(builder, axis, size) if size > 0 else weights.by_channel(builder, axis)
