"""Chooses the order in which each tensor's axes are stored.

A GEMM stores N innermost, since its accumulators hold it so, and everything else
stores as its main input is stored. No operator is named, yet a network of convolutions ends up
channels last, and most transposes come to nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Load, find_all
from bevel.compiler.ir.graph import (
    Compute,
    Graph,
    Node,
    Tensor,
    copy_of,
    extent_of,
    points_in,
    tensor_of,
)
from bevel.compiler.ir.patterns import SHORTEST_RUN, contraction_in, reductions_in
from bevel.compiler.ir.rewrite import estimate, substitute
from bevel.compiler.ir.uses import Uses

_LONGEST_JOINED = 3  # A longer side of a window is run enough by itself.
_LEAST_SAMPLED = 0.5  # Reads of each element, on average, for a copy to pay.


def choose_layouts_without_copies(graph: Graph) -> None:
    choose_layouts(graph, may_copy=False)


def choose_layouts(graph: Graph, may_copy: bool = True) -> None:
    for tensor in {tensor for node in graph.nodes for tensor in node.reads}:
        if tensor.data is not None:  # As it lies in memory, so that it is packed in one copy.
            strides = tensor.data.strides
            _set_order(tensor, sorted(range(tensor.rank), key=lambda axis: -strides[axis]))
    _lay_out_block(graph.nodes, graph.boundary, may_copy)


def _lay_out_block(block: list[Node], boundary: set[Tensor], may_copy: bool) -> None:
    """In the order of running, since each choice follows those for the node's inputs."""
    writers = {
        tensor: [node for node in nodes if isinstance(node, Compute)]
        for tensor, nodes in Uses(block, is_flat=True).writers.items()
        if tensor not in boundary
    }
    copies: dict[tuple[Tensor, int], Tensor] = {}
    result: list[Node] = []
    for node in block:
        for inner in node.blocks:
            _lay_out_block(inner, boundary, may_copy)
        if isinstance(node, Compute):
            result += _make_runs_contiguous(node, copies) if may_copy else []
            result += _make_samples_contiguous(node, copies) if may_copy else []
            _join_short_runs(node, writers)
            pieces = writers.get(node.output)
            if pieces and node is pieces[-1]:
                largest = max(pieces, key=lambda piece: estimate(points_in(piece.axes), {}))
                _set_order(node.output, _best_order(largest))
        result.append(node)
        if may_copy and isinstance(node, Compute) and node.output in boundary:
            result += _store_as_computed(node)
    block[:] = result


def _store_as_computed(node: Compute) -> list[Node]:
    """A copy transposes whole vectors, where a window would store a model's output lane by lane."""
    output, reductions = node.output, reductions_in(node.value)
    axes = [axis for axis in node.axes if axis is not ZERO]
    if node.corner or len(reductions) != 1 or not reductions[0].variables.issuperset(axes):
        return []
    contraction = contraction_in(node)
    if contraction and contraction.columns and not (contraction.shared or node.allows_winograd):
        return []  # A GEMM transposes its own.
    order = _best_order(node)
    innermost = next((node.axes[at] for at in reversed(order) if node.axes[at] is not ZERO), ZERO)
    is_across = innermost is not ZERO and innermost is not axes[-1]
    is_wide = min(estimate(extent_of(one), {}) for one in (innermost, *axes[-1:])) >= SHORTEST_RUN
    if not (is_across and is_wide) or output in node.reads:
        return []
    node.output = Tensor(f"{output.name}_as_computed", output.dtype, output.shape)
    _set_order(node.output, order)
    return [copy_of(node.output, output, node.origins)]


def _best_order(node: Compute) -> list[int]:
    axes = [axis for axis in node.axes if axis is not ZERO]
    if contraction := contraction_in(node):
        others = [axis for axis in axes if axis not in contraction.columns]
        columns = [axis for axis in axes if axis in contraction.columns]
        ordered = _as_stored(others, contraction.left) + _as_stored(columns, contraction.right)
    else:
        guides = [one for one in find_all(Load, node.value) if one.variables.issuperset(axes)]
        guides = [one for one in guides if not (tensor_of(one).is_constant and _gathered_axes(one))]
        guides.sort(key=lambda one: (tensor_of(one).is_constant, tensor_of(one).order is None))
        ordered = _as_stored(axes, guides[0]) if guides else axes
    trivial = [position for position, axis in enumerate(node.axes) if axis is ZERO]
    return _place_trivial(trivial, [node.axes.index(axis) for axis in ordered])


def _place_trivial(trivial: Iterable[int], order: list[int]) -> list[int]:
    """An axis of size 1 in one piece may be longer in the whole. It follows its outer neighbour."""
    for position in trivial:
        order.insert(order.index(position - 1) + 1 if position else 0, position)
    return order


def _as_stored(axes: Sequence[Expression], guide: Load) -> list[Expression]:
    """`axes`, from the one that moves `guide` furthest through memory to the nearest."""
    indices = _stored_indices(guide)

    def nearness(axis: Expression) -> tuple[int, float]:
        depth = max((at for at, one in enumerate(indices) if axis in one.variables), default=-1)
        stride = index.stride_along(indices[depth], axis) if depth >= 0 else None
        return depth, -math.inf if stride is None else -abs(estimate(stride, {}))

    return sorted(axes, key=nearness)


def _stored_indices(access: Load) -> list[Expression]:
    tensor = tensor_of(access)
    order = tensor.order or range(tensor.rank)
    return [access.indices[axis] for axis in order if tensor.shape[axis] is not ONE]


def _set_order(tensor: Tensor, order: Sequence[int]) -> None:
    that_matter = [axis for axis in order if tensor.shape[axis] is not ONE]
    tensor.order = None if that_matter == sorted(that_matter) else tuple(order)


def _join_short_runs(node: Compute, writers: dict[Tensor, list[Compute]]) -> None:
    """With few channels, as in a first layer, a row of the window is one run if they come last."""
    contraction = contraction_in(node)
    if not (contraction and contraction.columns and writers.get(tensor_of(contraction.left))):
        return
    # Integer instructions take several elements in a step, so to them every side is short.
    longest = _LONGEST_JOINED if contraction.reduction.dtype.is_float else SHORTEST_RUN - 1
    if all((axis.extent.known or longest + 1) <= longest for axis in contraction.depth):
        indices = contraction.left.indices
        by_depth = sorted(range(len(indices)), key=lambda at: indices[at] in contraction.depth)
        _set_order(tensor_of(contraction.left), by_depth)


def _make_runs_contiguous(node: Compute, copies: dict[tuple[Tensor, int], Tensor]) -> list[Node]:
    """Copies a GEMM's left operand if it would be read across, as channels first would."""
    contraction = contraction_in(node)
    runs = (
        [run for run in contraction.runs() if run in contraction.left.variables]
        if contraction
        else []
    )
    if (
        not contraction
        or not runs
        or _stored_indices(contraction.left)[-1].variables.intersection(runs)
    ):
        return []
    indices = contraction.left.indices
    run = max(runs, key=lambda axis: estimate(extent_of(axis), {}))
    innermost = max((at for at, one in enumerate(indices) if run in one.variables), default=0)
    return _read_from_copy(node, [contraction.left], innermost, copies)


def _make_samples_contiguous(node: Compute, copies: dict[tuple[Tensor, int], Tensor]) -> list[Node]:
    """Copies a feature map that is sampled at places from data, if its channels are not last."""
    samples = [one for one in find_all(Load, node.value) if _gathered_axes(one) > 1]
    if not samples or not _stored_indices(samples[0])[-1].sources:
        return []
    source, indices = tensor_of(samples[0]), samples[0].indices
    samples = [one for one in samples if one.source is source]
    plain = [at for at, one in enumerate(indices) if one in node.axes and one is not ZERO]
    reads = len(samples) * estimate(points_in(samples[0].variables), {})
    if len(samples) == 1 or not plain or reads < _LEAST_SAMPLED * estimate(source.size, {}):
        return []
    is_wide = estimate(source.shape[plain[-1]], {}) >= SHORTEST_RUN
    return _read_from_copy(node, samples, plain[-1], copies) if is_wide else []


def _gathered_axes(access: Load) -> int:
    return sum(bool(one.sources) for one in access.indices)


def _read_from_copy(
    node: Compute, loads: Sequence[Load], innermost: int, copies: dict[tuple[Tensor, int], Tensor]
) -> list[Node]:
    """Returns the node that makes the copy, unless an earlier one has."""
    source, added = tensor_of(loads[0]), list[Node]()
    if (source, innermost) not in copies:
        copy = Tensor(f"{source.name}_by_{innermost}", source.dtype, source.shape)
        order = [axis for axis in source.order or range(source.rank) if axis != innermost]
        _set_order(copy, [*order, innermost])
        copies[source, innermost] = copy
        added.append(copy_of(source, copy, node.origins))
    copy = copies[source, innermost]
    node.value = substitute(node.value, {one: load(copy, one.indices, one.guard) for one in loads})
    return added
