"""Records, drawn for a terminal."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from bevel.report import Record, wording
from bevel.report.wording import pairs
from bevel.support.text import printable, short_name, show_bytes, show_count, show_shape

Drawing = Iterator[RenderableType]

# A profile's table gains the result's shape, and then the kernel's name, in a terminal this wide.
_WIDTH_FOR_SHAPES, _WIDTH_FOR_NAMES = 100, 130
_LONGEST_BAR = 24


def plain(text: object, style: str = "") -> Text:
    """Names are any text: they must act neither as markup nor as terminal commands."""
    return Text(printable(text), style)


def as_text(drawing: Drawing, width: int) -> str:
    stream = io.StringIO()
    console = Console(file=stream, width=width, color_system=None, force_jupyter=False)
    for part in drawing:
        console.print(part)
    return "".join(f"{line.rstrip()}\n" for line in stream.getvalue().splitlines())


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: range = range(0)
) -> Table:
    columns = [
        Column(heading, justify="right", no_wrap=True)
        if at in numbers
        else Column(heading, overflow="fold")
        for at, heading in enumerate(headings)
    ]
    drawn = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in rows:
        drawn.add_row(*map(plain, row))
    return drawn


def facts(values: Mapping[str, object]) -> Table:
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, value in values.items():
        if value:
            table.add_row(name, plain(value))
    return table


def memory(record: Record) -> Table:
    return facts(wording.of_memory(record))


def compiled(record: Record) -> Drawing:
    if record["quantization"]:
        yield from quantization(record["quantization"])
    sizes = f"{show_count(record['kernels'], 'kernel')}, {show_bytes(record['flash_bytes'])}"
    yield plain(
        f"Wrote {record['path']} for {record['target']} in {record['seconds']:.1f} s: {sizes}."
    )
    if record["stack_bytes"] is not None:
        yield memory(record)
    if record["records"]:
        yield plain(wording.record_use(record["records"]))
    if record["open_dimensions"]:
        yield plain(f"These dimensions stay open: {', '.join(record['open_dimensions'])}.")


def artifact(record: Record) -> Drawing:
    rows = [
        (side[:-1], one["name"], wording.type_of(one), show_shape(one["shape"]))
        for side in ("inputs", "outputs")
        for one in record[side]
    ]
    yield from (table(["", "name", "type", "shape"], rows), "")
    yield facts(
        {
            "target": f"{record['target']} ({', '.join(record['features'])})".removesuffix(" ()"),
            **{f"{name!r} stands for": wording.form(one) for name, one in record["forms"].items()},
            "operators": pairs(record["operators"], " "),
            "kernels": f"{record['kernels']}, in {show_count(record['kernel_calls'], 'call')}",
            "figures are for": pairs(record["open_dimensions"], "="),
            "arithmetic": f"{record['operations'] / 1e9:.3g} GFLOP in products and convolutions",
            **wording.of_memory(record),
            "tuning": record["records"] and wording.record_use(record["records"]),
            "versions": pairs(record["versions"], " "),
        }
    )
    if record["memory_by_layer"]:
        yield from ("", _memory_chart(record["memory_by_layer"]))


def _memory_chart(layers: Sequence[Record]) -> Table:
    peak = max(max(one["ram_bytes"] for one in layers), 1)
    rows = (
        (
            wording.main_first(one)[0][0] if one["nodes"] else "copy",
            show_shape(one["shape"]),
            f"{one['weights_bytes']:,}",
            f"{one['ram_bytes']:,}",
            "#" * math.ceil(_LONGEST_BAR * one["ram_bytes"] / peak),
        )
        for one in layers
    )
    return table(["layer", "result", "weights", "RAM", ""], rows, range(2, 4))


def outputs(record: Record) -> Drawing:
    def preview(output: Record) -> str:
        values = [f"{one:.5g}" if isinstance(one, float) else str(one) for one in output["first"]]
        return " ".join(values)

    rows = [(o["name"], o["type"], show_shape(o["shape"]), preview(o)) for o in record["outputs"]]
    yield table(["output", "type", "shape", "first values"], rows)
    if record["path"]:
        yield plain(f"Wrote {record['path']}.")


def timing(record: Record) -> Drawing:
    yield facts(wording.of_timing(record))


def tuning(record: Record) -> Drawing:
    yield facts(wording.of_tuning(record))


def devices(record: Record) -> Drawing:
    for position, device in enumerate(record["devices"]):
        yield from [""] * bool(position)
        yield facts(wording.of_device(device))


def profile(record: Record, top: int, width: int) -> Drawing:
    shown, rest = wording.slowest(record, top)
    numbers = [*wording.PROFILE_FIGURES, *wording.counter_names(record)]
    words = 1 + (width >= _WIDTH_FOR_SHAPES) + (width >= _WIDTH_FOR_NAMES)
    rows = [
        [
            *wording.figures(row),
            *[wording.nodes(_with_short_names(row)), show_shape(row["shape"]), row["name"]][:words],
        ]
        for row in shown
    ]
    yield table([*numbers, *["source nodes", "shape", "kernel"][:words]], rows, range(len(numbers)))
    if rest:
        yield plain(f"{rest} --top 0 shows all.", "dim")
    yield from ("", facts(wording.of_profile(record)))
    yield from (plain(f"Wrote {path}.") for path in record.get("paths", ()))


def _with_short_names(row: Record) -> Record:
    return {**row, "nodes": list(map(short_name, row["nodes"]))}


def quantization(record: Record) -> Drawing:
    rows = [(*cells, short_name(node)) for *cells, node in wording.layer_errors(record)]
    yield from (table(wording.LAYER_HEADINGS, rows, range(1)), "")
    yield facts(wording.of_quantization(record))
    yield from (plain(f"Wrote {path}.") for path in record.get("paths", ()))


def comparison(record: Record) -> Drawing:
    yield from (table(["output", "error", ""], wording.differences(record), range(1, 2)), "")
    yield facts(wording.of_comparison(record))
    if verdict := wording.verdict(record):
        yield plain(verdict, "red")
