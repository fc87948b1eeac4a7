"""ONNX's types, where they are more than the graph's: narrow elements, and sequences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

import onnx

from bevel.compiler.ir.arithmetic import cast
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import convert, map_elements
from bevel.compiler.ops.narrow import NARROW_TYPES, Narrow
from bevel.compiler.ops.ragged import Ragged
from bevel.errors import ModelError, UnsupportedError
from bevel.support.machine import require_memory
from bevel.support.types import INDEX, UINT8, Array, DataType

ElementType = DataType | Narrow

_ALL: list[ElementType] = [*(dtype for dtype in DataType if dtype is not INDEX), *NARROW_TYPES]
_CODES = {kind: onnx.helper.np_dtype_to_tensor_dtype(kind.numpy) for kind in _ALL}
_PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}
_BY_CODE: dict[int, ElementType] = {code: kind for kind, code in _CODES.items()}


def element_type(code: int) -> ElementType:
    if code in _BY_CODE:
        return _BY_CODE[code]
    if not code or code not in onnx.TensorProto.DataType.values():
        raise ModelError(f"{code} is not a tensor type")
    raise UnsupportedError(
        f"the type {onnx.TensorProto.DataType.Name(code).lower()} is not supported; "
        f"these are: {', '.join(map(str, _ALL))}"
    )


def bits_in(kind: ElementType) -> int:
    """Of an element in a model's file."""
    return _PACKED_BITS.get(str(kind), 8 * kind.numpy.itemsize)


def is_half(kind: ElementType) -> TypeGuard[DataType]:
    return isinstance(kind, DataType) and kind.is_half


def held_as(kind: ElementType) -> DataType:
    """In an input or an output."""
    return UINT8 if isinstance(kind, Narrow) else kind


class Composite(Tensor):
    """A value that is not one tensor. Only the tensors inside it ever reach the graph."""


class AnySequence(Composite):
    pass


@dataclass(eq=False)
class TensorSequence(AnySequence):
    """A list whose length is known when compiling."""

    items: Sequence[Tensor] = ()


@dataclass(eq=False, kw_only=True)
class RaggedSequence(AnySequence):
    items: Ragged


@dataclass(eq=False, kw_only=True)
class Map(Composite):
    """Its keys are int64, and ascend."""

    keys: Tensor
    values: Tensor


class Absent(Composite):
    """An optional that is empty."""


@dataclass(eq=False, kw_only=True)
class Alternative(Composite):
    """The first of two values where `condition` holds, and otherwise the second."""

    condition: Expression
    sides: tuple[Tensor, Tensor]

    @classmethod
    def of(cls, condition: Expression, first: Tensor, second: Tensor) -> Alternative:
        return cls("alternative", first.dtype, (), condition=condition, sides=(first, second))


def require_tensors(values: Sequence[Tensor], role: str) -> None:
    if any(isinstance(one, Composite) for one in values):
        raise UnsupportedError(
            f"{role} is a sequence or an empty optional, and has to be a tensor. "
            "Export it as one stacked tensor."
        )


class Types:
    """Knows which of the graph's tensors stand for narrow ones.

    A float16 or bfloat16 result keeps all the digits and the range of float32, as on ONNX Runtime's
    CPU. It is rounded only by a cast from another type, and by `rounded`.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._narrow: dict[Tensor, ElementType] = {}

    def of(self, tensor: Tensor) -> ElementType:
        return self._narrow.get(tensor, tensor.dtype)

    def proto_of(self, tensor: Tensor) -> onnx.TypeProto:
        code, is_sequence = _CODES[self.of(tensor)], isinstance(tensor, AnySequence)
        shape = None if is_sequence else [extent.known for extent in tensor.shape]
        proto = onnx.helper.make_tensor_type_proto(code, shape)
        return onnx.helper.make_sequence_type_proto(proto) if is_sequence else proto

    def spelling_of(self, tensor: Tensor) -> str:
        """As the specification lists types."""
        text = f"tensor({onnx.TensorProto.DataType.Name(_CODES[self.of(tensor)]).lower()})"
        if isinstance(tensor, Map):
            return f"map(int64,{text})"
        if isinstance(tensor, Absent):
            return f"optional({text})"
        return f"seq({text})" if isinstance(tensor, AnySequence) else text

    def declare(self, tensor: Tensor, kind: ElementType) -> Tensor:
        """For a new tensor that stands for one of that type."""
        if kind is not kind.wide:
            self._narrow[tensor] = kind
        if is_half(kind):
            tensor.precision = kind
        return tensor

    def declare_like(self, tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
        return [
            self.declare(one, self.of(other)) for one, other in zip(tensors, others, strict=True)
        ]

    def sequence(self, items: Sequence[Tensor], kind: ElementType) -> Tensor:
        items = [self.declare(one, kind) for one in items]
        return self.declare(TensorSequence("sequence", kind.wide, (), items=items), kind)

    def ragged(self, items: Ragged, kind: ElementType) -> Tensor:
        return self.declare(RaggedSequence("sequence", kind.wide, (), items=items), kind)

    def absent(self, kind: ElementType) -> Tensor:
        return self.declare(Absent("absent", kind.wide, ()), kind)

    def constant(self, array: Array) -> Tensor:
        kind = element_type(onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
        if isinstance(kind, Narrow):
            require_memory(array.size * kind.wide.size, f"widening a weight of {kind}")
            array = array.astype(kind.wide.numpy)
        return self.declare(self._builder.constant(array), kind)

    def converted(self, x: Tensor, kind: ElementType, saturates: bool = False) -> Tensor:
        if kind is self.of(x):
            return x
        if isinstance(kind, Narrow):
            result = map_elements(self._builder, lambda one: kind.rounded(one, saturates), x)
            return self.declare(result, kind)
        if kind.is_half:
            return self.declare(self._builder.rounded(x, kind), kind)
        if x.data is not None and x.dtype is kind:
            return self._builder.constant(x.data)
        return map_elements(self._builder, lambda one: convert(one, kind), x)

    def rounded(self, x: Tensor) -> Tensor:
        """For what reads the very number that would be stored, such as its range."""
        if not is_half(kind := self.of(x)):
            return x
        return self.declare(self._builder.rounded(x, kind), kind)

    def from_bits(self, stored: Tensor, kind: ElementType) -> Tensor:
        """For a tensor of `held_as(kind)`, or an input of the graph."""
        if isinstance(kind, Narrow):
            stored = map_elements(self._builder, kind.decode, stored)
        elif stored.dtype.is_half:
            stored = map_elements(self._builder, lambda one: cast(one, kind.wide), stored)
        return self.declare(stored, kind)

    def as_bits(self, x: Tensor) -> Tensor:
        if is_half(kind := self.of(x)):
            return map_elements(self._builder, lambda one: cast(one, kind), x)
        return map_elements(self._builder, kind.encode, x) if isinstance(kind, Narrow) else x
