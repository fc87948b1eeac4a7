"""The allocator that a run uses for sizes that depend on data."""

from __future__ import annotations

import numpy as np

from bevel.ir.types import Array
from bevel.targets.host import require_memory


class Heap:
    """Blocks are NumPy arrays, so an output needs no copy, and a failed run leaks nothing."""

    def __init__(self) -> None:
        self.blocks: dict[int, Array] = {}
        self.failure: BaseException | None = None

    def clear(self) -> None:
        self.blocks.clear()
        self.failure = None

    def __call__(self, _: int, address: int | None, size: int) -> int | None:
        try:
            return self._resize(address, size)
        except BaseException as error:  # It cannot pass through C, so it is raised after the run.
            self.failure = error
            return None

    def _resize(self, address: int | None, size: int) -> int | None:
        old = self.blocks.pop(address) if address else np.empty(0, np.uint8)
        if not size:
            return None
        block = old
        if size > old.size:
            capacity = max(size, old.size * 3 // 2)  # So that a growing stack is seldom copied.
            require_memory(capacity, "a tensor whose size depends on data")
            block = np.empty(capacity, np.uint8)
            block[: old.size] = old
        self.blocks[block.ctypes.data] = block
        return int(block.ctypes.data)
