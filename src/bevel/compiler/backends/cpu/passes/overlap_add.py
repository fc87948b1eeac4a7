"""Splits a convolution into a GEMM with its taps among the columns, and an overlap-add.

The GEMM gives each input pixel's product with each tap, and each result then adds up its own. That
pays where there are too few output channels to fill a vector, and where the phases of a transposed
convolution have unequal numbers of taps, or cannot be told apart when compiling.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from bevel.compiler.backends.common import costs
from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.gemm import as_gemm
from bevel.compiler.backends.common.nest import normalize
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import all_of, conjuncts, load, reduce
from bevel.compiler.ir.expression import Expression, Load, Reduction, Variable, variable
from bevel.compiler.ir.graph import Compute, Graph, Node, Tensor, extent_of, tensor_of
from bevel.compiler.ir.patterns import Contraction, contraction_in, reductions_in
from bevel.compiler.ir.rewrite import substitute
from bevel.compiler.lowering.nests import buffer_for, nest_of
from bevel.support.types import FLOAT32

Variables = frozenset[Expression]


def split_into_overlap_add(graph: Graph, context: Context) -> None:
    for block in list(graph.blocks()):
        block[:] = [part for node in block for part in _cheapest(node, context)]


def _cheapest(node: Node, context: Context) -> list[Node]:
    contraction = contraction_in(node)
    if not (contraction and isinstance(node, Compute)):
        return [node]
    if not contraction.shared and context.points(contraction.columns) >= context.target.isa.lanes:
        return [node]
    ways = [[node], *(_split(node, contraction, sides) for sides in _last_sides(contraction))]
    if len(ways) == 1:
        return [node]
    return [*min(ways, key=lambda nodes: sum(_cycles(one, context) for one in nodes))]


def _last_sides(contraction: Contraction) -> Iterator[Variables]:
    """The variables of the window's last side, then of its last two, and so on."""
    left, right = contraction.left, contraction.right
    channel = max(contraction.runs(), key=lambda axis: axis.extent.known or 0, default=None)
    if channel is None or tensor_of(left).data is not None:
        return
    parts = [part for one in (left, right) for part in (*one.indices, *conjuncts(one.guard))]
    moved: Variables = frozenset()
    for side in reversed(left.indices):
        slides = not isinstance(side, Variable) and not side.variables.isdisjoint(right.variables)
        if not slides or channel in side.variables:
            continue
        moved |= side.variables
        if all(one.variables <= moved or one.variables.isdisjoint(moved) for one in parts):
            yield moved


def _split(node: Compute, contraction: Contraction, moved: Variables) -> list[Compute]:
    """Indices that depend on `moved` become axes of the GEMM, and the overlap-add takes them."""
    left, right = contraction.left, contraction.right
    pixels, taps = (
        _axes_for_indices(one, moved, name) for one, name in ((left, "p"), (right, "t"))
    )
    kept = [axis for axis in node.axes if axis in contraction.reduction.variables - moved]
    rows: dict[Expression, Expression] = {
        axis: axis for axis in kept if axis not in right.variables
    }
    rows |= {axis: left.indices[at] for at, axis in pixels.items()}
    columns = {axis: right.indices[at] for at, axis in taps.items()}
    columns |= {axis: axis for axis in kept if axis in right.variables}

    # As one axis, the columns are stored with the channels last, for the overlap-add's vectors.
    extents = [axis.extent for axis in columns]
    column = variable("column", index.product(extents))
    term = _over(left, pixels, moved) * _over(right, taps, moved)
    term = substitute(term, dict(zip(columns, index.unflatten(column, extents), strict=True)))
    inner = reduce(Reduction.SUM, term, (axis for axis in contraction.depth if axis not in moved))
    axes = (*rows, column)
    name = f"{node.output.name}_products"
    products = Tensor(name, inner.dtype, tuple(map(extent_of, axes)))

    tests = (test for one in (left, right) for test in conjuncts(one.guard))
    guard = all_of(test for test in tests if not test.variables.isdisjoint(moved))
    term = load(products, [*rows.values(), index.flatten(list(columns.values()), extents)], guard)
    outer = reduce(Reduction.SUM, term, (axis for axis in contraction.depth if axis in moved))
    return [
        Compute(products, axes, inner, origins=set(node.origins)),
        replace(node, value=substitute(node.value, {contraction.reduction: outer})),
    ]


def _axes_for_indices(access: Load, moved: Variables, prefix: str) -> dict[int, Expression]:
    """By position, one for each index that moves. It runs over all of that side of the tensor."""
    return {
        at: variable(f"{prefix}{at}", extent)
        for at, extent in enumerate(tensor_of(access).shape)
        if not access.indices[at].variables.isdisjoint(moved)
    }


def _over(access: Load, axes: dict[int, Expression], moved: Variables) -> Expression:
    guard = all_of(test for test in conjuncts(access.guard) if test.variables.isdisjoint(moved))
    return load(access.source, [axes.get(*pair) for pair in enumerate(access.indices)], guard)


def _cycles(node: Compute, context: Context) -> float:
    """A rough figure, since no layout is chosen yet."""
    target, points, prices = context.target, context.points, context.target.core.prices
    lanes, results = target.isa.lanes, context.points(node.axes)
    traffic = 2 * results * node.output.dtype.size / target.core.memory_bytes_per_cycle
    buffers = {node.output: buffer_for(node.output, "output")}
    if gemm := as_gemm(normalize(nest_of(node, buffers), context)):
        instruction = target.isa.instruction_for(FLOAT32)
        assert instruction
        each = min(
            math.ceil(points(gemm.n) / (vectors * lanes))
            * costs.of_tiles(target, instruction, points(gemm.m), rows, vectors, points(gemm.k))
            for rows, vectors in costs.tile_shapes(target, instruction, points(gemm.m))
        )
        return traffic + points(gemm.batch) * each
    terms = points(axis for one in reductions_in(node.value) for axis in one.axes)
    if contraction_in(node):  # A dot product for each result.
        return traffic + results * (3 * terms / lanes * prices.operation + prices.joining_lanes)
    return traffic + results * terms * 3 * prices.operation / lanes
