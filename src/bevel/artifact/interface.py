"""The part of a manifest that a caller's arrays are checked against. It needs only NumPy."""

from __future__ import annotations

import functools
import importlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np

from bevel.artifact.forms import Form
from bevel.artifact.shapes import Labelled, Place, open_axes
from bevel.errors import ArtifactError

TypeName = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
    "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn", "int4", "uint4", "int2", "uint2",
]  # fmt: skip


@dataclass(frozen=True)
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
        if self.type in np.sctypeDict:
            return
        try:  # That teaches NumPy the name, but can take a second.
            importlib.import_module("ml_dtypes")
        except ImportError:
            raise ArtifactError(
                f"{self.name!r} is {self.type}, which NumPy lacks. Run `pip install ml_dtypes`."
            ) from None


@dataclass(frozen=True)
class Dimension:
    name: str
    typical: int
    places: tuple[Place, ...] = ()  # The axes that have this size. By default, all of its name.
    forced_by: str = ""  # The node that takes no other size, if there is one.


@dataclass(frozen=True)
class Cache:
    """An output that begins with an input. Bound to that, it grows in place."""

    input: str
    output: str
    axis: int | None  # That it grows or changes along. None if runs only pass it through.


@dataclass(frozen=True, kw_only=True)
class Interface:
    dimensions: tuple[Dimension, ...]  # In the order that the module takes them.
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    # Dynamic in the source, which can take only their `typical` size. The inputs' shapes have that.
    forced_dimensions: tuple[Dimension, ...] = ()
    takes_typical_sizes: bool = True  # Unless one of its checks of sizes fails at them.
    state_bytes: int = 0
    # Inputs that hold indices, each with the size that they index.
    index_limits: dict[str, int] = field(default_factory=dict)
    caches: tuple[Cache, ...] = ()
    context_limit: int | None = None  # The most tokens that the model has positions for.
    fingerprints: dict[str, str] = field(default_factory=dict)  # Of the source's weights, by name.
    # By name, where they are not just the tensors above.
    input_forms: dict[str, Form] = field(default_factory=dict)
    output_forms: dict[str, Form] = field(default_factory=dict)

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
    def typical_sizes(self) -> dict[Place, int]:
        return {place: self.dimensions[at].typical for place, at in self.open_axes.items()}

    @property
    def open_dimensions(self) -> dict[str, int]:
        """The typical size for each name."""
        return self.by_name([one.typical for one in self.dimensions])

    @property
    def declared_shapes(self) -> Labelled:
        """The inputs' shapes with names for forced dimensions too, which callers may still give."""
        shapes = {info.name: list(info.shape) for info in self.inputs}
        for one in self.forced_dimensions:
            for name, axis in one.places:
                shapes[name][axis] = one.name
        return shapes

    def by_name(self, sizes: Sequence[int]) -> dict[str, int]:
        """Of the dimensions' sizes, the first for each name. Forced ones keep their places."""
        named = {one.name: one.typical for one in self.forced_dimensions}
        for dimension, size in zip(self.dimensions[::-1], sizes[::-1], strict=True):
            named[dimension.name] = size
        return {name: named[name] for name in open_axes(self.declared_shapes).values()} | named


def interface_in(manifest: bytes) -> Interface:
    """For the small wheel, which has no pydantic. The file's checksum has already held."""
    fields = json.loads(manifest)
    lists = {"dimensions": Dimension, "inputs": TensorInfo, "outputs": TensorInfo, "caches": Cache}
    for name, kind in (lists | {"forced_dimensions": Dimension}).items():
        fields[name] = [_record(kind, one) for one in fields.get(name, ())]
    for name in "input_forms", "output_forms":
        fields[name] = {key: _record(Form, one) for key, one in fields[name].items()}
    return cast(Interface, _record(Interface, fields))


def _record(kind: Any, fields: dict[str, Any]) -> Any:
    """Fields that a later Bevel has added are passed over."""
    known = fields.keys() & kind.__dataclass_fields__.keys()
    return kind(**{name: _with_tuples(fields[name]) for name in known})


def _with_tuples(value: object) -> object:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
