"""What `quantize` returns."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bevel.report import notebook
from bevel.report.wording import Facts, pairs
from bevel.support.files import write_file
from bevel.support.text import (
    show_count,
)

if TYPE_CHECKING:
    import onnx


HEADINGS = ("error", "precision", "operator", "node")
_FILES_SHOWN = 20


@dataclass(frozen=True)
class LayerError:
    node: str
    operator: str
    precision: str  # "int8", "int16" or "float32".
    error: float  # Of its result, with all that came before; see `QuantizationErrors.error`.


@dataclass(frozen=True)
class QuantizationErrors:
    """What quantizing lost, in a model of any format."""

    # The root mean square of the difference from the float model's output, over that of the
    # output. Of several outputs, it is the worst.
    error: float
    layers: tuple[LayerError, ...] = field(repr=False)
    samples: int  # That the ranges come from.
    samples_set_aside: int  # That the errors are measured on. With none, the others serve.
    skipped: tuple[str, ...]  # Files that are no samples.

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """As one HTML page."""
        from bevel.report import page  # Slow to import.

        largest = max(layer.error for layer in self.layers) or 1
        text = page.render(
            "quantization.html",
            facts=facts(self),
            layers=self.layers,
            share=show_share,
            largest=largest,
        )
        write_file(path, text.encode())

    def _repr_html_(self) -> str:
        return notebook.table(HEADINGS, rows(self), 1) + notebook.facts(facts(self))


@dataclass(frozen=True)
class Quantization(QuantizationErrors):
    """A quantized ONNX model, with what it lost. `bevel.compile` takes it as it is."""

    model_proto: onnx.ModelProto = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_file(path, self.model_proto.SerializeToString())

    def _json_fields(self) -> Mapping[str, object]:
        names = ("error", "samples", "samples_set_aside", "skipped", "layers")
        return {name: vars(self)[name] for name in names}


def facts(errors: QuantizationErrors) -> Facts:
    aside = errors.samples_set_aside
    judged = f"{show_count(aside, 'sample')} set aside" if aside else "the same samples"
    return {
        "calibrated on": show_count(errors.samples, "sample"),
        "layers": pairs(Counter(one.precision for one in errors.layers), " "),
        "output error": f"{show_share(errors.error)} (root mean square), on {judged}",
        "files": skipped_files(errors.skipped),
    }


def rows(errors: QuantizationErrors) -> list[tuple[str, ...]]:
    return [(show_share(one.error), one.precision, one.operator, one.node) for one in errors.layers]


def skipped_files(files: Sequence[str]) -> str:
    shown, rest = files[:_FILES_SHOWN], files[_FILES_SHOWN:]
    more = f" and {len(rest)} more" if rest else ""
    return f"These are no samples, and were skipped: {', '.join(shown)}{more}." if shown else ""


def show_share(error: float) -> str:
    return f"{100 * error:.3g}%"
