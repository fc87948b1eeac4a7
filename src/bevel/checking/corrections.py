"""Restates nodes that ONNX Runtime would compute less exactly than they are defined, or wrongly.

Each new node means what the old one does, so a check is as strict as ever. Where the fault depends
on the runtime's version or on the CPU, a tiny model finds out whether it is there.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bevel.compiler.frontends.onnx import OnnxModel, structure
from bevel.compiler.ir.blocks import unpacked
from bevel.support.types import Array

Runner = Callable[[OnnxModel, Mapping[str, Array]], Sequence[Any]]

# Integer GEMMs: where the input's zero point is, if it has one; and each weight and its zero point.
_INTEGER_GEMMS: dict[str, tuple[int | None, list[tuple[int, int]]]] = {
    "ConvInteger": (2, [(1, 3)]),
    "MatMulInteger": (2, [(1, 3)]),
    "QLinearConv": (2, [(3, 5)]),
    "QLinearMatMul": (2, [(3, 5)]),
    "com.microsoft.DynamicQuantizeLSTM": (None, [(1, 9), (2, 11)]),
    "com.microsoft.DynamicQuantizeMatMul": (None, [(1, 3)]),
    "com.microsoft.MatMulIntegerToFloat": (4, [(1, 5)]),
    "com.microsoft.QAttention": (None, [(1, 7)]),
    "com.microsoft.QGemm": (2, [(3, 5)]),
}
_BLOCKS, _GROUPED = "com.microsoft.MatMulNBits", "com.microsoft.GroupQueryAttention"


def corrected(model: OnnxModel, run: Runner) -> OnnxModel:
    used = map(structure.operator_of, structure.all_nodes(model.proto.graph))
    if {"Sigmoid", _BLOCKS, _GROUPED, *_INTEGER_GEMMS}.isdisjoint(used):
        return model
    copy = model.with_outputs([])
    operands = _Operands(copy)
    for node in list(structure.all_nodes(copy.proto.graph)):
        operator = structure.operator_of(node)
        if operator == _BLOCKS:
            _correct_blocks(node, operands)
        elif operator == _GROUPED:
            for one in node.attribute:
                if one.name == "local_window_size" and one.i > 0:
                    one.i -= _extra_keys_in_a_window(run)
        elif operator in _INTEGER_GEMMS and _saturates(run):
            _make_weights_unsigned(node, operands, *_INTEGER_GEMMS[operator])
    for graph in structure.all_graphs(copy.proto.graph):
        for position in reversed(range(len(graph.node))):
            if structure.operator_of(graph.node[position]) == "Sigmoid":
                _expand_sigmoid(graph, position, operands)
    return copy


class _Operands:
    """Reads a node's constant operands, and gives it others."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self._names = (f"corrected operand {number}" for number in itertools.count())
        graphs = structure.all_graphs(model.proto.graph)
        self._weights = {one.name: (graph, one) for graph in graphs for one in graph.initializer}

    def new_name(self) -> str:
        return next(self._names)

    def is_int8(self, name: str) -> bool:
        return name in self._weights and self._weights[name][1].data_type == onnx.TensorProto.INT8

    def array(self, name: str) -> Array | None:
        return self._model.array(self._weights[name][1]) if name in self._weights else None

    def constant(self, value: Any) -> str:
        name = self.new_name()
        self._model.proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def plus_128(self, name: str) -> str:
        """An int8 weight as uint8. It is done by nodes, since the weight may be in a data file."""
        one, middle = self.constant(np.float32(1)), self.constant(np.uint8(128))
        real, result, nodes = self.new_name(), self.new_name(), self._weights[name][0].node
        nodes.insert(0, helper.make_node("QuantizeLinear", [real, one, middle], [result]))
        nodes.insert(0, helper.make_node("DequantizeLinear", [name, one], [real]))
        return result


def _input(node: onnx.NodeProto, position: int) -> str:
    return node.input[position] if position < len(node.input) else ""


def _correct_blocks(node: onnx.NodeProto, operands: _Operands) -> None:
    """An `accuracy_level` lets it round the input. With `g_idx`, it ignores packed zero points."""
    attributes = {one.name: one for one in node.attribute}
    if "accuracy_level" in attributes:
        attributes["accuracy_level"].i = 0
    scales, packed = (
        operands.array(_input(node, at)) if _input(node, 4) else None for at in (2, 3)
    )
    if scales is not None and packed is not None and packed.dtype == np.uint8:
        columns, bits = attributes["N"].i, attributes["bits"].i if "bits" in attributes else 4
        numbers = unpacked(packed.reshape(columns, -1), bits)[:, : scales.size // columns]
        node.input[3] = operands.constant(numbers.astype(scales.dtype))


def _expand_sigmoid(graph: onnx.GraphProto, position: int, operands: _Operands) -> None:
    """Its Sigmoid is off by 1e-7 however small the result, which swamps a detector's low scores.

    With a = exp(min(x, 0)) and b = exp(-max(x, 0)), a / (a + b) needs no constant of x's type.
    """
    node, places = graph.node[position], itertools.count(position)

    def add(operator: str, *inputs: str) -> str:
        result = operands.new_name()
        graph.node.insert(next(places), helper.make_node(operator, inputs, [result]))
        return result

    x = node.input[0]
    a, b = (add("Exp", add("Neg", add("Relu", one))) for one in (add("Neg", x), x))
    node.op_type, node.input[:] = "Div", [a, add("Add", a, b)]


def _make_weights_unsigned(
    node: onnx.NodeProto, operands: _Operands, own_zero: int | None, pairs: list[tuple[int, int]]
) -> None:
    """Only its sums of unsigned inputs times signed weights saturate."""
    if own_zero and operands.is_int8(_input(node, own_zero)):
        return
    for position, zero_position in pairs:
        weights, zeros = _input(node, position), _input(node, zero_position)
        if operands.is_int8(weights) and (operands.is_int8(zeros) or not zeros):
            node.input.extend([""] * (zero_position + 1 - len(node.input)))
            node.input[position] = operands.plus_128(weights)
            node.input[zero_position] = (
                operands.plus_128(zeros) if zeros else operands.constant(np.uint8(128))
            )


@functools.cache
def _saturates(run: Runner) -> bool:
    """As it does on x86 without VNNI."""
    operands = np.full((4, 4), 255, np.uint8), np.full((4, 4), 127, np.int8)
    return bool(_result_of(run, "MatMulInteger", operands, 1).min() != 4 * 255 * 127)


@functools.cache
def _extra_keys_in_a_window(run: Runner) -> int:
    """Older versions do not count a token's own key."""
    zeros, values = np.zeros((1, 3, 8), np.float32), np.eye(3, 8, dtype=np.float32)[None]
    operands = zeros, zeros, values, None, None, np.array([2], np.int32), np.array(3, np.int32)
    options = {"num_heads": 1, "kv_num_heads": 1, "local_window_size": 1}
    result = _result_of(run, "GroupQueryAttention", operands, 3, domain="com.microsoft", **options)
    return int(np.count_nonzero(result[0, -1])) - 1


def _result_of(
    run: Runner, operator: str, operands: Sequence[Array | None], outputs: int, **options: Any
) -> Array:
    names = ["" if one is None else f"x{at}" for at, one in enumerate(operands)]
    node = helper.make_node(operator, names, [f"y{at}" for at in range(outputs)], **options)
    pairs = zip(operands, names, strict=True)
    weights = [numpy_helper.from_array(one, name) for one, name in pairs if one is not None]
    graph = helper.make_graph([node], "probe", [], [onnx.ValueInfoProto(name="y0")], weights)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return np.asarray(run(OnnxModel(model), {})[0])
