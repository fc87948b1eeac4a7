"""What an input or an output is to Python, where that is not one array of numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Form:
    """Compiled code has only tensors, which `runtime.presentation` converts.

    - "strings": the tensor of this name holds positions in `labels`.
    - "maps": it has a row for each map, and a column for each key in `labels`.
    - "map": it holds the values of one map, and its part `KEYS` the keys, which ascend.
    - "sequence": a list of `length` tensors, which are the parts named by their positions.
    - "ragged": a list of any length. The tensor holds the elements of all items, and its part
      `TABLE` has a row for each item: its start among those, and then its shape, padded
      with -1.
    - "tensor": just that tensor.

    An optional also has the part `PRESENT`. Where that is false, its other tensors mean nothing.
    """

    kind: Literal["strings", "maps", "map", "sequence", "ragged", "tensor"]
    labels: tuple[int | str, ...] = ()
    length: int = 0
    item_shape: tuple[int | None, ...] = ()  # Of a ragged input. It is empty if any rank will do.
    is_optional: bool = False

    def tensor_names(self, name: str) -> list[str]:
        if self.kind == "sequence":
            return [part_name(name, position) for position in range(self.length)]
        parts = [KEYS] * (self.kind == "map") + [TABLE] * (self.kind == "ragged")
        return [name, *(part_name(name, one) for one in parts + [PRESENT] * self.is_optional)]


KEYS, PRESENT, TABLE = "keys", "present", "table"


def part_name(whole: str, part: int | str) -> str:
    return f"{whole}.{part}"
