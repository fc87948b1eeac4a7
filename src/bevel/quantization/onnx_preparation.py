"""Brings a float ONNX model into the form that is quantized."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from bevel.compiler.frontends.onnx import OnnxModel, structure
from bevel.errors import ModelError, UnsupportedError
from bevel.support import limits
from bevel.support.types import Array

_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_QUANTIZING = ("DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")


def prepared(model: OnnxModel) -> onnx.ModelProto:
    """In running order, with all weights as initializers and batch normalization folded in."""
    proto = structure.without_functions(model.whole())
    graph = proto.graph
    if any(node.op_type in _QUANTIZING for node in structure.all_nodes(graph)):
        raise ModelError("the model is quantized already. Start from the float model.")
    if any(tensor.data_type in _HALVES for tensor in graph.initializer):
        raise UnsupportedError("the model's weights have 16 bits. Start from the float32 model.")
    if sum(len(tensor.raw_data) for tensor in graph.initializer) > limits.MODEL_FILE_BYTES:
        raise UnsupportedError("the model's weights pass 2 GiB, the limit for quantizing.")
    weights, outputs = (
        {one.name: one for one in graph.initializer},
        {one.name for one in graph.output},
    )
    set_all(graph.input, [value for value in graph.input if value.name not in weights])
    nodes = []
    for node in structure.in_running_order(graph):
        if node.output[0] not in outputs and (tensor := _constant_of(node, weights)):
            weights[node.output[0]] = graph.initializer.add()
            weights[node.output[0]].CopyFrom(tensor)
            weights[node.output[0]].name = node.output[0]
        else:
            node.name = structure.name_of(node)
            nodes.append(node)
        if node.op_type == "AveragePool":  # ONNX Runtime's fused one refuses even dilations of 1.
            set_all(
                node.attribute,
                [one for one in node.attribute if (one.name, set(one.ints)) != ("dilations", {1})],
            )
    set_all(graph.node, nodes)
    set_all(graph.node, list(_without_batch_normalization(graph)))
    del graph.value_info[:]
    proto.ir_version = max(proto.ir_version, 7)
    return proto


def set_all(field: Any, items: Sequence[Any]) -> None:
    """For a repeated field of messages, which cannot be assigned to."""
    del field[:]
    field.extend(items)


def _constant_of(
    node: onnx.NodeProto, weights: dict[str, onnx.TensorProto]
) -> onnx.TensorProto | None:
    if node.op_type == "Identity":
        return weights.get(node.input[0])
    is_tensor = node.op_type == "Constant" and node.attribute[0].name == "value"
    return node.attribute[0].t if is_tensor else None


def uses_in(graph: onnx.GraphProto) -> Counter[str]:
    uses = Counter(name for node in structure.all_nodes(graph) for name in node.input)
    return uses + Counter(value.name for one in structure.all_graphs(graph) for value in one.output)


class Names:
    """Gives names that no tensor of a model has."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._taken = set(uses_in(graph))
        for one in structure.all_graphs(graph):
            self._taken |= {name for node in one.node for name in (node.name, *node.output)}
            self._taken |= {x.name for x in one.initializer} | {x.name for x in one.input}

    def new(self, owner: str, role: str) -> str:
        name, count = f"{owner}/{role}", 1
        while name in self._taken:
            name = f"{owner}/{role}_{(count := count + 1)}"
        self._taken.add(name)
        return name


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}


def _without_batch_normalization(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    weights, uses = {one.name: one for one in graph.initializer}, uses_in(graph)
    producers = {node.output[0]: node for node in graph.node if node.op_type == "Conv"}
    for node in graph.node:
        before = producers.get(node.input[0]) if node.op_type == "BatchNormalization" else None
        names = [*filter(None, before.input[1:]), *node.input[1:]] if before else []
        if before is None or uses[node.input[0]] > 1 or not all(name in weights for name in names):
            yield node
            continue
        arrays: list[Array] = [numpy_helper.to_array(weights[name]) for name in names]
        kernel, *bias, scale, shift, mean, variance = arrays
        is_training = any(node.output[1:]) or attributes_of(node).get("training_mode")
        if is_training or scale.ndim != 1 or kernel.dtype != np.float32:
            yield node
            continue
        factor = scale / np.sqrt(
            variance.astype(np.float64) + attributes_of(node).get("epsilon", 1e-5)
        )
        folded = (
            kernel * factor.reshape(-1, *[1] * (kernel.ndim - 1)),
            (sum(bias) - mean) * factor + shift,
        )
        before.input[1:] = [f"{node.output[0]}/folded_{part}" for part in ("weights", "bias")]
        before.output[0] = node.output[0]
        for array, name in zip(folded, before.input[1:], strict=True):
            graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
