"""Finds the weights of an ONNX model and their readers, in any subgraph, and cuts them out."""

from __future__ import annotations

import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from bevel.compiler.frontends.onnx import OnnxModel, structure
from bevel.quantization.onnx_preparation import Names, attributes_of, set_all
from bevel.quantization.weight_only.blocks import column_runs
from bevel.support.types import Array

_TYPES = onnx.TensorProto
_FLOATS = (_TYPES.FLOAT, _TYPES.DOUBLE, _TYPES.FLOAT16, _TYPES.BFLOAT16)
_LEAST_DEPTH = 8
_LEAST_NAMED = 4096  # Elements. Smaller tensors that are no layer's weights go unmentioned.
# By operator and position: the axis of a weight that is summed over, or that a lookup gives.
_DEPTH_AXES = {
    "MatMul": {0: -1, 1: -2},
    "Gemm": {0: -1, 1: -2},
    "Gather": {0: -1},
    "Conv": {1: -1},
    "ConvTranspose": {1: -1},
    "LSTM": {1: -1, 2: -1},
    "GRU": {1: -1, 2: -1},
    "RNN": {1: -1, 2: -1},
    "com.microsoft.Attention": {1: -2},
    "com.microsoft.EmbedLayerNormalization": {2: -1, 3: -1},
}
_OF_INTEGERS = re.compile("(?i)quantize|QLinear|NBits|Bnb4|Integer")
_QUANTIZED = "it is quantized already"
_VIEWS = ("Cast", "Concat", "Expand", "Identity", "Reshape", "Slice", "Transpose", "Unsqueeze")


@dataclass(eq=False)
class Use:
    """One operand of one node. Once it is cut out, the node reads `name`, which nothing gives."""

    node: onnx.NodeProto
    position: int
    shape: tuple[int, ...]
    element_type: int
    is_nested: bool  # In a subgraph.
    name: str = ""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """A convolution's blocks run on through its channels and its window."""
        is_kernel = self.node.op_type.startswith("Conv")
        return (self.shape[0], int(np.prod(self.shape[1:]))) if is_kernel else self.shape

    @property
    def axis(self) -> int:
        """Of the stored shape, along which the blocks lie."""
        axis = _DEPTH_AXES[structure.operator_of(self.node)][self.position]
        given, rank = attributes_of(self.node), len(self.stored_shape)
        is_turned = given.get(f"trans{'AB'[self.position > 0]}") or given.get("axis") in (1, -1)
        return (-3 - axis if is_turned and rank == 2 else axis) % rank

    @property
    def is_lookup(self) -> bool:
        """Of whole rows."""
        return self.node.op_type == "Gather" and len(self.shape) == 2 and self.axis == 1

    def as_matrix(self, operand: Array) -> Array:
        moved = np.moveaxis(operand.reshape(self.stored_shape), self.axis, 0)
        return moved.reshape(len(moved), -1)

    def as_stored(self, matrix: Array) -> Array:
        """Also for scales, which have fewer rows."""
        others = (size for at, size in enumerate(self.stored_shape) if at != self.axis)
        return np.moveaxis(matrix.reshape(len(matrix), *others), 0, self.axis)


@dataclass(eq=False)
class Weight:
    """A matrix of K rows, however often and whichever way round the model has it."""

    name: str
    read: Callable[[], Array]
    uses: list[Use] = field(default_factory=list)


class _View(NamedTuple):
    """A constant of the file, as a node sees it."""

    source: int
    axes: tuple[int, ...]
    types: tuple[int, ...]  # The stored one, and each that it is cast to.


class WeightFinder:
    """What it finds points into the model's nodes, which must stay in place meanwhile."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self._tensors: list[tuple[str, onnx.TensorProto]] = []
        self._uses: dict[int, list[tuple[Use, _View]]] = defaultdict(list)
        self._constants = {""}  # With all that follows from them alone.
        self._other_readers: dict[int, str] = {}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in structure.all_nodes(model.proto.graph):
            for name in node.input:
                self._readers[name].append(node)
        self._visit(model.proto.graph, ChainMap())

    def names(self) -> set[str]:
        """By which the user can keep a weight."""
        return {name for source in list(self._uses) for name in self._names_of(source)}

    def cut_out(
        self, kept: set[str], refusal: Callable[[Array], str | None], names: Names
    ) -> tuple[list[Weight], list[tuple[str, onnx.TensorProto, str]]]:
        """The weights, and the tensors that stay as they are, with the reason."""
        reasons = {at: self._reason_to_leave(at, kept, refusal) for at in range(len(self._tensors))}
        alike: dict[Any, list[Weight]] = defaultdict(list)
        for source in (one for one in list(self._uses) if not reasons[one]):
            for use, view in self._uses[source]:
                self._weight_for(use, view, alike).uses.append(use)
                use.name = names.new(self._tensors[source][0], "real")
                use.node.input[use.position] = use.name
        left = [
            (name, tensor, reason)
            for at, (name, tensor) in enumerate(self._tensors)
            if (reason := reasons[at]) and (self._uses[at] or np.prod(tensor.dims) >= _LEAST_NAMED)
        ]
        return [weight for group in alike.values() for weight in group], left

    def _visit(self, graph: onnx.GraphProto, outer: ChainMap[str, _View | None]) -> None:
        views = outer.new_child(dict.fromkeys(one.name for one in graph.input))
        for tensor in graph.initializer:
            views[tensor.name] = self._view_of(tensor.name, tensor)
            self._constants.add(tensor.name)
        for node in graph.node:
            views.update(dict.fromkeys(node.output))
            if structure.names_used(node) <= self._constants:
                self._constants.update(node.output)
            if view := self._view_from(node, views):
                views[node.output[0]] = view
                continue
            for position, name in enumerate(node.input):
                if view := views.get(name):
                    self._note(node, position, view, len(views.maps) > 2)
            for inner in structure.subgraphs(node):
                self._visit(inner, views)
        for view in filter(None, (views.get(one.name) for one in graph.output)):
            self._other_readers[view.source] = "an output"

    def _view_of(self, name: str, tensor: onnx.TensorProto) -> _View:
        self._tensors.append((name, tensor))
        return _View(len(self._tensors) - 1, tuple(range(len(tensor.dims))), (tensor.data_type,))

    def _view_from(self, node: onnx.NodeProto, views: Mapping[str, _View | None]) -> _View | None:
        operator = structure.operator_of(node)
        if operator == "Constant" and node.attribute[0].name == "value":
            return self._view_of(node.output[0], node.attribute[0].t)
        view = views.get(node.input[0]) if node.input else None
        if view and operator == "Transpose":
            order = attributes_of(node).get("perm", range(len(view.axes))[::-1])
            return view._replace(axes=tuple(view.axes[at] for at in order))
        if view and operator == "Cast":
            return view._replace(types=(*view.types, attributes_of(node)["to"]))
        return view if operator == "Identity" else None

    def _note(self, node: onnx.NodeProto, position: int, view: _View, is_nested: bool) -> None:
        is_weight = position in _DEPTH_AXES.get(structure.operator_of(node), ())
        if is_weight and len(view.axes) > 1 and set(view.types) <= set(_FLOATS):
            shape = tuple(self._tensors[view.source][1].dims[at] for at in view.axes)
            use = Use(node, position, shape, view.types[-1], is_nested)
            self._uses[view.source].append((use, view))
        else:
            self._other_readers[view.source] = node.op_type

    def _names_of(self, source: int) -> Iterator[str]:
        yield self._tensors[source][0]
        for use, _ in self._uses[source]:
            yield from (structure.name_of(use.node), use.node.op_type)

    def _reason_to_leave(
        self, source: int, kept: set[str], refusal: Callable[[Array], str | None]
    ) -> str | None:
        tensor, uses = self._tensors[source][1], [use for use, _ in self._uses[source]]
        rows = [use.node.output[0] for use in uses if use.is_lookup]
        readers = [one for name in rows for one in self._final_readers(name)]
        if any(node.op_type == "DequantizeLinear" for node, _ in readers):
            return _QUANTIZED  # It holds a quantized table's scales.
        if reader := self._other_readers.get(source):
            return _QUANTIZED if _OF_INTEGERS.search(reader) else f"it is read by {reader}"
        if not uses:
            return None
        if not kept.isdisjoint(self._names_of(source)):
            return "it was asked to stay"
        if 0 in tensor.dims or any(use.stored_shape[use.axis] < _LEAST_DEPTH for use in uses):
            return f"its rows have fewer than {_LEAST_DEPTH} weights"
        if readers and len(rows) == len(uses) and all(self._is_factor(*one) for one in readers):
            return "it is a table of factors, as for rotary positions"
        self._model.close_data_files()
        return refusal(self._model.array(tensor))

    def _final_readers(self, name: str) -> Iterator[tuple[onnx.NodeProto, str]]:
        """Those that compute with its values, past any views, and the name that each reads."""
        pending, seen = [name], {name}
        while pending:
            for node in self._readers[current := pending.pop()]:
                if node.op_type not in (*_VIEWS, "Shape"):
                    yield node, current
                elif node.op_type != "Shape" and node.output[0] not in seen:
                    seen.add(node.output[0])
                    pending.append(node.output[0])

    def _is_factor(self, node: onnx.NodeProto, name: str) -> bool:
        """Whether it multiplies data. Some reader of an embedding does more, such as adding it."""
        if node.op_type == "RotaryEmbedding":
            return name != node.input[0]
        return node.op_type == "Mul" and self._constants.isdisjoint(node.input)

    def _weight_for(self, use: Use, view: _View, alike: dict[Any, list[Weight]]) -> Weight:
        """Exporters write a tied weight once or twice, so ties are found by value."""
        name, tensor = self._tensors[view.source]

        def read() -> Array:
            operand = self._model.array(tensor).transpose(view.axes)
            for kind in view.types[1:]:
                operand = operand.astype(helper.tensor_dtype_to_np_dtype(kind), copy=False)
            return use.as_matrix(operand)

        matrix = read()
        stack = use.stored_shape[:-2]
        key = stack, matrix.shape, use.element_type, matrix[:, -1].tobytes()
        weight = next((one for one in alike[key] if _are_equal(one.read(), matrix)), None)
        if weight is None:
            alike[key].append(weight := Weight(name, read))
        return weight


def _are_equal(first: Array, second: Array) -> bool:
    return all(np.array_equal(first[:, one], second[:, one]) for one in column_runs(first, 2**20))


def without_unread(graph: onnx.GraphProto) -> None:
    """Removes the nodes and constants that no output depends on, from the innermost graph out."""
    for inner in (one for node in graph.node for one in structure.subgraphs(node)):
        without_unread(inner)
    needed = {one.name for one in graph.output}
    for at in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[at].output):
            del graph.node[at]
        else:
            needed |= structure.names_used(graph.node[at]) - {""}
    needed |= {one.name for one in graph.input}
    set_all(graph.initializer, [one for one in graph.initializer if one.name in needed])
    set_all(graph.value_info, [one for one in graph.value_info if one.name in needed])
