"""What a module answers, wherever it runs: its plan for some sizes, or why it failed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from bevel.artifact.interface import TensorInfo
from bevel.artifact.manifest import Manifest
from bevel.errors import ArtifactError, BevelError, InputError, OutOfMemoryError
from bevel.support.text import show_bytes

_SMALL_BYTES = 2**16


class Status(IntEnum):
    OK = 0
    CHECK_FAILED = 1
    OUT_OF_MEMORY = 2
    HOST_TOO_OLD = 3
    STOPPED = 4


@dataclass(frozen=True)
class RunPlan:
    dimensions: tuple[int, ...]
    arena_bytes: int
    scratch_bytes: int
    output_shapes: list[tuple[int, ...]]  # -1 is a size that depends on data.
    output_bytes: int  # Of those that do not.
    has_open_outputs: bool
    # The shape and type of each, if all are known and too small to need a look at free memory.
    small_outputs: list[tuple[tuple[int, ...], np.dtype[Any]]]

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        dimensions: tuple[int, ...],
        arena_bytes: int,
        scratch_bytes: int,
        sizes: Sequence[int],
    ) -> RunPlan:
        shapes = shapes_in(manifest, sizes)
        output_bytes = sum(map(_known_bytes, manifest.outputs, shapes))
        is_open, types = -1 in sizes, (np.dtype(info.type) for info in manifest.outputs)
        small = (
            [] if is_open or output_bytes > _SMALL_BYTES else list(zip(shapes, types, strict=True))
        )
        return cls(dimensions, arena_bytes, scratch_bytes, shapes, output_bytes, is_open, small)

    @property
    def working_bytes(self) -> int:
        return self.arena_bytes + self.scratch_bytes

    def bytes_of(self, manifest: Manifest, outputs: Iterable[int]) -> int:
        return sum(_known_bytes(manifest.outputs[at], self.output_shapes[at]) for at in outputs)


def _known_bytes(info: TensorInfo, shape: tuple[int, ...]) -> int:
    return 0 if -1 in shape else math.prod(shape) * np.dtype(info.type).itemsize


def shapes_in(manifest: Manifest, sizes: Iterable[int]) -> list[tuple[int, ...]]:
    """From the dimensions of all outputs in turn."""
    remaining = iter(sizes)
    return [tuple(itertools.islice(remaining, len(one.shape))) for one in manifest.outputs]


def error_for(
    manifest: Manifest,
    status: int,
    number: int,
    values: Sequence[int],
    dimensions: Sequence[int] | None = None,
    device: str | None = None,
) -> BevelError:
    """`number` and `values` are the error record. `dimensions` are given if it was the plan's."""
    if status == Status.OUT_OF_MEMORY and values[1]:
        return OutOfMemoryError(
            f"a context of {values[1]} tokens needs {show_bytes(values[0])} more for its KV cache "
            f"than {device or 'this machine'} can give. Use a shorter context, or free some memory."
        )
    if status == Status.OUT_OF_MEMORY:
        return OutOfMemoryError(
            f"{f'the agent on {device}' if device else 'the run'} could not get "
            f"{show_bytes(values[0])}. Use smaller inputs or a smaller model, or free some memory."
        )
    if status != Status.CHECK_FAILED or not 0 <= number < len(manifest.failures):
        return ArtifactError("the artifact needs a newer Bevel. Upgrade, or compile it again.")
    failure, what = manifest.failures[number], "these inputs"
    if dimensions is not None:
        pairs = zip(manifest.dimensions, dimensions, strict=True)
        sizes = dict.fromkeys(f"{dimension.name}={size}" for dimension, size in pairs)
        what = f"the sizes {', '.join(sizes)}"
    return InputError(f"{failure.subject} cannot take {what}: {failure.message.format(*values)}.")
