"""Caches: outputs that begin with an input, and so can grow in place where the two are bound."""

from __future__ import annotations

from dataclasses import dataclass

from bevel.compiler.ir.expression import Expression, symbol
from bevel.compiler.ir.graph import Node, Tensor

# Not 0 if the last `Extend` has left its cache in the memory of its past.
IN_PLACE = symbol("is_in_place", "in place", 1)
PAST_THE_LIMIT = "a context of {} tokens is past the model's limit of {}. Use a shorter one"


@dataclass(eq=False)
class Cache:
    past: Tensor  # An input.
    present: Tensor  # An output.
    axis: int | None  # That it grows or changes along. None if runs only pass it through.
    pitch: Expression  # A symbol for the positions that it has room for along that axis.


@dataclass(eq=False)
class Extend(Node):
    """Has the host find memory for a cache, before anything writes it. Sets its pitch."""

    cache: Cache
    tensors: list[Tensor]  # The present and its aliases. The first one's sizes are known by here.
    keeps_past: bool  # Otherwise this branch of the model starts the cache anew.
    # Where a scatter will write, for each index of the outer axes. A run that fails is undone.
    positions: Tensor | None = None

    @property
    def reads(self) -> list[Tensor]:
        return [self.positions] if self.positions else []

    @property
    def writes(self) -> list[Tensor]:
        return self.tensors
