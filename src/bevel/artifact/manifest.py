"""What an artifact says about itself. It is stored as JSON; fields are added only with defaults."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import xxhash
from pydantic import BaseModel, ConfigDict, NonNegativeInt

from bevel.artifact.forms import Form
from bevel.artifact.shapes import Place, open_axes
from bevel.support.text import show_count
from bevel.support.types import Array
from bevel.targets import Target

TypeName = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
    "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn", "int4", "uint4", "int2", "uint2",
]  # fmt: skip


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


@dataclass(frozen=True)  # Public, so it must not inherit pydantic's interface.
class TensorInfo:
    """An input or an output.

    In a shape, text is a dynamic dimension: its name or, for an output, how it follows from those
    of the inputs. "?" is a size that depends on data.
    """

    name: str
    shape: tuple[int | str, ...]
    type: TypeName
    scale: float | None = None  # Of a quantized tensor.
    zero_point: int | None = None
    alias: str | None = None  # A TFLite tensor's own name, where a signature gives it `name`.

    def __post_init__(self) -> None:
        if self.type not in np.sctypeDict:  # That teaches NumPy the name, but can take a second.
            importlib.import_module("ml_dtypes")


class Dimension(_Record):
    name: str
    typical: NonNegativeInt
    places: tuple[Place, ...] = ()  # The axes that have this size. By default, all of its name.


class SourceNode(_Record):
    name: str
    operator: str


class KernelCall(_Record):
    function: str
    nodes: tuple[NonNegativeInt, ...]  # Positions in the manifest's nodes.
    shape: tuple[int | str, ...]  # Of its result.
    typical_operations: NonNegativeInt
    input_shapes: tuple[tuple[int | str, ...], ...] = ()  # Of what it reads, weights aside.
    sources: tuple[NonNegativeInt, ...] = ()  # The earlier calls that wrote those.


class Failure(_Record):
    node: SourceNode | None
    message: str  # With a {} for each value in the error record.


class TargetInfo(_Record):
    target: str
    operating_system: str
    architecture: str
    features: tuple[str, ...]

    @classmethod
    def of(cls, target: Target) -> TargetInfo:
        return cls(
            target=target.name,
            operating_system=target.system.name,
            architecture=target.architecture,
            features=target.isa.features,
        )


class RecordUse(_Record):
    """What became of the tuning records that the compiler was given."""

    used: NonNegativeInt
    outdated: NonNegativeInt  # For a kernel of this model, with a schedule that there is no more.
    for_other_layers: NonNegativeInt
    for_other_targets: NonNegativeInt
    torn: NonNegativeInt  # Lines.
    too_new: NonNegativeInt

    def describe(self) -> str:
        counts = {
            "whose schedule Bevel no longer has (tune again)": self.outdated,
            "for layers or shapes that this model does not have": self.for_other_layers,
            "for other targets": self.for_other_targets,
            "from a newer Bevel": self.too_new,
            "torn or unreadable": self.torn,
        }
        passed = ", ".join(f"{count} {reason}" for reason, count in counts.items() if count)
        used = f"Used {show_count(self.used, 'tuning record')}"
        if passed:
            return f"{used}; passed over {passed}."
        return (
            f"{used}." if self.used else f"{used}: no finished search has found a faster schedule."
        )


class StaticCall(_Record):
    ram_bytes: NonNegativeInt  # Of the arena, in use while it runs.
    weights_bytes: NonNegativeInt
    traffic_bytes: NonNegativeInt  # Read and written, over all its rounds.


class StaticLayout(_Record):
    """Of a module for a microcontroller: see `bevel_static.h`. Its code is a relocatable object."""

    input_offsets: tuple[NonNegativeInt, ...]  # In the arena.
    output_offsets: tuple[NonNegativeInt, ...]
    stack_bytes: NonNegativeInt
    code_bytes: NonNegativeInt  # Once linked.
    weights_bytes: NonNegativeInt
    calls: tuple[StaticCall, ...]
    is_float: bool  # Whether most of its weights are.

    @property
    def flash_bytes(self) -> int:
        return self.code_bytes + self.weights_bytes


class Manifest(_Record):
    compiler_version: str
    interface_version: int  # Of bevel_module.h.
    system: TargetInfo
    dimensions: tuple[Dimension, ...]  # In the order that the module takes them.
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    index_limits: dict[str, int]  # Inputs that hold indices, each with the size that they index.
    state_bytes: NonNegativeInt
    # The module's plan gives these for other sizes.
    typical_arena_bytes: NonNegativeInt
    typical_boundary_bytes: NonNegativeInt  # Of the inputs and the outputs.
    nodes: tuple[SourceNode, ...]
    kernels: tuple[KernelCall, ...]
    failures: tuple[Failure, ...]
    records: RecordUse | None = None
    static: StaticLayout | None = None  # With it, the arena holds the inputs and outputs too.
    fingerprints: dict[str, str] = {}  # Of the source model's weights, by name.
    input_forms: dict[str, Form] = {}  # By name, where they are not just the tensors above.
    output_forms: dict[str, Form] = {}

    @functools.cached_property
    def open_axes(self) -> dict[Place, int]:
        """Which of the dimensions each dynamic axis of the inputs is."""
        labels = open_axes({info.name: info.shape for info in self.inputs})
        return {
            place: position
            for position, one in enumerate(self.dimensions)
            for place in one.places or [place for place in labels if labels[place] == one.name]
        }

    @property
    def open_dimensions(self) -> dict[str, int]:
        """The typical size for each name."""
        return self.by_name([one.typical for one in self.dimensions])

    def by_name(self, sizes: Sequence[int]) -> dict[str, int]:
        """Of the dimensions' sizes, the first for each name."""
        named: dict[str, int] = {}
        for dimension, size in zip(self.dimensions, sizes, strict=True):
            named.setdefault(dimension.name, size)
        return named


INTERFACE_VERSION = 1


def fingerprint(weight: Array) -> str:
    digest = xxhash.xxh3_64(f"{weight.dtype.name}{weight.shape}".encode())
    digest.update(np.ravel(weight).view(np.uint8).data)
    return digest.hexdigest()
