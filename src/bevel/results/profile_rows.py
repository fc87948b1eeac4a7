"""One kernel of a profile, and the words for it."""

from __future__ import annotations

from dataclasses import dataclass, field

from bevel.report.wording import main_first
from bevel.support.text import (
    show_shape,
)


@dataclass(frozen=True)
class ProfileRow:
    """One place in the model that calls a kernel. In a loop, its figures cover all rounds."""

    name: str
    nodes: tuple[str, ...]  # The source nodes that were fused into it.
    operators: tuple[str, ...]  # Of each of those.
    shape: tuple[int | str, ...]  # Of its result.
    seconds: float
    operations: int  # Multiplications and additions in matrix multiplications and convolutions.
    bytes: int  # That it reads and writes, each counted once.
    share: float = 0.0  # Of the sum over the rows.
    input_shapes: tuple[tuple[int | str, ...], ...] = ()  # Of what it reads, weights aside.
    sources: tuple[int, ...] = ()  # The positions of the rows that wrote those.
    counters: dict[str, int] = field(default_factory=dict, hash=False)

    @property
    def gflops(self) -> float:
        return ratio(self.operations / 1e9, self.seconds)

    @property
    def gigabytes_per_second(self) -> float:
        return ratio(self.bytes / 1e9, self.seconds)


def operators(row: ProfileRow) -> str:
    return "+".join(operator for operator, _ in _main_first(row)) or "copy"


def nodes(row: ProfileRow) -> str:
    """The main one by name, and the rest by operator."""
    first, *fused = _main_first(row) or [("copy", "")]
    return " ".join([*first, *(f"+{operator}" for operator, _ in fused)]).rstrip()


def row_shapes(row: ProfileRow) -> str:
    inputs = " ".join(map(show_shape, row.input_shapes))
    return f"{inputs} \N{RIGHTWARDS ARROW} {show_shape(row.shape)}".lstrip()


def _main_first(row: ProfileRow) -> list[tuple[str, str]]:
    return main_first(zip(row.operators, row.nodes, strict=True))


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
