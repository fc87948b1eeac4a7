"""Finds the layers of an ONNX model, and writes it with QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bevel.compiler.frontends.onnx import OnnxModel, structure
from bevel.quantization import weights as rounding
from bevel.quantization.layers import (
    FLOAT,
    FloatLayer,
    LayerWeights,
    Model,
    Scheme,
    is_moderate,
    refuse_integer,
)
from bevel.quantization.onnx_opsets import at_opset
from bevel.quantization.onnx_preparation import (
    Names,
    attributes_of,
    prepared,
    set_all,
    uses_in,
)
from bevel.support.types import Array

_KEEPING_SCALE = ("Flatten", "MaxPool", "Reshape")
_JOINING = ("Add", "AveragePool", "Concat", "GlobalAveragePool")
# What activations are made of, and what only cuts a tensor. Compiled, a run of them is one table.
_ELEMENTWISE = (
    *("Add", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish"),
    *("Mul", "Relu", "Sigmoid", "Slice", "Softplus", "Split", "Tanh"),
)


class OnnxRewriter:
    def __init__(self, model: OnnxModel) -> None:
        self._proto = at_opset(prepared(model), 13)
        self.model: Model = OnnxModel(self._proto)
        graph = self._proto.graph
        self._constants, uses = {one.name: one for one in graph.initializer}, uses_in(graph)
        self._only_reader = {
            name: node for node in graph.node for name in node.input if uses[name] == 1
        }
        self.names = {
            name for node in graph.node for name in (structure.name_of(node), node.op_type)
        }
        self._heads: dict[str, FloatLayer] = {}  # By the output of the layer's first node.
        self._activations: dict[FloatLayer, tuple[float, float]] = {}
        self._find_layers()
        self.layers = list(self._heads.values())

    def _find_layers(self) -> None:
        """Those without weights count only after others, where they save a trip through floats."""
        results: dict[str, str] = {}  # Each layer's, and by each activation the one that it is of.
        for node in self._proto.graph.node:
            weights, variables = self._weights_of(node), set(node.input) - {"", *self._constants}
            origins = {results.get(name) for name in variables}
            if weights or self._follows_layers(node, results):
                layer = self._heads[node.output[0]] = self._layer_at(node, weights)
                results[layer.output] = layer.output
            elif node.op_type in _ELEMENTWISE and len(origins) == 1 and (origin := origins.pop()):
                results |= {name: origin for name in node.output if name not in results}

    def _follows_layers(self, node: onnx.NodeProto, results: Mapping[str, str]) -> bool:
        inputs = _inputs_of(node)
        origins = [results.get(name) for name in inputs]
        if node.op_type not in (*_KEEPING_SCALE, *_JOINING) or None in origins:
            return False
        is_residual = node.op_type == "Add" and len(set(origins)) > 1
        return is_residual or node.op_type == "MaxPool" or origins == list(inputs)

    def _layer_at(self, node: onnx.NodeProto, weights: LayerWeights | None) -> FloatLayer:
        inputs, keeps_scale = _inputs_of(node), node.op_type in _KEEPING_SCALE
        nodes = [node, *([] if keeps_scale else self._followers(node))]
        followers = (name for one in nodes[1:] for name in (structure.name_of(one), one.op_type))
        only_moves = keeps_scale or (node.op_type == "Concat" and len(nodes) == 1)
        layer = FloatLayer(
            structure.name_of(node),
            node.op_type,
            inputs,
            nodes[-1].output[0],
            weights,
            keeps_scale,
            tuple(followers),
            tuple(name for name in inputs if only_moves and name in self._only_reader),
        )
        if span := self._span_of(nodes[-1]):
            self._activations[layer] = span
        return layer

    def _array(self, node: onnx.NodeProto, position: int) -> Array | None:
        tensor = self._constants.get(node.input[position]) if position < len(node.input) else None
        return None if tensor is None else numpy_helper.to_array(tensor)

    def _weights_of(self, node: onnx.NodeProto) -> LayerWeights | None:
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            return None
        values, bias, given = self._array(node, 1), self._array(node, 2), attributes_of(node)
        if values is None or values.dtype != np.float32 or node.input[0] in self._constants:
            return None
        if node.op_type in ("Gemm", "MatMul"):
            axis = 0 if given.get("transB") else 1
            is_plain = (
                values.ndim == 2
                and not given.get("transA")
                and given.get("alpha", 1) == given.get("beta", 1) == 1
            )
            axes = (axis, 1 - axis, -1)
        else:
            is_plain = node.op_type == "Conv" or given.get("group", 1) == 1
            axes = (0, 1, 1) if node.op_type == "Conv" else (1, None, 1)  # type: ignore[assignment]
        has_other_bias = any(node.input[2:]) and (
            bias is None or bias.shape[-1:] != (bias.size,) or bias.size != values.shape[axes[0]]
        )
        if not is_plain or has_other_bias or not values.size:
            return None
        has_pairs = axes[1] is not None and values.shape[axes[1]] % 2 == 0
        bias = None if bias is None else bias.ravel()
        return LayerWeights(node.input[1], values, *axes, bias, has_small_pairs=has_pairs)

    def _followers(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        """A MatMul's bias, and an activation."""
        following = self._only_reader.get(node.output[0])
        if node.op_type == "MatMul" and following and following.op_type == "Add":
            constants = (self._array(following, position) for position in (0, 1))
            if any(one is not None and is_moderate(one) for one in constants):
                yield following
                following = self._only_reader.get(following.output[0])
        if following and self._span_of(following):
            yield following

    def _span_of(self, node: onnx.NodeProto) -> tuple[float, float] | None:
        """Of an activation."""
        if node.op_type != "Clip":
            return (0, math.inf) if node.op_type == "Relu" else None
        low, high = self._array(node, 1), self._array(node, 2)
        return None if low is None or high is None else (low.item(), high.item())

    def write(self, scheme: Scheme, *, for_report: bool = False) -> OnnxModel:
        has_16_bits = any(grid.bits == 16 for grid in scheme.grids.values())
        proto = at_opset(self._proto, 21 if has_16_bits else 13)
        writer = _OnnxWriter(proto.graph, scheme, self._heads, self._activations)
        writer.write()
        if scheme.settings.has_integer_ends and not for_report:
            writer.make_ends_integers()
        uses = uses_in(proto.graph)
        set_all(proto.graph.initializer, [one for one in proto.graph.initializer if uses[one.name]])
        return OnnxModel(proto).with_outputs(
            [one.output for one in self.layers] if for_report else []
        )


def _inputs_of(node: onnx.NodeProto) -> tuple[str, ...]:
    return tuple(node.input if node.op_type in _JOINING else node.input[:1])


def _is_float(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.FLOAT)


class _OnnxWriter:
    """A result keeps its name for what its readers get, so outputs and subgraphs need no change."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        scheme: Scheme,
        heads: dict[str, FloatLayer],
        activations: dict[FloatLayer, tuple[float, float]],
    ) -> None:
        self._graph, self._scheme, self._nodes = graph, scheme, list[onnx.NodeProto]()
        self._heads = {name: one for name, one in heads.items() if scheme.bits[one] < FLOAT}
        self._results = {one.output for one in self._heads.values()} - scheme.exact
        self._implied = {
            one.output for one, span in activations.items() if self._implies(one.output, span)
        }
        self._new = Names(graph).new
        self._pairs: dict[str, tuple[onnx.NodeProto, onnx.NodeProto]] = {}

    def write(self) -> None:
        for node in list(self._graph.node):
            if layer := self._heads.get(node.output[0]):
                self._read_integers(node, layer)
            name = node.output[0]
            if name in self._implied:
                self._add_pair(name, node.input[0], name)
                continue
            self._nodes.append(node)
            if name in self._results:
                node.output[0] = self._new(name, "float")
                self._add_pair(name, node.output[0], name)
        set_all(self._graph.node, self._nodes)

    def make_ends_integers(self) -> None:
        uses = uses_in(self._graph)
        for value in filter(_is_float, self._graph.input):
            if value.name not in self._pairs or uses[value.name] > 1:
                refuse_integer(value.name)
            quantize, dequantize = self._pairs[value.name]
            self._nodes.remove(quantize)
            dequantize.input[0] = self._as_integer(value)
        for value in filter(_is_float, self._graph.output):
            if value.name not in self._results:
                refuse_integer(value.name)
            (quantize, dequantize), real = self._pairs[value.name], self._new(value.name, "real")
            for node in self._nodes:
                for inner in (
                    node,
                    *(
                        one
                        for body in structure.subgraphs(node)
                        for one in structure.all_nodes(body)
                    ),
                ):
                    inner.input[:] = [real if name == value.name else name for name in inner.input]
            quantize.output[0] = dequantize.input[0] = self._as_integer(value)
            dequantize.output[0] = real
            if uses[value.name] == 1:
                self._nodes.remove(dequantize)
        set_all(self._graph.node, self._nodes)

    def _as_integer(self, value: onnx.ValueInfoProto) -> str:
        kind = helper.np_dtype_to_tensor_dtype(self._scheme.grids[value.name].dtype)
        value.type.tensor_type.elem_type = kind
        return str(value.name)

    def _implies(self, name: str, span: tuple[float, float]) -> bool:
        """Whether quantizing clips it to the activation's range anyway."""
        if name not in self._results:
            return False
        grid = self._scheme.grids[name]
        low, high = (limit * grid.scale for limit in grid.limits)
        return low >= span[0] - grid.scale / 4 and high <= span[1] + grid.scale / 4

    def _read_integers(self, node: onnx.NodeProto, layer: FloatLayer) -> None:
        for position, name in enumerate(layer.inputs):
            if name not in self._pairs:
                self._add_pair(name, name, self._new(name, "dequantized"))
            node.input[position] = self._pairs[name][1].output[0]
        if layer.weights:
            parts = zip(
                rounding.with_bias(layer, self._scheme, self._scheme.grids[layer.inputs[0]].scale),
                ("weights", "bias"),
                (layer.weights.axis, 0),
                strict=True,
            )
            count = 1 if node.op_type == "MatMul" else 2
            node.input[1:] = [self._stored(layer, *part) for part in list(parts)[:count]]

    def _stored(self, layer: FloatLayer, part: rounding.Rounded, role: str, axis: int) -> str:
        name = self._new(layer.output, role)
        zeros = np.zeros(part.scales.size, part.integers.dtype)
        operands = self._constants(
            name, integers=part.integers, scale=part.scales, zero_point=zeros
        )
        self._nodes.append(helper.make_node("DequantizeLinear", operands, [name], name, axis=axis))
        return name

    def _add_pair(self, name: str, source: str, result: str) -> None:
        grid, integers = self._scheme.grids[name], self._new(name, "integers")
        scale, zero_point = np.array(grid.scale, np.float32), np.array(grid.zero_point, grid.dtype)
        parameters = self._constants(name, scale=scale, zero_point=zero_point)
        self._pairs[name] = (
            helper.make_node("QuantizeLinear", [source, *parameters], [integers], integers),
            helper.make_node(
                "DequantizeLinear", [integers, *parameters], [result], self._new(name, "dequantize")
            ),
        )
        self._nodes += self._pairs[name]

    def _constants(self, owner: str, **arrays: Array) -> list[str]:
        tensors = [
            numpy_helper.from_array(one, self._new(owner, role)) for role, one in arrays.items()
        ]
        self._graph.initializer.extend(tensors)
        return [tensor.name for tensor in tensors]
