"""Keeps only the last position of an output, and so of each tensor that only it needs.

While the slice moves up, the position is a variable, so the simplifier follows it through reshapes
as it does any index. An axis that a reshape has made of several rows keeps one position of each.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.expression import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expression,
    Load,
    find_all,
    variable,
)
from bevel.compiler.ir.graph import (
    Compute,
    Elementwise,
    Graph,
    If,
    Measure,
    Node,
    Require,
    Tensor,
    axes_for,
    extent_of,
)
from bevel.compiler.ir.printer import show_shape
from bevel.compiler.ir.rewrite import bind, rewrite_loads, substitute
from bevel.compiler.ir.uses import Uses
from bevel.compiler.passes.dead_code import remove_dead_code
from bevel.errors import InputError

DEFAULT_AXIS = -2

_Facts = dict[Expression, Expression]  # The values of sizes and conditions inside a branch.


def slice_outputs(graph: Graph, wanted: Mapping[str, int | None]) -> None:
    """`wanted` has an axis for each output, or None for the one before the last."""
    remove_dead_code(graph)  # A dead reader would hold the slice back.
    for given, axis in wanted.items():
        name = _output_named(graph, given)
        axis = _axis_of(whole := graph.outputs[name], name, axis)
        if whole.shape[axis] is not ONE:
            graph.outputs[name] = last = _last_of(graph, whole, axis)
            if whole in graph.quantization:
                graph.quantization[last] = graph.quantization[whole]
            if whole in graph.narrow_types:
                graph.narrow_types[last] = graph.narrow_types[whole]


def _output_named(graph: Graph, given: str) -> str:
    name = next((one for one, alias in graph.output_aliases.items() if alias == given), given)
    name = given if given in graph.outputs else name
    if name not in graph.outputs or name in graph.output_forms:
        tensors = [one for one in graph.outputs if one not in graph.output_forms]
        shown = ", ".join(map(repr, tensors[:4])) + ", ..." * (len(tensors) > 4)
        raise InputError(
            f"the last position of {given!r} was asked for, but that is not one of the model's "
            f"output tensors, which are {shown}."
        )
    return name


def _axis_of(output: Tensor, name: str, axis: int | None) -> int:
    subject = f"the output {name!r} has the shape {show_shape(output.shape)}"
    if axis is None and output.rank < 3:
        raise InputError(
            f"{subject}, so it is not clear which axis has its positions. Name one, as in "
            f"--last-position {name}=0 or last_position={{{name!r}: 0}}."
        )
    axis = DEFAULT_AXIS if axis is None else axis
    if not -output.rank <= axis < output.rank or output.shape[axis] is ZERO:
        raise InputError(f"{subject}, so there is no last position on an axis {axis}.")
    return axis % output.rank


def _position_in(length: Expression) -> Expression:
    return ZERO if length is ONE else variable("last", length)


def _last_of(graph: Graph, whole: Tensor, axis: int) -> Tensor:
    """A copy takes the slice, and is dropped if that can move up from there."""
    last = replace(whole, name=f"{whole.name}_last", shape=_with(whole.shape, axis, ONE))
    axes, position = axes_for(last.shape), _position_in(whole.shape[axis])
    graph.nodes.append(copy := Compute(last, axes, whole[_with(axes, axis, position)]))
    slicer = _Slicer(graph, {position}, kept=graph.boundary - {whole})
    for node in reversed(list(graph.all_nodes())):
        if isinstance(node, Compute):
            slicer.visit(node)
    if whole not in copy.reads:
        graph.nodes.pop()
        (last,) = copy.reads
    for block in graph.blocks():
        block[:] = _at_last_positions(block, slicer.positions)
    return last


class _Slicer:
    def __init__(self, graph: Graph, positions: set[Expression], kept: set[Tensor]) -> None:
        self._uses, self.positions = Uses(graph.nodes), positions
        self._kept = kept  # As they are, as is each tensor once it has had its turn.
        self._facts = dict(_facts_by_node(graph.nodes, {}))

    def visit(self, node: Compute) -> None:
        """From the last node to the first, so that a tensor's readers are sliced before it."""
        tensor = node.output
        if tensor in self._kept:
            return
        self._kept.add(tensor)
        readers, writers = self._uses.readers[tensor], self._uses.writers[tensor]
        if not all(isinstance(one, Elementwise) for one in readers):
            return
        roots = (root for one in readers for root in one.expressions)
        loads = [one for one in find_all(Load, *roots) if one.source is tensor]
        for axis, size in enumerate(tensor.shape if loads else ()):
            for position in loads[0].indices[axis].variables & self.positions:
                length = position.extent
                if (
                    size // length * length is size
                    and all(one.indices[axis] % length is position for one in loads)
                    and all(self._spans(one, axis) for one in writers)
                ):
                    self._slice(tensor, axis, length)
                    return

    def _spans(self, node: Node, axis: int) -> bool:
        """Whether it writes all of an axis, unlike a piece of a Concat along it."""
        return (
            isinstance(node, Compute)
            and node.destination[axis] is node.axes[axis]
            and extent_of(node.axes[axis]) is self._in_branch(node, node.output.shape[axis])
        )

    def _in_branch(self, node: Compute, size: Expression) -> Expression:
        """A size of its output, as the node itself has it."""
        return size if node.corner is None else substitute(size, self._facts[node])

    def _slice(self, whole: Tensor, axis: int, length: Expression) -> None:
        part = replace(whole, shape=_with(whole.shape, axis, whole.shape[axis] // length))
        self._kept.add(part)

        def from_part(access: Load) -> Expression:
            if access.source is not whole:
                return access
            row = access.indices[axis] // length
            return load(part, _with(access.indices, axis, row), access.guard)

        for reader in self._uses.readers[whole]:
            reader.rewrite(lambda root: rewrite_loads(root, from_part))
        for writer in self._uses.writers[whole]:
            assert isinstance(writer, Compute)
            self._slice_writer(writer, part, axis, self._in_branch(writer, length))

    def _slice_writer(self, node: Compute, part: Tensor, axis: int, length: Expression) -> None:
        self.positions.add(position := _position_in(length))
        shape = _with(_shape_of(node), axis, self._in_branch(node, part.shape[axis]))
        axes = axes_for(shape)
        point = dict(zip(node.axes, _with(axes, axis, axes[axis] * length + position), strict=True))
        point.pop(ZERO, None)
        node.output, node.axes, node.value = part, axes, bind(node.value, point)
        node.corner = None if shape == part.shape else node.corner


def _facts_by_node(block: list[Node], outer: _Facts) -> Iterator[tuple[Node, _Facts]]:
    """A branch gives its result's sizes by a `Measure`, or by a choice on its condition."""
    facts = outer
    for node in block:
        yield node, facts
        if isinstance(node, Measure):
            facts = facts | {node.symbol: node.value}
        for inner, holds in zip(node.blocks, (TRUE, FALSE), strict=False):
            sides = {node.condition: holds, ~node.condition: ~holds} if isinstance(node, If) else {}
            yield from _facts_by_node(inner, sides)


def _at_last_positions(block: list[Node], positions: set[Expression]) -> Iterator[Node]:
    checked = set[Expression]()
    for node in block:
        if isinstance(node, Compute) and (used := node.value.variables & positions):
            for one in sorted(used - checked, key=lambda one: one.rank):
                message = "a sequence with no positions has no last one"
                if (condition := one.extent > 0) is not TRUE:
                    yield Require(condition, message, (), origins=set(node.origins))
            checked |= used
            node.value = bind(node.value, {one: one.extent - 1 for one in used})
        yield node


def _shape_of(node: Compute) -> tuple[Expression, ...]:
    return tuple(map(extent_of, node.axes))


def _with(items: tuple[Expression, ...], axis: int, item: Expression) -> tuple[Expression, ...]:
    return (*items[:axis], item, *items[axis + 1 :])
