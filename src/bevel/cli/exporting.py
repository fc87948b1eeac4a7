"""The `export` command."""

from __future__ import annotations

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from bevel.artifact.budgets import ram_bytes
from bevel.cli import destinations, options
from bevel.cli.build import CompileFlags, Job
from bevel.cli.calibration import CalibrationFlags
from bevel.cli.console import show, working
from bevel.cli.groups import with_groups
from bevel.errors import InputError
from bevel.report import Record, tables, wording
from bevel.results import save_report
from bevel.support.text import show_bytes

if TYPE_CHECKING:
    from bevel.exporting import Exported

_TARGET_HELP = "As for compile. Repeat it for several feature sets in one library."


@with_groups
def export(
    model: options.ModelSource,
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The folder.")],
    *,
    prefix: Annotated[str, typer.Option(metavar="NAME", help="It begins every name.")] = "model",
    target: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_TARGET_HELP)] = None,
    flags: CompileFlags,
    calibrate: options.Samples = None,
    calibration: CalibrationFlags,
    as_json: options.AsJson = False,
) -> None:
    """Write C sources and a header for firmware and apps. Linux and Android get a library too."""
    from bevel.exporting import Order, export_model, require_planned_outputs

    start = time.perf_counter()
    with working(as_json) as progress:
        page, job = destinations.page_destination(calibration.report), Job(model, flags, progress)
        if job.is_artifact:
            raise InputError(f"{model!r} is an artifact, which holds no C. Export its model.")
        with job.connected():
            order = Order.of(output, prefix, target or job.target, flags.options_for)
        source, errors = calibration.applied(
            calibrate, model, order.variants[0], progress, require_planned_outputs
        )
        result = export_model(source, order, progress)
        if page and errors:
            save_report(errors, page)
    done = {"path": output, "prefix": prefix, "seconds": time.perf_counter() - start}
    show(done | _record(result) | {"quantization": errors}, _drawing, as_json)


def _record(result: Exported) -> Record:
    manifests = [variant.manifest for variant in result.variants]
    first, layout = manifests[0], manifests[0].static
    return {
        "files": [path.name for path in result.paths],
        "targets": [one.system.target for one in manifests],
        "inputs": [asdict(info) for info in first.inputs],
        "outputs": [asdict(info) for info in first.outputs],
        "open_dimensions": first.open_dimensions,
        "arena_bytes": max(one.typical_arena_bytes for one in manifests),
        "weights_bytes": sum(map(len, {variant.weights for variant in result.variants})),
        "ram_bytes": layout and ram_bytes(first),
        "flash_bytes": layout and layout.flash_bytes,
        "code_bytes": layout and layout.code_bytes,
        "stack_bytes": layout and layout.stack_bytes,
        "records": {
            one.system.target: one.records.model_dump() for one in manifests if one.records
        },
    }


def _drawing(record: Record) -> tables.Drawing:
    if record["quantization"]:
        yield from tables.quantization(record["quantization"])
    targets, files = ", ".join(record["targets"]), ", ".join(record["files"])
    weights, arena = show_bytes(record["weights_bytes"]), show_bytes(record["arena_bytes"])
    yield tables.plain(
        f"Wrote {record['path']} for {targets} in {record['seconds']:.1f} s: {files}."
    )
    if record["stack_bytes"] is None:
        yield tables.plain(f"The weights take {weights}, and the arena {arena}.")
    else:
        yield tables.memory(record)
    for target, use in record["records"].items():
        yield tables.plain(f"{target}: {wording.record_use(use)}")
    if record["open_dimensions"]:
        yield tables.plain(f"These dimensions stay open: {', '.join(record['open_dimensions'])}.")
