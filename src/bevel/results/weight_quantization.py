"""What `quantize` returns for weights alone."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING

from bevel.errors import InputError
from bevel.report import notebook
from bevel.report.wording import Facts
from bevel.results.quantization import show_share, skipped_files
from bevel.support import onnx_files
from bevel.support.files import as_path, is_same_file
from bevel.support.text import short_name, show_bytes, show_count
from bevel.support.types import Array

if TYPE_CHECKING:
    import onnx

HEADINGS = ("error", "size", "method", "readers", "weight")
KEPT_HEADINGS = ("size", "left as it is, since", "tensors")
_WEIGHTS_SHOWN = 10
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class QuantizedWeight:
    name: str
    operators: tuple[str, ...]  # That read it.
    method: str  # "GPTQ" or "rounding".
    error: float  # As a share: with GPTQ of its layer's result on the samples, or else of itself.
    bytes: int


@dataclass(frozen=True)
class KeptWeight:
    name: str
    bytes: int
    reason: str


@dataclass(frozen=True, eq=False)
class WeightQuantization:
    """An ONNX model with narrow weights. `bevel.compile` takes it as it is."""

    precision: str  # "int4", "int8" or "float16".
    block_size: int | None
    int8_activations: bool
    weights: tuple[QuantizedWeight, ...] = field(repr=False)
    kept: tuple[KeptWeight, ...] = field(repr=False)
    bytes_before: int  # Of all the model's tensors.
    bytes_after: int
    samples: int
    skipped: tuple[str, ...]  # Files that are no samples.
    _graph: onnx.ModelProto = field(repr=False)
    _contents: Mapping[str, Array] = field(repr=False)  # Of its external tensors, by location.
    _sources: tuple[Path, ...] = field(repr=False)  # The float model's files.

    @functools.cached_property
    def model_proto(self) -> onnx.ModelProto:
        return onnx_files.whole(self._graph, self._contents)

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Gives the files written: a large model has a data file beside it."""
        paths = onnx_files.paths_for(as_path(path), self.bytes_after)
        for one in paths:
            if any(is_same_file(one, source) for source in self._sources):
                raise InputError(f"the output would overwrite {str(one)!r}, of the float model.")
        onnx_files.write(paths, self._graph, self._contents)
        return paths

    def _json_fields(self) -> Mapping[str, object]:
        return {one.name: vars(self)[one.name] for one in fields(self) if one.name[0] != "_"}

    def _repr_html_(self) -> str:
        kept = notebook.table(KEPT_HEADINGS, kept_rows(self), 1) if self.kept else ""
        return notebook.table(HEADINGS, rows(self), 2) + kept + notebook.facts(facts(self))


def facts(result: WeightQuantization) -> Facts:
    blocks = f" in blocks of {result.block_size}" if result.block_size else ""
    methods = Counter(one.method for one in result.weights)
    after, before = show_bytes(result.bytes_after), show_bytes(result.bytes_before)
    return {
        "weights": f"{len(result.weights)} as {result.precision}{blocks}",
        "method": ", ".join(f"{method} for {count}" for method, count in methods.items()),
        "calibrated on": show_count(result.samples, "sample") if result.samples else "",
        "activations": "may be rounded to int8" if result.int8_activations else "float",
        "size": f"{after}, from {before}",
        "files": skipped_files(result.skipped),
    }


def rows(result: WeightQuantization) -> list[tuple[str, ...]]:
    """Of the weights that lose most."""
    worst = sorted(result.weights, key=lambda one: -one.error)[:_WEIGHTS_SHOWN]
    return [
        (show_share(one.error), show_bytes(one.bytes), one.method, ", ".join(one.operators), name)
        for one in worst
        for name in [short_name(one.name)]
    ]


def kept_rows(result: WeightQuantization) -> list[tuple[str, ...]]:
    lines: list[tuple[str, ...]] = []
    for reason in dict.fromkeys(one.reason for one in result.kept):
        group = [one for one in result.kept if one.reason == reason]
        names = ", ".join(one.name for one in group[:_NAMES_SHOWN])
        more = f" and {len(group) - _NAMES_SHOWN} more" if group[_NAMES_SHOWN:] else ""
        lines.append((show_bytes(sum(one.bytes for one in group)), reason, names + more))
    return lines
