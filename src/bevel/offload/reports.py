"""What went where, why each node fell back, and where the time goes."""

from __future__ import annotations

import copy
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from bevel.errors import InputError
from bevel.offload import layout, plugin
from bevel.offload.records import Reader
from bevel.report import Record, offload, page, tables
from bevel.support.files import as_path, replacing

_WIDTH = 110


class OffloadReport:
    """Its times are means over the runs of the latest open session that has that folder."""

    def __init__(self, record: Record) -> None:
        self._record = record

    @property
    def nodes(self) -> list[dict[str, Any]]:
        """Each with its `name`, `operator`, `subgraph` or None, and then its `reason`."""
        return copy.deepcopy(list(self._record["nodes"]))

    @property
    def subgraphs(self) -> list[dict[str, Any]]:
        return copy.deepcopy(list(self._record["subgraphs"]))

    def render(self, format: str = "table") -> str:
        """As "table", "json" or "html"."""
        if format == "table":
            return tables.as_text(offload.drawing(self._record), _WIDTH)
        if format not in ("json", "html"):
            raise InputError(f"the format is table, json or html, not {format!r}.")
        return (
            page.of_offload(self._record)
            if format == "html"
            else json.dumps(self._record, indent=2)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """By the file's ending: .txt, .json or .html."""
        place = as_path(path)
        ending = place.suffix.lower().removeprefix(".")
        if ending not in ("txt", "json", "html"):
            raise InputError(f"a report goes in a .txt, .json or .html file, not {str(place)!r}.")
        try:
            with replacing(place) as stream:
                stream.write(self.render("table" if ending == "txt" else ending).encode())
        except OSError as error:
            raise InputError(f"cannot write {str(place)!r}: {error.strerror}.") from None

    def __repr__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        return page.of_offload(self._record, is_fragment=True)


class _Times(NamedTuple):
    folder: str
    staging: str
    runs: int
    nanoseconds: int
    subgraphs: list[tuple[int, int, int]]  # Runs, and nanoseconds inside it and around it.


def report(artifacts_folder: str | os.PathLike[str] | None = None) -> OffloadReport:
    """Of that folder, or by default of the latest session or delegate that is still open."""
    wanted = None if artifacts_folder is None else os.path.realpath(as_path(artifacts_folder))
    sessions = [one for one in _sessions() if wanted in (None, os.path.realpath(one.folder or "/"))]
    if not (place := sessions[0].staging or sessions[0].folder if sessions else wanted):
        raise InputError("no session is open. Give the artifacts_folder to report on.")
    record = _read(Path(place))
    if sessions and len(sessions[0].subgraphs) == len(record["subgraphs"]):
        _add_times(record, sessions[0])
    return OffloadReport(record)


def _sessions() -> list[_Times]:
    reader, found = Reader(plugin.times()), []
    while reader.has_more:
        whole = reader.text(), reader.text(), reader.number(), reader.number()
        parts = reader.listing(lambda: (reader.number(), reader.number(), reader.number()))
        found.append(_Times(*whole, parts))
    return found


def _read(folder: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads((folder / layout.REPORT).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"there is no sound report in {str(folder)!r} ({error}). It is written with the folder."
        ) from None
    return record


def _add_times(record: dict[str, Any], times: _Times) -> None:
    for subgraph, (runs, inner, outer) in zip(record["subgraphs"], times.subgraphs, strict=True):
        if runs:
            subgraph |= {"runs": runs, "ms": inner / runs / 1e6, "hand_over_ms": outer / runs / 1e6}
    if times.runs:
        record["whole_ms"] = times.nanoseconds / times.runs / 1e6
