"""Sizes, shapes and counts, as messages and reports spell them."""

from __future__ import annotations

from collections.abc import Sequence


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


def printable(text: object) -> str:
    """Names, and whatever a device says, are any text: they must not act as terminal commands."""
    return "".join(
        one if one.isprintable() or one == "\n" else ascii(one)[1:-1] for one in str(text)
    )
