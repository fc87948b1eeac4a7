"""Results as JSON."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping

import pydantic


def dumps(*parts: object) -> str:
    """One object, with the keys of all the parts."""
    merged = {key: value for part in parts for key, value in fields_of(part).items()}
    return json.dumps(_plain(merged), indent=2)


def fields_of(value: object) -> Mapping[str, object]:
    """A class whose JSON is not just its fields gives it in `_json_fields`."""
    if hasattr(value, "_json_fields"):
        value = value._json_fields()
    if isinstance(value, Mapping):
        return value
    if isinstance(value, pydantic.BaseModel):
        return dict(value)
    assert dataclasses.is_dataclass(value), value
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _plain(value: object) -> object:
    """JSON has no infinity or NaN, so those become "inf", "-inf" and "nan"."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return {key: _plain(one) for key, one in fields_of(value).items()}
