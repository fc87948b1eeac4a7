"""Which tensors of a model depend on which, to find where it can be cut."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from bevel.errors import InputError

_CUTS_SHOWN = 24


class DataflowStep(NamedTuple):
    """A node of either format, by its tensors' names."""

    reads: Collection[str]
    writes: Collection[str]


class Dataflow(NamedTuple):
    inputs: Sequence[str]
    steps: Sequence[DataflowStep]  # In running order.
    outputs: Sequence[str]

    def require_known(self, names: Iterable[str]) -> None:
        known = {*self.inputs, *self.outputs}.union(*(step.writes for step in self.steps))
        for name in names:
            if name not in known:
                close = difflib.get_close_matches(name, sorted(known), 1)
                raise InputError(
                    f"no node of the model's main graph gives a tensor {name!r} to end at."
                    + (f" Did you mean {close[0]!r}?" if close else "")
                )

    def behind(self, names: Iterable[str]) -> set[str]:
        """These tensors, and all that they are computed from."""
        needed = set(names)
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.writes):
                needed.update(step.reads)
        return needed

    def ahead_of(self, names: Iterable[str]) -> set[str]:
        """These tensors, and all that is computed from them."""
        reached = set(names)
        for step in self.steps:
            if not reached.isdisjoint(step.reads):
                reached.update(step.writes)
        return reached

    def advice_to_avoid(self, names: Iterable[str]) -> str:
        """How to keep as much of the model as does not depend on these tensors, if any does."""
        lost = self.ahead_of(names)
        kept = self.ahead_of(self.inputs) - lost - set(self.inputs)
        losers = (step for step in self.steps if not lost.isdisjoint(step.writes))
        ends = [*(name for step in losers for name in step.reads), *self.outputs]
        cuts = [f"--cut {shlex.quote(name)}" for name in dict.fromkeys(ends) if name in kept]
        if not (lost and cuts):
            return ""
        more = f" and {len(cuts) - _CUTS_SHOWN} more" if cuts[_CUTS_SHOWN:] else ""
        return (
            "To compile the rest, end the model at these tensors (in Python, with outputs=): "
            f"{' '.join(cuts[:_CUTS_SHOWN])}{more}"
        )
