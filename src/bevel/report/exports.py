"""A profile as a file, in each of its formats."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Callable
from pathlib import Path

from bevel.errors import InputError
from bevel.report import Record, wording
from bevel.support.files import as_path, replacing
from bevel.support.text import printable, show_shape

_ENDINGS = {
    ".trace.json": "trace",
    ".trace": "trace",
    ".json": "json",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
    ".txt": "table",
}
_CSV_FIGURES = (
    *("seconds", "share", "operations", "gflops", "share_of_peak"),
    *("bytes", "gigabytes_per_second", "share_of_bandwidth"),
)
_TABLE_WIDTH = 160


def format_of(path: Path) -> str:
    for ending, name in _ENDINGS.items():
        if path.name.lower().endswith(ending):
            return name
    raise InputError(
        f"the name {str(path)!r} gives no format for a profile. End it in .html, .csv, .json, "
        ".txt, or .trace.json for Perfetto."
    )


def render(record: Record, format: str) -> str:
    if not isinstance(format, str) or format not in _FORMATS:
        raise InputError(f"a profile's formats are {', '.join(_FORMATS)}, and not {format!r}.")
    return _FORMATS[format](record)


def save(record: Record, path: str | os.PathLike[str], format: str | None = None) -> None:
    text = render(record, format or format_of(as_path(path)))
    try:
        with replacing(as_path(path)) as stream:
            stream.write(text.encode())
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {error.strerror}.") from error


def _as_json(record: Record) -> str:
    return json.dumps(record, indent=2, allow_nan=False) + "\n"


def _as_table(record: Record) -> str:
    from bevel.report import tables  # As with the page, its library is slow to import.

    return tables.as_text(tables.profile(record, top=0, width=_TABLE_WIDTH), _TABLE_WIDTH)


def _as_page(record: Record) -> str:
    from bevel.report import page

    return page.of_profile(record)


def _as_csv(record: Record) -> str:
    stream = io.StringIO()
    writer, words = csv.writer(stream), ("name", "nodes", "operators", "input_shapes", "shape")
    writer.writerow([*words, *_CSV_FIGURES, *wording.counter_names(record)])
    for row in record["rows"]:
        lists = (row["nodes"], row["operators"], map(show_shape, row["input_shapes"]))
        texts = map(_inert, [row["name"], *map("; ".join, lists), show_shape(row["shape"])])
        writer.writerow([*texts, *(row[name] for name in _CSV_FIGURES), *row["counters"].values()])
    return stream.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet would run these as formulas: in some locales, also after a semicolon."""
    parts = printable(text).replace("\n", "\\n").split(";")
    return ";".join(
        f"'{one}" if one.lstrip(' "').startswith(tuple("=+-@")) else one for one in parts
    )


def _as_trace(record: Record) -> str:
    """The Trace Event format: one run, with each kernel at its median time."""
    place, start = {"pid": 1, "tid": 1}, 0.0
    names = {"process_name": record["device"], "thread_name": "kernels"}
    events = [
        {**place, "ph": "M", "name": key, "args": {"name": one}} for key, one in names.items()
    ]
    for row in record["rows"]:
        length = round(1e6 * row["seconds"], 3)  # Whole nanoseconds, so that slices never overlap.
        span = {"ph": "X", "ts": start, "dur": length}
        events.append({**place, **span, "name": wording.nodes(row), "cat": "kernel", "args": row})
        start = round(start + length + 0.001, 3)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"


_FORMATS: dict[str, Callable[[Record], str]] = {
    "table": _as_table,
    "json": _as_json,
    "csv": _as_csv,
    "trace": _as_trace,
    "html": _as_page,
}
