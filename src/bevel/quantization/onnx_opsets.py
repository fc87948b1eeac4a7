"""Raises a model's opset, where onnx's converter alone would fail or change its results."""

from __future__ import annotations

import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from bevel.compiler.frontends.onnx import structure
from bevel.errors import UnsupportedError
from bevel.quantization.onnx_preparation import attributes_of, set_all

_HIDDEN = "bevel.hidden"  # A domain that the converter passes over.


def at_opset(model: onnx.ModelProto, least: int) -> onnx.ModelProto:
    """A copy. Scales for each channel need opset 13, and blocks or 16 bits need 21."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    if (opset := structure.opset_of(model)) >= least:
        return copy
    try:
        copy = _converted(copy, opset, least)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise UnsupportedError(
            f"this needs opset {least}, and the model's opset {opset} cannot be converted: "
            f"{' '.join(str(error).split())} Export the model for opset {least}."
        ) from error
    copy.ir_version = max(copy.ir_version, helper.find_min_ir_version_for(copy.opset_import, True))
    del copy.graph.value_info[:]
    return copy


def _converted(model: onnx.ModelProto, opset: int, least: int) -> onnx.ModelProto:
    for node in structure.all_nodes(model.graph):
        if structure.operator_of(node) == "GroupNormalization" and opset >= 18:
            raise RuntimeError("its GroupNormalization has a scale for each group, not channel.")
        # ONNX Runtime has some operators of its own in the standard domain.
        if node.domain in structure.STANDARD_DOMAINS and not onnx.defs.has(node.op_type, opset):
            node.domain = _HIDDEN
    shrinking = _shrinking_resizes(model.graph) if opset < 11 else set()
    model.opset_import.add(domain=_HIDDEN, version=1)
    result = onnx.version_converter.convert_version(model, least)
    set_all(result.opset_import, [one for one in result.opset_import if one.domain != _HIDDEN])
    for node in structure.all_nodes(result.graph):
        if node.domain == _HIDDEN:
            node.domain = ""
        if not shrinking.isdisjoint(node.output):
            others = [one for one in node.attribute if one.name != "nearest_mode"]
            set_all(node.attribute, [*others, helper.make_attribute("nearest_mode", "ceil")])
    return result


def _shrinking_resizes(graph: onnx.GraphProto) -> set[str]:
    """Their results. Before opset 11, runtimes round up to the nearest element when shrinking."""
    nodes, found = list(structure.all_nodes(graph)), set()
    constants = {
        one.name: one for inner in structure.all_graphs(graph) for one in inner.initializer
    }
    constants |= {one.output[0]: one.attribute[0].t for one in nodes if one.op_type == "Constant"}
    for node in (one for one in nodes if one.op_type == "Resize" and one.input[1] in constants):
        scales = numpy_helper.to_array(constants[node.input[1]])
        if scales.min() < 1 and attributes_of(node).get("mode", b"nearest") == b"nearest":
            if scales.max() > 1:
                raise RuntimeError(f"{structure.name_of(node)!r} both shrinks and enlarges.")
            found.add(node.output[0])
    return found
