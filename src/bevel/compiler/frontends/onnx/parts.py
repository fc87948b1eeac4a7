"""The part of an ONNX model that the user has selected."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx

from bevel.compiler.frontends.dataflow import Dataflow, DataflowStep
from bevel.compiler.frontends.onnx import structure
from bevel.compiler.frontends.onnx.reader import OnnxModel
from bevel.errors import InputError
from bevel.options import ModelPart


def select(model: OnnxModel, part: ModelPart) -> OnnxModel:
    if part.signature is not None:
        raise InputError("an ONNX model has one function. A signature is for a TFLite model.")
    return _cut(model, part.outputs) if part.outputs else model


def dataflow_of(graph: onnx.GraphProto) -> Dataflow:
    weights = {one.name for one in graph.initializer}
    steps = [
        DataflowStep(
            [*node.input, *sorted(structure.names_used(node))], [*filter(None, node.output)]
        )
        for node in structure.in_running_order(graph)
    ]
    inputs = [one.name for one in graph.input if one.name not in weights]
    return Dataflow(inputs, steps, [one.name for one in graph.output])


def _cut(model: OnnxModel, names: Sequence[str]) -> OnnxModel:
    """Nodes, weights and inputs that the new outputs do not need are left out."""
    whole, flow = model.proto.graph, dataflow_of(model.proto.graph)
    flow.require_known(names)
    needed, declared = flow.behind(names) - {""}, {one.name: one for one in whole.output}
    proto = onnx.ModelProto(
        ir_version=model.proto.ir_version,
        opset_import=model.proto.opset_import,
        functions=model.proto.functions,
    )
    graph = proto.graph
    graph.name = whole.name
    graph.node.extend(one for one in whole.node if not needed.isdisjoint(one.output))
    graph.input.extend(one for one in whole.input if one.name in needed)
    graph.initializer.extend(one for one in whole.initializer if one.name in needed)
    graph.value_info.extend(one for one in whole.value_info if one.name in needed)
    declared = {one.name: one for one in whole.value_info} | declared
    graph.output.extend(declared.get(name) or onnx.ValueInfoProto(name=name) for name in names)
    return replace(model, proto=proto)
