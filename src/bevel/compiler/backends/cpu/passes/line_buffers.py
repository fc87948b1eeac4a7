"""Groups each GEMM whose result only a window reads with that window, to share a line buffer."""

from __future__ import annotations

from bevel.compiler.ir.graph import Compute, Graph, Group, Node
from bevel.compiler.ir.patterns import as_contraction, reductions_in
from bevel.compiler.ir.uses import Uses


def group_line_buffers(graph: Graph) -> None:
    uses, boundary = Uses(graph.nodes), graph.boundary

    def feeds_only(gemm: Compute, window: Compute) -> bool:
        is_private = uses.is_private(gemm.output) and gemm.output not in boundary
        return is_private and uses.readers[gemm.output] == [window]

    for block in graph.blocks():
        grouped: list[Node] = []
        for node in block:
            match grouped[-1:], node:
                case [Compute() as last], Compute() if feeds_only(last, node) and (
                    (_is_gemm(last), _is_gemm(node)) == (True, False)
                ):
                    grouped[-1] = Group("line buffer", [last, node])
                case _:
                    grouped.append(node)
        block[:] = grouped


def _is_gemm(node: Compute) -> bool | None:
    """None unless it has exactly one reduction."""
    reductions = reductions_in(node.value)
    if len(reductions) != 1:
        return None
    contraction = as_contraction(reductions[0])
    return bool(contraction and contraction.columns)
