"""The use-def analysis: which nodes read and write each tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from bevel.compiler.ir.graph import Node, Tensor, nodes_in


class Uses:
    """In the order of the code, within a block and all the blocks inside it.

    With `is_flat`, a loop or a branch counts as one node that does all that its blocks do.
    """

    def __init__(self, block: Sequence[Node], is_flat: bool = False) -> None:
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        self.writers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in block if is_flat else nodes_in(block):
            for tensor in node.reads if is_flat else node.own_reads:
                self.readers[tensor].append(node)
            for tensor in node.writes if is_flat else node.own_writes:
                self.writers[tensor].append(node)

    def is_private(self, tensor: Tensor) -> bool:
        """Whether it passes from one node to one other."""
        return len(self.writers[tensor]) == len(self.readers[tensor]) == 1

    def local_to(self, block: Sequence[Node]) -> set[Tensor]:
        """The tensors that a part of the code writes, and that nothing else reads or writes."""
        part = Uses(block)
        return {
            one
            for one, writers in part.writers.items()
            if (writers, part.readers[one]) == (self.writers[one], self.readers[one])
        }
