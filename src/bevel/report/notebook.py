"""Small HTML tables, which notebooks show for Bevel's objects. They take the notebook's styles."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import Protocol

from bevel.report.wording import Facts
from bevel.support.text import printable, show_shape


class _Described(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def type(self) -> str: ...

    @property
    def shape(self) -> Sequence[int | str]: ...


def interface(
    kind: str, values: Facts, inputs: Sequence[_Described], outputs: Sequence[_Described]
) -> str:
    rows = [
        (side, info.name, info.type, show_shape(info.shape))
        for side, infos in (("input", inputs), ("output", outputs))
        for info in infos
    ]
    return table([f"bevel.{kind}", "name", "type", "shape"], rows) + facts(values)


def _cell(tag: str, value: object, side: str = "left") -> str:
    return f'<{tag} style="text-align: {side}">{escape(printable(value))}</{tag}>'


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: int = 0) -> str:
    def line(tag: str, values: Sequence[object]) -> str:
        cells = (
            _cell(tag, one, "right" if at < numbers else "left") for at, one in enumerate(values)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', headings)}</thead><tbody>{body}</tbody></table>"


def facts(values: Facts) -> str:
    rows = (
        f"<tr>{_cell('th', name)}{_cell('td', one)}</tr>" for name, one in values.items() if one
    )
    return f"<table>{''.join(rows)}</table>"


def paragraph(text: str) -> str:
    return _cell("p", text) if text else ""
