"""Large blocks of memory, for weights, arenas and outputs."""

from __future__ import annotations

import math
import mmap
import threading
from collections.abc import Callable

import numpy as np

from bevel.errors import OutOfMemoryError
from bevel.support.machine import Headroom, require_memory, usable_cores
from bevel.support.resources import ALWAYS_GRANTED
from bevel.support.system import system
from bevel.support.text import show_bytes
from bevel.support.types import Array

_SHARED_BYTES = 2**27
_HUGE_PAGE = 2 * 2**20


def allocate(size: int, purpose: str) -> Array:
    """Zeroed bytes that start on a page: a huge one, where the block is large enough to gain."""
    return _granted(size, purpose, lambda: _mapped(size), require_memory)


def empty(shape: tuple[int, ...], dtype: str, purpose: str) -> Array:
    """As `numpy.empty`, within the limits on memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return _granted(size, purpose, lambda: np.empty(shape, dtype), _for_outputs.require)


def _granted(
    size: int, purpose: str, create: Callable[[], Array], require: Callable[[int, str], object]
) -> Array:
    """Pages count against a limit only once written, so each grant does that before the next."""
    try:
        if size <= ALWAYS_GRANTED:
            return create()
        with _granting:
            require(size, purpose)
            array = create()
            _touch(array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE])
            return array
    except (MemoryError, OSError, ValueError) as error:
        raise OutOfMemoryError(
            f"{purpose} needs {show_bytes(size)}, which the system refused: {error}."
        ) from error


def _touch(pages: Array) -> None:
    """The system clears each page as it is first written, so cores share a large block."""
    if pages.size * mmap.PAGESIZE < _SHARED_BYTES:
        pages.fill(0)
        return
    from concurrent.futures import ThreadPoolExecutor  # Loading a model must be quick.

    with ThreadPoolExecutor(cores := usable_cores()) as pool:
        list(pool.map(lambda part: np.copyto(part, 0), np.array_split(pages, cores)))


def _mapped(size: int) -> Array:
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    block = mmap.mmap(-1, max(size + slack, 1), access=system.private_access)
    memory = np.frombuffer(block, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE if slack else 0
    if slack:
        system.ask_for_huge_pages(block, start, size - size % _HUGE_PAGE)
    return memory[start : start + size]


_for_outputs = Headroom()
_granting = threading.RLock()
system.at_fork(  # No other thread may hold it then.
    before=_granting.acquire,
    after_in_parent=_granting.release,
    after_in_child=_granting.release,
)
