"""A classifier's labels: strings become positions in a list, and ZipMap's maps stay a matrix.

Strings here come only from the model itself, so all of them are known when compiling. They may be
chosen among, moved and compared, which works as well on their positions.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bevel.artifact.forms import Form
from bevel.compiler.frontends.onnx import structure
from bevel.compiler.frontends.refusals import blaming
from bevel.errors import ModelError, UnsupportedError

# The attributes that list strings, with those that list integers in their place.
_AS_INTEGERS = {
    "ai.onnx.ml.LinearClassifier": {"classlabels_strings": "classlabels_ints"},
    "ai.onnx.ml.SVMClassifier": {"classlabels_strings": "classlabels_ints"},
    "ai.onnx.ml.TreeEnsembleClassifier": {"classlabels_strings": "classlabels_int64s"},
    "ai.onnx.ml.LabelEncoder": {"values_strings": "values_int64s", "keys_strings": "keys_int64s"},
    "Constant": {"value_strings": "value_ints"},
}
_MOVING = {
    *("Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Reshape"),
    *("Identity", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"),
    "ai.onnx.ml.ArrayFeatureExtractor",
}
_MEASURING = {"Equal", "Shape", "Size"}
_ZIP_MAP, _CATEGORY_MAPPER = "ai.onnx.ml.ZipMap", "ai.onnx.ml.CategoryMapper"


def without_labels(graph: onnx.GraphProto) -> tuple[onnx.GraphProto, dict[str, Form]]:
    """The graph in numbers alone, and the forms of the outputs that are not numbers."""
    has_strings = any(one.data_type == TensorProto.STRING for one in graph.initializer)
    if not (has_strings or any(map(_has_labels, graph.node))):
        return graph, {}
    copy = onnx.GraphProto()
    copy.CopyFrom(graph)
    return copy, _Numbering().apply(copy)


def _has_labels(node: onnx.NodeProto) -> bool:
    operator = structure.operator_of(node)
    return operator in (_ZIP_MAP, _CATEGORY_MAPPER) or (
        operator in _AS_INTEGERS and any(_lists_strings(operator, one) for one in node.attribute)
    )


def _lists_strings(operator: str, attribute: onnx.AttributeProto) -> bool:
    is_listed = attribute.name in _AS_INTEGERS[operator] and bool(attribute.strings)
    return is_listed or attribute.t.data_type == TensorProto.STRING


def _as_label_encoder(node: onnx.NodeProto, reads_strings: bool) -> None:
    """A CategoryMapper goes whichever way its input's type says."""
    keys, values = ("strings", "int64s") if reads_strings else ("int64s", "strings")
    names = {f"cats_{keys}": f"keys_{keys}", f"cats_{values}": f"values_{values}"}
    node.op_type = "LabelEncoder"
    for one in node.attribute:
        one.name = names.get(one.name, one.name)


class _Numbering:
    def __init__(self) -> None:
        self._positions: dict[bytes, int] = {}
        self._strings: set[str] = set()  # The tensors that stand for strings.
        self._maps: dict[str, Form] = {}

    def apply(self, graph: onnx.GraphProto) -> dict[str, Form]:
        for tensor in graph.initializer:
            if tensor.data_type == TensorProto.STRING:
                self._number_tensor(tensor)
                self._strings.add(tensor.name)
        for node in structure.in_running_order(graph):
            with blaming(f"the {node.op_type} node {structure.name_of(node)!r}"):
                self._visit(node)
        strings = Form("strings", _texts(self._positions))
        forms = self._maps | dict.fromkeys(self._strings, strings)
        return {one.name: forms[one.name] for one in graph.output if one.name in forms}

    def _visit(self, node: onnx.NodeProto) -> None:
        operator, used = structure.operator_of(node), structure.names_used(node)
        if not used.isdisjoint(self._maps):
            if operator != "Identity":
                raise UnsupportedError("it reads maps, which are supported only as outputs")
            self._maps |= dict.fromkeys(node.output, self._maps[node.input[0]])
        elif operator == _ZIP_MAP and used.isdisjoint(self._strings):
            keys: list[int | str] = [key for one in node.attribute for key in one.ints]
            keys += [key for one in node.attribute for key in _texts(one.strings)]
            self._maps |= dict.fromkeys(node.output, Form("maps", tuple(keys)))
        elif operator == _CATEGORY_MAPPER:
            _as_label_encoder(node, reads_strings=not used.isdisjoint(self._strings))
            self._visit(node)
        elif self._gives_strings(node, operator, not used.isdisjoint(self._strings)):
            self._strings.update(node.output if operator in _MOVING else node.output[:1])

    def _gives_strings(self, node: onnx.NodeProto, operator: str, reads_strings: bool) -> bool:
        if operator in _AS_INTEGERS:
            listed = self._number_attributes(node, operator)
            if reads_strings != any(name.startswith("keys") for name in listed):
                raise UnsupportedError("only one of its input and its keys is of strings")
            return any(not name.startswith(("keys", "default")) for name in listed)
        if not reads_strings or operator in _MEASURING:
            return False
        targets = [one for one in node.attribute if operator == "Cast" and one.name == "to"]
        if targets and targets[0].i == TensorProto.STRING:
            targets[0].i = TensorProto.INT64
        elif operator not in _MOVING:
            raise UnsupportedError("it works on strings, which are supported only as labels")
        return True

    def _number_attributes(self, node: onnx.NodeProto, operator: str) -> list[str]:
        """Returns the names that those with strings had."""
        listing = [one for one in node.attribute if _lists_strings(operator, one)]
        names = [one.name for one in listing]
        for one in listing:
            if one.strings:
                name, numbers = _AS_INTEGERS[operator][one.name], self._numbers(one.strings)
                one.CopyFrom(helper.make_attribute(name, numbers))
            else:
                self._number_tensor(one.t)
        if any(name.startswith("values") for name in names):
            self._number_default(node)
        return names

    def _number_default(self, node: onnx.NodeProto) -> None:
        given = {one.name: one for one in node.attribute}
        text = given["default_string"].s if "default_string" in given else b"_Unused"
        if "default_int64" in given:
            node.attribute.remove(given["default_int64"])
        node.attribute.append(helper.make_attribute("default_int64", self._numbers([text])[0]))

    def _number_tensor(self, tensor: onnx.TensorProto) -> None:
        numbers = np.array(self._numbers(tensor.string_data), np.int64)
        if min(tensor.dims, default=0) < 0 or len(numbers) != np.prod(tensor.dims):
            raise ModelError(f"the strings of the tensor {tensor.name!r} do not fill its shape.")
        tensor.CopyFrom(numpy_helper.from_array(numbers.reshape(tensor.dims), tensor.name))

    def _numbers(self, strings: Iterable[bytes]) -> list[int]:
        return [self._positions.setdefault(one, len(self._positions)) for one in strings]


def _texts(strings: Iterable[bytes]) -> tuple[str, ...]:
    return tuple(one.decode(errors="replace") for one in strings)
