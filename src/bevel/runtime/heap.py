"""The allocator that a run uses for sizes that depend on data."""

from __future__ import annotations

import numpy as np

from bevel.artifact.memory import empty
from bevel.support.types import Array


class Heap:
    """Blocks are NumPy arrays, so an output needs no copy, and a failed run leaks nothing."""

    def __init__(self) -> None:
        self.blocks: dict[int, Array] = {}

    def __call__(self, address: int, size: int) -> int:
        """As `realloc`, with 0 for a null pointer."""
        old = self.blocks.pop(address) if address else np.empty(0, np.uint8)
        if not size:
            return 0
        block = old
        if size > old.size:
            capacity = max(size, old.size * 3 // 2)  # So that a growing stack is seldom copied.
            block = empty((capacity,), "uint8", "a tensor whose size depends on data")
            block[: old.size] = old
        self.blocks[block.ctypes.data] = block
        return int(block.ctypes.data)
