"""Divides a graph between Bevel and the host.

The two take turns, and in each turn do all that is ready. So a subgraph is as large as it can be,
and no path leaves one and comes back to it, which would be a cycle. It is also just how LiteRT
groups the nodes that a delegate claims.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from bevel.offload.graphs import Cut, HostGraph, HostNode

_TOO_SMALL = "its subgraph would do too little to be worth a hand-over"
_UNUSED = "nothing reads its result"


def partition(graph: HostGraph, most: int, takes_small: bool) -> list[Cut]:
    """Each node that it leaves out gets its reason."""
    while True:
        groups = _turns(graph)
        cuts = _Cutter(graph).cuts(groups)
        is_whole = not any(node.reason for node in graph.nodes)
        # A turn that is given up joins its neighbours on the host, so all is looked at again.
        unwanted = [
            (group, _TOO_SMALL if cut.outputs else _UNUSED)
            for group, cut in zip(groups, cuts, strict=True)
            if not (cut.outputs and (takes_small or is_whole or _is_worthwhile(group)))
        ]
        if not unwanted and len(groups) > most:
            by_work = sorted(groups, key=lambda group: -sum(node.work for node in group))
            unwanted = [(one, f"max_num_subgraphs is {most}") for one in by_work[most:]]
        if not unwanted:
            return cuts
        for group, reason in unwanted:
            for node in group:
                node.reason = reason


def _is_worthwhile(group: Sequence[HostNode]) -> bool:
    """No tensor is copied, so a hand-over costs little. But a lone map has nothing to fuse with."""
    return any(node.has_gemm for node in group) or sum(node.work > 0 for node in group) > 1


def _turns(graph: HostGraph) -> list[list[HostNode]]:
    """Bevel's. Turns are numbered, and even ones are the host's."""
    nodes = [node for node in graph.nodes if graph.groups_nodes_itself or not _is_folded(node)]
    is_ours = {node: not (node.reason or node.is_constant) for node in nodes}
    first = int(graph.groups_nodes_itself and bool(nodes) and is_ours[nodes[0]])
    turn_of: dict[str | HostNode, int] = {}
    groups: dict[int, list[HostNode]] = defaultdict(list)
    for node in nodes:
        needs: list[str | HostNode] = [*node.inputs, *node.follows]
        earliest = max([first, *(turn_of.get(one, 0) for one in needs)])
        turn = earliest + (earliest % 2 != is_ours[node])
        turn_of |= dict.fromkeys([node, *node.outputs], turn)
        if is_ours[node]:
            groups[turn].append(node)
    return [groups[turn] for turn in sorted(groups)]


def _is_folded(node: HostNode) -> bool:
    return node.is_constant and not node.reason


class _Cutter:
    def __init__(self, graph: HostGraph) -> None:
        self._graph = graph
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._folded = {name: one for one in graph.nodes if _is_folded(one) for name in one.outputs}
        self._readers: dict[str, list[HostNode]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self._readers[name].append(node)

    def cuts(self, groups: Sequence[Sequence[HostNode]]) -> list[Cut]:
        return [self._cut(group) for group in groups]

    def _cut(self, group: Sequence[HostNode]) -> Cut:
        members, constants = set(group), self._constants_for(group)
        outputs = [name for node in group for name in node.outputs if self._leaves(name, members)]
        for node in [] if self._graph.groups_nodes_itself else reversed(constants):
            if not any(self._leaves(name, members) for name in node.outputs):
                members.add(node)
        needed = sorted([*constants, *group], key=self._places.__getitem__)
        inside = {name for node in needed for name in node.outputs}
        read = dict.fromkeys(name for node in needed for name in node.inputs)
        return Cut(
            tuple(sorted(map(self._places.__getitem__, members))),
            tuple(map(self._places.__getitem__, needed)),
            tuple(name for name in read if name not in inside and name not in self._graph.weights),
            tuple(outputs),
        )

    def _leaves(self, name: str, members: set[HostNode]) -> bool:
        return name in self._graph.outputs or not members.issuperset(self._readers[name])

    def _constants_for(self, group: Sequence[HostNode]) -> list[HostNode]:
        """In running order."""
        found, pending = set(), list(group)
        while pending:
            for name in pending.pop().inputs:
                if (node := self._folded.get(name)) and node not in found:
                    found.add(node)
                    pending.append(node)
        return sorted(found, key=self._places.__getitem__)
