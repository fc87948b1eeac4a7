"""A TFLite model's main graph: which of its nodes Bevel can take, and subgraphs of it as models."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import tflite
import xxhash

from bevel.artifact.shapes import Shapes
from bevel.compiler.frontends.tflite.operators.draws import DRAWING
from bevel.compiler.frontends.tflite.reader import parse
from bevel.compiler.frontends.tflite.records import COMPLEX, OperatorRecord, TfliteModel
from bevel.compiler.frontends.tflite.survey import TfliteSurvey
from bevel.compiler.ir.expression import symbols_in
from bevel.compiler.ir.rewrite import estimate
from bevel.errors import ModelError, UnsupportedError
from bevel.offload.graphs import KEEPS_STATE, Cut, HostGraph, HostNode, Identity, Watcher
from bevel.offload.request import OffloadRequest

_CALLING = (
    "CALL_ONCE", "IF", "WHILE", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE", "STABLEHLO_REDUCE_WINDOW",
    "STABLEHLO_SCATTER",
)  # fmt: skip
_COUNTING = ("WHERE", "UNIQUE", "RANGE", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
# With these, LiteRT may find a tensor's size only when it runs.
_SIZING = (*_CALLING, *_COUNTING, "SHAPE")
_NAME_FIELD, _DATA_FIELD = 10, 4  # In the tables of a tensor and of a buffer.


class TfliteGraph(HostGraph):
    groups_nodes_itself = True

    def __init__(self, path: Path, request: OffloadRequest, watch: Watcher) -> None:
        self._model = model = parse(path.read_bytes(), "the model")
        self._survey = TfliteSurvey(
            model, request.shapes("shapes"), request.shapes("typical_shapes")
        )
        self._tensors = model.main.tensors
        self._numbers = {name: number for number, name in enumerate(self._tensors)}
        self._unplanned: set[str] = set()  # Tensors whose size LiteRT may not know beforehand.
        self.outputs = set(model.main.outputs)
        self.weights = {name for name, one in self._tensors.items() if one.data is not None}
        self.nodes = [self._surveyed(one, watch) for one in model.main.operators]
        self.positions = range(len(self.nodes))
        self.mark_constants()
        ordered = [
            node
            for node, one in zip(self.nodes, model.main.operators, strict=True)
            if one.kind in _CALLING or self._has_type(node, "resource")
        ]
        for earlier, later in itertools.pairwise(ordered):  # LiteRT keeps their order.
            later.follows.append(earlier)

    def _surveyed(self, operator: OperatorRecord, watch: Watcher) -> HostNode:
        code = getattr(
            tflite.BuiltinOperator, "CUSTOM" if operator.is_custom else operator.kind, ""
        )
        inputs = tuple(filter(None, operator.inputs))
        node = HostNode(
            operator.name, operator.kind, inputs, operator.outputs, (operator.kind, str(code))
        )
        watch(node.label)
        try:
            self._require_passable(node)
            node.weigh(self._survey.visit(operator), self._survey.builder.graph.dimensions)
            self._require_planned(node)
        except ModelError as error:
            node.refuse(error)
        if node.reason and self._may_depend_on_data(operator, node):
            self._unplanned.update(node.outputs)
        return node

    def _require_passable(self, node: HostNode) -> None:
        if node.operator in _CALLING:
            raise UnsupportedError("LiteRT runs the model's inner graphs itself")
        has_variables = any(self._tensors[name].is_variable for name in node.inputs)
        if has_variables or node.operator in DRAWING or self._has_type(node, "resource"):
            raise UnsupportedError(KEEPS_STATE)
        if any(self._has_type(node, one) for one in COMPLEX):
            raise UnsupportedError("complex numbers cannot be handed over")
        records = (self._tensors[name] for name in (*node.inputs, *node.outputs))
        if any(one.data is None and (one.bits or one.type.endswith("float16")) for one in records):
            raise UnsupportedError("tensors of so narrow a type cannot be handed over")
        if self._unplanned.intersection(node.inputs):
            raise UnsupportedError("the size of its input may depend on data")

    def _require_planned(self, node: HostNode) -> None:
        sizes = symbols_in(*(size for name in node.outputs for size in self._survey.shape_of(name)))
        if any(size not in self._survey.builder.graph.dimensions for size in sizes):
            self._unplanned.update(node.outputs)
            raise UnsupportedError("the size of its result depends on data")

    def _may_depend_on_data(self, operator: OperatorRecord, node: HostNode) -> bool:
        """Converters mark such sizes as resizable, or leave the shape out."""
        records = [self._tensors[name] for name in node.outputs]
        batch = set() if operator.kind in _COUNTING else {0}
        is_vague = any(not one.shape or set(one.resizable) - batch for one in records)
        is_sizing = operator.is_custom or operator.kind in _SIZING
        return bool(self._unplanned.intersection(node.inputs)) or (is_sizing and is_vague)

    def _has_type(self, node: HostNode, kind: str) -> bool:
        return any(self._tensors[name].type == kind for name in (*node.inputs, *node.outputs))

    def model_of(self, cut: Cut) -> tuple[TfliteModel, Shapes]:
        usual, tensors = self._survey.builder.graph.dimensions, dict(self._tensors)
        shapes = {name: self._survey.shape_of(name) for name in cut.inputs}
        if len({one[0] for one in shapes.values() if one and one[0].known is None}) > 1:
            raise UnsupportedError("its subgraph's inputs have first dimensions of several sizes")
        for name, shape in shapes.items():
            resizable = tuple(axis for axis, size in enumerate(shape) if size.known is None)
            sizes = tuple(estimate(size, usual) for size in shape)
            tensors[name] = replace(tensors[name], shape=sizes, resizable=resizable)
        operators = tuple(self._model.main.operators[at] for at in cut.needed)
        for name in (name for one in operators for name in one.outputs):
            tensors[name] = replace(tensors[name], resizable=(0,))  # Its shape has been checked.
        main = replace(
            self._model.main,
            tensors=tensors,
            inputs=cut.inputs,
            outputs=cut.outputs,
            operators=operators,
        )
        typical = {name: tensors[name].shape for name in cut.inputs if tensors[name].resizable}
        return replace(self._model, subgraphs=(main,)), typical

    def number_of(self, tensor: str) -> int:
        return self._numbers[tensor]

    def identity(self, cuts: Sequence[Cut]) -> Identity:
        contents, inner = self._model.contents, len(self._model.subgraphs) - 1
        details = len(contents), *self._anchor(), self._is_dynamic(), inner
        return Identity(0, xxhash.xxh64_intdigest(contents), details)

    def _is_dynamic(self) -> bool:
        """LiteRT refuses a delegate for such a model, unless that says that it can cope."""
        main, *others = self._model.subgraphs
        pairs = zip(self.nodes, main.operators, strict=True)
        hosts = [(main, one) for node, one in pairs if node.reason]
        hosts += [(graph, one) for graph in others for one in graph.operators]
        operators = [one for graph in self._model.subgraphs for one in graph.operators]
        is_sizing = any(one.is_custom or one.kind in _SIZING for one in operators)
        counts = (graph.tensors[name] for graph, one in hosts for name in one.inputs if name)
        return bool(is_sizing or self._unplanned) or any(
            one.data is None and one.type in ("int32", "int64", "string") for one in counts
        )

    def _anchor(self) -> tuple[int, bool, int]:
        """A tensor whose name, or else whose data, LiteRT points to in the file; and its offset."""
        root = tflite.Model.GetRootAs(self._model.contents)
        main, *others = (_anchors(root, at) for at in range(root.SubgraphsLength()))
        # Graphs may share weights and names, and another must not pass for the main one.
        if own := set(main).difference(*others):
            return min(own, key=lambda anchor: (not anchor[1], anchor))
        raise UnsupportedError(
            "the model has no names or weights of its own, by which the delegate would know it."
        )


def _anchors(root: tflite.Model, graph: int) -> Iterator[tuple[int, bool, int]]:
    table = root.Subgraphs(graph)
    for number, tensor in enumerate(map(table.Tensors, range(table.TensorsLength()))):
        if tensor.Name():
            yield number, True, _start_of(tensor, _NAME_FIELD)
        elif (buffer := root.Buffers(tensor.Buffer())).DataLength():
            yield number, False, _start_of(buffer, _DATA_FIELD)


def _start_of(table: tflite.Tensor | tflite.Buffer, field: int) -> int:
    """Of the bytes of a string or a vector."""
    return int(table._tab.Vector(table._tab.Offset(field)))
