"""Access to the tables of a TFLite flatbuffer, with a bound on the work that a file can cause."""

from __future__ import annotations

import functools
import inspect
import mmap
import struct
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import tflite
from flatbuffers import number_types
from flatbuffers.table import Table

from bevel.errors import UnsupportedError
from bevel.support import limits
from bevel.support.types import Array

_EMPTY_TABLE = struct.pack("<IHHi", 8, 4, 4, 4)
# Tables may share their parts, so a small file could describe a vast model.
_MOST_READ_FOR_EACH_BYTE = 16


def names_in(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


def slot(field: int) -> int:
    """Where a table lists its field of this number."""
    return 4 + 2 * field


def integer_field(table: Table, field: int) -> int:
    """For tables that are newer than the schema's accessors."""
    return int(table.GetSlot(slot(field), 0, number_types.Int32Flags))


class File:
    def __init__(self, contents: bytes | mmap.mmap) -> None:
        self.contents, self.model = contents, tflite.Model.GetRootAs(contents)
        self._allowance = _MOST_READ_FOR_EACH_BYTE * len(contents)

    def spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise ValueError("it describes more than a file of its size can hold")

    def tables(self, parent: Any, name: str) -> Iterator[Any]:
        count = getattr(parent, f"{name}Length")()
        self.spend(64 * count)
        if count > 4 * limits.NODES:
            raise UnsupportedError(f"the model has more than {limits.NODES:,} nodes, the limit.")
        return map(getattr(parent, name), range(count))

    def vector(self, parent: Any, name: str) -> Array:
        if getattr(parent, f"{name}IsNone")():
            return np.empty(0, np.int64)
        values: Array = getattr(parent, f"{name}AsNumpy")()
        self.spend(values.size)
        return values

    def integers_field(self, table: Table, field: int) -> list[int]:
        if not (offset := table.Offset(slot(field))):
            return []
        values = table.GetVectorAsNumpy(number_types.Int32Flags, offset)
        self.spend(values.size)
        return list(values.tolist())

    def text(self, value: bytes | None) -> str:
        self.spend(len(value or b""))
        return (value or b"").decode(errors="replace")

    def options(self, table: Table, name: str) -> dict[str, Any]:
        """The fields that are not the default. Those of a later schema go by their numbers."""
        if not hasattr(tflite, name):
            return {}
        options = view(name, table)
        values = {field: self._option(options, field) for field in _defaults(name)}
        known = {field: one for field, one in values.items() if one != _defaults(name)[field]}
        first_new = _field_count(name)
        later = (at for at in range(first_new, first_new + 8) if table.Offset(slot(at)))
        return known | {f"number {at + 1} of {name}": True for at in later}

    def _option(self, options: Any, field: str) -> Any:
        if hasattr(options, f"{field}AsNumpy"):
            is_absent = getattr(options, f"{field}IsNone")()
            return None if is_absent else self.vector(options, field).tolist()
        value = getattr(options, field)()
        return self.text(value) if isinstance(value, bytes) else value


def view(name: str, table: Table | None) -> Any:
    """A member of a union, with the accessors of its type."""
    if table is None:
        raise ValueError(f"a table of the type {name} is missing")
    typed = getattr(tflite, name)()
    typed.Init(table.Bytes, table.Pos)
    return typed


@functools.cache
def _field_count(name: str) -> int:
    """The schema tells it only to a builder."""
    counts: list[int] = []
    getattr(tflite, f"{name}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]


@functools.cache
def _defaults(name: str) -> dict[str, Any]:
    """The fields of a table of options, from the schema's own accessors."""
    empty = getattr(tflite, name).GetRootAs(_EMPTY_TABLE)
    fields = (field for field, one in vars(type(empty)).items() if inspect.isfunction(one))
    return {
        field: None if hasattr(empty, f"{field}AsNumpy") else getattr(empty, field)()
        for field in fields
        if field != "Init" and not field.endswith(("AsNumpy", "IsNone"))
        if not (field.endswith("Length") and hasattr(empty, field.removesuffix("Length")))
    }
