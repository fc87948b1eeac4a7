"""How many nodes read and write each tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from bevel.ir.graph import Graph, Node, Tensor, nodes_in


class Uses:
    """In a block, and in all the blocks inside it."""

    def __init__(self, block: Sequence[Node]) -> None:
        nodes = list(nodes_in(block))
        self.readers = Counter(tensor for node in nodes for tensor in node.own_reads)
        self.writers = Counter(tensor for node in nodes for tensor in node.own_writes)

    def local_to(self, block: Sequence[Node]) -> set[Tensor]:
        """The tensors that a part of it writes, and that nothing else reads or writes."""
        part = Uses(block)
        return {
            one
            for one, count in part.writers.items()
            if (count, part.readers[one]) == (self.writers[one], self.readers[one])
        }


def private_tensors(graph: Graph) -> set[Tensor]:
    """Those that pass from one node to one other."""
    uses = Uses(graph.nodes)
    single = {one for one, count in uses.writers.items() if count == uses.readers[one] == 1}
    return single - graph.boundary
