"""ONNX Runtime's graph: which of its nodes Bevel can take, and subgraphs of it as models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import xxhash
from google.protobuf.message import DecodeError

from bevel.artifact.shapes import Shapes
from bevel.compiler.frontends.onnx import OnnxModel, structure
from bevel.compiler.frontends.onnx.reader import data_files
from bevel.compiler.frontends.onnx.survey import OnnxSurvey
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.rewrite import estimate
from bevel.errors import ModelError, UnsupportedError
from bevel.offload.graphs import KEEPS_STATE, Cut, HostGraph, HostNode, Identity, Watcher
from bevel.offload.onnx_stream import read_description
from bevel.offload.request import OffloadRequest

_QUANTIZED = {
    code
    for name, code in onnx.TensorProto.DataType.items()
    if name.startswith(("INT8", "UINT8", "INT16", "UINT16", "FLOAT8"))
}


class OnnxGraph(HostGraph):
    groups_nodes_itself = False

    def __init__(self, path: Path, request: OffloadRequest, watch: Watcher) -> None:
        self._description = read_description(path)
        self._model, graph = self._description.model, self._description.model.proto.graph
        self._survey = OnnxSurvey(
            self._model, request.shapes("shapes"), request.shapes("typical_shapes")
        )
        self._types = {one.name: one.type.tensor_type.elem_type for one in graph.value_info}
        self._weights = {one.name: one for one in graph.initializer}
        self.outputs, self.weights = {one.name for one in graph.output}, set(self._weights)
        self.nodes = [self._surveyed(node, watch) for node in graph.node]
        self.positions = range(len(self.nodes))
        self.mark_constants()

    def _surveyed(self, proto: onnx.NodeProto, watch: Watcher) -> HostNode:
        inputs = dict.fromkeys([*proto.input, *sorted(structure.names_used(proto))])
        names = tuple(filter(None, inputs)), tuple(filter(None, proto.output))
        types = proto.op_type, structure.operator_of(proto)
        node, graph = (
            HostNode(structure.name_of(proto), proto.op_type, *names, types),
            self._survey.builder.graph,
        )
        watch(node.label)
        states = len(graph.state)
        try:
            self._require_no_replaced_inner_weight(node)
            node.weigh(self._survey.visit(proto), graph.dimensions)
        except ModelError as error:
            node.refuse(error)
        node.reason = node.reason or KEEPS_STATE * (len(graph.state) > states)
        return node

    def _require_no_replaced_inner_weight(self, node: HostNode) -> None:
        """Only what the main graph holds can be handed over."""
        for name in node.inputs:
            if name in self._description.replaced and name not in self._types:
                raise UnsupportedError(
                    f"the session replaces {name!r}, a weight of its inner graph"
                )

    def model_of(self, cut: Cut) -> tuple[OnnxModel, Shapes]:
        whole, labels = self._model.proto, dict[Expression, str]()
        read = dict.fromkeys(name for at in cut.needed for name in self.nodes[at].inputs)
        graph = onnx.GraphProto(
            node=[whole.graph.node[at] for at in cut.needed],
            initializer=[self._weights[name] for name in read if name in self._weights],
            input=[self._declared(name, labels) for name in cut.inputs],
            output=[onnx.ValueInfoProto(name=name) for name in cut.outputs],
        )
        proto = onnx.ModelProto(
            ir_version=whole.ir_version, opset_import=whole.opset_import, graph=graph
        )
        usual = self._survey.builder.graph.dimensions
        typical = {label: max(estimate(size, usual), 0) for size, label in labels.items()}
        return replace(self._model, proto=proto), typical

    def _declared(self, name: str, labels: dict[Expression, str]) -> onnx.ValueInfoProto:
        """Sizes that the survey has found to be equal get one name."""
        shape = [
            labels.setdefault(size, str(size)) if size.known is None else size.known
            for size in self._survey.shape_of(name)
        ]
        return onnx.helper.make_tensor_value_info(name, self._types[name], shape)

    def number_of(self, tensor: str) -> int:
        return 0

    def identity(self, cuts: Sequence[Cut]) -> Identity:
        file_hash = self._file_hash(cuts) if cuts else 0
        return Identity(self._description.graph_hash, file_hash, [self._description.inputs_hash])

    def _file_hash(self, cuts: Sequence[Cut]) -> int:
        """Only if the file settles the whole model, and has each tensor that is handed over.

        Then the subgraphs can be found again, however a runtime has rewritten what is in them.
        """
        try:
            contents = Path(self._description.path).read_bytes()
            model = onnx.ModelProto.FromString(contents)
        except (OSError, DecodeError):
            return 0
        graph = model.graph
        known = {name for node in graph.node for name in node.output}
        # Where a runtime merges two quantizations, the same name stands for another scale.
        known -= {name for name, kind in self._types.items() if kind in _QUANTIZED}
        known |= {one.name for one in (*graph.input, *graph.output)}
        known -= self._description.replaced  # A session that leaves them would not hand them over.
        is_portable = all(known.issuperset((*cut.inputs, *cut.outputs)) for cut in cuts)
        return xxhash.xxh64_intdigest(contents) if is_portable and not data_files(model) else 0
