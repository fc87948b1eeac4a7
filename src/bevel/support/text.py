"""Sizes, shapes and counts, as users, messages and reports spell them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bevel.errors import InputError

_LONGEST_NAME = 60


def bytes_in(size: object, what: str) -> int:
    """Of a chip's memory. As in data sheets and linker scripts, K, kB and KiB are all 1,024."""
    number = r"0x[0-9a-f]{1,8}|\d{1,3}(?:[,_]\d{3}){1,3}|\d{1,12}(?:\.\d{1,6})?"
    parts = re.fullmatch(rf"\s*({number})\s*(?:([kmg])i?)?b?\s*", str(size).lower(), re.ASCII)
    if not parts:
        raise InputError(f"{what} takes bytes, such as 34000, 128K or 1M, not {size!r}.")
    value = int(parts[1], 16) if "x" in parts[1] else float(parts[1].replace(",", ""))
    return int(value * 1024 ** " kmg".index(parts[2] or " "))


def show_bytes(count: float) -> str:
    for unit, size in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} bytes"


def show_shape(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def show_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def show_milliseconds(value: float) -> str:
    return f"{value:.4g} ms" if value < 1000 else f"{value:,.0f} ms"


def short_name(name: str) -> str:
    """TFLite's converter joins the names of all that it has fused, with semicolons."""
    return f"{name.partition(';')[0]};..." if ";" in name and len(name) > _LONGEST_NAME else name


def how_to_install(extra: str) -> str:
    """Bevel is on no package index, where its name could fetch another project."""
    return f"In Bevel's clone, run `pip install '.[{extra}]'`."


def printable(text: object) -> str:
    """Names, and whatever a device says, are any text: they must not act as terminal commands."""
    return "".join(
        one if one.isprintable() or one == "\n" else ascii(one)[1:-1] for one in str(text)
    )
