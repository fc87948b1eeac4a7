"""Brings together the three nodes of an attention, so that they can become one kernel."""

from __future__ import annotations

from collections import Counter, defaultdict

from bevel.ir.graph import Compute, Graph, Node, Tensor
from bevel.ir.patterns import as_product, reductions_in


def chain_attention(graph: Graph) -> None:
    """A product, a node over its rows and another product, each read only by the next."""
    readers = Counter(tensor for node in graph.all_nodes() for tensor in node.reads)
    private = {tensor for tensor, count in readers.items() if count == 1} - graph.boundary
    writers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.writes:
            writers[tensor].append(node)
    sole = {one: nodes[0] for one, nodes in writers.items() if len(nodes) == 1 and one in private}
    changing = set(graph.state)
    leading: dict[Node, list[Compute]] = {}
    for node in graph.nodes:
        earlier = _leading_to(node, sole)
        if (
            earlier
            and earlier[0] not in leading
            and changing.isdisjoint(earlier[0].reads + earlier[1].reads)
        ):
            leading[node] = earlier
    moved = {one for earlier in leading.values() for one in earlier}
    for one in moved:
        one.is_chained, one.output.order = True, None
    kept = (node for node in graph.nodes if node not in moved)
    graph.nodes[:] = [one for node in kept for one in (*leading.get(node, ()), node)]


def _leading_to(node: Node, sole: dict[Tensor, Node]) -> list[Compute]:
    reductions = reductions_in(node.value) if isinstance(node, Compute) else []
    product = as_product(reductions[0]) if len(reductions) == 1 else None
    weights = sole.get(product.left.attribute) if product else None
    if not (isinstance(weights, Compute) and _products_in(weights) == {False}):
        return []
    for scores in map(sole.get, weights.reads):
        is_product = isinstance(scores, Compute) and _products_in(scores) == {True}
        if is_product and isinstance(scores, Compute) and _is_attention(scores, weights, node):
            return [scores, weights]
    return []


def _products_in(node: Compute) -> set[bool]:
    return {as_product(one) is not None for one in reductions_in(node.value)}


def _is_attention(scores: Compute, weights: Compute, mixing: Node) -> bool:
    """Between layers with weights, a block of rows would fetch all those weights for itself."""
    factors = [
        load.attribute
        for node in (scores, mixing)
        for load in reductions_in(*node.expressions)[0].operands[0].operands
    ]
    is_alike = (scores.output.shape, scores.output.dtype) == (
        weights.output.shape,
        weights.output.dtype,
    )
    return is_alike and all(tensor.data is None for tensor in factors)
