"""Marks each product whose result only a window reads, so that the two can become one kernel."""

from __future__ import annotations

import itertools

from bevel.ir.graph import Compute, Graph, Node, Tensor
from bevel.ir.patterns import as_product, reductions_in
from bevel.ir.uses import private_tensors


def chain_lines(graph: Graph) -> None:
    private = private_tensors(graph)
    for block in graph.blocks():
        _mark(block, private)


def _mark(block: list[Node], private: set[Tensor]) -> None:
    is_taken = False
    for node, following in itertools.pairwise(block):
        if not isinstance(node, Compute):
            is_taken = False
            continue
        if not (is_taken or node.is_chained) and node.output in private.intersection(
            following.reads
        ):
            node.is_chained = (_has_columns(node), _has_columns(following)) == (True, False)
        is_taken = node.is_chained


def _has_columns(node: Node) -> bool | None:
    """Whether its one reduction is a matrix product. None unless it has exactly one."""
    if not isinstance(node, Compute) or node.is_chained:
        return None
    reductions = reductions_in(node.value)
    if len(reductions) != 1:
        return None
    product = as_product(reductions[0])
    return bool(product and product.columns)
