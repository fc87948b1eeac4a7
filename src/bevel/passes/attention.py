"""Brings together the three nodes of an attention, so that they can become one kernel."""

from __future__ import annotations

from bevel.ir.graph import Compute, Graph, Node, Tensor
from bevel.ir.patterns import as_product, reductions_in
from bevel.ir.uses import private_tensors


def chain_attention(graph: Graph) -> None:
    """A product, a node over its rows and another product, each read only by the next."""
    private = private_tensors(graph)
    for block in graph.blocks():
        block[:] = _chained(block, private, set(graph.state))


def _chained(block: list[Node], private: set[Tensor], changing: set[Tensor]) -> list[Node]:
    sole = {one: node for node in block for one in node.own_writes if one in private}
    leading: dict[Node, list[Compute]] = {}
    for node in block:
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
    kept = (node for node in block if node not in moved)
    return [one for node in kept for one in (*leading.get(node, ()), node)]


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
