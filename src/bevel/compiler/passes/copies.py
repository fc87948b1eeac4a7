"""Copy elision: a scan or a scatter works in the tensor that its result would be copied to.

Nothing fuses into the stores of such a node. So without this, a chain of scatters would copy the
whole tensor at each link, and once more into the model's output.
"""

from __future__ import annotations

from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.expression import Expression, Load
from bevel.compiler.ir.graph import Compute, Elementwise, Graph, Node, Tensor, axes_for, tensor_of
from bevel.compiler.ir.rewrite import rewrite_loads
from bevel.compiler.ir.uses import Uses


def elide_copies(graph: Graph) -> None:
    if all(isinstance(one, Compute) for one in graph.all_nodes() if isinstance(one, Elementwise)):
        return
    uses, boundary = Uses(graph.nodes), graph.boundary
    for block, local in [(block, uses.local_to(block)) for block in graph.blocks()]:
        members, homes, elided = set(block), dict[Tensor, Tensor](), set[Node]()
        for node in reversed(block):  # So that a whole chain moves to its last tensor.
            if (
                isinstance(node, Compute)
                and (source := _copied_by(node)) not in boundary
                and source in local
                and node.output in local
                and _ends_with(node, source, uses, members)
            ):
                homes[source] = homes.get(node.output, node.output)
                elided.add(node)
        block[:] = [node for node in block if node not in elided]
        for node in block:
            if isinstance(node, Elementwise) and not homes.keys().isdisjoint(
                node.reads + node.writes
            ):
                _move(node, homes)


def _copied_by(node: Compute) -> Tensor | None:
    if not isinstance(node.value, Load) or node.corner or node.output.encoding:
        return None
    source = tensor_of(node.value)
    is_whole = source.shape == node.output.shape and node.axes == axes_for(source.shape)
    return source if is_whole and node.value is source[node.axes] else None


def _ends_with(copy: Compute, source: Tensor, uses: Uses, block: set[Node]) -> bool:
    """Whether it is the last use of a scan's or a scatter's tensor, which only kernels use."""
    writers, readers = uses.writers[source], uses.readers[source]
    return (
        readers[-1] is copy is uses.writers[copy.output][0]
        and not all(isinstance(one, Compute) for one in writers)
        and all(isinstance(one, Elementwise) and one in block for one in writers + readers)
    )


def _move(node: Elementwise, homes: dict[Tensor, Tensor]) -> None:
    def moved(old: Load) -> Expression:
        return load(homes.get(tensor_of(old), tensor_of(old)), old.indices, old.guard)

    node.rewrite(lambda root: rewrite_loads(root, moved))
    node.output = homes.get(node.output, node.output)
