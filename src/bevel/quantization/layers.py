"""A model as the quantizer sees it: layers, the tensors between them, and a precision for each."""

from __future__ import annotations

import difflib
import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Protocol

import numpy as np

from bevel.compiler.frontends.onnx import OnnxModel
from bevel.compiler.frontends.tflite.records import TfliteModel
from bevel.errors import InputError
from bevel.quantization.ranges import Grid, Statistics
from bevel.support.types import Array

FLOAT = 32  # As a number of bits.
_LEAST_MASK = 1000

Model = OnnxModel | TfliteModel


@dataclass(frozen=True, eq=False)
class LayerWeights:
    name: str
    values: Array
    axis: int  # Of the output's channels.
    depth_axis: int | None  # Of the input's channels, where each output reads one group of them.
    input_axis: int  # Where the input has those.
    bias: Array | None
    has_small_pairs: bool = False  # Along the depth, so that x86 can multiply them as bytes.


@dataclass(frozen=True, eq=False)
class FloatLayer:
    name: str
    operator: str
    inputs: tuple[str, ...]  # Not its constants.
    output: str  # After its activation, if it has one.
    weights: LayerWeights | None = None
    keeps_scale: bool = False  # It only moves or picks elements.
    followers: tuple[str, ...] = ()  # The names and operators of its other nodes.
    # The inputs that it only moves and that nothing else reads. They can share its output's grid.
    moved: tuple[str, ...] = ()

    @property
    def tensors(self) -> tuple[str, ...]:
        return *self.inputs, self.output


def is_moderate(constant: Array) -> bool:
    """Unlike a mask, whose vast values would leave no steps for all that matters."""
    return bool(np.all(np.abs(constant) < _LEAST_MASK))


def matching(patterns: str | Iterable[str], known: set[str]) -> set[str]:
    """The names that the user keeps in float."""
    kept: set[str] = set()
    for pattern in map(str, [patterns] if isinstance(patterns, str) else patterns):
        names = {pattern} & known or {one for one in known if fnmatch.fnmatchcase(one, pattern)}
        if not names:
            close = difflib.get_close_matches(pattern, sorted(known), 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(
                f"the model has no node or operator {pattern!r} to keep in float.{hint}"
            )
        kept |= names
    return kept


def refuse_integer(name: str) -> NoReturn:
    raise InputError(
        f"{name!r} cannot be an integer, since an operator next to it stays in float. "
        "Leave out --integer-io."
    )


class SchemeSettings(NamedTuple):
    method: str
    percentile: float
    corrects_bias: bool
    has_integer_ends: bool


class Scheme:
    """One precision for each layer, and what follows from that for the tensors."""

    def __init__(
        self,
        bits: Mapping[FloatLayer, int],
        statistics: Mapping[str, Statistics],
        settings: SchemeSettings,
    ) -> None:
        self.bits, self.statistics, self.settings = dict(bits), statistics, settings
        around: dict[str, list[int]] = defaultdict(list)
        for layer, count in bits.items():
            for name in layer.tensors:
                around[name].append(count)
        # A float layer gets, and gives, the tensor as it is. The others share the finest grid.
        self.exact = {name for name, counts in around.items() if FLOAT in counts}
        widths = {
            name: max(set(counts) - {FLOAT})
            for name, counts in around.items()
            if min(counts) < FLOAT
        }
        self.grids: dict[str, Grid] = {
            name: statistics[name].grid(count, settings.method, settings.percentile)
            for name, count in widths.items()
        }
        self._share_grids([layer for layer, count in bits.items() if count < FLOAT])

    def _share_grids(self, layers: Sequence[FloatLayer]) -> None:
        """So that what only moves is rounded once: back from each Concat, and then forwards."""

        def share(source: str, name: str) -> None:
            if self.grids[source].bits == self.grids[name].bits:
                self.grids[name] = self.grids[source]

        joined: set[str] = set()
        for layer in reversed(layers):
            for name in layer.moved if not layer.keeps_scale or layer.output in joined else ():
                share(layer.output, name)
                joined.add(name)
        for layer in layers:
            if layer.keeps_scale:
                share(layer.inputs[0], layer.output)

    def precision_of(self, layer: FloatLayer) -> str:
        if self.bits[layer] == FLOAT:
            return "float32"
        return f"int{max(self.grids[name].bits for name in layer.inputs)}"


class Rewriter(Protocol):
    model: Model  # In float, with the names that the layers have.
    layers: list[FloatLayer]
    names: set[str]  # Of all nodes and operators.

    def write(self, scheme: Scheme, *, for_report: bool = False) -> Model:
        """For a report, inputs and outputs stay float, and each layer's result is an output."""
