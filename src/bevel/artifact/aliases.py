"""Second names of inputs and outputs: a TFLite tensor's own, where a signature renames it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from bevel.errors import InputError
from bevel.support.types import Array


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def alias(self) -> str | None: ...


def names_by_alias(tensors: Iterable[Named]) -> dict[str, str]:
    return {one.alias: one.name for one in tensors if one.alias is not None}


def without_aliases(given: Mapping[str, Any], tensors: Iterable[Named]) -> Mapping[str, Any]:
    """Keys are tensors, or their dynamic dimensions, as in "input[1]"."""
    names = names_by_alias(tensors)
    if not names:
        return given
    renamed: dict[str, Any] = {}
    for key, value in given.items():
        stem, bracket, axis = str(key).rpartition("[")
        name = names.get(key) or (names[stem] + bracket + axis if stem in names else key)
        if name in renamed:
            raise InputError(f"{name!r} was given twice, under both of its names.")
        renamed[name] = value
    return renamed


class Outputs(dict[str, Array]):
    """It lists each output once, by its name, and finds it by its alias too."""

    def __init__(self, arrays: Mapping[str, Array], names: Mapping[str, str]) -> None:
        super().__init__(arrays)
        self._names = names  # By alias.

    def __getitem__(self, key: str) -> Array:
        return super().__getitem__(self._names.get(key, key))

    def __delitem__(self, key: str) -> None:
        super().__delitem__(self._names.get(key, key))

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._names.get(key, key))

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(self._names.get(key, key), default)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(self._names.get(key, key), *default)

    def copy(self) -> Outputs:
        return Outputs(self, self._names)
