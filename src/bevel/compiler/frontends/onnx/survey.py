"""Imports a model one node at a time, and carries on past the nodes that it refuses.

That tells which nodes can be offloaded, and the shapes of the tensors between them.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from bevel.artifact.shapes import Shapes
from bevel.compiler.frontends.onnx import alternatives, structure
from bevel.compiler.frontends.onnx.boundary import declared_shape
from bevel.compiler.frontends.onnx.importer import OnnxImporter, is_supported
from bevel.compiler.frontends.onnx.reader import OnnxModel
from bevel.compiler.frontends.onnx.types import Alternative, bits_in, element_type, held_as
from bevel.compiler.frontends.signature import Declared, input_shapes, unobserved
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Node, Shape, Tensor
from bevel.errors import UnsupportedError
from bevel.support import limits

_USUAL_SIZE = 32  # Of a dimension that nothing tells of.


class OnnxSurvey(OnnxImporter):
    def __init__(self, model: OnnxModel, fixed: Shapes, typical: Shapes) -> None:
        super().__init__(model, structure.opset_of(model.proto), unobserved)
        graph = model.proto.graph
        self._types = {one.name: one.type for one in graph.value_info}
        self._weights = {one.name: one for one in graph.initializer}
        inputs = {one.name: declared_shape(one.name, one.type) for one in graph.input}
        ranked = {name: one for name, one in inputs.items() if one is not None or name in fixed}
        self._shapes = input_shapes(self.builder, ranked, fixed, typical)
        self._sizes = {  # By their names in the inputs.
            label: size
            for name, shape in self._shapes.items()
            for label, size in zip(inputs[name] or (), shape, strict=False)
            if isinstance(label, str)
        }

    def shape_of(self, name: str) -> Shape:
        """Of a tensor that a node was imported with."""
        return self._values[name].shape

    def visit(self, node: onnx.NodeProto) -> Sequence[Node]:
        """Returns what it has added to the graph, or raises a `ModelError`."""
        for inner in structure.all_nodes(onnx.GraphProto(node=[node])):
            if not is_supported(operator := structure.operator_of(inner)):
                raise UnsupportedError(f"Bevel does not support the operator {operator}")
        for name in filter(None, [*node.output, *structure.names_used(node)]):
            self._require_passable(name)
        for name in structure.names_used(node) - {""}:
            if name not in self._values:
                self._provide(name, node)
        count, self._converted = len(self.builder.graph.nodes), 0
        self._convert_node(node)
        for name in filter(None, node.output):
            self._values[name] = self._as_one_tensor(name)
        return self.builder.graph.nodes[count:]

    def _as_one_tensor(self, name: str) -> Tensor:
        value = self._values.pop(name)  # If it is refused, the host gives it.
        if len({one.rank for one in alternatives.forms_of(value)}) > 1:
            raise UnsupportedError(
                f"the rank of {name!r} is not known, so it cannot be handed over"
            )
        return alternatives.as_tensor(self, value) if isinstance(value, Alternative) else value

    def _require_passable(self, name: str) -> None:
        if not (kind := self._types.get(name)):
            return
        if not kind.tensor_type.elem_type:
            raise UnsupportedError(f"{name!r} is not a tensor, so it cannot be handed over")
        if bits_in(element_type(kind.tensor_type.elem_type)) < 8:
            raise UnsupportedError(f"{name!r} has elements under 8 bits, which the host packs")

    def _provide(self, name: str, reader: onnx.NodeProto) -> None:
        """A weight, an input, or what the host has to compute."""
        if weight := self._weights.get(name):
            self._define(name, self.types.constant(self.array(weight)))
            return
        shape = self._shapes[name] if name in self._shapes else self._open_shape(name, reader)
        kind = element_type(self._types[name].tensor_type.elem_type)
        stored = self.builder.input(held_as(kind), shape)
        self._define(name, self.types.from_bits(stored, kind))

    def _open_shape(self, name: str, reader: onnx.NodeProto) -> Shape:
        declared, implied = declared_shape(name, self._types[name]), self._implied(name, reader)
        if declared is None and implied is None:
            raise UnsupportedError(
                f"the model does not say how many dimensions {name!r} has. Give its shape in the "
                "model's value_info"
            )
        sizes = list(implied or () if declared is None else declared)
        for axis, size in enumerate(implied if implied and len(implied) == len(sizes) else ()):
            sizes[axis] = sizes[axis] if size is None or isinstance(sizes[axis], int) else size
        return tuple(self._size(size, name, axis) for axis, size in enumerate(sizes))

    def _implied(self, name: str, reader: onnx.NodeProto) -> Declared | None:
        """The runtime seldom knows the shape that a custom operator gives, but its reader may."""
        attributes = {one.name: one for one in reader.attribute}
        weight = self._weights.get(reader.input[1]) if reader.input[1:] else None
        if name != reader.input[0]:
            return None
        if reader.op_type == "Conv" and weight:
            groups = attributes["group"].i if "group" in attributes else 1
            return [None, weight.dims[1] * groups, *[None] * len(weight.dims[2:])]
        if "kernel_shape" in attributes:
            return [None] * (2 + len(attributes["kernel_shape"].ints))
        return [None, None] if reader.op_type == "Gemm" else None

    def _size(self, declared: int | str | None, name: str, axis: int) -> Expression:
        if isinstance(declared, int):
            return constant(declared)
        if declared in self._sizes:
            return self._sizes[declared]
        size = self.builder.symbol(f"{name}[{axis}]", limits.OPEN_DIMENSION)
        self.builder.graph.dimensions[size] = _USUAL_SIZE if axis else 1
        return size
