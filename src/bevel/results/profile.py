"""What `profile` returns, in each of its formats."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from bevel.errors import InputError
from bevel.report import graph_drawing, notebook, roofline, serialize
from bevel.report.wording import Facts, rate
from bevel.results import profile_rows, timing
from bevel.results.profile_rows import ProfileRow, ratio
from bevel.results.timing import Decoding, Timing
from bevel.support.files import as_path, write_file
from bevel.support.text import (
    printable,
    short_name,
    show_count,
    show_milliseconds,
    show_shape,
)

if TYPE_CHECKING:
    from bevel.report.tables import Drawing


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
# The table gains the result's shape, and then the kernel's name, in a terminal this wide.
_WIDTH_FOR_SHAPES, _WIDTH_FOR_NAMES = 100, 130
_NOTEBOOK_ROWS = 15


@dataclass(frozen=True, repr=False)
class Profile:
    rows: tuple[ProfileRow, ...]  # In the order of running.
    whole: Timing  # Of the same runs.
    # Measured on the device, with the threads in use. A microcontroller's follow from its clock.
    peak_operations_per_second: float
    peak_bytes_per_second: float = 0.0  # Read from memory.
    peak_cache_bytes_per_second: float = 0.0  # Read from the second-level caches.
    notes: tuple[str, ...] = ()  # Why counters that were asked for are missing.
    prompt: Profile | None = None  # Of a decoder. The rest is then of one generated token.

    @property
    def decoding(self) -> Decoding | None:
        return self.whole.decoding

    @property
    def seconds(self) -> float:
        """The sum over the rows."""
        return sum(row.seconds for row in self.rows)

    def render(self, format: str = "table") -> str:
        """As "table", "json", "csv", "trace" (for Perfetto) or "html"."""
        if not isinstance(format, str) or format not in _FORMATS:
            raise InputError(f"a profile's formats are {', '.join(_FORMATS)}, and not {format!r}.")
        return _FORMATS[format](self)

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Without a format, by the file's ending: .txt, .json, .csv, .trace.json or .html."""
        write_file(path, self.render(format or format_of(as_path(path))).encode())

    def __repr__(self) -> str:
        times = f"{1e3 * self.seconds:.4g} ms of {1e3 * self.whole.median:.4g} ms"
        return f"<bevel.Profile: {len(self.rows)} kernels take {times}>"

    def _repr_html_(self) -> str:
        tables = (notebook.paragraph(name) + one._as_html() for name, one in _phases(self).items())
        return "".join(tables) + notebook.facts(_facts(self))

    def _as_html(self) -> str:
        (shown, rest), numbers = _slowest(self, _NOTEBOOK_ROWS), _headings(self)
        rows = [
            [*_figures(self, row), profile_rows.nodes(row), profile_rows.row_shapes(row)]
            for row in shown
        ]
        table = notebook.table([*numbers, "source nodes", "shapes"], rows, len(numbers))
        return table + notebook.paragraph(rest)

    def _json_fields(self) -> Mapping[str, object]:
        return {
            **self.whole._json_fields(),
            "kernels_ms": 1e3 * self.seconds,
            "peak_gflops": self.peak_operations_per_second / 1e9,
            "peak_gigabytes_per_second": self.peak_bytes_per_second / 1e9,
            "peak_cache_gigabytes_per_second": self.peak_cache_bytes_per_second / 1e9,
            "notes": self.notes,
            "rows": list(map(self._row_fields, self.rows)),
            **({"prompt": self.prompt} if self.prompt else {}),
        }

    def _row_fields(self, row: ProfileRow) -> Mapping[str, object]:
        return {
            **vars(row),
            "gflops": row.gflops,
            "gigabytes_per_second": row.gigabytes_per_second,
            "share_of_peak": self._share_of_peak(row),
            "share_of_bandwidth": self._share_of_bandwidth(row),
        }

    def _share_of_peak(self, row: ProfileRow) -> float:
        return ratio(row.operations, row.seconds * self.peak_operations_per_second)

    def _share_of_bandwidth(self, row: ProfileRow) -> float:
        return ratio(row.bytes, row.seconds * self.peak_bytes_per_second)


def format_of(path: Path) -> str:
    for ending, name in _ENDINGS.items():
        if path.name.lower().endswith(ending):
            return name
    raise InputError(
        f"the name {str(path)!r} gives no format for a profile. End it in .html, .csv, .json, "
        ".txt, or .trace.json for Perfetto."
    )


def _phases(profile: Profile) -> dict[str, Profile]:
    """By name, which is empty where there is only one."""
    return {"prompt": profile.prompt, "generation": profile} if profile.prompt else {"": profile}


def drawing(profile: Profile, top: int, width: int) -> Drawing:
    from bevel.report import tables  # As with the page, its library is slow to import.

    for name, phase in _phases(profile).items():
        if name:
            yield tables.plain(name.capitalize(), "bold")
        yield from (*_slowest_kernels(phase, top, width), "")
    yield tables.facts(_facts(profile))


def _slowest_kernels(profile: Profile, top: int, width: int) -> Drawing:
    from bevel.report import tables

    (shown, rest), numbers = _slowest(profile, top), _headings(profile)
    words = 1 + (width >= _WIDTH_FOR_SHAPES) + (width >= _WIDTH_FOR_NAMES)

    def cells(row: ProfileRow) -> list[str]:
        nodes = profile_rows.nodes(replace(row, nodes=tuple(map(short_name, row.nodes))))
        return _figures(profile, row) + [nodes, show_shape(row.shape), row.name][:words]

    headings = numbers + ["source nodes", "shape", "kernel"][:words]
    yield tables.table(headings, map(cells, shown), range(len(numbers)))
    if rest:
        yield tables.plain(f"{rest} --top 0 shows all.", "dim")


def _facts(profile: Profile) -> Facts:
    arithmetic = f"{rate(profile.peak_operations_per_second / 1e9)} GFLOP/s"
    memory = f"{rate(profile.peak_bytes_per_second / 1e9)} GB/s"
    reading = f"{memory} from memory, {rate(profile.peak_cache_bytes_per_second / 1e9)} from cache"
    peaks = {"measured peaks": f"{arithmetic} in float32; {reading}"}
    kernels, whole = (
        show_milliseconds(1e3 * one) for one in (profile.seconds, profile.whole.median)
    )
    for unit, count in timing.counts(profile.whole).items():
        widest = "at the widest multiply-add or load in each cycle"
        peaks = {"nominal peaks": f"{arithmetic} and {memory}, {widest}"}
        kernels = f"{sum(row.counters[unit] for row in profile.rows):,} {unit}, {kernels}"
        whole = f"{count:,} {unit}, {whole}"
    return {
        **timing.conditions(profile.whole),
        **peaks,
        "all kernels": kernels + " for a token" * bool(profile.decoding),
        "whole model": whole + " for a token" * bool(profile.decoding),
        "counters": " ".join(profile.notes),
    }


def _slowest(profile: Profile, top: int) -> tuple[list[ProfileRow], str]:
    """That many rows, or all for 0, and a sentence about the rest."""
    rows = sorted(profile.rows, key=lambda row: -row.seconds)
    shown, rest = (rows[:top], rows[top:]) if top else (rows, [])
    share = sum(row.share for row in rest)
    return shown, f"And {share:.1%} in {show_count(len(rest), 'more kernel')}." * bool(rest)


def _counter_names(profile: Profile) -> list[str]:
    return [name for row in profile.rows[:1] for name in row.counters]


def _headings(profile: Profile) -> list[str]:
    return ["ms", "share", "GFLOP/s", "of peak", "GB/s", "of memory", *_counter_names(profile)]


def _figures(profile: Profile, row: ProfileRow) -> list[str]:
    """Under `_headings`."""
    arithmetic = [rate(row.gflops), f"{profile._share_of_peak(row):.0%}"]
    return [
        f"{1e3 * row.seconds:.3f}",
        f"{row.share:.1%}",
        *(arithmetic if row.operations else ["", ""]),
        rate(row.gigabytes_per_second),
        f"{profile._share_of_bandwidth(row):.0%}",
        *(f"{count:,}" for count in row.counters.values()),
    ]


def _as_table(profile: Profile) -> str:
    from bevel.report import tables

    return tables.as_text(drawing(profile, top=0, width=_TABLE_WIDTH), _TABLE_WIDTH)


def _as_page(profile: Profile) -> str:
    from bevel.report import page

    phases = {name: _page_parts(one) for name, one in _phases(profile).items()}
    return page.render(
        "profile.html",
        device=profile.whole.device,
        facts=_facts(profile),
        phases=phases,
        wording=profile_rows,
        legend=[page.colour(step / 8) for step in range(9)],
    )


def _page_parts(profile: Profile) -> dict[str, object]:
    from bevel.report import page

    rows = profile.rows
    hottest = max((row.seconds for row in rows), default=0) or 1
    kernels = [
        roofline.PlottedKernel(row.operations, row.bytes, row.gflops, row.share) for row in rows
    ]
    slopes = {
        "memory": profile.peak_bytes_per_second / 1e9,
        "cache": profile.peak_cache_bytes_per_second / 1e9,
    }
    return {
        "rows": rows,
        "headings": _headings(profile),
        "figures": [_figures(profile, row) for row in rows],
        "colours": [page.colour(row.seconds / hottest) for row in rows],
        "hottest": hottest,
        "order": sorted(range(len(rows)), key=lambda at: -rows[at].seconds),
        "graph": graph_drawing.lay_out([row.sources for row in rows]),
        "plot": roofline.lay_out(kernels, profile.peak_operations_per_second / 1e9, slopes),
    }


def _as_csv(profile: Profile) -> str:
    stream = io.StringIO()
    writer, words = csv.writer(stream), ("name", "nodes", "operators", "input_shapes", "shape")
    has_phases = bool(profile.prompt)
    writer.writerow([*words, *_CSV_FIGURES, *_counter_names(profile), *["phase"] * has_phases])
    for name, phase in _phases(profile).items():
        for row in phase.rows:
            lists = (row.nodes, row.operators, map(show_shape, row.input_shapes))
            texts = map(_inert, [row.name, *map("; ".join, lists), show_shape(row.shape)])
            figures = map(phase._row_fields(row).__getitem__, _CSV_FIGURES)
            writer.writerow([*texts, *figures, *row.counters.values(), *[name] * has_phases])
    return stream.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet would run these as formulas: in some locales, also after a semicolon."""
    parts = printable(text).replace("\n", "\\n").split(";")
    return ";".join(
        f"'{one}" if one.lstrip(' "').startswith(tuple("=+-@")) else one for one in parts
    )


def _as_trace(profile: Profile) -> str:
    """The Trace Event format: one run of each phase, with each kernel at its median time."""
    place, start = {"pid": 1, "tid": 1}, 0.0
    names = {"process_name": profile.whole.device, "thread_name": "kernels"}
    events = [
        {**place, "ph": "M", "name": key, "args": {"name": one}} for key, one in names.items()
    ]
    for name, phase in _phases(profile).items():
        for row in phase.rows:
            length = round(1e6 * row.seconds, 3)  # Whole nanoseconds, so that slices never overlap.
            span = {"ph": "X", "ts": start, "dur": length, "cat": name or "kernel"}
            about = {"name": profile_rows.nodes(row), "args": phase._row_fields(row)}
            events.append({**place, **span, **about})
            start = round(start + length + 0.001, 3)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"


_FORMATS: dict[str, Callable[[Profile], str]] = {
    "table": _as_table,
    "json": lambda profile: serialize.dumps(profile) + "\n",
    "csv": _as_csv,
    "trace": _as_trace,
    "html": _as_page,
}
