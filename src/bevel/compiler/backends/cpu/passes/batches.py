"""Takes the items of a batch through a run of layers one at a time.

Those layers then hold one item's tensors in place of the whole batch's, and find them in the cache.
A layer that has little work for each item stays whole, since there the batch shares its weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bevel.compiler.ir.expression import (
    ZERO,
    Expression,
    Load,
    find_all,
    symbol,
)
from bevel.compiler.ir.graph import Compute, Graph, Group, Loop, Node, Tensor, points_in, tensor_of
from bevel.compiler.ir.patterns import as_contraction, reductions_in
from bevel.compiler.ir.rewrite import estimate
from bevel.compiler.ir.uses import Uses
from bevel.compiler.passes.slicing import ELEMENTWISE, Ring, receptive_field, sliced
from bevel.support import limits

_FEWEST_ROWS = 512  # Of a GEMM, for one item: with these, fetching its weights costs little.
_SMALLEST_SAVING = 2**19  # In bytes: the largest tensor of one item.
# These loops never nest, so one counter serves them all, and equal layers in them share a kernel.
_ITEM = symbol("item", "the item", limits.OPEN_DIMENSION)


def loop_over_batches(graph: Graph) -> None:
    uses = Uses(graph.nodes)

    def looped(run: list[Node]) -> list[Node]:
        members = [one for node in run for one in _members(node)]
        inner = uses.local_to(members) - graph.boundary if len(members) > 1 else set()
        groups = (one for one in run if isinstance(one, Group) and one.kind == "attention")
        stored = inner - {node.output for group in groups for node in group.nodes[:-1]}
        sizes = (
            estimate(one.size // one.shape[0], graph.dimensions) * one.stored.size for one in stored
        )
        is_worthwhile = max(sizes, default=0) >= _SMALLEST_SAVING
        return [_as_loop(run, inner)] if is_worthwhile else run

    for block in list(graph.blocks()):  # Without the loops that this makes.
        block[:] = [
            node
            for run, is_batched in _runs(block, graph)
            for node in (looped(run) if is_batched else run)
        ]


def _runs(block: list[Node], graph: Graph) -> list[tuple[list[Node], bool]]:
    """Neighbours with the same batch, of which each reads the others' results only for its item."""
    runs: list[tuple[list[Node], bool]] = []
    batch, written = None, set[Tensor]()
    for unit in block:
        nodes = _members(unit)
        sizes = {_batch_of(node, graph) for node in nodes}
        size = sizes.pop() if len(sizes) == 1 else None
        own = {node.output for node in nodes}
        if size is None or not all(_keeps_to_its_item(node, own) for node in nodes):
            runs.append(([unit], False))
            batch = None
            continue
        if size is not batch or not all(_keeps_to_its_item(node, written) for node in nodes):
            runs.append(([], True))
            batch, written = size, set()
        runs[-1][0].append(unit)
        written |= own
    return runs


def _members(node: Node) -> list[Compute]:
    return node.nodes if isinstance(node, Group) else [node] if isinstance(node, Compute) else []


def _batch_of(node: Compute, graph: Graph) -> Expression | None:
    """None if the node should stay whole."""
    if not node.axes or node.axes[0] is ZERO:
        return None
    item, *rest = node.axes
    is_planned = graph.is_planned(*node.output.shape)
    if not is_planned or node.destination[0] is not item or item.extent is not node.output.shape[0]:
        return None
    for contraction in filter(None, map(as_contraction, reductions_in(node.value))):
        rows = points_in(axis for axis in rest if axis not in contraction.columns)
        has_weights = any(
            tensor_of(one).is_constant for one in (contraction.left, contraction.right)
        )
        if has_weights and estimate(rows, graph.dimensions) < _FEWEST_ROWS:
            return None
    return item.extent


def _keeps_to_its_item(node: Compute, tensors: set[Tensor]) -> bool:
    loads = (one for one in find_all(Load, node.value) if one.source in tensors)
    return all(receptive_field(one.indices[0], node.axes[0]) == ELEMENTWISE for one in loads)


def _as_loop(run: Sequence[Node], inner: set[Tensor]) -> Loop:
    rings = {tensor: Ring(tensor, axis=0, lines=1) for tensor in inner}

    def for_one(node: Node) -> Node:
        members = [sliced(one, 0, _ITEM, rings) for one in _members(node)]
        return replace(node, nodes=members) if isinstance(node, Group) else members[0]

    batch = _members(run[0])[0].axes[0].extent
    return Loop(batch > _ITEM, _ITEM, list(map(for_one, run)), rounds=batch)
