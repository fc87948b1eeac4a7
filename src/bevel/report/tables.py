"""The records of `records`, drawn for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from bevel.report.records import Record
from bevel.runtime.arrays import show_shape
from bevel.targets.host import show_bytes

Drawing = Iterator[RenderableType]


def plain(text: object, style: str = "") -> Text:
    """Names are any text: they must act neither as markup nor as terminal commands."""
    shown = (one if one.isprintable() or one == "\n" else ascii(one)[1:-1] for one in str(text))
    return Text("".join(shown), style)


def _table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: range = range(0)
) -> Table:
    columns = [
        Column(heading, justify="right", no_wrap=True)
        if at in numbers
        else Column(heading, overflow="fold")
        for at, heading in enumerate(headings)
    ]
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def _facts(facts: Mapping[str, object]) -> Table:
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, value in facts.items():
        if value:
            table.add_row(name, plain(value))
    return table


def _pairs(values: Mapping[str, object], between: str) -> str:
    return ", ".join(f"{name}{between}{value}" for name, value in values.items())


def _shapes(record: Record) -> str:
    return _pairs({name: show_shape(shape) for name, shape in record["shapes"].items()}, " ")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _milliseconds(value: float) -> str:
    return f"{value:.4g} ms" if value < 1000 else f"{value:,.0f} ms"


def compiled(record: Record) -> Drawing:
    sizes = f"{_count(record['kernels'], 'kernel')}, {show_bytes(record['flash_bytes'])}"
    yield plain(
        f"Wrote {record['path']} for {record['target']} in {record['seconds']:.1f} s: {sizes}."
    )
    if record["open_dimensions"]:
        yield plain(f"These dimensions stay open: {', '.join(record['open_dimensions'])}.")


def artifact(record: Record) -> Drawing:
    rows = [
        (side[:-1], one["name"], one["type"], show_shape(one["shape"]))
        for side in ("inputs", "outputs")
        for one in record[side]
    ]
    yield from (_table(["", "name", "type", "shape"], rows), "")
    code, weights, flash, arena, ram = (
        show_bytes(record[f"{part}_bytes"]) for part in ("code", "weights", "flash", "arena", "ram")
    )
    yield _facts(
        {
            "target": f"{record['target']} ({', '.join(record['features'])})",
            "operators": _pairs(record["operators"], " "),
            "kernels": f"{record['kernels']}, in {_count(record['kernel_calls'], 'call')}",
            "figures are for": _pairs(record["open_dimensions"], "="),
            "arithmetic": f"{record['operations'] / 1e9:.3g} GFLOP in products and convolutions",
            "stored": f"{flash}: {weights} of weights, {code} of code",
            "working memory": f"{ram}: {arena} of arena, and the inputs and outputs",
            "versions": _pairs(record["versions"], " "),
        }
    )


def outputs(record: Record) -> Drawing:
    def preview(output: Record) -> str:
        values = [f"{one:.5g}" if isinstance(one, float) else str(one) for one in output["first"]]
        return " ".join(values)

    rows = [(o["name"], o["type"], show_shape(o["shape"]), preview(o)) for o in record["outputs"]]
    yield _table(["output", "type", "shape", "first values"], rows)
    if record["path"]:
        yield plain(f"Wrote {record['path']}.")


def _conditions(record: Record) -> dict[str, object]:
    sizes, threads = _pairs(record["open_dimensions"], "="), record["threads"]
    return {
        "running on": f"{record['target']}, {_count(threads, 'thread')}",
        "inputs": _shapes(record),
        "open sizes": sizes and f"{sizes} (choose others with --typical-shape)",
    }


def timing(record: Record) -> Drawing:
    median, mean, least, most, spread = (
        _milliseconds(record[f"{name}_ms"]) for name in ("median", "mean", "min", "max", "std")
    )
    yield _facts(
        {
            **_conditions(record),
            "median": median,
            "mean": f"{mean}, with a standard deviation of {spread}",
            "range": f"{least} to {most} in {_count(len(record['samples_ms']), 'run')}",
            "peak memory": f"{show_bytes(record['peak_memory_bytes'])}, for the whole process",
        }
    )


def profile(record: Record, top: int) -> Drawing:
    rows = sorted(record["rows"], key=lambda row: -row["seconds"])
    shown, rest = (rows[:top], rows[top:]) if top else (rows, [])
    yield _table(
        ["ms", "share", "of peak", "kernel", "source nodes"], map(_profile_row, shown), range(3)
    )
    if rest:
        share = sum(row["share"] for row in rest)
        yield plain(
            f"And {share:.1%} in {_count(len(rest), 'more kernel')}. --top 0 shows all.", "dim"
        )
    yield ""
    yield _facts(
        {
            **_conditions(record),
            "peak": f"{record['peak_gflops']:.0f} GFLOP/s in float32, measured",
            "all kernels": _milliseconds(record["kernels_ms"]),
            "whole model": _milliseconds(record["median_ms"]),
        }
    )


def _profile_row(row: Record) -> Sequence[str]:
    """The first node by name, and the rest by operator. --json has all the names."""
    first, *fused = row["operators"] or ["copy"]
    nodes = " ".join([first, *row["nodes"][:1], *(f"+{operator}" for operator in fused)])
    peak = f"{row['share_of_peak']:.0%}" if row["operations"] else ""
    return f"{1e3 * row['seconds']:.3f}", f"{row['share']:.1%}", peak, row["name"], nodes


def comparison(record: Record) -> Drawing:
    rows = [
        (one["tensor"], f"{float(one['error']):.1e}", "agrees" if one["passed"] else "DIFFERS")
        for one in record["outputs"]
    ]
    yield from (_table(["output", "error", ""], rows, range(1, 2)), "")
    tolerance = f"{record['tolerance']:g} of each output's largest value"
    yield _facts(
        {"reference": record["reference"], "inputs": _shapes(record), "tolerance": tolerance}
    )
    if first := record["first_difference"]:
        where = f"the {first['operator']} node {first['node']!r}, in its output {first['tensor']!r}"
        yield plain(f"The first layer that differs is {where}: {float(first['error']):.1e}.", "red")
    elif not record["passed"]:
        yield plain("No layer differs when each is kept apart, so the cause is in fusion.", "red")
