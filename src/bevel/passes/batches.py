"""Takes the items of a batch through a run of layers one at a time.

Those layers then hold one item's tensors in place of the whole batch's, and find them in the cache.
A layer that has little work for each item stays whole, since there the batch shares its weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from bevel import limits
from bevel.ir.arithmetic import load
from bevel.ir.expression import ONE, ZERO, Expression, Opcode, find, symbol
from bevel.ir.graph import Compute, Graph, Loop, Node, Tensor, points_in
from bevel.ir.patterns import as_product, reductions_in
from bevel.ir.rewrite import bind, estimate, rewrite_loads
from bevel.ir.uses import Uses

_FEWEST_ROWS = 512  # Of a product, for one item: with these, fetching its weights costs little.
_SMALLEST_SAVING = 2**19  # In bytes: the largest tensor of one item.


def loop_over_batches(graph: Graph) -> None:
    uses, numbers = Uses(graph.nodes), itertools.count()

    def looped(run: list[Node]) -> list[Node]:
        members, number = [node for node in run if isinstance(node, Compute)], next(numbers)
        inner = uses.local_to(members) - graph.boundary if len(members) > 1 else set()
        sizes = (
            estimate(one.size // one.shape[0], graph.dimensions) * one.stored.size for one in inner
        )
        is_worthwhile = max(sizes, default=0) >= _SMALLEST_SAVING
        return [_as_loop(members, inner, f"item{number}")] if is_worthwhile else run

    for block in list(graph.blocks()):  # Without the loops that this makes.
        block[:] = [node for run in _runs(block, graph) for node in looped(run)]


def _runs(block: list[Node], graph: Graph) -> list[list[Node]]:
    """Neighbours with the same batch, of which each reads the others' results only for its item."""
    runs: list[list[Node]] = []
    batch, written = None, set[Tensor]()
    for nodes in _units(block):
        sizes = {_batch_of(node, graph) for node in nodes}
        size = sizes.pop() if len(sizes) == 1 else None
        own = {tensor for node in nodes for tensor in node.writes}
        if size is None or not all(_keeps_to_its_item(node, own) for node in nodes):
            runs += [[node] for node in nodes]
            batch = None
            continue
        if size is not batch or not all(_keeps_to_its_item(node, written) for node in nodes):
            runs.append([])
            batch, written = size, set()
        runs[-1] += nodes
        written |= own
    return runs


def _units(nodes: Sequence[Node]) -> list[list[Node]]:
    """Chained nodes stay together."""
    ends = [
        at + 1 for at, one in enumerate(nodes) if not (isinstance(one, Compute) and one.is_chained)
    ]
    return [list(nodes[start:end]) for start, end in itertools.pairwise([0, *ends])]


def _batch_of(node: Node, graph: Graph) -> Expression | None:
    """None if the node should stay whole."""
    if not isinstance(node, Compute) or not node.axes or node.axes[0] is ZERO:
        return None
    item, *rest = node.axes
    is_planned = all(
        one.is_constant or one in graph.dimensions
        for one in find(Opcode.SYMBOL, *node.output.shape)
    )
    if not is_planned or node.destination[0] is not item or item.extent is not node.output.shape[0]:
        return None
    for product in filter(None, map(as_product, reductions_in(node.value))):
        rows = points_in(axis for axis in rest if axis not in product.columns)
        has_weights = any(one.attribute.data is not None for one in (product.left, product.right))
        if has_weights and estimate(rows, graph.dimensions) < _FEWEST_ROWS:
            return None
    return item.extent


def _keeps_to_its_item(node: Node, tensors: set[Tensor]) -> bool:
    assert isinstance(node, Compute)
    loads = (one for one in find(Opcode.LOAD, node.value) if one.attribute in tensors)
    return all(one.operands[1] is node.axes[0] for one in loads)


def _as_loop(members: Sequence[Compute], inner: set[Tensor], name: str) -> Loop:
    item = symbol(name, "the item", limits.OPEN_DIMENSION)
    single = {tensor: replace(tensor, shape=(ONE, *tensor.shape[1:])) for tensor in inner}

    def redirect(access: Expression) -> Expression:
        guard, *indices = access.operands
        is_inner = access.attribute in single
        return load(single[access.attribute], [ZERO, *indices[1:]], guard) if is_inner else access

    def for_one(node: Compute) -> Compute:
        value = rewrite_loads(bind(node.value, {node.axes[0]: item}), redirect)
        rest = (node.corner or [ZERO] * len(node.axes))[1:]
        corner = (ZERO if node.output in single else item, *rest)
        output = single.get(node.output, node.output)
        return replace(node, output=output, axes=(ZERO, *node.axes[1:]), value=value, corner=corner)

    batch = members[0].axes[0].extent
    return Loop(item < batch, item, list(map(for_one, members)), rounds=batch)
