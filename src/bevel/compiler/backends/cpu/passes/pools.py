"""Separable pooling: a large window is reduced along one axis at a time.

The last axis goes first, so a maximum is still the first of equal ones in row-major order, which
shows in the sign of a zero.
"""

from __future__ import annotations

from bevel.compiler.backends.cpu.stencil.recognition import unpadded
from bevel.compiler.ir.arithmetic import all_of, identity, load, reduce, select
from bevel.compiler.ir.expression import Expression, Reduction
from bevel.compiler.ir.graph import (
    Compute,
    Graph,
    Node,
    Point,
    Tensor,
    axes_for,
    points_in,
    tensor_of,
)
from bevel.compiler.ir.patterns import reductions_in
from bevel.compiler.ir.rewrite import bind, estimate, substitute

_TAPS_FOR_A_TENSOR = 6  # What it costs to store an element and to fetch it again.


def separate_pools(graph: Graph) -> None:
    for block in graph.blocks():
        result: list[Node] = []
        for node in block:
            while isinstance(node, Compute) and (first := _split_last_axis(node, graph)):
                result.append(first)
            result.append(node)
        block[:] = result


def _split_last_axis(node: Compute, graph: Graph) -> Compute | None:
    """Returns a node that pools along that axis, and leaves the other axes to this one."""
    match reductions_in(node.value):
        case [pool] if len(pool.axes) > 1 and (found := unpadded(pool.term, pool.kind)):
            (data, tests), (*others, tap) = found, pool.axes
        case _:
            return None
    sides = [at for at, one in enumerate(data.indices) if tap in one.variables]
    moving = data.indices[sides[0]].variables if len(sides) == 1 else frozenset()
    own = [test for test in tests if tap in test.variables]
    axes = [axis for axis in node.axes if axis in moving]
    if len(axes) != 1 or len(moving) != 2 or any(not one.variables <= moving for one in own):
        return None
    source, (side,), (axis,) = tensor_of(data), sides, axes
    shape = (*source.shape[:side], axis.extent, *source.shape[side + 1 :])
    at = axes_for(shape)
    before = estimate(points_in([*pool.variables, *pool.axes]), graph.dimensions)
    after = estimate(points_in([*pool.variables, *others]), graph.dimensions)
    after += estimate(points_in(at) * (tap.extent + _TAPS_FOR_A_TENSOR), graph.dimensions)
    if after >= before:
        return None
    along: Point = {axis: at[side]}
    indices = [*at[:side], bind(data.indices[side], along), *at[side + 1 :]]
    term = _padded(source, indices, bind(all_of(own), along), pool.kind)
    partial = Tensor(f"{node.output.name}_along_{side}", source.dtype, shape)
    indices = [*data.indices[:side], axis, *data.indices[side + 1 :]]
    rest = _padded(partial, indices, all_of(one for one in tests if one not in own), pool.kind)
    node.value = substitute(node.value, {pool: reduce(pool.kind, rest, others)})
    return Compute(partial, at, reduce(pool.kind, term, [tap]), origins=set(node.origins))


def _padded(
    tensor: Tensor, indices: list[Expression], inside: Expression, kind: Reduction
) -> Expression:
    return select(inside, load(tensor, indices, inside), identity(kind, tensor.dtype))
