"""Large blocks of memory, for weights and arenas."""

from __future__ import annotations

import mmap
from contextlib import suppress

import numpy as np

from bevel.errors import OutOfMemoryError
from bevel.ir.types import Array
from bevel.targets.host import require_memory, show_bytes

_HUGE_PAGE = 2 * 2**20


def allocate(size: int, purpose: str) -> Array:
    """Zeroed bytes that start on a page: a huge one, where the block is large enough to gain."""
    require_memory(size, purpose)
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    try:
        block = mmap.mmap(-1, max(size + slack, 1), access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(
            f"{purpose} needs {show_bytes(size)}, which the system refused. Free some memory."
        ) from error
    memory = np.frombuffer(block, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE if slack else 0
    with suppress(AttributeError, OSError):  # Only Linux has them, and not every build of it.
        if slack:
            block.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memory[start : start + size]
