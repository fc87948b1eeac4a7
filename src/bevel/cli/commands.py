"""The commands. Each does its work inside `working`, and then shows one record."""

from __future__ import annotations

import functools
import gc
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
from bevel.cli.tensor_files import read_inputs, write_outputs
from bevel.comparison import DEFAULT_TOLERANCE
from bevel.errors import InputError, ModelError
from bevel.ir.types import Array
from bevel.progress import Progress
from bevel.report import records, tables
from bevel.runtime import load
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
        if is_artifact(Path(self.source)):
            raise ModelError(
                f"{self.source!r} is an artifact. This needs the model that it is from."
            )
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

    def completed(self, manifest: Manifest, given: dict[str, Array]) -> dict[str, Array]:
        """With the other inputs made up. For an artifact, the shape flags give their sizes."""
        shapes = {**self.typical, **self.fixed} if is_artifact(Path(self.source)) else {}
        return made_up_inputs(manifest, given, shapes)


def _read(
    manifest: Manifest, files: Sequence[str] | None, mean: str | None, std: str | None
) -> dict[str, Array]:
    numbers = options.parse_numbers(mean, "--mean"), options.parse_numbers(std, "--std")
    return read_inputs(files or (), manifest.inputs, Normalisation(*numbers))


def _refuse_to_overwrite(output: Path | None, source: str) -> None:
    if output and output.resolve() == Path(source).resolve():
        raise InputError(f"the output would overwrite {source!r}. Choose another name for it.")


@app.command("compile")
def _compile(
    model: options.ModelSource,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The artifact.")],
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
        _refuse_to_overwrite(output, model)
        artifact = _Build(model, target, shape, typical_shape, dump).compile(threads, progress)
        artifact.save(output)
    done = {"path": str(output), "seconds": time.perf_counter() - start}
    show(done | records.of_artifact(artifact), tables.compiled, as_json)


@app.command("run")
def _run(
    model: options.ModelOrArtifact,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="For all outputs.")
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
        _refuse_to_overwrite(output, model)
        build = _Build(model, target, shape, typical_shape, dump)
        loaded = load(build.open_or_compile(threads, progress), threads=threads)
        progress("running", 0, 1)
        results = loaded.run(_read(loaded._manifest, inputs, mean, std))
        if output:
            write_outputs(output, results)
    show({"path": output and str(output)} | records.of_outputs(results), tables.outputs, as_json)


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
        loaded = load(build.open_or_compile(threads, progress), threads=threads)
        feed = build.completed(loaded._manifest, _read(loaded._manifest, inputs, mean, std))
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
        loaded = load(build.open_or_compile(threads, progress), threads=threads)
        feed = build.completed(loaded._manifest, _read(loaded._manifest, inputs, mean, std))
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
            lambda manifest: build.completed(manifest, _read(manifest, inputs, mean, std)),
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
        if (shape or typical_shape) and is_artifact(Path(model)):
            raise typer.BadParameter(
                "an artifact's figures are for the sizes it was compiled with."
            )
        artifact = _Build(model, target, shape, typical_shape, dump).open_or_compile(None, progress)
    show(records.of_artifact(artifact), tables.artifact, as_json)
