"""What an input or an output is to Python, where that is not one array of numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Form:
    """Compiled code has only tensors, which `runtime.presentation` converts.

    - "strings": the tensor of this name holds positions in `labels`.
    - "maps": it has a row for each map, and a column for each key in `labels`.
    - "sequence": a list of `length` tensors, which are named by `item_name`.
    - "none": an optional that is empty, and has no tensor.
    """

    kind: Literal["strings", "maps", "sequence", "none"]
    labels: tuple[int | str, ...] = ()
    length: int = 0


def item_name(sequence: str, position: int) -> str:
    return f"{sequence}.{position}"
