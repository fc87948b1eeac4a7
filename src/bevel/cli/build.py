"""What the commands share on the way from their flags to a loaded model and its inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from bevel.artifact import Artifact, Manifest, is_artifact, read_artifact
from bevel.artifact.budgets import require_fit
from bevel.cli import options
from bevel.cli.console import notice
from bevel.datafiles.pictures import Normalisation
from bevel.datafiles.tensors import read_inputs
from bevel.devices import Device, connect
from bevel.ir.types import Array
from bevel.options import Selection
from bevel.progress import Progress
from bevel.report import Record, wording
from bevel.runtime import Model
from bevel.runtime.arrays import made_up_inputs
from bevel.runtime.model import load_model
from bevel.targets import TargetName, resolve, with_budgets, with_precision

if TYPE_CHECKING:
    from bevel.quantization.session import Request


@dataclass
class Build:
    """The flags that say how to compile, and for which device."""

    source: str
    target: str | None
    shape: Sequence[str] | None
    typical_shape: Sequence[str] | None
    dump: Path | None
    url: str | None
    progress: Progress
    records: Path | None = None
    precision: str | None = None
    ram: str | None = None
    flash: str | None = None
    signature: str | None = None
    cut: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self.fixed, self.typical = map(options.parse_shapes, (self.shape, self.typical_shape))
        self.is_artifact = is_artifact(Path(self.source))
        self.device: Device | None = None
        self.model = Selection.of(self.signature, self.cut or None).within(self.source)

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Before any progress is drawn, which would cover a question from ssh."""
        with nullcontext() if self.url is None else connect(self.url) as self.device:
            yield

    def keywords(self) -> dict[str, Any]:
        """For the compiler."""
        target = self.target or (self.device.target if self.device else "host")
        target = TargetName.of(with_budgets(resolve(target), self.ram, self.flash))
        chosen = {"target": target, "precision": self.precision or "fp32"}
        return {"dump": self.dump, "progress": self.progress, **chosen, **self.shapes()}

    def shapes(self) -> dict[str, Any]:
        return {"shapes": self.fixed, "typical_shapes": self.typical}

    def calibrate(self, request: Request, threads: int | None) -> Record:
        """What is compiled from now on is the quantised model."""
        from bevel.quantization.session import quantize_model

        chosen = self.keywords()
        target = with_precision(resolve(chosen["target"]), chosen["precision"])
        self.model, errors = quantize_model(
            self.model, request, self.shapes(), threads, self.progress, target
        )
        return errors

    def compile(self, threads: int | None) -> Artifact:
        from bevel.reuse import compile_or_reuse  # An artifact needs none of it.

        return compile_or_reuse(
            self.model, threads=threads, records=self.records, **self.keywords()
        )

    def open_or_compile(self, threads: int | None) -> Artifact:
        if not self.is_artifact:
            return self.compile(threads)
        if self.target or self.dump or self.records or self.precision or self.signature or self.cut:
            raise typer.BadParameter(
                "--target, --precision, --dump, --records, --signature and --cut are for a model, "
                "not an artifact."
            )
        artifact = read_artifact(self.source)
        limited = with_budgets(resolve(artifact.target), self.ram, self.flash)
        if artifact._manifest.static:
            advice = "Compile the model again with that --ram, which can take less."
            require_fit(artifact._manifest, limited.ram, limited.flash, "for it", advice)
        return artifact

    @contextmanager
    def loaded(self, threads: int | None) -> Iterator[Model]:
        with self.connected():
            artifact = self.open_or_compile(threads)
            if self.records and (use := artifact._manifest.records):
                notice(wording.record_use(use.model_dump()))
            yield load_model(artifact, threads, self.device, self.progress)

    def refuse_shapes_for_artifact(self) -> None:
        if (self.fixed or self.typical) and self.is_artifact:
            raise typer.BadParameter("here, shapes are for a model, and not for an artifact.")

    def feed(
        self, manifest: Manifest, files: Sequence[str] | None, mean: str | None, std: str | None
    ) -> dict[str, Array]:
        """The files' inputs, and the others made up: for an artifact, at the shape flags' sizes."""
        shapes = {**self.typical, **self.fixed} if self.is_artifact else {}
        return made_up_inputs(manifest, read_given(manifest, files, mean, std), shapes)


def read_given(
    manifest: Manifest, files: Sequence[str] | None, mean: str | None, std: str | None
) -> dict[str, Array]:
    numbers = options.parse_numbers(mean, "--mean"), options.parse_numbers(std, "--std")
    return read_inputs(files or (), manifest, Normalisation(*numbers))
