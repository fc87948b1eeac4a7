"""Spells out the int8 activations that a model allows, so that a reference rounds as Bevel does.

ONNX Runtime's own choice to do so depends on its version and on the CPU.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bevel.compiler.frontends.onnx import OnnxModel, structure

_INT8 = 4  # The `accuracy_level` that allows it.
_CAST_LIKE_SINCE = 15


class _Blocks(NamedTuple):
    depth: int
    size: int


def int8_inputs(model: OnnxModel) -> list[str]:
    """The activations that may be quantized."""
    return [node.input[0] for node, _ in _gemms_with_int8(model.proto.graph)]


def with_int8_inputs(model: OnnxModel) -> OnnxModel:
    copy = model.with_outputs([])
    names = (f"rounded activations {number}" for number in itertools.count())
    can_cast = structure.opset_of(copy.proto) >= _CAST_LIKE_SINCE
    gemms = {node.output[0]: blocks for node, blocks in _gemms_with_int8(copy.proto.graph)}
    for graph in structure.all_graphs(copy.proto.graph):
        for position, node in reversed(list(enumerate(graph.node))):
            if blocks := gemms.get(next(iter(node.output), "")):
                _Rounding(graph, position, names).rewrite(node, blocks, can_cast)
    return copy


def _numbers_of(node: onnx.NodeProto) -> dict[str, int]:
    return {one.name: one.i for one in node.attribute}


def _gemms_with_int8(top: onnx.GraphProto) -> Iterator[tuple[onnx.NodeProto, _Blocks]]:
    nodes = list(structure.all_nodes(top))
    makers = {name: node for node in nodes for name in node.output}
    shapes = {
        one.name: one.dims for graph in structure.all_graphs(top) for one in graph.initializer
    }
    for node in nodes:
        numbers, notes = _numbers_of(node), {one.key: one.value for one in node.metadata_props}
        if node.op_type == "MatMulNBits" and numbers.get("accuracy_level") == _INT8:
            yield node, _Blocks(numbers["K"], numbers["block_size"])
        elif node.op_type in ("MatMul", "Gemm") and notes.get("accuracy_level") == str(_INT8):
            weights = makers.get(node.input[1], onnx.NodeProto(input=[""]))
            numbers = _numbers_of(weights)
            if numbers.get("block_size") and (shape := shapes.get(weights.input[0])):
                yield node, _Blocks(shape[numbers.get("axis", 1)], numbers["block_size"])


class _Rounding:
    """Adds nodes before a GEMM, of operators that are spelled alike in every opset."""

    def __init__(self, graph: onnx.GraphProto, position: int, names: Iterator[str]) -> None:
        self._graph, self._places, self._names = graph, itertools.count(position), names

    def rewrite(self, node: onnx.NodeProto, blocks: _Blocks, can_cast: bool) -> None:
        given, add = node.input[0], self._add
        turned = functools.partial(add, "Transpose") if _numbers_of(node).get("transA") else str
        x = add("Cast", turned(given), to=onnx.TensorProto.FLOAT)
        rows = add("Reshape", x, self._constant([-1, 1, blocks.depth]))
        x = turned(add("Reshape", self._rounded(rows, blocks), add("Shape", x)))
        node.input[0] = add("CastLike", x, given) if can_cast else x

    def _rounded(self, rows: str, blocks: _Blocks) -> str:
        (depth, size), add, constant = blocks, self._add, self._constant
        window = {"kernel_shape": [size], "strides": [size], "pads": [0, -depth % size]}
        peaks = add("MaxPool", add("Abs", rows), **window)
        peaks = add("Gather", peaks, constant(np.arange(depth) // size), axis=2)
        peaks, largest = add("Max", peaks, constant(np.float32(1e-36))), constant(np.float32(127))
        steps = add("Round", add("Mul", rows, add("Div", largest, peaks)))
        return add("Mul", steps, add("Div", peaks, largest))

    def _constant(self, value: Any) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        node = helper.make_node(operator, inputs, [result := next(self._names)], **attributes)
        self._graph.node.insert(next(self._places), node)
        return result
