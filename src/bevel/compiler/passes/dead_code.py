"""Removes nodes whose results nothing uses. Checks always stay."""

from __future__ import annotations

from bevel.compiler.ir.graph import Graph, If, Node
from bevel.compiler.ir.uses import Uses


def remove_dead_code(graph: Graph) -> None:
    writers = Uses(graph.nodes).writers
    live = {node for node in graph.all_nodes() if not node.own_writes}
    needed = [*graph.outputs.values(), *graph.state]
    needed += (tensor for node in live for tensor in node.own_reads)
    while needed:
        for node in writers.pop(needed.pop(), []):
            live.add(node)
            needed += node.reads
    for block in reversed(list(graph.blocks())):
        block[:] = [node for node in block if node in live and not _is_empty(node)]


def _is_empty(node: Node) -> bool:
    return isinstance(node, If) and not any(node.blocks)
