"""The commands. Each does its work inside `working`, and then shows one record."""

from __future__ import annotations

import functools
import gc
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from bevel.artifact import Artifact, Manifest, is_artifact, read_artifact
from bevel.cli import options
from bevel.cli.console import show, working
from bevel.cli.pictures import Normalisation
from bevel.cli.tensor_files import read_inputs, split_argument, write_outputs
from bevel.comparison import DEFAULT_TOLERANCE
from bevel.errors import InputError
from bevel.ir.types import Array
from bevel.progress import Progress
from bevel.report import records, tables
from bevel.runtime import Model, load
from bevel.runtime.arrays import made_up_inputs
from bevel.targets import host
from bevel.version import VERSION

app = typer.Typer(
    help="Compile a neural network to native code, and run, time and profile it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"bevel {VERSION}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    pass


@dataclass
class _Build:
    """The flags that say how to compile."""

    source: str
    target: str | None
    shape: Sequence[str] | None
    typical_shape: Sequence[str] | None
    dump: Path | None = None

    def __post_init__(self) -> None:
        self.fixed, self.typical = map(options.parse_shapes, (self.shape, self.typical_shape))

    def keywords(self, progress: Progress) -> dict[str, Any]:
        """For the compiler."""
        shapes = {"shapes": self.fixed, "typical_shapes": self.typical}
        return {"target": self.target or "host", "dump": self.dump, "progress": progress, **shapes}

    def compile(self, threads: int | None, progress: Progress) -> Artifact:
        from bevel.reuse import compile_or_reuse  # An artifact needs none of it.

        return compile_or_reuse(self.source, threads=threads, **self.keywords(progress))

    def open_or_compile(self, threads: int | None, progress: Progress) -> Artifact:
        if not is_artifact(Path(self.source)):
            return self.compile(threads, progress)
        if self.target or self.dump:
            raise typer.BadParameter("--target and --dump are for a model, not for an artifact.")
        return read_artifact(self.source)

    def load(self, threads: int | None, progress: Progress) -> Model:
        return load(self.open_or_compile(threads, progress), threads=threads)

    def refuse_shapes_for_artifact(self) -> None:
        if (self.fixed or self.typical) and is_artifact(Path(self.source)):
            raise typer.BadParameter("here, shapes are for a model, and not for an artifact.")

    def feed(
        self, manifest: Manifest, files: Sequence[str] | None, mean: str | None, std: str | None
    ) -> dict[str, Array]:
        """The files' inputs, and the others made up: for an artifact, at the shape flags' sizes."""
        given = _read(manifest, files, mean, std)
        shapes = {**self.typical, **self.fixed} if is_artifact(Path(self.source)) else {}
        return made_up_inputs(manifest, given, shapes)


def _read(
    manifest: Manifest, files: Sequence[str] | None, mean: str | None, std: str | None
) -> dict[str, Array]:
    numbers = options.parse_numbers(mean, "--mean"), options.parse_numbers(std, "--std")
    return read_inputs(files or (), manifest, Normalisation(*numbers))


def _destination(text: str) -> Path:
    """Checked before the work, and not after it."""
    path = Path(text)
    if text.endswith(os.sep) or path.is_dir():
        raise InputError(f"{text!r} is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {text!r}: there is no folder {str(path.parent)!r}.")
    return path


def _artifact_destination(text: str) -> Path:
    """A slip of the hand must not cost the model, or the weights beside it."""
    path = _destination(text)
    if path.is_file() and path.stat().st_size and not is_artifact(path):
        raise InputError(f"the output would overwrite {text!r}, which is not an artifact.")
    return path


def _outputs_destination(text: str, inputs: Sequence[str], manifest: Manifest) -> Path:
    path = _destination(text)
    if path.suffix.lower() != ".npz" and (path.is_file() or not path.exists()):
        raise typer.BadParameter(f"outputs go in a .npz file, and {text!r} is not named as one.")
    sources = [split_argument(argument, manifest.inputs)[1] for argument in inputs]
    if os.path.realpath(path) in map(os.path.realpath, sources):
        raise InputError(f"the output would overwrite the input {text!r}.")
    return path


@app.command("compile")
def _compile(
    model: options.ModelSource,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The artifact.")],
    target: options.Target = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    threads: options.Threads = None,
    dump: options.DumpFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Build an artifact."""
    start = time.perf_counter()
    with working(as_json) as progress:
        path = _artifact_destination(output)
        artifact = _Build(model, target, shape, typical_shape, dump).compile(threads, progress)
        artifact.save(path)
    done = {"path": output, "seconds": time.perf_counter() - start}
    show(done | records.of_artifact(artifact), tables.compiled, as_json)


@app.command("run")
def _run(
    model: options.ModelOrArtifact,
    inputs: options.Inputs = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE.npz", help="For all outputs.")
    ] = None,
    mean: options.Mean = None,
    std: options.Deviation = None,
    target: options.Target = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    threads: options.Threads = None,
    dump: options.DumpFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model on your data."""
    with working(as_json) as progress:
        build = _Build(model, target, shape, typical_shape, dump)
        build.refuse_shapes_for_artifact()
        loaded = build.load(threads, progress)
        path = _outputs_destination(output, inputs or (), loaded._manifest) if output else None
        progress("running", 0, 1)
        results = loaded.run(_read(loaded._manifest, inputs, mean, std))
        if path:
            write_outputs(path, results)
    show({"path": output} | records.of_outputs(results), tables.outputs, as_json)


@app.command("bench")
def _bench(
    model: options.ModelOrArtifact,
    inputs: options.Inputs = None,
    repeat: options.Repeat = 20,
    mean: options.Mean = None,
    std: options.Deviation = None,
    target: options.Target = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    threads: options.Threads = None,
    dump: options.DumpFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure latency, spread and peak memory. Inputs that are not given are made up."""
    with working(as_json) as progress:
        build = _Build(model, target, shape, typical_shape, dump)
        loaded = build.load(threads, progress)
        feed = build.feed(loaded._manifest, inputs, mean, std)
        gc.collect()  # What the compiler held is no part of running.
        host.forget_peak_memory()
        record = records.of_timing(loaded._benchmark(feed, repeat, progress), loaded)
    show(record | {"peak_memory_bytes": host.peak_memory()}, tables.timing, as_json)


@app.command("profile")
def _profile(
    model: options.ModelOrArtifact,
    inputs: options.Inputs = None,
    repeat: options.Repeat = 10,
    top: Annotated[int, typer.Option(min=0, help="How many kernels to list; 0 is all.")] = 15,
    mean: options.Mean = None,
    std: options.Deviation = None,
    target: options.Target = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    threads: options.Threads = None,
    dump: options.DumpFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Time each kernel, with its source nodes and its share of the hardware's peak."""
    with working(as_json) as progress:
        build = _Build(model, target, shape, typical_shape, dump)
        loaded = build.load(threads, progress)
        feed = build.feed(loaded._manifest, inputs, mean, std)
        record = records.of_profile(loaded._profile(feed, repeat, progress), loaded)
    show(record, functools.partial(tables.profile, top=top), as_json)


@app.command("check")
def _check(
    model: options.ModelSource,
    inputs: options.Inputs = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="As a share of each output's largest value.")
    ] = DEFAULT_TOLERANCE,
    mean: options.Mean = None,
    std: options.Deviation = None,
    target: options.Target = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare with ONNX Runtime, and name the first layer that differs."""
    from bevel.checking import check_model

    with working(as_json) as progress:
        build = _Build(model, target, shape, typical_shape)
        comparison = check_model(
            model,
            lambda manifest: build.feed(manifest, inputs, mean, std),
            build.keywords(progress),
            threads,
            tolerance,
        )
    show(records.of_comparison(comparison), tables.comparison, as_json)
    raise typer.Exit(0 if comparison.passed else 1)


@app.command("inspect")
def _inspect(
    model: options.ModelOrArtifact,
    target: options.Target = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    dump: options.DumpFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Show inputs, outputs, operations, memory, target and versions."""
    with working(as_json) as progress:
        build = _Build(model, target, shape, typical_shape, dump)
        build.refuse_shapes_for_artifact()
        artifact = build.open_or_compile(None, progress)
    show(records.of_artifact(artifact), tables.artifact, as_json)
