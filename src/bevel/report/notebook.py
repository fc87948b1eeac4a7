"""Small HTML tables, which notebooks show for Bevel's objects. They take the notebook's styles."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from bevel.report import Record, wording
from bevel.support.text import printable, show_shape

_ROWS_SHOWN = 15


def timing(record: Record) -> str:
    return _facts(wording.of_timing(record))


def tuning(record: Record) -> str:
    return _facts(wording.of_tuning(record))


def device(record: Record) -> str:
    return _facts(wording.of_device(record))


def profile(record: Record) -> str:
    shown, rest = wording.slowest(record, _ROWS_SHOWN)
    numbers = [*wording.PROFILE_FIGURES, *wording.counter_names(record)]
    rows = [[*wording.figures(row), wording.nodes(row), wording.row_shapes(row)] for row in shown]
    table = _table([*numbers, "source nodes", "shapes"], rows, len(numbers))
    return table + _paragraph(rest) + _facts(wording.of_profile(record))


def quantization(record: Record) -> str:
    table = _table(wording.LAYER_HEADINGS, wording.layer_errors(record), 1)
    return table + _facts(wording.of_quantization(record))


def comparison(record: Record) -> str:
    table = _table(["output", "error", ""], wording.differences(record))
    return table + _paragraph(wording.verdict(record)) + _facts(wording.of_comparison(record))


def interface(
    kind: str, facts: wording.Facts, inputs: Sequence[Any], outputs: Sequence[Any]
) -> str:
    rows = [
        (side, info.name, info.type, show_shape(info.shape))
        for side, infos in (("input", inputs), ("output", outputs))
        for info in infos
    ]
    return _table([f"bevel.{kind}", "name", "type", "shape"], rows) + _facts(facts)


def _cell(tag: str, value: object, side: str = "left") -> str:
    return f'<{tag} style="text-align: {side}">{escape(printable(value))}</{tag}>'


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: int = 0) -> str:
    def line(tag: str, values: Sequence[object]) -> str:
        cells = (
            _cell(tag, one, "right" if at < numbers else "left") for at, one in enumerate(values)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', headings)}</thead><tbody>{body}</tbody></table>"


def _facts(facts: wording.Facts) -> str:
    rows = (f"<tr>{_cell('th', name)}{_cell('td', one)}</tr>" for name, one in facts.items() if one)
    return f"<table>{''.join(rows)}</table>"


def _paragraph(text: str) -> str:
    return _cell("p", text) if text else ""
