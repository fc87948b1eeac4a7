"""Copy coalescing: the two sides of a copy become one tensor, wherever no node can tell.

Loops and state are imported with copies on both ends, so that fusion never moves a read past a
write, and nothing fuses into the stores of a scan or a scatter. Few of those copies are needed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.expression import TRUE, Expression, Load, symbols_in
from bevel.compiler.ir.graph import (
    Compute,
    Copy,
    Elementwise,
    Graph,
    Loop,
    Measure,
    Node,
    Tensor,
    extent_of,
    nodes_in,
    tensor_of,
)
from bevel.compiler.ir.rewrite import rewrite_loads
from bevel.compiler.ir.uses import Uses


def coalesce_copies(graph: Graph) -> None:
    uses, boundary = Uses(graph.nodes), graph.boundary
    for block in graph.blocks():
        if any(map(_sides_of, block)):
            coalescer = _Coalescer(block, uses, boundary)
            block[:] = [node for node in block if not coalescer.removes(node)]
            coalescer.rename()


def _sides_of(node: Node) -> tuple[Tensor, Tensor] | None:
    """The source and the output, if the node copies all of one to the other, byte for byte."""
    if isinstance(node, Copy) and node.start is None:
        source = node.source
    elif isinstance(node, Compute) and isinstance(value := node.value, Load):
        is_whole = tuple(map(extent_of, node.axes)) == node.output.shape
        if not (is_whole and value.guard is TRUE and value.indices == node.destination):
            return None
        source = tensor_of(value)
    else:
        return None
    one, other = ((side.shape, side.order, side.encoding) for side in (source, node.output))
    return (source, node.output) if one == other and source.data is None else None


class _Coalescer:
    """For the copies of one block, in order. It keeps `uses` up to date."""

    def __init__(self, block: list[Node], uses: Uses, boundary: set[Tensor]) -> None:
        self._readers, self._writers, self._boundary = uses.readers, uses.writers, boundary
        self._places = {one: at for at, node in enumerate(block) for one in nodes_in([node])}
        self._setters: dict[Expression, list[Node]] = defaultdict(list)
        for node in self._places:
            if isinstance(node, Measure | Loop):
                self._setters[node.counter if isinstance(node, Loop) else node.symbol].append(node)
        self._merged: dict[Tensor, Tensor] = {}

    def removes(self, copy: Node) -> bool:
        if not (sides := _sides_of(copy)):
            return False
        source, output = map(self._home, sides)
        if source is output or self._can_read_source(copy, source, output):
            self._merge(copy, output, source)
        elif self._can_write_output(copy, source, output):
            for writer in self._writers[source][-1:]:
                writer.origins = writer.origins | copy.origins
            self._merge(copy, source, output)
        else:
            return False
        return True

    def _can_read_source(self, copy: Node, source: Tensor, output: Tensor) -> bool:
        """Whether the source stays as it is for as long as the output is read."""
        life = self._lifetime(output) if self._writers[output] == [copy] else None
        return life is not None and not self._any_within(self._writers[source], *life)

    def _can_write_output(self, copy: Node, source: Tensor, output: Tensor) -> bool:
        """Whether the output is idle until the copy, and then both stay as they are."""
        if not (life := self._lifetime(source)):
            return False
        (first, last), here = life, self._places[copy]
        return not (
            self._any_within(self._readers[output], first, here)
            or self._any_within((one for one in self._writers[output] if one is not copy), *life)
            or self._any_within(self._writers[source], here, last)
        )

    def _lifetime(self, tensor: Tensor) -> tuple[int, int] | None:
        """None unless only kernels in this block use it, and its size stays the same meanwhile."""
        users = self._readers[tensor] + self._writers[tensor]
        is_local = (one in self._places and isinstance(one, Elementwise | Copy) for one in users)
        if tensor in self._boundary or not all(is_local):
            return None
        places = [self._places[one] for one in users]
        life = min(places), max(places)
        setters = (one for size in symbols_in(*tensor.shape) for one in self._setters[size])
        return None if self._any_within(setters, *life) else life

    def _any_within(self, nodes: Iterable[Node], first: int, last: int) -> bool:
        return any(first <= self._places.get(one, -1) <= last for one in nodes)

    def _merge(self, copy: Node, old: Tensor, new: Tensor) -> None:
        for users in self._readers, self._writers:
            both = users.pop(old, []) + users[new]
            users[new] = [one for one in both if one is not copy]
        if old is not new:
            self._merged[old] = new

    def _home(self, tensor: Tensor) -> Tensor:
        while tensor in self._merged:
            tensor = self._merged[tensor]
        return tensor

    def rename(self) -> None:
        def moved(access: Load) -> Expression:
            return load(self._home(tensor_of(access)), access.indices, access.guard)

        for node in self._places:
            if not isinstance(node, Elementwise | Copy):
                continue
            if not self._merged.keys().isdisjoint(node.reads + node.writes):
                node.rewrite(lambda root: rewrite_loads(root, moved))
                node.output = self._home(node.output)
                if isinstance(node, Copy):
                    node.source = self._home(node.source)
