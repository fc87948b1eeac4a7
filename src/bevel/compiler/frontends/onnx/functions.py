"""Standard operators that the specification defines by a body of other operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from bevel.compiler.frontends.onnx import structure
from bevel.compiler.frontends.onnx.schemas import specification_of
from bevel.errors import ModelError, UnsupportedError


def is_function(name: str) -> bool:
    schema: Any = onnx.defs.has(name) and onnx.defs.get_schema(name)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def body_of(
    node: onnx.NodeProto, opset: int, types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto:
    """With the node's attributes written in. `types` has an empty one for each absent input."""
    schema: Any = specification_of(node.op_type, opset)
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    if not versions:
        raise UnsupportedError(f"it is not supported at opset {opset}")
    version = max((one for one in versions if one <= opset), default=min(versions))
    try:
        if version in schema.function_opset_versions:
            serialized = schema.get_function_with_opset_version(version)
        else:
            serialized = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), [one.SerializeToString() for one in types]
            )
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"its operands and attributes do not fit together ({error})") from error
    body = onnx.FunctionProto.FromString(serialized)
    if not body.node:
        raise ModelError("the specification gives it no meaning for these operands and attributes")
    values = {name: one.default_value for name, one in schema.attributes.items()}
    values |= {one.name: one for one in node.attribute}
    for inner in structure.all_nodes(body):
        _fill_in(inner, values)
    return body


def _fill_in(node: onnx.NodeProto, values: Mapping[str, onnx.AttributeProto]) -> None:
    for attribute in [one for one in node.attribute if one.ref_attr_name]:
        name, value = attribute.name, values.get(attribute.ref_attr_name)
        if value is None or not value.type:
            node.attribute.remove(attribute)
        else:
            attribute.CopyFrom(value)
            attribute.name = name
