"""Which part of a model to compile: a function of the file, and the tensors to end at."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from bevel.errors import InputError


@dataclass(frozen=True)
class Selection:
    signature: str | None = None
    outputs: tuple[str, ...] = ()

    @classmethod
    def of(cls, signature: object, outputs: object) -> Selection:
        """From the user's arguments."""
        if not isinstance(signature, str | None):
            raise InputError(f"signature is the name of a function, not {signature!r}.")
        if outputs is None:
            return cls(signature)
        given = [outputs] if isinstance(outputs, str) else outputs
        names = list(given) if isinstance(given, Iterable) else []
        if not names or not all(isinstance(name, str) for name in names):
            raise InputError(f"outputs is a list of one or more tensors' names, not {outputs!r}.")
        return cls(signature, tuple(dict.fromkeys(names)))

    def within(self, source: object) -> object:
        """What stands for this part of `source`, wherever a model is taken."""
        return source if self == Selection() else Selected(source, self)


class Selected(NamedTuple):
    source: object
    selection: Selection
