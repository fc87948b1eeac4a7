"""What a microcontroller cannot hold, as far as the graph shows it before any lowering."""

from __future__ import annotations

from collections.abc import Collection
from typing import NoReturn

from bevel.compiler.backends.common.legalize import require_narrow_position
from bevel.compiler.ir.expression import walk
from bevel.compiler.ir.graph import Graph, Origin
from bevel.errors import UnsupportedError

_LARGEST_ARENA = 2**29  # Indices have 32 bits.


def require_fixed_shapes(graph: Graph) -> None:
    if names := list(dict.fromkeys(map(str, graph.open_dimensions))):
        raise UnsupportedError(
            f"the model leaves {', '.join(names)} open, and a microcontroller has one arena of a "
            f"fixed size. Fix each one, as with --shape {names[0]}=1."
        )


def require_static(graph: Graph) -> None:
    """For a microcontroller. After fusion, since a tensor that is never stored needs no size."""
    for node in graph.all_nodes():
        if any(one.size.known is None for one in node.own_writes):
            refuse_unfixed(node.origins)
    for part in walk([one for node in graph.all_nodes() for one in node.expressions]):
        require_narrow_position(part)
    for tensor in graph.boundary:
        require_arena((tensor.size.known or 0) * tensor.stored.size)


def refuse_unfixed(origins: Collection[Origin]) -> NoReturn:
    nodes = (f"the {one.operator} node {one.name!r}" for one in sorted(origins))
    raise UnsupportedError(
        f"the size of the result of {next(nodes, 'a node')} depends on data, and a "
        "microcontroller has no heap. Cut the model before that node."
    )


def require_arena(size: int) -> None:
    if size > _LARGEST_ARENA:
        raise UnsupportedError(f"{size:,} bytes of tensors fit no microcontroller.")
