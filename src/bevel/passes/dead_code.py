"""Removes nodes whose results nothing uses. Checks always stay."""

from __future__ import annotations

from collections import defaultdict

from bevel.ir.graph import Graph, If, Node, Tensor


def remove_dead_code(graph: Graph) -> None:
    writers: dict[Tensor, list[Node]] = defaultdict(list)
    live: set[Node] = set()
    needed = [*graph.outputs.values(), *graph.state]
    for node in graph.all_nodes():
        if not node.own_writes:
            live.add(node)
            needed += node.own_reads
        else:
            writers[node.writes[0]].append(node)
    while needed:
        for node in writers.pop(needed.pop(), []):
            live.add(node)
            needed += node.reads
    for block in reversed(list(graph.blocks())):
        block[:] = [node for node in block if node in live and not _is_empty(node)]


def _is_empty(node: Node) -> bool:
    return isinstance(node, If) and not any(node.blocks)
