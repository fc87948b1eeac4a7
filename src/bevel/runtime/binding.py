"""Outputs that go back in as the next run's inputs, such as a decoder's keys and values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from bevel.artifact import TensorInfo
from bevel.errors import InputError
from bevel.runtime import arrays
from bevel.runtime.session import Session
from bevel.support.types import Array


class Binding:
    """For one caller at a time. A run that fails leaves the values as they were."""

    def __init__(self, session: Session, pairs: Mapping[str, str]) -> None:
        manifest = session.manifest
        pairs = arrays.by_name(pairs, manifest.outputs, "output")
        arrays.by_name(dict.fromkeys(map(str, pairs.values())), manifest.inputs, "input")
        inputs = {name: one for one in manifest.inputs for name in (one.name, one.alias) if name}
        self._session, self._inputs = session, dict[str, TensorInfo]()  # By their outputs' names.
        for output in (info for info in manifest.outputs if info.name in pairs):
            self._add(output, inputs[str(pairs[output.name])])
        self._free = [info for info in manifest.inputs if info not in self._inputs.values()]
        self._returned = [info for info in manifest.outputs if info.name not in pairs]
        self._values: dict[str, Any] = {}  # By their inputs' names.

    def run(self, inputs: Any, out: Any, state: Array | None) -> dict[str, Array]:
        manifest = self._session.manifest
        expected = manifest.inputs if isinstance(inputs, Mapping | None) else self._free
        given = dict(arrays.by_name({} if inputs is None else inputs, expected, "input"))
        reused = None if out is None else arrays.by_name(out, self._returned, "unbound output")
        feed = (self._values or self._beginnings(given)) | given
        results = self._session.run_bound(feed, reused, state, self._inputs)
        self._values = {info.name: results.pop(name) for name, info in self._inputs.items()}
        return results

    def reset(self) -> None:
        self._values = {}

    def _add(self, output: TensorInfo, given: TensorInfo) -> None:
        if given in self._inputs.values():
            raise InputError(f"two outputs are bound to the input {given.name!r}. Choose one.")
        if not _can_feed(output, given):
            raise InputError(
                f"the output {arrays.describe(output)} cannot be bound to the input "
                f"{arrays.describe(given)}: their types, shapes or scales differ."
            )
        self._inputs[output.name] = given

    def _beginnings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Zeros. A dynamic dimension that no given input has, such as the cache's length, is 0."""
        sizes = arrays.sizes_in(self._session.manifest, given)
        return {
            info.name: np.full(arrays.shape_of(info, sizes), info.zero_point or 0, info.type)
            for info in self._inputs.values()
        }


def _can_feed(output: TensorInfo, given: TensorInfo) -> bool:
    first, second = (
        (one.type, len(one.shape), one.scale, one.zero_point) for one in (output, given)
    )
    return first == second and all(
        one == other or isinstance(one, str) or isinstance(other, str)
        for one, other in zip(output.shape, given.shape, strict=True)
    )
