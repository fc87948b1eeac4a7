"""Finds the longest context that a decoder has positions for, and refuses longer ones by name.

The limit is the length of a constant table, such as its position embeddings, whose index moves in
step with the length of the cache. Positions that come from data are checked where they are used.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from bevel.compiler.ir.caches import PAST_THE_LIMIT, Extend
from bevel.compiler.ir.expression import (
    TRUE,
    ZERO,
    Expression,
    Load,
    constant,
    find_all,
    symbols_in,
)
from bevel.compiler.ir.graph import Compute, Graph, Node, Require, tensor_of
from bevel.compiler.ir.patterns import reductions_in
from bevel.compiler.ir.rewrite import bind, estimate, inline
from bevel.compiler.ir.uses import Uses

_MOST_INLINED = 4  # Positions are a range, or a few steps from one.


def limit_the_context(graph: Graph) -> None:
    uses, has_caches = Uses(graph.nodes), False
    for block in graph.blocks():
        growing = [one for one in block if isinstance(one, Extend) and one.tensors[0].pitch]
        has_caches |= bool(growing)
        if growing and (check := _check_for(graph, uses, block, growing[0])):
            block.insert(0, check)
    if not has_caches:
        graph.context_limit = None


def _check_for(graph: Graph, uses: Uses, block: list[Node], extend: Extend) -> Require | None:
    """From the tables that every run of the block reads."""
    axis = extend.cache.axis or 0
    label = graph.namesakes.get(past := extend.cache.past.shape[axis], past)
    pasts = {size for size in graph.dimensions if graph.namesakes.get(size, size) is label}
    length, nodes = extend.tensors[0].shape[axis], dict.fromkeys([*graph.nodes, *block])
    limits = [
        limit
        for position, rows in _indices_of_tables(nodes)
        if (limit := _limit_of(_inlined(position, uses), rows, length, pasts))
    ]
    if not limits or not graph.is_planned(length):
        return None
    graph.limit_context(limit := min(limits))
    return Require(length <= limit, PAST_THE_LIMIT, (length, constant(limit)))


def _indices_of_tables(nodes: Iterable[Node]) -> Iterator[tuple[Expression, int]]:
    values = (node.value for node in nodes if isinstance(node, Compute))
    for one in find_all(Load, *values):
        if tensor_of(one).is_constant and one.guard is TRUE:
            yield from zip(one.indices, map(int, tensor_of(one).shape), strict=True)


def _inlined(position: Expression, uses: Uses) -> Expression:
    """With the maps that work it out in place of their results."""
    for _ in range(_MOST_INLINED):
        for tensor in position.sources:
            match uses.writers[tensor]:
                case [Compute(corner=None) as node] if not reductions_in(node.value):
                    position = inline(tensor, node.axes, node.value, position)
    return position


def _limit_of(
    position: Expression, rows: int, length: Expression, pasts: set[Expression]
) -> int | None:
    """None unless the table has a row for each token, and the position follows them out of it."""
    if position.sources or pasts.isdisjoint(symbols_in(position)):
        return None

    def after(past: int, size: Expression, tokens: int = 1) -> int:
        return estimate(size, dict.fromkeys(pasts, past), otherwise=tokens)

    first = bind(position, dict.fromkeys(position.variables, ZERO))
    last = bind(position, {axis: axis.extent - 1 for axis in position.variables})
    limit = rows - (start := after(0, first))
    follows_past = all(after(past, first) == start + past for past in (1, limit // 2, limit))
    follows_tokens = after(0, last, tokens=2) == start + after(0, length, tokens=2) - 1
    return limit if follows_past and follows_tokens and limit > 1 else None
