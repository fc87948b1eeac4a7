"""Turns an ONNX model into a graph, node by node. Shapes are worked out, never taken on trust."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx

from bevel.artifact.manifest import fingerprint
from bevel.artifact.shapes import Shapes
from bevel.compiler.frontends.onnx import alternatives, boundary, functions, structure
from bevel.compiler.frontends.onnx import operators as operators  # Importing them registers them.
from bevel.compiler.frontends.onnx.blocks import transient_weights
from bevel.compiler.frontends.onnx.call import CONVERTERS, OnnxCall
from bevel.compiler.frontends.onnx.integers import Integers
from bevel.compiler.frontends.onnx.labels import without_labels
from bevel.compiler.frontends.onnx.operators import ml as ml
from bevel.compiler.frontends.onnx.parts import dataflow_of
from bevel.compiler.frontends.onnx.reader import OnnxModel
from bevel.compiler.frontends.onnx.types import Types
from bevel.compiler.frontends.refusals import blaming, suggesting_a_cut
from bevel.compiler.frontends.signature import Observer, with_needed_ties
from bevel.compiler.ir.encodings import as_half
from bevel.compiler.ir.graph import Graph, Origin, Tensor
from bevel.compiler.ops import branches
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.dimensions import Dimensions
from bevel.compiler.ops.narrow import Narrow
from bevel.errors import ModelError, UnsupportedError
from bevel.support import limits
from bevel.support.types import Array

_KEEPING_SCALE = ("Flatten", "MaxPool", "Relu", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def import_model(model: OnnxModel, fixed: Shapes, typical: Shapes, observer: Observer) -> Graph:
    proto = structure.without_functions(model.proto)
    latest: list[OnnxImporter] = []

    def refused() -> list[str]:
        lacking = (one for one in proto.graph.node if not structure.is_wholly(one, is_supported))
        converting = (name for one in latest for name in one.converting)
        return [*converting, *(name for one in lacking for name in one.output)]

    def attempt(dimensions: Dimensions, observer: Observer) -> Graph:
        latest[:] = [OnnxImporter(model, structure.opset_of(proto), observer, dimensions)]
        latest[0].builder.graph.output_forms = dict(forms)
        return latest[0].run(numeric, fixed, typical)

    with suggesting_a_cut(lambda: dataflow_of(proto.graph), refused):
        structure.refuse_unsupported(proto.graph, is_supported)
        numeric, forms = without_labels(proto.graph)
        return with_needed_ties(attempt, observer)


def is_supported(operator: str) -> bool:
    return operator in CONVERTERS or functions.is_function(operator)


class OnnxImporter:
    def __init__(
        self, model: OnnxModel, opset: int, observer: Observer, dimensions: Dimensions | None = None
    ) -> None:
        self.builder, self.opset = Builder(dimensions), opset
        self.integers, self.types = Integers(self.builder), Types(self.builder)
        self.producers: dict[Tensor, OnnxCall] = {}
        self.converting: Sequence[str] = ()  # The outputs of the main graph's current node.
        self._model, self._observer = model, observer
        self._values: ChainMap[str, Tensor] = ChainMap()
        self._converted, self._is_in_function = 0, False

    def run(self, graph: onnx.GraphProto, fixed: Shapes, typical: Shapes) -> Graph:
        result = self.builder.graph
        constants = {tensor.name for tensor in graph.initializer}
        inputs = {value.name: value.type for value in graph.input if value.name not in constants}
        boundary.require_text([*inputs, *(value.name for value in graph.output)])
        values, given = boundary.take_inputs(self, inputs, fixed, typical)
        for name, tensor in values.items():
            self._define(name, tensor)
        given |= {name: self._values[name] for name in inputs if name not in result.input_forms}
        if not graph.output:
            raise ModelError("the model has no outputs.")
        names = (value.name for value in graph.output)
        outputs = dict(zip(names, self._convert_graph(graph), strict=True))
        parts = [boundary.output_tensors(self, *pair) for pair in outputs.items()]
        boundary.require_distinct([name for one in parts for name in one])
        tensors = {name: tensor for one in parts for name, tensor in one.items()}
        stored = branches.as_outputs(self.builder, list(map(self._for_output, tensors.values())))
        for (name, tensor), output in zip(tensors.items(), stored, strict=True):
            result.outputs[name] = output
            self._describe(output, tensor)
        for name, tensor in given.items():
            self._describe(result.inputs[name], tensor)
        return result

    def _for_output(self, value: Tensor) -> Tensor:
        return self.types.as_bits(value) if isinstance(self.types.of(value), Narrow) else value

    def _describe(self, stored: Tensor, value: Tensor) -> None:
        """Gives it a scale and a zero point, if the model has exactly one of each for it."""
        if isinstance(kind := self.types.of(value), Narrow):
            self.builder.graph.narrow_types[stored] = kind.name
        elif kind.is_half:
            stored.encoding = as_half(kind)
        if kind is not kind.wide:
            return
        pairs = self.integers.parameters.get(value, set())
        for scale, zero_point in pairs if len(pairs) == 1 else ():
            if scale is not None and zero_point is not None:
                self.builder.graph.quantization[stored] = scale, int(zero_point)

    def _define(self, name: str, tensor: Tensor) -> None:
        is_plain = self.types.of(tensor) is tensor.dtype and alternatives.is_plain(tensor)
        is_seen = is_plain and len(self._values.maps) == 1
        self._values[name] = self._observer(self.builder, name, tensor) if is_seen else tensor

    def array(self, tensor: onnx.TensorProto) -> Array:
        return self._model.array(tensor)

    def run_subgraph(self, graph: onnx.GraphProto, inputs: Sequence[Tensor]) -> list[Tensor]:
        if len(graph.input) != len(inputs):
            raise ModelError(f"its subgraph takes {len(graph.input)} inputs, not {len(inputs)}")
        names = (value.name for value in graph.input)
        with self._inner_names(dict(zip(names, inputs, strict=True))), self.integers.in_subgraph():
            return self._convert_graph(graph)

    @contextmanager
    def _inner_names(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        outer = self._values, self.opset, self._is_in_function
        self._values = self._values.new_child(dict(values))
        try:
            yield
        finally:
            self._values, self.opset, self._is_in_function = outer

    def _convert_graph(self, graph: onnx.GraphProto) -> list[Tensor]:
        transient = transient_weights(graph)
        self._read_weights(one for one in graph.initializer if one.name not in transient)
        outer = self.builder.origin
        for node in structure.in_running_order(graph):
            self._read_weights(own := [transient[one] for one in node.input if one in transient])
            name, number = structure.name_of(node), self._count_node()
            if not self._is_in_function:
                self.builder.origin = Origin(number, name, node.op_type)
            is_main = len(self._values.maps) == 1
            self.converting = node.output if is_main else self.converting
            with blaming(f"the {node.op_type} node {name!r}"):
                self._convert_node(node)
            self.converting = () if is_main else self.converting
            if own and self.builder.is_constant(self._find(node.output[0])):
                self._find(own[0].name).data = None
        self.builder.origin = outer
        return [self._find(value.name) for value in graph.output]

    def _read_weights(self, tensors: Iterable[onnx.TensorProto]) -> None:
        for tensor in tensors:
            with blaming(f"the weight {tensor.name!r}"):
                self._add_weight(tensor.name, self.array(tensor))

    def _add_weight(self, name: str, weight: Array) -> None:
        if len(self._values.maps) == 1 and isinstance(name, str):
            self.builder.graph.fingerprints[name] = fingerprint(weight)
        self._define(name, self.types.constant(weight))

    def _count_node(self) -> int:
        self._converted += 1
        if self._converted > 2 * limits.NODES:  # A loop whose shapes change is converted again.
            raise UnsupportedError("functions, or loops whose shapes change, make too many nodes")
        return self._converted

    def _convert_node(self, node: onnx.NodeProto) -> None:
        def convert(given: Sequence[Tensor]) -> list[Tensor]:
            remaining = map(self._settled, given)
            call = OnnxCall(node, [next(remaining) if name else None for name in node.input], self)
            is_native = call.operator in CONVERTERS
            outputs = self._native(call) if is_native else self._expand(node, call)
            return [one for name, one in zip(node.output, outputs, strict=False) if name and one]

        inputs = [self._find(name) for name in node.input if name]
        results = alternatives.for_each_form(self, inputs, convert)
        for name, tensor in zip(filter(None, node.output), results, strict=True):
            self._define(name, tensor)

    def _settled(self, value: Tensor) -> Tensor:
        if not alternatives.is_plain(value):
            return value
        return self.types.declare(self.builder.settled(value), self.types.of(value))

    def _native(self, call: OnnxCall) -> Sequence[Tensor]:
        try:
            results = CONVERTERS[call.operator](call)
        except call.misfits as error:  # Such as three strides for two axes.
            raise ModelError(f"its attributes do not fit {call.describe_operands()}") from error
        call.refuse_unread()
        outputs = [results] if isinstance(results, Tensor) else results
        if call.outputs_wanted > len(outputs):
            raise UnsupportedError(
                f"Bevel does not support its output number {call.outputs_wanted}"
            )
        outputs = [call.typed(*pair) for pair in enumerate(outputs)]
        for output in outputs:
            self.producers.setdefault(output, call)
        if call.operator in _KEEPING_SCALE:

            def again(integers: Tensor) -> Tensor:
                result = CONVERTERS[call.operator](call.with_first_input(integers))
                return result if isinstance(result, Tensor) else result[0]

            self.integers.follow(call[0], outputs[0], again)
        return outputs

    def _expand(self, node: onnx.NodeProto, call: OnnxCall) -> list[Tensor | None]:
        """All that the body makes counts as the work of the one node."""
        inputs = [call.optional(at) for at in range(len(node.input))]
        types = [self.types.proto_of(one) if one else onnx.TypeProto() for one in inputs]
        body = functions.body_of(node, self.opset, types)
        given = {name: one for name, one in zip(body.input, inputs, strict=False) if one}
        absent = set(body.input) - set(given)
        for inner in structure.all_nodes(body):
            inner.input[:] = ["" if name in absent else name for name in inner.input]
        graph = onnx.GraphProto(node=body.node)
        structure.refuse_unsupported(graph, is_supported)
        with self._inner_names(given):
            self.opset, self._is_in_function = structure.opset_of(body), True
            self._convert_graph(graph)
            wanted = zip(node.output, body.output, strict=False)
            return [self._find(inner) if name else None for name, inner in wanted]

    def _find(self, name: str) -> Tensor:
        if name not in self._values:
            raise ModelError(f"the tensor {name!r} is used, but nothing in the model gives it")
        return self._values[name]
