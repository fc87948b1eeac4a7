"""Runs Bevel's artifacts in this process, with only NumPy. `bevel runtime` builds it as a wheel."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

from bevel.artifact.decoder import Decoder
from bevel.artifact.interface import TensorInfo, interface_in
from bevel.errors import ArtifactError, BevelError, DeviceError, InputError, OutOfMemoryError
from bevel.runtime.in_process import InProcessSession
from bevel.runtime.native import Library, NativeModel
from bevel.runtime.runnable import RunnableModel as Model
from bevel.support.machine import thread_count
from bevel.support.system import system
from bevel.support.version import VERSION

__version__ = VERSION
__all__ = [
    "ArtifactError",
    "BevelError",
    "Decoder",
    "DeviceError",
    "InputError",
    "Model",
    "OutOfMemoryError",
    "TensorInfo",
    "load",
]


def load(artifact: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Loads a `.bevel` file. `threads` defaults to the usable cores, or to the big ones."""
    count = thread_count(threads)
    if not isinstance(artifact, str | os.PathLike):
        raise ArtifactError(f"load takes the path of an artifact, not {type(artifact)}.")
    model = NativeModel.of_file(_library(), artifact)
    return Model(InProcessSession(model, interface_in(model.sections()[1].tobytes()), count))


@functools.cache
def _library() -> Library:
    return Library(ctypes.CDLL(str(Path(__file__).with_name(f"_native{system.library_suffix}"))))
