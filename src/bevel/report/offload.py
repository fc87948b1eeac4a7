"""An offload's report, in words and as a graph of subgraphs and of the host's nodes."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from bevel.report import Record
from bevel.report.tables import Drawing, facts, plain, table
from bevel.support.text import show_count, show_milliseconds

SUBGRAPH_HEADINGS = ("subgraph", "nodes", "time", "hand-over", "precision", "from", "to")
FALLBACK_HEADINGS = ("count", "operator", "nodes", "reason")
_NAMES_SHOWN = 3


class Box(NamedTuple):
    title: str
    subtitle: str
    details: str
    is_ours: bool
    sources: Sequence[int]


def drawing(record: Record) -> Drawing:
    yield facts(summary(record))
    if record["subgraphs"]:
        yield from ("", table(SUBGRAPH_HEADINGS, subgraph_rows(record), range(4)))
    if rows := fallback_rows(record, _NAMES_SHOWN):
        yield from ("", plain(f"Left to {record['host']}:", "bold"))
        yield table(FALLBACK_HEADINGS, rows, range(1))
    yield from (plain(note) for note in record.get("notes", ()))


def summary(record: Record) -> dict[str, str | None]:
    subgraphs, total = record["subgraphs"], len(record["nodes"])
    taken, timed = sum(one["nodes"] for one in subgraphs), [one for one in subgraphs if "ms" in one]
    inner, outer = (sum(one[key] for one in timed) for key in ("ms", "hand_over_ms"))
    rest = max(record["whole_ms"] - inner - outer, 0) if "whole_ms" in record else None
    share = f"{taken} of {show_count(total, 'node')}"
    return {
        "Bevel has": f"{share}, in {show_count(len(subgraphs), 'subgraph')}",
        "host": record["host"],
        "target": record["target"],
        "options": "; ".join(f"{name}={value}" for name, value in record["options"].items()),
        "calibration": "under way, so it still runs in float" * record["is_calibrating"],
        "in subgraphs": show_milliseconds(inner) if timed else None,
        "in hand-overs": show_milliseconds(outer) if timed else None,
        "in the host": None if rest is None else show_milliseconds(rest),
        "folder": record.get("folder"),
    }


def subgraph_rows(record: Record) -> list[list[object]]:
    return [
        [
            number,
            one["nodes"],
            *(show_milliseconds(one[key]) if key in one else "" for key in ("ms", "hand_over_ms")),
            f"{one['bits']} bits, {one['error']:.1%} error" if one["bits"] else "unchanged",
            *(_listed(one[side], _NAMES_SHOWN) for side in ("inputs", "outputs")),
        ]
        for number, one in enumerate(record["subgraphs"])
    ]


def fallback_rows(record: Record, most_names: int | None = None) -> list[list[object]]:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in record["nodes"]:
        if node["subgraph"] is None:
            groups[node["operator"], node["reason"]].append(node["name"])
    return [
        [len(names), operator, _listed(names, most_names or len(names)), reason]
        for (operator, reason), names in groups.items()
    ]


def boxes(record: Record) -> list[Box]:
    """Each after those that it reads from."""
    nodes = record["nodes"]
    keys = [
        (False, at) if one["subgraph"] is None else (True, one["subgraph"])
        for at, one in enumerate(nodes)
    ]
    sources: dict[tuple[bool, int], set[tuple[bool, int]]] = {key: set() for key in keys}
    members: dict[tuple[bool, int], list[Record]] = defaultdict(list)
    for key, node in zip(keys, nodes, strict=True):
        sources[key] |= {keys[at] for at in node["sources"]} - {key}
        members[key].append(node)
    places = {key: at for at, key in enumerate(graphlib.TopologicalSorter(sources).static_order())}
    return [
        Box(*_labels(record, members[key]), key[0], sorted(places[one] for one in sources[key]))
        for key in places
    ]


def _labels(record: Record, nodes: Sequence[Record]) -> tuple[str, str, str]:
    number, first = nodes[0]["subgraph"], nodes[0]
    if number is None:
        return first["operator"], first["name"], f"{first['name']}: {first['reason']}"
    subgraph = record["subgraphs"][number]
    time = f", {show_milliseconds(subgraph['ms'])}" if "ms" in subgraph else ""
    details = "\n".join(f"{node['operator']} {node['name']}" for node in nodes)
    return f"Subgraph {number}", show_count(len(nodes), "node") + time, details


def _listed(names: Sequence[str], most: int) -> str:
    """TFLite's converter joins the names of all that it has fused, with semicolons."""
    shown = (name.partition(";")[0] + ";..." * (";" in name) for name in names[:most])
    return ", ".join(shown) + f" and {len(names) - most} more" * (len(names) > most)
