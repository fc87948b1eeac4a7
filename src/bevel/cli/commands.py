"""The commands. Each does its work inside `working`, and then shows one record."""

from __future__ import annotations

import functools
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bevel.cli import destinations, farm, options
from bevel.cli.build import Build, read_given
from bevel.cli.calibration import Calibration
from bevel.cli.console import show, working
from bevel.cli.exporting import export
from bevel.cli.offload import offload
from bevel.cli.records import of_artifact, of_comparison, of_outputs
from bevel.comparison import DEFAULT_TOLERANCE
from bevel.datafiles.tensors import write_outputs
from bevel.devices.counters import EVENTS, chosen
from bevel.devices.transports.local import WITHOUT_STORE
from bevel.quantised import save_report
from bevel.records import read_records
from bevel.report import tables
from bevel.runtime.measuring import schedule_of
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


@app.command("compile")
def _compile(
    model: options.ModelSource,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The artifact.")],
    device: options.Device = None,
    target: options.Target = None,
    records: options.Records = None,
    precision: options.Precision = None,
    ram: options.Ram = None,
    flash: options.Flash = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    signature: options.Signature = None,
    cut: options.Cuts = None,
    threads: options.Threads = None,
    dump: options.DumpFolder = None,
    calibrate: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Quantise first, on these samples.")
    ] = None,
    mean: options.Mean = None,
    std: options.Deviation = None,
    bits: options.Bits = None,
    method: options.Method = None,
    percentile: options.Percentile = None,
    bias_correction: options.BiasCorrection = None,
    keep_float: options.KeepFloat = None,
    max_error: options.MaxError = None,
    integer_io: options.IntegerEnds = None,
    report: options.ErrorReport = None,
    as_json: options.AsJson = False,
) -> None:
    """Build an artifact."""
    start, errors = time.perf_counter(), None
    flags = Calibration(
        mean, std, bits, method, percentile, bias_correction, keep_float, max_error, integer_io
    )
    with working(as_json) as progress:
        path, page = (
            destinations.artifact_destination(output),
            destinations.page_destination(report),
        )
        build = Build(
            model,
            target,
            shape,
            typical_shape,
            dump,
            device,
            progress,
            records,
            precision,
            ram,
            flash,
            signature,
            cut,
        )
        with build.connected():
            if calibrate is None:
                flags.refuse_without_data(report)
            else:
                errors = build.calibrate(flags.request(calibrate), threads)
            artifact = build.compile(threads)
        artifact.save(path)
        if page and errors:
            save_report(errors, page)
    done = {"path": output, "seconds": time.perf_counter() - start, "quantization": errors}
    show(done | of_artifact(artifact), tables.compiled, as_json)


@app.command("quantize")
def _quantize(
    model: options.OnnxSource,
    data: Annotated[
        Path, typer.Option(metavar="PATH", help="Pictures or arrays: a folder or a file.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE.onnx", help="The QDQ model.")
    ],
    mean: options.Mean = None,
    std: options.Deviation = None,
    bits: options.Bits = None,
    method: options.Method = None,
    percentile: options.Percentile = None,
    bias_correction: options.BiasCorrection = None,
    keep_float: options.KeepFloat = None,
    max_error: options.MaxError = None,
    integer_io: options.IntegerEnds = None,
    report: options.ErrorReport = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    cut: options.Cuts = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Calibrate a float ONNX model to int8 or int16. Report each layer's error."""
    from bevel.quantization.session import quantize_onnx

    flags = Calibration(
        mean, std, bits, method, percentile, bias_correction, keep_float, max_error, integer_io
    )
    with working(as_json) as progress:
        path, page = (
            destinations.model_destination(output, model),
            destinations.page_destination(report),
        )
        build = Build(model, None, shape, typical_shape, None, None, progress, cut=cut)
        result = quantize_onnx(build.model, flags.request(data), build.shapes(), threads, progress)
        result.save(path)
        if page:
            result.save_report(page)
    show(
        result._record() | {"paths": [output, *filter(None, [report])]},
        tables.quantization,
        as_json,
    )


@app.command("run", context_settings={"allow_extra_args": True})
def _run(
    context: typer.Context,
    model: options.ModelOrArtifact,
    inputs: options.Inputs = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE.npz", help="For all outputs.")
    ] = None,
    mean: options.Mean = None,
    std: options.Deviation = None,
    device: options.Device = None,
    target: options.Target = None,
    records: options.Records = None,
    precision: options.Precision = None,
    ram: options.Ram = None,
    flash: options.Flash = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    signature: options.Signature = None,
    cut: options.Cuts = None,
    threads: options.Threads = None,
    dump: options.DumpFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model on your data."""
    if context.args:
        context.fail(f"If {context.args[0]!r} is an input, write --input before it.")
    with working(as_json) as progress:
        build = Build(
            model,
            target,
            shape,
            typical_shape,
            dump,
            device,
            progress,
            records,
            precision,
            ram,
            flash,
            signature,
            cut,
        )
        build.refuse_shapes_for_artifact()
        with build.loaded(threads) as loaded:
            manifest = loaded._manifest
            path = output and destinations.outputs_destination(output, inputs or (), manifest)
            progress("running", 0, 1)
            results = loaded._run_tensors(read_given(manifest, inputs, mean, std))
        if path:
            write_outputs(path, results, manifest.outputs)
    show({"path": output} | of_outputs(results, manifest), tables.outputs, as_json)


@app.command("bench")
def _bench(
    model: options.ModelOrArtifact,
    inputs: options.Inputs = None,
    repeat: options.Repeat = 20,
    number: options.Number = 1,
    min_repeat_ms: options.LeastTime = 0,
    cooldown_ms: options.Cooldown = 0,
    timeout: options.Timeout = None,
    mean: options.Mean = None,
    std: options.Deviation = None,
    device: options.Device = None,
    target: options.Target = None,
    records: options.Records = None,
    precision: options.Precision = None,
    ram: options.Ram = None,
    flash: options.Flash = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    signature: options.Signature = None,
    cut: options.Cuts = None,
    threads: options.Threads = None,
    dump: options.DumpFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure latency, spread and peak memory. Inputs that are not given are made up."""
    with working(as_json) as progress:
        schedule = schedule_of(number, repeat, min_repeat_ms, cooldown_ms, timeout)
        build = Build(
            model,
            target,
            shape,
            typical_shape,
            dump,
            _agent_at(device),
            progress,
            records,
            precision,
            ram,
            flash,
            signature,
            cut,
        )
        with build.loaded(threads) as loaded:
            feed = build.feed(loaded._manifest, inputs, mean, std)
            with loaded._measuring(feed, schedule, progress) as measurement:
                timing = measurement.benchmark()
    show(timing._record(), tables.timing, as_json)


@app.command("profile")
def _profile(
    model: options.ModelOrArtifact,
    inputs: options.Inputs = None,
    repeat: options.Repeat = 10,
    number: options.Number = 1,
    min_repeat_ms: options.LeastTime = 0,
    cooldown_ms: options.Cooldown = 0,
    timeout: options.Timeout = None,
    top: Annotated[int, typer.Option(min=0, help="How many kernels to list; 0 is all.")] = 15,
    output: Annotated[
        list[str] | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help=".html, .csv, .json, .txt or .trace.json."
        ),
    ] = None,
    counters: Annotated[
        bool, typer.Option("--counters", help="Count cycles, instructions and cache misses.")
    ] = False,
    counter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Count just these: {', '.join(EVENTS)}."),
    ] = None,
    mean: options.Mean = None,
    std: options.Deviation = None,
    device: options.Device = None,
    target: options.Target = None,
    records: options.Records = None,
    precision: options.Precision = None,
    ram: options.Ram = None,
    flash: options.Flash = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    signature: options.Signature = None,
    cut: options.Cuts = None,
    threads: options.Threads = None,
    dump: options.DumpFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Time each kernel. Show its source nodes and its share of the hardware's peak."""
    with working(as_json) as progress:
        paths = [destinations.profile_destination(text) for text in output or ()]
        events = chosen(",".join(counter) if counter else counters)
        schedule = schedule_of(number, repeat, min_repeat_ms, cooldown_ms, timeout)
        build = Build(
            model,
            target,
            shape,
            typical_shape,
            dump,
            _agent_at(device),
            progress,
            records,
            precision,
            ram,
            flash,
            signature,
            cut,
        )
        with build.loaded(threads) as loaded:
            feed = build.feed(loaded._manifest, inputs, mean, std)
            with loaded._measuring(feed, schedule, progress) as measurement:
                profile = measurement.profile(events)
        for path in paths:
            profile.save(path)
    draw = functools.partial(tables.profile, top=top, width=shutil.get_terminal_size().columns)
    show(profile._record() | {"paths": output or []}, draw, as_json)


@app.command("check")
def _check(
    model: options.ModelSource,
    inputs: options.Inputs = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="As a share of each output's largest value.")
    ] = DEFAULT_TOLERANCE,
    mean: options.Mean = None,
    std: options.Deviation = None,
    device: options.Device = None,
    target: options.Target = None,
    records: options.Records = None,
    precision: options.Precision = None,
    ram: options.Ram = None,
    flash: options.Flash = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    signature: options.Signature = None,
    cut: options.Cuts = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare with the reference runtime. Name the first layer that differs."""
    from bevel.checking import check_model

    with working(as_json) as progress:
        build = Build(
            model,
            target,
            shape,
            typical_shape,
            None,
            device,
            progress,
            records,
            precision,
            ram,
            flash,
            signature,
            cut,
        )
        feed = functools.partial(build.feed, files=inputs, mean=mean, std=std)
        tuned = {"records": records and read_records(records), "threads": threads}
        with build.connected():
            comparison = check_model(
                build.model, feed, build.keywords() | tuned, threads, tolerance, build.device
            )
    show(of_comparison(comparison), tables.comparison, as_json)
    raise typer.Exit(0 if comparison.passed else 1)


@app.command("inspect")
def _inspect(
    model: options.ModelOrArtifact,
    device: options.Device = None,
    target: options.Target = None,
    records: options.Records = None,
    precision: options.Precision = None,
    ram: options.Ram = None,
    flash: options.Flash = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    signature: options.Signature = None,
    cut: options.Cuts = None,
    dump: options.DumpFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Show inputs, outputs, operations, memory, target and versions."""
    with working(as_json) as progress:
        build = Build(
            model,
            target,
            shape,
            typical_shape,
            dump,
            device,
            progress,
            records,
            precision,
            ram,
            flash,
            signature,
            cut,
        )
        build.refuse_shapes_for_artifact()
        with build.connected():
            artifact = build.open_or_compile(None)
    show(of_artifact(artifact), tables.artifact, as_json)


@app.command("tune")
def _tune(
    model: options.ModelSource,
    records: Annotated[Path, typer.Option(metavar="FILE", help="Made, or added to.")],
    budget: Annotated[str, typer.Option(metavar="TIME", help="Such as 90s, 5m or 1h.")] = "5m",
    device: options.Device = None,
    target: options.Target = None,
    ram: options.Ram = None,
    flash: options.Flash = None,
    shape: options.FixedShapes = None,
    typical_shape: options.TypicalShapes = None,
    signature: options.Signature = None,
    cut: options.Cuts = None,
    threads: options.Threads = None,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="A Dask scheduler, to build candidates on."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Search for faster schedules on the device. Use them with --records."""
    from bevel.tuning.session import tune_model

    with working(as_json) as progress:
        build = Build(
            model,
            target,
            shape,
            typical_shape,
            None,
            _agent_at(device),
            progress,
            ram=ram,
            flash=flash,
            signature=signature,
            cut=cut,
        )
        with build.connected():
            assert build.device
            tuning = tune_model(
                build.model, records, budget, build.device, threads, build.keywords(), cluster
            )
    show(asdict(tuning) | {"records": str(records)}, tables.tuning, as_json)


app.command("export")(export)
app.command("offload")(offload)
app.command("devices")(farm.devices)
app.command("tracker")(farm.tracker)
app.command("serve")(farm.serve)
app.add_typer(farm.tokens, name="token")


def _agent_at(device: str | None) -> str:
    """Measuring always takes one."""
    return WITHOUT_STORE if device is None else device
