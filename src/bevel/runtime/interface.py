"""bevel_module.h and bevel_runtime.h, for ctypes, and the loading of native code."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from ctypes import POINTER, c_double, c_int32, c_int64, c_void_p
from enum import IntEnum
from pathlib import Path

from bevel import targets
from bevel.errors import DeviceError
from bevel.toolchain import Unit, build_library, libc_flags


class Status(IntEnum):
    OK = 0
    CHECK_FAILED = 1
    OUT_OF_MEMORY = 2
    HOST_TOO_OLD = 3


class ErrorRecord(ctypes.Structure):
    _fields_ = (("failure", c_int64), ("values", c_int64 * 4))


class Needs(ctypes.Structure):
    _fields_ = (
        ("size", c_int64),
        ("arena_bytes", c_int64),
        ("scratch_bytes", c_int64),
        ("output_dimensions", POINTER(c_int64)),
        ("error", ErrorRecord),
    )


Resize = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_int64)


class Context(ctypes.Structure):
    _fields_ = (
        ("size", c_int64),
        ("dimensions", POINTER(c_int64)),
        ("weights", c_void_p),
        ("arena", c_void_p),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
        ("state", c_void_p),
        ("inputs", POINTER(c_void_p)),
        ("outputs", POINTER(c_void_p)),
        ("output_dimensions", POINTER(c_int64)),
        ("parallel_for", c_void_p),
        ("parallel_for_data", c_void_p),
        ("resize", Resize),
        ("resize_data", c_void_p),
        ("error", ErrorRecord),
        ("kernel", c_int64),
    )


class Profiler(ctypes.Structure):
    _fields_ = (("pool", c_void_p), ("tallies", c_void_p))


class Library:
    """Native code, loaded from memory, so that a read-only or noexec file system is no obstacle."""

    def __init__(self, code: bytes) -> None:
        try:
            descriptor = os.memfd_create("bevel")
            with os.fdopen(descriptor, "wb", closefd=False) as stream:
                stream.write(code)
            self.functions = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        except OSError as error:
            raise DeviceError(f"this system refused to load the compiled code: {error}.") from error
        # The loader knows a library by its path, so that number must not be used again meanwhile.
        weakref.finalize(self, _unload, self.functions._handle, descriptor).atexit = False


def _unload(handle: int, descriptor: int) -> None:
    ctypes.CDLL(None).dlclose(c_void_p(handle))
    os.close(descriptor)


class Module(Library):
    def __init__(self, code: bytes) -> None:
        super().__init__(code)
        self.plan, self.run = self.functions.bevel_plan, self.functions.bevel_run
        self.plan.argtypes = (POINTER(c_int64), c_int64, POINTER(Needs))
        self.run.argtypes = (POINTER(Context),)
        self.plan.restype = self.run.restype = c_int32


@functools.cache
def runtime() -> Library:
    """Bevel's own C. It is built on first use, and then comes from the cache."""
    target = targets.resolve("host")
    flags = ("-O2", f"-DBEVEL_LANES={target.lanes}", *libc_flags(target))
    sources = sorted(Path(__file__).with_name("native").glob("*.c"))
    units = [Unit(path.stem, path.read_text(), flags) for path in sources]
    library = Library(build_library(units, target, may_import=True))
    library.functions.bevel_pool_create.argtypes = (c_int64,)
    library.functions.bevel_pool_create.restype = c_void_p
    library.functions.bevel_pool_destroy.argtypes = (c_void_p,)
    library.functions.bevel_measure_peak.restype = c_double
    return library


def address_of(function: str) -> int | None:
    return ctypes.cast(runtime().functions[function], c_void_p).value


class Pool:
    def __init__(self, threads: int) -> None:
        functions = runtime().functions
        self.handle: int = functions.bevel_pool_create(threads)
        if not self.handle:
            raise MemoryError
        # Not at exit: a daemon thread may still be in a run.
        weakref.finalize(self, functions.bevel_pool_destroy, self.handle).atexit = False
