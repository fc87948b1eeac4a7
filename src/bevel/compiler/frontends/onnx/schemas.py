"""The parts of an operator's specification that every node is checked against."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx
from onnx.defs import OpSchema

from bevel.compiler.frontends.onnx.structure import ML_DOMAIN
from bevel.compiler.frontends.onnx.types import ElementType, Types, is_half, require_tensors
from bevel.compiler.ir.graph import Tensor
from bevel.errors import ModelError
from bevel.support.types import FLOAT32

# ONNX Runtime runs these at earlier opsets too, and its optimizer writes them there.
_STANDARD_SINCE = {"LayerNormalization": 17, "ThresholdedRelu": 10}

Inputs = Sequence[Tensor | None]


class Schema:
    """For an operator outside the standard, which only its own function here describes."""

    defaults: Mapping[str, onnx.AttributeProto] = {}
    # What that function raises for a node that is wrong in a way that nothing has checked.
    misfits: tuple[type[Exception], ...] = (ValueError, IndexError, TypeError, ZeroDivisionError)

    def input_name(self, position: int) -> str:
        return f"number {position + 1}"

    def check(
        self, inputs: Inputs, attributes: Mapping[str, onnx.AttributeProto], types: Types
    ) -> None:
        require_tensors([one for one in inputs if one], "an input")

    def output_type(self, position: int, inputs: Inputs, types: Types) -> ElementType | None:
        """Where the inputs decide it. Floats of 8 bits or fewer are only ever quantized data."""
        kinds = (types.of(one) for one in inputs if one)
        return next((kind for kind in kinds if kind is FLOAT32 or is_half(kind)), None)


class _Formal(NamedTuple):
    name: str
    group: str
    allowed: set[str]
    is_uniform: bool


class _StandardSchema(Schema):
    misfits = (ValueError, IndexError)

    def __init__(self, schema: OpSchema) -> None:
        self._fewest, self._most = schema.min_input, schema.max_input
        self._inputs, self._outputs = (
            [_Formal(one.name, one.type_str, one.types, one.is_homogeneous) for one in side]
            for side in (schema.inputs, schema.outputs)
        )
        attributes = schema.attributes
        self._kinds: dict[str, Any] = {name: one.type for name, one in attributes.items()}
        self._required = [name for name, one in attributes.items() if one.required]
        defaults = {name: one.default_value for name, one in attributes.items()}
        self.defaults = {name: value for name, value in defaults.items() if value.type}

    def input_name(self, position: int) -> str:
        return repr(_at(self._inputs, position).name)

    def check(
        self, inputs: Inputs, attributes: Mapping[str, onnx.AttributeProto], types: Types
    ) -> None:
        if not self._fewest <= len(inputs) <= self._most:
            raise ModelError(f"it cannot have {len(inputs)} inputs at this opset")
        for name in self._required:
            if name not in attributes:
                raise ModelError(f"it lacks the attribute {name!r}")
        for name, attribute in attributes.items():
            if name not in self._kinds:
                raise ModelError(f"it has no attribute {name!r} at this opset")
            if attribute.type != int(self._kinds[name]):
                raise ModelError(f"its attribute {name!r} has the wrong type")
        self._bind(inputs, types)

    def output_type(self, position: int, inputs: Inputs, types: Types) -> ElementType | None:
        formal = _at(self._outputs, position)
        return self._bind(inputs, types).get(formal.group) if formal.is_uniform else None

    def _bind(self, inputs: Inputs, types: Types) -> dict[str, ElementType]:
        bound: dict[str, ElementType] = {}
        for position, tensor in enumerate(inputs):
            if tensor is None:
                continue
            name, group, allowed, is_uniform = _at(self._inputs, position)
            kind, spelling = types.of(tensor), types.spelling_of(tensor)
            if spelling not in allowed and f"optional({spelling})" not in allowed:
                forms = {"seq": "a sequence", "optional": "an empty optional", "map": "a map"}
                shown = forms.get(spelling.partition("(")[0], kind)
                raise ModelError(f"its input {name!r} cannot be {shown} at this opset")
            if is_uniform and bound.setdefault(group, kind) is not kind:
                raise ModelError(f"its inputs mix {bound[group]} and {kind}")
        return bound


def _at(formals: Sequence[_Formal], position: int) -> _Formal:
    """The last may stand for any number."""
    return formals[min(position, len(formals) - 1)]


@functools.cache
def schema_for(name: str, opset: int) -> Schema:
    domain, _, short = name.rpartition(".")
    if domain == ML_DOMAIN and onnx.defs.has(short, domain):  # Its versions only add attributes.
        return _StandardSchema(onnx.defs.get_schema(short, domain))
    if not onnx.defs.has(name) or (name == "MeanVarianceNormalization" and opset < 9):
        return Schema()
    return _StandardSchema(specification_of(name, max(opset, _STANDARD_SINCE.get(name, 0))))


def specification_of(name: str, opset: int) -> OpSchema:
    try:
        return onnx.defs.get_schema(name, opset)
    except onnx.defs.SchemaError:
        raise ModelError(f"this operator does not exist at opset {opset}") from None
