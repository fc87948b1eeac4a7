"""What `check`, `quantize` and `tune` return."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from bevel.errors import InputError
from bevel.report import Record, notebook
from bevel.support.files import as_path, replacing

if TYPE_CHECKING:
    import onnx

DEFAULT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Difference:
    """How one tensor compares with the reference."""

    tensor: str
    node: str  # The node that gives it.
    operator: str
    # The largest difference, as a share of the reference's largest finite value. It is infinite
    # where shapes, integers, infinities or NaN do not match.
    error: float
    passed: bool


@dataclass(frozen=True)
class Comparison:
    reference: str  # Its name and version.
    tolerance: float
    shapes: dict[str, tuple[int, ...]]  # Of the inputs that were used.
    outputs: tuple[Difference, ...]
    # If an output differs, the first layer that does. None if it goes once layers are kept apart.
    first_difference: Difference | None

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)

    def __bool__(self) -> bool:
        return self.passed

    def _repr_html_(self) -> str:
        return notebook.comparison(asdict(self))


@dataclass(frozen=True)
class LayerError:
    node: str
    operator: str
    precision: str  # "int8", "int16" or "float32".
    error: float  # Of its result, with all that came before; see `Quantization.error`.


@dataclass(frozen=True)
class Quantization:
    """A quantized ONNX model, with what it lost. `bevel.compile` takes it as it is."""

    model_proto: onnx.ModelProto = field(repr=False)
    # The root mean square of the difference from the float model's output, over that of the
    # output. Of several outputs, it is the worst.
    error: float
    layers: tuple[LayerError, ...] = field(repr=False)
    samples: int  # That the ranges come from.
    samples_set_aside: int  # That the errors are measured on. With none, the others serve.
    skipped: tuple[str, ...]  # Files that are no samples.

    def save(self, path: str | os.PathLike[str]) -> None:
        _write(path, self.model_proto.SerializeToString())

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """As one HTML page."""
        save_report(self._record(), path)

    def _record(self) -> Record:
        figures = ("error", "samples", "samples_set_aside", "skipped")
        layers = [asdict(layer) for layer in self.layers]
        return {name: getattr(self, name) for name in figures} | {"layers": layers}

    def _repr_html_(self) -> str:
        return notebook.quantization(self._record())


def save_report(record: Record, path: str | os.PathLike[str]) -> None:
    from bevel.report import page  # Slow to import.

    _write(path, page.of_quantization(record).encode())


def _write(path: str | os.PathLike[str], contents: bytes) -> None:
    try:
        with replacing(as_path(path)) as stream:
            stream.write(contents)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {error.strerror}.") from error


@dataclass(frozen=True)
class Tuning:
    default_seconds: float  # For one run of the whole model.
    tuned_seconds: float  # The same, unless the search found schedules that were confirmed.
    workloads: int  # Distinct kernels that were worth tuning.
    improved: int  # Those of them that got a record.
    # Candidates in this search, by outcome.
    measured: int
    wrong: int
    crashed: int
    hung: int
    # On a microcontroller, seconds are cycles at this rate or, under an emulator, instructions.
    clock_hz: int | None = None
    is_emulated: bool = False
    devices: int = 1  # The most that worked at one time.
    notes: tuple[str, ...] = ()  # Why devices dropped out.

    def _repr_html_(self) -> str:
        return notebook.tuning(asdict(self))
