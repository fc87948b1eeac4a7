"""Removes nodes whose results nothing uses. Checks always stay."""

from __future__ import annotations

from collections import defaultdict

from bevel.ir.graph import Graph, Loop, Node, Tensor


def remove_dead_code(graph: Graph) -> None:
    writers: dict[Tensor, list[Node]] = defaultdict(list)
    live: set[Node] = set()
    needed = [*graph.outputs.values(), *graph.state]
    for node in graph.all_nodes():
        if isinstance(node, Loop) or not node.writes:
            live.add(node)
            needed += [tensor for one in node.expressions for tensor in one.sources]
        else:
            writers[node.writes[0]].append(node)
    while needed:
        for node in writers.pop(needed.pop(), []):
            live.add(node)
            needed += node.reads
    for block in graph.blocks():
        block[:] = [node for node in block if node in live]
