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
from bevel.compiler.backends.common.nest import axis, coordinates, normalize
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import all_of, conjuncts, load, reduce
from bevel.compiler.ir.expression import ZERO, Expression, Load, Reduction, Variable
from bevel.compiler.ir.graph import (
    Compute,
    Graph,
    Node,
    Point,
    Tensor,
    extent_of,
    points_in,
    tensor_of,
)
from bevel.compiler.ir.patterns import Contraction, contraction_in, reductions_in
from bevel.compiler.ir.rewrite import bind, substitute
from bevel.compiler.lowering.nests import buffer_for, nest_of
from bevel.support.types import FLOAT32

Variables = frozenset[Expression]


def split_into_overlap_add(graph: Graph, context: Context) -> None:
    for block in list(graph.blocks()):
        block[:] = [part for node in block for part in _cheapest(node, context)]


def _cheapest(node: Node, context: Context) -> list[Node]:
    contraction = contraction_in(node)
    if not (contraction and isinstance(node, Compute) and _may_gain(contraction, context)):
        return [node]
    splits = [_split(node, contraction, moved) for moved in _last_sides(contraction)]
    if not splits:
        return [node]
    return [*min([node], *splits, key=lambda nodes: sum(_cycles(one, context) for one in nodes))]


def _may_gain(contraction: Contraction, context: Context) -> bool:
    """If it has phases or groups, few columns, or many more results than pixels."""
    left, channel = contraction.left, contraction.depth[-1]
    if channel not in contraction.runs() or tensor_of(left).data is not None:
        return False
    rows = context.points(contraction.reduction.variables - contraction.columns)
    return bool(
        contraction.shared
        or context.points(contraction.columns) < context.target.isa.lanes
        or rows * context.points([channel]) > 1.5 * context.typical(tensor_of(left).size)
    )


def _last_sides(contraction: Contraction) -> Iterator[Variables]:
    """The variables of the window's last side, then of its last two, and so on."""
    left, right = contraction.left, contraction.right
    parts = [part for one in (left, right) for part in (*one.indices, *conjuncts(one.guard))]
    moved: Variables = frozenset()
    for side in reversed(left.indices):
        slides = not isinstance(side, Variable) and not side.variables.isdisjoint(right.variables)
        if not slides or contraction.depth[-1] in side.variables:
            continue
        moved |= side.variables
        if all(one.variables <= moved or one.variables.isdisjoint(moved) for one in parts):
            yield moved


def _split(node: Compute, contraction: Contraction, moved: Variables) -> list[Compute]:
    """Indices that depend on `moved` become axes of the GEMM, and the overlap-add takes them."""
    left, pixels = _whole_sides(contraction.left, moved, "p")
    right, taps = _whole_sides(contraction.right, moved, "t")
    kept = [one for one in node.axes if one in contraction.reduction.variables - moved]
    # Each of the GEMM's axes, with where the overlap-add reads it.
    rows: Point = {one: one for one in kept if one not in right.variables}
    rows |= pixels
    columns = taps | {one: one for one in kept if one in right.variables}

    # As one axis, the columns are stored with the channels last, for the overlap-add's vectors.
    column = axis("column", points_in(columns))
    term = bind(left * right, coordinates(column, list(columns)))
    inner = reduce(Reduction.SUM, term, (one for one in contraction.depth if one not in moved))
    axes = (*rows, column)
    products = Tensor(f"{node.output.name}_products", inner.dtype, tuple(map(extent_of, axes)))

    tests = conjuncts(contraction.left.guard & contraction.right.guard)
    guard = all_of(test for test in tests if not test.variables.isdisjoint(moved))
    place = index.flatten(list(columns.values()), list(map(extent_of, columns)))
    term = load(products, [*rows.values(), place], guard)
    outer = reduce(Reduction.SUM, term, (one for one in contraction.depth if one in moved))
    return [
        Compute(products, axes, inner, origins=set(node.origins)),
        replace(node, value=substitute(node.value, {contraction.reduction: outer})),
    ]


def _whole_sides(access: Load, moved: Variables, prefix: str) -> tuple[Expression, Point]:
    """The load with a new axis for each index that moves, and the index that each stands for."""
    indices, replaced = list(access.indices), {}
    for at, extent in enumerate(tensor_of(access).shape):
        if not indices[at].variables.isdisjoint(moved):
            indices[at] = axis(f"{prefix}{at}", extent)
            replaced[indices[at]] = access.indices[at]
    replaced.pop(ZERO, None)
    guard = all_of(test for test in conjuncts(access.guard) if test.variables.isdisjoint(moved))
    return load(access.source, indices, guard), replaced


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
    terms = points(tap for one in reductions_in(node.value) for tap in one.axes)
    if contraction_in(node):  # A dot product for each result.
        return traffic + results * (3 * terms / lanes * prices.operation + prices.joining_lanes)
    return traffic + results * terms * 3 * prices.operation / lanes
