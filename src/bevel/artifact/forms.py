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
    - "squeezed": a tensor whose rank varies. It has the highest rank, and its part `AXES` is
      false for each axis, of size 1, that this run's value lacks.
    - "tensor": just that tensor.

    An optional also has the part `PRESENT`. Where that is false, its other tensors mean nothing.
    """

    kind: Literal["strings", "maps", "map", "sequence", "ragged", "squeezed", "tensor"]
    labels: tuple[int | str, ...] = ()
    length: int = 0
    item_shape: tuple[int | None, ...] = ()  # Of a ragged input. It is empty if any rank will do.
    is_optional: bool = False

    def tensor_names(self, name: str) -> list[str]:
        if self.kind == "sequence":
            return [part_name(name, position) for position in range(self.length)]
        parts = [_SECOND_PARTS[self.kind]] if self.kind in _SECOND_PARTS else []
        return [name, *(part_name(name, one) for one in parts + [PRESENT] * self.is_optional)]


AXES, KEYS, PRESENT, TABLE = "axes", "keys", "present", "table"
_SECOND_PARTS = {"map": KEYS, "ragged": TABLE, "squeezed": AXES}


def part_name(whole: str, part: int | str) -> str:
    return f"{whole}.{part}"
