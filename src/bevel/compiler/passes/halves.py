"""Chooses where float16 and bfloat16 stay as they are, and where a float32 copy is worth having."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable

from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.encodings import as_half, is_widened
from bevel.compiler.ir.expression import Load
from bevel.compiler.ir.graph import Compute, Graph, Group, Node, Tensor, copy_of, tensor_of
from bevel.compiler.ir.patterns import Contraction, contraction_in
from bevel.compiler.ir.rewrite import substitute
from bevel.targets import Target

_MOST_GROWTH = 0.03  # The share that weights may gain by widening the smallest.


def keep_weights_narrow(graph: Graph, target: Target) -> None:
    """But for the smallest, such as biases, which take little room and are read most often."""
    nodes = list(graph.all_nodes())
    constants = {one for node in nodes for one in node.own_reads if one.data is not None}
    if not (halves := {one for one in constants if one.half and not one.encoding}):
        return
    totals = Counter[int]()  # By size, so that equal layers still share a kernel.
    for tensor in halves:
        totals[int(tensor.size)] += int(tensor.size)
    room, sizes = _MOST_GROWTH * totals.total(), sorted(totals)
    growths = itertools.accumulate(totals[size] for size in sizes)
    small = {size for size, growth in zip(sizes, growths, strict=True) if growth <= room}
    for tensor in halves.difference(*(_wanted_wide(node, target) for node in nodes)):
        assert tensor.half
        tensor.encoding = None if int(tensor.size) in small else as_half(tensor.half)


def _wanted_wide(node: Node, target: Target) -> list[Tensor]:
    """A group has no room to widen weights in just once. Other kinds of node read few."""
    if isinstance(node, Group):
        return [one for one in node.reads if one.half and not target.isa.widens_quickly(one.half)]
    return [] if isinstance(node, Compute) else node.own_reads


def widen_left_operands(graph: Graph) -> None:
    """A GEMM takes its left elements one at a time, and again for each panel."""
    _widen(graph, lambda found: [found.left] if found.columns else [])


def widen_operands(graph: Graph) -> None:
    """Of every GEMM and convolution, for targets that take long over each element."""
    _widen(graph, lambda found: [found.left, found.right])


def _widen(graph: Graph, chosen: Callable[[Contraction], Iterable[Load]]) -> None:
    """One copy serves a whole block, since only inputs and finished outputs are narrow so far."""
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
