"""Suits weights in blocks to the GEMMs that read them, which a front end cannot know."""

from __future__ import annotations

from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.expression import Expression, Load
from bevel.compiler.ir.graph import Graph, Loop, Tensor, nodes_in, tensor_of
from bevel.compiler.ir.patterns import Contraction, contraction_in
from bevel.compiler.ir.rewrite import rewrite_loads


def settle_blocks(graph: Graph) -> None:
    _turn_along_k(graph)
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

    for node in graph.all_nodes() if turned else ():
        node.rewrite(lambda root: rewrite_loads(root, turn))


def _widen_in_loops(graph: Graph) -> None:
    """A GEMM that cannot read them as they are would widen them again in each round."""
    for loop in (node for node in graph.all_nodes() if isinstance(node, Loop)):
        for gemm in filter(None, map(contraction_in, nodes_in(loop.body))):
            weights = tensor_of(gemm.right)
            if weights.matrix and not _is_plain(gemm):
                weights.data, weights.matrix, weights.encoding = weights.contents(), None, None


def _is_plain(gemm: Contraction) -> bool:
    return gemm.right.indices == (*gemm.columns, *gemm.depth)
