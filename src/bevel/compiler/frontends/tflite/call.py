"""One TFLite operator as its function sees it, and the table of those functions.

A function returns plain tensors or, for a quantized output, centred ones; see `ops.quantized`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from flatbuffers import flexbuffers

from bevel.compiler.frontends.tflite.records import CUSTOM, OperatorRecord, Subgraph, TensorRecord
from bevel.compiler.ir.arithmetic import maximum
from bevel.compiler.ir.expression import Expression, Index, coerce
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import quantized
from bevel.compiler.ops.axes import Axes
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.errors import ModelError, UnsupportedError

Choice = TypeVar("Choice")
Converter = Callable[["TfliteCall"], Tensor | Sequence[Tensor]]

CONVERTERS: dict[str, Converter] = {}


def operator(*names: str) -> Callable[[Converter], Converter]:
    """Registers the function that defines these operators."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def custom_operator(name: str) -> Callable[[Converter], Converter]:
    return operator(f"{name}{CUSTOM}")


def results_of(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


class Value(NamedTuple):
    tensor: Tensor
    record: TensorRecord


class TfliteScope(Protocol):
    """What an operator may ask of the importer."""

    builder: Builder
    resources: dict[Tensor, Hashable]  # What each handle stands for.
    states: dict[Hashable, Tensor]

    def subgraph(self, number: int) -> Subgraph: ...

    def run_subgraph(self, number: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Both sides are as stored, and not centred."""


class TfliteCall:
    """An option that is not the default and that the function leaves unread is an error."""

    def __init__(
        self,
        record: OperatorRecord,
        inputs: Sequence[Value | None],
        outputs: Sequence[TensorRecord],
        intermediates: Sequence[TensorRecord],
        scope: TfliteScope,
    ) -> None:
        self.scope, self.builder, self.operator = scope, scope.builder, record.kind
        self.outputs, self.count = outputs, len(inputs)
        self.custom_options, self.intermediates = record.custom_options, intermediates
        self._inputs, self._options = inputs, record.options
        self._unread: set[str | int] = {at for at, one in enumerate(inputs) if one is not None}
        self._unread.update(record.options)

    def altered(
        self, change: Callable[[Value], Value], outputs: Sequence[TensorRecord]
    ) -> TfliteCall:
        """The same call with other operands. What that reads counts as read here too."""
        other = copy.copy(self)
        other._inputs, other.outputs = [one and change(one) for one in self._inputs], outputs
        return other

    @property
    def output(self) -> TensorRecord:
        return self.outputs[0]

    def optional(self, position: int) -> Value | None:
        self._unread.discard(position)
        return self._inputs[position] if position < self.count else None

    def value(self, position: int) -> Value:
        value = self.optional(position)
        if value is None:
            raise ModelError(f"its input number {position + 1} is missing")
        return value

    def __getitem__(self, position: int) -> Tensor:
        """An input that is not quantized."""
        tensor, record = self.value(position)
        if record.is_quantized:
            raise UnsupportedError(
                f"it is not supported with a quantized input, as {record.name!r} is"
            )
        return tensor

    def floats(self, position: int) -> Tensor:
        if not self[position].dtype.is_float:
            raise UnsupportedError(f"it is not supported for {self[position].dtype} with no scale")
        return self[position]

    def centred(self, position: int) -> Value:
        """An input that is quantized, with one scale."""
        value = self.value(position)
        if not value.record.is_quantized or not value.record.scale:
            raise ModelError(f"it mixes quantized tensors with {value.record.name!r}, which is not")
        return value

    def stored(self, position: int) -> Tensor:
        """The input's own numbers, in its own type."""
        tensor, record = self.value(position)
        if not record.is_quantized:
            return tensor
        return quantized.uncentre(self.builder, tensor, record.zero_point, record.dtype)

    def moved(self, position: int) -> Tensor:
        """An input whose stored numbers go into the output as they are."""
        (tensor, record), output = self.value(position), self.output
        if record.type != output.type:
            raise ModelError(f"it cannot turn {record.type} into {output.type}")
        if not (record.is_quantized and output.is_quantized):
            return self.as_output(self.stored(position))
        if change := record.zero_point - output.zero_point:
            return map_elements(self.builder, lambda x: x + change, tensor)
        return tensor

    def as_output(self, stored: Tensor) -> Tensor:
        """From the output's own numbers, in its own type."""
        if not self.output.is_quantized:
            return stored
        return quantized.centre(self.builder, stored, self.output.zero_point)

    def map(self, function: Callable[..., Expression], *tensors: Tensor) -> Tensor:
        return map_elements(self.builder, function, *tensors)

    def option(self, name: str, default: Any = 0) -> Any:
        """`default` has to be the schema's."""
        self._unread.discard(name)
        return self._options.get(name, default)

    def field(self, name: str, default: float = 0) -> float:
        """A number among a custom operator's options, which are a FlexBuffers map."""
        try:
            value = flexbuffers.GetRoot(self.custom_options).AsMap[name]
        except KeyError:
            return default
        return float(value.AsFloat)

    def choice(self, name: str, options: Mapping[Any, Choice]) -> Choice:
        value = self.option(name)
        if value not in options:
            raise UnsupportedError(f"its option {name}={value!r} is not supported")
        return options[value]

    def ignore(self, *names: str | int) -> None:
        """For options, and positions of inputs, that cannot change the result."""
        self._unread.difference_update(names)

    def sizes(self, position: int) -> list[Expression]:
        if not self[position].dtype.is_integer:
            raise ModelError(f"its input number {position + 1} must hold integers")
        return self.builder.indices(self[position])

    def axes(self, position: int, rank: int) -> Axes:
        """A constant one may be named twice."""
        given = [
            one % rank if one.known in range(-rank, 0) else one for one in self.sizes(position)
        ]
        return Axes(self.builder, list(dict.fromkeys(given)), rank)

    def axis(self, position: int, rank: int) -> Axes:
        (axis,) = self.sizes(position)
        return Axes(self.builder, [axis], rank)

    def positive(self, values: Iterable[Index], what: str) -> list[Expression]:
        sizes = [self.builder.resolve(coerce(one)) for one in values]
        for size in sizes:
            self.builder.require(size > 0, f"{what} is {{}}", size)
        return [maximum(self.builder.dimension(size), 1) for size in sizes]

    def scalar(self, tensor: Tensor) -> Expression:
        self.builder.require(tensor.size.equals(1), "a scalar has {} elements", tensor.size)
        return self.builder.resolve(tensor[[0] * tensor.rank])

    def refuse_unread(self) -> None:
        names = [
            f"the option {one}" if isinstance(one, str) else f"its input number {one + 1}"
            for one in self._unread
        ]
        if names:
            raise UnsupportedError(f"Bevel does not support {', '.join(sorted(names))}")
