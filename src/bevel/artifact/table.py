"""A manifest as the C runtime wants it. `native/runtime/table.c` reads the table."""

from __future__ import annotations

import struct

import numpy as np

from bevel import targets
from bevel.artifact.interface import TensorInfo
from bevel.artifact.manifest import Failure, KernelCall, Manifest
from bevel.artifact.records import listing, number, numbers, text
from bevel.support.text import printable
from bevel.targets import portable

_NODES_NAMED = 3


def table_of(manifest: Manifest) -> bytes:
    system = manifest.system
    return b"".join(
        [
            number(manifest.interface_version),
            *map(text, (system.target, system.operating_system, system.architecture)),
            listing(_feature(system.target, one) for one in system.features if not manifest.static),
            listing(text(one.name) for one in manifest.dimensions),
            listing(_tensor(one, input_sizes(manifest, one)) for one in manifest.inputs),
            listing(_tensor(one, output_sizes(one)) for one in manifest.outputs),
            number(manifest.state_bytes),
            listing(text(failure_text(one)) for one in manifest.failures),
            listing(text(kernel_name(manifest, one)) for one in manifest.kernels),
            number(manifest.context_limit or 0),
        ]
    )


def input_sizes(manifest: Manifest, info: TensorInfo) -> list[int]:
    """-1 - N stands for the dynamic dimension N."""
    return [
        size if isinstance(size, int) else -1 - manifest.open_axes[info.name, axis]
        for axis, size in enumerate(info.shape)
    ]


def output_sizes(info: TensorInfo) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in info.shape]


def failure_text(failure: Failure, refused: str = "\2") -> str:
    """The runtime puts a value for each byte of 1, and the inputs or their sizes for a 2."""
    message = "\1".join(map(printable, failure.message.split("{}")))
    return f"{printable(failure.subject)} cannot take {refused}: {message}."


def kernel_name(manifest: Manifest, call: KernelCall) -> str:
    nodes = [f"{manifest.nodes[at].operator} {manifest.nodes[at].name!r}" for at in call.nodes]
    named = [*nodes[:_NODES_NAMED], *["..."] * (len(nodes) > _NODES_NAMED)]
    return printable(", ".join(named) or call.function)


def _feature(target: str, name: str) -> bytes:
    alone = targets.resolve(target).with_isa(features=(name,))
    return text(name) + numbers(portable.feature_masks(alone))


def _tensor(info: TensorInfo, sizes: list[int]) -> bytes:
    kind = text(info.type) + number(np.dtype(info.type).itemsize)
    grid = struct.pack("<dq", info.scale or 0, info.zero_point or 0)
    return text(info.name) + kind + numbers(sizes) + grid
