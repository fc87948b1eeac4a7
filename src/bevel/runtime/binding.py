"""Outputs that go back in as the next run's inputs, such as a decoder's keys and values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bevel.artifact.decoder import growing_axes
from bevel.artifact.interface import Interface, TensorInfo
from bevel.errors import InputError
from bevel.runtime import arrays


class Binding:
    """The user's pairs, checked. A session has their values."""

    def __init__(self, interface: Interface, pairs: Mapping[str, str]) -> None:
        pairs = arrays.by_name(pairs, interface.outputs, "output")
        arrays.by_name(dict.fromkeys(map(str, pairs.values())), interface.inputs, "input")
        inputs = {name: one for one in interface.inputs for name in (one.name, one.alias) if name}
        self.inputs = dict[str, TensorInfo]()  # By their outputs' names.
        for output in (info for info in interface.outputs if info.name in pairs):
            self._add(output, inputs[str(pairs[output.name])])
        self.pairs = {output: info.name for output, info in self.inputs.items()}
        caches = {one.input for one in interface.caches if self.pairs.get(one.output) == one.input}
        # The axes that grow in place, by input.
        self.growing = {name: at for name, at in growing_axes(interface).items() if name in caches}
        self._all = interface.inputs
        self._free = [info for info in interface.inputs if info not in self.inputs.values()]
        self._returned = [info for info in interface.outputs if info.name not in pairs]

    def named(self, inputs: Any, out: Any) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        """A run's arguments by name. A bare array is the one input or output that is not bound."""
        expected = self._all if isinstance(inputs, Mapping | None) else self._free
        given = arrays.by_name({} if inputs is None else inputs, expected, "input")
        return given, None if out is None else arrays.by_name(out, self._returned, "unbound output")

    def _add(self, output: TensorInfo, given: TensorInfo) -> None:
        if given in self.inputs.values():
            raise InputError(f"two outputs are bound to the input {given.name!r}. Choose one.")
        if not _can_feed(output, given):
            raise InputError(
                f"the output {arrays.describe(output)} cannot be bound to the input "
                f"{arrays.describe(given)}: their types, shapes or scales differ."
            )
        self.inputs[output.name] = given


def _can_feed(output: TensorInfo, given: TensorInfo) -> bool:
    first, second = (
        (one.type, len(one.shape), one.scale, one.zero_point) for one in (output, given)
    )
    return first == second and all(
        one == other or isinstance(one, str) or isinstance(other, str)
        for one, other in zip(output.shape, given.shape, strict=True)
    )
