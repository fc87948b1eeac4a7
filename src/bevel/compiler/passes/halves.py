"""Chooses where float16 and bfloat16 stay as they are, and where a float32 copy is worth having."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.encodings import is_widened
from bevel.compiler.ir.expression import Load
from bevel.compiler.ir.graph import Compute, Graph, Node, Tensor, copy_of, tensor_of
from bevel.compiler.ir.patterns import Contraction, contraction_in
from bevel.compiler.ir.rewrite import substitute


def widen_left_operands(graph: Graph) -> None:
    """A GEMM takes its left elements one at a time, and again for each panel."""
    _widen(graph, lambda found: [found.left] if found.columns else [])


def widen_operands(graph: Graph) -> None:
    """Of every GEMM and convolution, for targets that take long over each element."""
    _widen(graph, lambda found: [found.left, found.right])


def _widen(graph: Graph, chosen: Callable[[Contraction], Iterable[Load]]) -> None:
    """Only inputs are narrow so far, and nothing writes those."""
    if not any(is_widened(tensor.encoding) for tensor in graph.inputs.values()):
        return
    for block in graph.blocks():
        result: list[Node] = []
        copies: dict[Tensor, Tensor] = {}
        for node in block:
            contraction = contraction_in(node)
            for old in chosen(contraction) if contraction else ():
                if not is_widened((narrow := tensor_of(old)).encoding):
                    continue
                assert isinstance(node, Compute)
                if narrow not in copies:
                    name = f"{narrow.name}_for_{node.output.name}"
                    copies[narrow] = Tensor(name, narrow.dtype, narrow.shape, order=narrow.order)
                    result.append(copy_of(narrow, copies[narrow], node.origins))
                new = load(copies[narrow], old.indices, old.guard)
                node.value = substitute(node.value, {old: new})
            result.append(node)
        block[:] = result
