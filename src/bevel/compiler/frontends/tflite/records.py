"""A TFLite model as plain records, which the reader has checked."""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bevel.compiler.ops.quantized import centred_range
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import Array, DataType

CUSTOM = " (custom)"
COMPLEX = {"complex64": "float32", "complex128": "float64"}  # The types of their parts.
_QUANTIZED_TYPES = ("int8", "uint8", "int16")
# The options that name the subgraphs which an operator calls.
_CALLEES = {
    "CALL_ONCE": ("InitSubgraphIndex",),
    "IF": ("ThenSubgraphIndex", "ElseSubgraphIndex"),
    "STABLEHLO_CASE": ("BranchSubgraphIndices",),
    "STABLEHLO_COMPOSITE": ("DecompositionSubgraphIndex",),
    "STABLEHLO_REDUCE_WINDOW": ("BodySubgraphIndex",),
    "STABLEHLO_SCATTER": ("UpdateComputationSubgraphIndex",),
    "WHILE": ("CondSubgraphIndex", "BodySubgraphIndex"),
}


class Blocks(NamedTuple):
    """Blockwise quantization. The arrays have an element for each block along the last axis."""

    size: int
    scales: Array
    zero_points: Array | None


@dataclass(frozen=True, eq=False)
class TensorRecord:
    name: str  # Unique in its subgraph.
    type: str  # As NumPy or the schema names it.
    shape: tuple[int, ...]
    data: Array | None = None
    scales: Array | None = None  # Of float32: one, or one for each channel.
    zero_points: Array | None = None
    axis: int = 0  # Of the channels.
    resizable: tuple[int, ...] = ()  # Axes.
    is_variable: bool = False
    bits: int | None = None  # Of an integer that the file packs, and `type` widens to a byte.
    blocks: Blocks | None = None  # In place of `scales`.
    refusal: str | None = None  # Why it cannot be used, which matters only if it is.

    @property
    def dtype(self) -> DataType:
        """What it is computed in."""
        return self.stored.wide

    @property
    def stored(self) -> DataType:
        try:
            return DataType(COMPLEX.get(self.type, self.type))
        except ValueError:
            raise UnsupportedError(
                f"the type {self.type} of {self.name!r} is not supported"
            ) from None

    @property
    def is_complex(self) -> bool:
        return self.type in COMPLEX

    @property
    def is_quantized(self) -> bool:
        return self.scales is not None and self.type in _QUANTIZED_TYPES

    @property
    def scale(self) -> np.float32:
        if self.scales is None or self.scales.size != 1 or not 0 < self.scales[0] < np.inf:
            raise ModelError(f"the tensor {self.name!r} needs one scale above 0")
        return np.float32(self.scales[0])

    @property
    def zero_point(self) -> int:
        return 0 if self.zero_points is None else int(self.zero_points[0])

    @property
    def limits(self) -> tuple[int, int]:
        """Of its values once they are centred."""
        if self.bits:
            lowest = -(2 ** (self.bits - 1)) if self.type == "int8" else 0
            return lowest - self.zero_point, lowest + 2**self.bits - 1 - self.zero_point
        return centred_range(self.dtype, self.zero_point)

    def scales_for(self, channels: int) -> Array:
        """One, or one for each channel."""
        if self.scales is None or self.scales.size not in (1, channels):
            raise ModelError(f"the weights {self.name!r} need one scale, or {channels}")
        return self.scales


@dataclass(frozen=True)
class OperatorRecord:
    kind: str
    inputs: tuple[str | None, ...]
    outputs: tuple[str, ...]
    options: Mapping[str, Any] = field(default_factory=dict)  # Those that are not the default.
    is_custom: bool = False
    custom_options: bytes = b""
    intermediates: tuple[str, ...] = ()  # Tensors that only carry the scales of inner results.

    @property
    def label(self) -> str:
        """Its kind, which a custom operator may share with a builtin one."""
        return self.kind + CUSTOM * self.is_custom

    @property
    def callees(self) -> list[int]:
        """The numbers of the subgraphs that it runs."""
        values = (self.options.get(name, 0) for name in _CALLEES.get(self.kind, ()))
        return [one for value in values for one in (value if isinstance(value, list) else [value])]

    @property
    def name(self) -> str:
        """Operators have none, so each goes by its first output."""
        return next(iter(self.outputs), self.kind)


@dataclass(frozen=True)
class Subgraph:
    tensors: Mapping[str, TensorRecord]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operators: tuple[OperatorRecord, ...]


@dataclass(frozen=True)
class Signature:
    """A function of the file: a subgraph, with a tensor for the name of each input and output."""

    subgraph: int = 0
    inputs: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)


class Port(NamedTuple):
    """An input or an output of the compiled model."""

    name: str
    tensor: str
    alias: str | None


@dataclass(frozen=True)
class TfliteModel:
    subgraphs: tuple[Subgraph, ...]
    contents: bytes | mmap.mmap  # The file, for the reference runtimes.
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    signature: Signature = Signature()  # The selected one.
    is_calibrated: bool = False  # By Bevel, on its way to the compiler.

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[self.signature.subgraph]

    @property
    def inputs(self) -> list[Port]:
        return _ports(self.main.inputs, self.signature.inputs)

    @property
    def outputs(self) -> list[Port]:
        return _ports(self.main.outputs, self.signature.outputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(port.name for port in self.outputs)

    def called(self) -> set[int]:
        """The numbers of the subgraphs that the main one runs, directly or not."""
        found: set[int] = set()
        pending = [self.main]
        while pending:
            callees = {number for one in pending.pop().operators for number in one.callees}
            new = [one for one in callees - found if 0 <= one < len(self.subgraphs)]
            found.update(new)
            pending += [self.subgraphs[number] for number in new]
        return found

    def reached(self) -> list[Subgraph]:
        return [self.main, *(self.subgraphs[number] for number in sorted(self.called()))]

    def with_main(self, **changes: Any) -> TfliteModel:
        subgraphs = list(self.subgraphs)
        subgraphs[self.signature.subgraph] = replace(self.main, **changes)
        return replace(self, subgraphs=tuple(subgraphs))

    def with_outputs(self, names: Sequence[str]) -> TfliteModel:
        """For a look at inner tensors. All outputs then go by their tensors' names."""
        plain = replace(self, signature=replace(self.signature, outputs={}))
        return plain.with_main(outputs=tuple(dict.fromkeys([*self.main.outputs, *names])))


def _ports(tensors: Sequence[str], renamed: Mapping[str, str]) -> list[Port]:
    """In the subgraph's order. If a tensor has further names, those come last."""
    listed = dict.fromkeys(tensors)
    taken = listed.keys() - renamed.values()
    renamed = {name: one for name, one in renamed.items() if one in listed and name not in taken}
    first = {tensor: name for name, tensor in reversed(renamed.items())}
    return [
        *(
            Port(first.get(one, one), one, one if one in first and one not in renamed else None)
            for one in listed
        ),
        *(Port(name, one, None) for name, one in renamed.items() if first[one] != name),
    ]
