"""Tables for a terminal."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from bevel.support.text import printable

Drawing = Iterator[RenderableType]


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


def written(*paths: str | None) -> Drawing:
    return (plain(f"Wrote {path}.") for path in paths if path)
