"""HTML pages that need no other file and no network."""

from __future__ import annotations

import functools
import math

import jinja2

from bevel.support.text import printable

# From the coolest to the hottest. Each is light enough for dark text.
_HEAT = ((244, 244, 240), (254, 224, 139), (252, 162, 92), (240, 96, 72))


def render(template: str, **values: object) -> str:
    return _template(template).render(values)


def colour(heat: float) -> str:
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
