"""bevel_module.h and runtime.h, for ctypes, and the loading of native code."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_int32, c_int64, c_void_p

from bevel import targets
from bevel.errors import DeviceError, OutOfMemoryError
from bevel.support.types import Array
from bevel.toolchain.native import build_runtime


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


class ModuleContext(ctypes.Structure):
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
        ("resize", c_void_p),
        ("resize_data", c_void_p),
        ("should_stop", c_void_p),
        ("should_stop_data", c_void_p),
        ("error", ErrorRecord),
        ("kernel", c_int64),
    )


class NativeLibrary:
    """Native code, loaded from memory, so that a read-only or noexec file system is no obstacle."""

    _numbers = itertools.count()

    def __init__(self, code: bytes) -> None:
        # The loader takes a path that it has seen for the same library, and descriptors' numbers
        # come again. So each load spells the path in its own way, by the bits of a count.
        detour = f"{next(self._numbers):b}".replace("0", "/").replace("1", "./")
        try:
            with os.fdopen(os.memfd_create("bevel"), "wb") as stream:
                stream.write(code)
                stream.flush()
                self.functions = ctypes.CDLL(f"/proc/self/fd/{detour}{stream.fileno()}")
        except OSError as error:
            raise DeviceError(f"this system refused to load the compiled code: {error}.") from error
        handle = c_void_p(self.functions._handle)
        weakref.finalize(self, ctypes.pythonapi.dlclose, handle).atexit = False


class NativeModule(NativeLibrary):
    def __init__(self, code: bytes) -> None:
        super().__init__(code)
        self._plan = self.functions.bevel_plan
        self._run = ctypes.cast(self.functions.bevel_run, c_void_p).value
        self._plan.argtypes, self._plan.restype = (
            (POINTER(c_int64), c_int64, POINTER(Needs)),
            c_int32,
        )
        # Of this kind, a function is called with the lock held, and may raise.
        kind = ctypes.PYFUNCTYPE(c_int32, ctypes.py_object)
        self._run_for_python = kind(("bevel_run_for_python", runtime().functions))

    def plan(self, dimensions: ctypes.Array[c_int64], threads: int, needs: Needs) -> int:
        return int(self._plan(dimensions, threads, needs))

    def run(
        self,
        context: int,
        heap: Callable[[int, int], int],
        inputs: list[Array],
        outputs: list[Array | None],
    ) -> int:
        """`context` is an address. It raises whatever `heap` or a signal's handler does."""
        is_main = threading.get_ident() == threading.main_thread().ident
        status: int = self._run_for_python((self._run, context, heap, inputs, outputs, is_main))
        return status


@functools.cache
def runtime() -> NativeLibrary:
    """Bevel's own C. It is built on first use, and then comes from the cache."""
    library = NativeLibrary(build_runtime(targets.resolve("host")))
    library.functions.bevel_pool_create.argtypes = (c_int64,)
    library.functions.bevel_pool_create.restype = c_void_p
    library.functions.bevel_pool_destroy.argtypes = (c_void_p,)
    return library


def address_of(function: str) -> int | None:
    return ctypes.cast(runtime().functions[function], c_void_p).value


class Pool:
    def __init__(self, threads: int) -> None:
        functions = runtime().functions
        self.handle: int = functions.bevel_pool_create(threads)
        if not self.handle:
            raise OutOfMemoryError("there is no memory left for a thread pool. Free some.")
        # Not at exit: a daemon thread may still be in a run.
        weakref.finalize(self, functions.bevel_pool_destroy, self.handle).atexit = False
