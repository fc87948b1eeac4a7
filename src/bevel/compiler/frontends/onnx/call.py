"""One ONNX node as an operator's function sees it, and the table of those functions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import onnx

from bevel.compiler.frontends.onnx import structure
from bevel.compiler.frontends.onnx.integers import Integers
from bevel.compiler.frontends.onnx.schemas import schema_for
from bevel.compiler.frontends.onnx.types import Types
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops.axes import Axes
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.sizes import normal_axis
from bevel.errors import ModelError, UnsupportedError
from bevel.support.text import show_shape
from bevel.support.types import Array

Choice = TypeVar("Choice")
Converter = Callable[["OnnxCall"], Tensor | Sequence[Tensor]]
Registered = TypeVar("Registered", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
LIMITS: dict[tuple[str, ...], str] = {}  # For the manual.


def operator(*names: str) -> Callable[[Registered], Registered]:
    """Registers the function that defines these operators."""

    def register(converter: Registered) -> Registered:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def refuses(what: str, *names: str) -> None:
    """Tells the manual of a use of these operators that their function refuses."""
    LIMITS[names] = what


class NotConstantError(Exception):
    """The cause of a refusal: which of the model's inputs would have to be constants."""

    def __init__(self, inputs: Sequence[str]) -> None:
        self.inputs = inputs


class OnnxScope(Protocol):
    """What an operator may ask of the importer."""

    builder: Builder
    opset: int
    integers: Integers
    types: Types
    producers: dict[Tensor, OnnxCall]

    def array(self, tensor: onnx.TensorProto) -> Array: ...

    def run_subgraph(self, graph: onnx.GraphProto, inputs: Sequence[Tensor]) -> list[Tensor]: ...


class OnnxCall:
    """Operands and attributes are checked against the specification of the model's opset.

    Absent attributes take that opset's default. Whatever the function leaves unread is an error,
    so that nothing that changes the result can be passed over.
    """

    def __init__(self, node: onnx.NodeProto, inputs: list[Tensor | None], scope: OnnxScope) -> None:
        self.scope, self.builder, self.opset = scope, scope.builder, scope.opset
        self.operator, self.types = structure.operator_of(node), scope.types
        self.outputs_wanted = max(
            (at + 1 for at, name in enumerate(node.output) if name), default=0
        )
        self.outputs_declared = len(node.output)
        self.metadata = {entry.key: entry.value for entry in node.metadata_props}
        self._inputs = inputs
        self._schema = schema_for(self.operator, scope.opset)
        self._attributes = {attribute.name: attribute for attribute in node.attribute}
        self._unread: set[str | int] = {at for at, one in enumerate(inputs) if one is not None}
        self._unread.update(self._attributes)
        self._schema.check(inputs, self._attributes, self.types)
        self.misfits = self._schema.misfits

    def typed(self, position: int, output: Tensor) -> Tensor:
        """A narrow result is worked out in its wide type, and stays there."""
        kind = self._schema.output_type(position, self._inputs, self.types)
        if kind is None or self.types.of(output) is not kind.wide:
            return output
        return self.types.declare(output, kind)

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise ModelError(f"its input number {position + 1} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        self._unread.discard(position)
        return self._inputs[position] if position < len(self._inputs) else None

    def producer(self, position: int, name: str) -> OnnxCall | None:
        """The node that gives an input, if it is of that operator."""
        source = self.scope.producers.get(self[position])
        return source if source and source.operator == name else None

    def with_first_input(self, tensor: Tensor) -> OnnxCall:
        return self.with_input(0, tensor)

    def with_input(self, position: int, tensor: Tensor) -> OnnxCall:
        other = copy.copy(self)
        other._inputs = [*self._inputs[:position], tensor, *self._inputs[position + 1 :]]
        return other

    def inputs(self, start: int = 0) -> list[Tensor]:
        return [self[position] for position in range(start, len(self._inputs))]

    def attribute(self, name: str, default: Any = None) -> Any:
        """Its value, the specification's default, or else `default`."""
        self._unread.discard(name)
        attribute = self._attributes.get(name) or self._schema.defaults.get(name)
        if attribute is None:
            return default
        value = onnx.helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, name: str, options: Mapping[Any, Choice], default: Any = None) -> Choice:
        """What an attribute's value stands for, if it is one of those supported."""
        value = self.attribute(name, default)
        if value not in options:
            raise UnsupportedError(f"{name}={value!r} is not supported, only {list(options)}")
        return options[value]

    def only(self, name: str, *supported: Any) -> None:
        """Refuses other values of an attribute. An opset that lacks it behaves as the first."""
        self.choice(name, dict.fromkeys(supported), supported[0])

    def ignore(self, *names: str | int) -> None:
        """For attributes, and positions of inputs, that cannot change the result."""
        self._unread.difference_update(names)

    def axis(self, rank: int) -> int:
        return normal_axis(self.attribute("axis"), rank)

    def axes(self, position: int, rank: int, default: Sequence[int] = ()) -> Axes:
        """From an input, which need not be constant, or else from the attribute `axes`."""
        return Axes(self.builder, self.sizes(position, "axes") or default, rank)

    def scalar(self, position: int) -> Expression:
        tensor = self[position]
        self.builder.require(tensor.size.equals(1), "a scalar has {} elements", tensor.size)
        return self.builder.resolve(tensor[[0] * tensor.rank])

    def optional_scalar(self, position: int) -> Expression | None:
        return None if self.optional(position) is None else self.scalar(position)

    def sizes(self, position: int, attribute: str = "") -> list[Expression] | None:
        """Integers from an input, or from the attribute that it was in older opsets."""
        if attribute in self._attributes:
            return [constant(value) for value in self.attribute(attribute)]
        tensor = self.optional(position)
        return None if tensor is None else self.builder.indices(tensor)

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """As `sizes`, for what has to be known when compiling, such as axes."""
        values = self.sizes(position, attribute)
        if values is not None and not all(value.is_constant for value in values):
            self._refuse_variable(position)
        return None if values is None else [int(value) for value in values]

    def setting(self, position: int) -> Array:
        """Likewise, for an operand of any type."""
        if not self.builder.is_constant(self[position]):
            self._refuse_variable(position)
        return self.builder.values(self[position]).astype(self[position].dtype.numpy, copy=False)

    def _refuse_variable(self, position: int) -> NoReturn:
        raise UnsupportedError(
            f"its input {self._schema.input_name(position)} must be constant"
        ) from NotConstantError(self.builder.small_inputs_behind(self[position]))

    def describe_operands(self) -> str:
        tensors = (one for one in self._inputs if one)
        brief = (["?" if size.operands else str(size) for size in one.shape] for one in tensors)
        shapes = ", ".join(map(show_shape, brief))
        return f"operands of the shapes {shapes}" if shapes else "together"

    def refuse_unread(self) -> None:
        names = [
            f"the attribute {one!r}" if isinstance(one, str) else f"its input number {one + 1}"
            for one in self._unread
        ]
        if names:
            raise UnsupportedError(f"Bevel does not support {', '.join(sorted(names))}")
