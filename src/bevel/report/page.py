"""HTML pages that need no other file and no network."""

from __future__ import annotations

import functools
import math

import jinja2

from bevel.report import Record, graph_drawing, offload, roofline, wording
from bevel.support.text import printable

# From the coolest to the hottest. Each is light enough for dark text.
_HEAT = ((244, 244, 240), (254, 224, 139), (252, 162, 92), (240, 96, 72))


def of_profile(record: Record) -> str:
    rows = record["rows"]
    hottest = max((row["seconds"] for row in rows), default=0) or 1
    return _template("profile.html").render(
        record=record,
        rows=rows,
        wording=wording,
        colours=[_colour(row["seconds"] / hottest) for row in rows],
        legend=[_colour(step / 8) for step in range(9)],
        hottest=hottest,
        order=sorted(range(len(rows)), key=lambda at: -rows[at]["seconds"]),
        graph=graph_drawing.lay_out([row["sources"] for row in rows]),
        plot=roofline.lay_out(record),
    )


def of_quantization(record: Record) -> str:
    largest = max(layer["error"] for layer in record["layers"]) or 1
    return _template("quantization.html").render(record=record, wording=wording, largest=largest)


def of_offload(record: Record, is_fragment: bool = False) -> str:
    """A fragment goes into a notebook's page."""
    boxes = offload.boxes(record)
    graph = graph_drawing.lay_out([box.sources for box in boxes])
    return _template("offload.html").render(
        record=record, words=offload, boxes=boxes, graph=graph, is_fragment=is_fragment
    )


def _colour(heat: float) -> str:
    position = min(max(heat, 0), 1) * (len(_HEAT) - 1)
    below = min(math.floor(position), len(_HEAT) - 2)
    channels = zip(_HEAT[below], _HEAT[below + 1], strict=True)
    return "#" + "".join(f"{round(a + (b - a) * (position - below)):02x}" for a, b in channels)


def _shown(value: object) -> object:
    """What a macro gives is HTML already, and as plain text it would be escaped again."""
    if hasattr(value, "__html__"):
        return value
    return round(value, 1) if isinstance(value, float) else printable(value)


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bevel.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)
