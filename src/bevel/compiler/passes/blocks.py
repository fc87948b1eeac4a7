"""Suits weights in blocks to the GEMMs that read them, which a front end cannot know."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.expression import Expression, Load, find_all
from bevel.compiler.ir.graph import Graph, Loop, Tensor, nodes_in, tensor_of
from bevel.compiler.ir.patterns import Contraction, contraction_in
from bevel.compiler.ir.rewrite import rewrite_loads


def settle_blocks(graph: Graph) -> None:
    _turn_along_k(graph)
    _cut_between_columns(graph)
    _widen_in_loops(graph)


def _turn_along_k(graph: Graph) -> None:
    """With one scale for a whole matrix, its blocks may run either way."""
    turned: dict[Tensor, Tensor] = {}
    for gemm in filter(None, map(contraction_in, graph.all_nodes())):
        weights = tensor_of(gemm.right)
        is_across = weights.matrix and gemm.right.indices[0] in gemm.depth
        if is_across and weights.matrix and (matrix := weights.matrix.transposed()):
            turned.setdefault(weights, Tensor.in_blocks(f"{weights.name}_turned", matrix))

    def turn(one: Load) -> Expression:
        tensor = turned.get(tensor_of(one))
        return load(tensor, one.indices[::-1], one.guard) if tensor else one

    if turned:
        _redirect(graph, turn)


def _cut_between_columns(graph: Graph) -> None:
    """So that a GEMM with some columns, such as a gate's or a direction's, has a whole matrix."""
    spans: dict[Tensor, set[range]] = defaultdict(set)
    for node in graph.all_nodes():
        if any(tensor.matrix for tensor in node.own_reads):
            for one in find_all(Load, *node.expressions):
                if tensor_of(one).matrix:
                    spans[tensor_of(one)].add(_columns_of(one))
    parts = {
        (weights, span): Tensor.in_blocks(f"{weights.name}_{span.start}", weights.matrix.part(span))
        for weights, own in spans.items()
        for span in own
        if weights.matrix and 0 < len(span) < int(weights.shape[0]) >= sum(map(len, own))
    }

    def cut(one: Load) -> Expression:
        if one.source not in spans or (key := (tensor_of(one), _columns_of(one))) not in parts:
            return one
        column, k = one.indices
        return load(parts[key], (column - key[1].start, k), one.guard)

    if parts:
        _redirect(graph, cut)


def _columns_of(one: Load) -> range:
    low, high = index.bounds(one.indices[0])
    return range(int(max(low, 0)), int(min(high + 1, int(tensor_of(one).shape[0]))))


def _redirect(graph: Graph, change: Callable[[Load], Expression]) -> None:
    for node in graph.all_nodes():
        node.rewrite(lambda root: rewrite_loads(root, change))


def _widen_in_loops(graph: Graph) -> None:
    """A GEMM that cannot read them as they are would widen them again in each round."""
    for loop in (node for node in graph.all_nodes() if isinstance(node, Loop)):
        for gemm in filter(None, map(contraction_in, nodes_in(loop.body))):
            weights = tensor_of(gemm.right)
            if weights.matrix and not _is_plain(gemm):
                weights.data, weights.matrix, weights.encoding = weights.contents(), None, None


def _is_plain(gemm: Contraction) -> bool:
    return gemm.right.indices == (*gemm.columns, *gemm.depth)
