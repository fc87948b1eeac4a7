"""Works out once what several nodes would each work out, such as a decoder's angles and checks."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.expression import Expression, Load, variable
from bevel.compiler.ir.graph import Compute, Elementwise, Graph, Node, Require, Tensor, tensor_of
from bevel.compiler.ir.patterns import as_contraction, reductions_in
from bevel.compiler.ir.rewrite import rewrite_loads, substitute
from bevel.compiler.ir.uses import Uses


def remove_duplicates(graph: Graph) -> None:
    """Within each block. The first of equal nodes stays, and so the first of equal checks."""
    uses = Uses(graph.nodes)
    changing = {one for one, nodes in uses.writers.items() if len(nodes) > 1} | set(graph.state)
    fixed = changing | graph.boundary
    for block in graph.blocks():
        firsts: dict[Hashable, Node] = {}
        dropped: set[Node] = set()
        for node in block:
            if (key := _key_of(node, changing)) is None:
                continue
            first = firsts.setdefault(key, node)
            if first is not node and _can_drop(node, first, uses, fixed):
                for old, new in zip(node.writes, first.writes, strict=True):
                    for reader in uses.readers[old]:
                        reader.rewrite(functools.partial(_redirected, old, new))
                dropped.add(node)
        block[:] = [node for node in block if node not in dropped]


def _key_of(node: Node, changing: set[Tensor]) -> Hashable:
    """None for a node that has to stay. So does a GEMM, whose layout is chosen for its readers."""
    if not isinstance(node, Compute | Require) or not changing.isdisjoint(node.reads):
        return None
    if isinstance(node, Require):
        return node.condition
    reductions, output = reductions_in(node.value), node.output
    if node.corner or any(map(as_contraction, reductions)):
        return None
    summed = dict.fromkeys(axis for one in reductions for axis in one.axes)
    names: dict[Expression, Expression] = {
        axis: variable(f"k{number}", axis.extent) for number, axis in enumerate(summed)
    }
    value = substitute(node.value, names) if names else node.value
    return output.shape, output.encoding, output.order, node.axes, value


def _can_drop(node: Node, first: Node, uses: Uses, fixed: set[Tensor]) -> bool:
    readers = (reader for tensor in node.writes for reader in uses.readers[tensor])
    can_follow = all(isinstance(reader, Elementwise | Require) for reader in readers)
    return can_follow and fixed.isdisjoint([*node.writes, *first.writes])


def _redirected(old: Tensor, new: Tensor, root: Expression) -> Expression:
    def moved(one: Load) -> Expression:
        return load(new, one.indices, one.guard) if tensor_of(one) is old else one

    return rewrite_loads(root, moved)
