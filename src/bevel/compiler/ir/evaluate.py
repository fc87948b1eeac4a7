"""Evaluates an expression at every point of some axes, with NumPy.

This folds constants and packs weights. Loads with affine indices become strided views, so
transposing or packing gigabytes costs one copy and no more.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bevel.compiler.ir import elementary, index, meaning
from bevel.compiler.ir.arithmetic import identity
from bevel.compiler.ir.expression import (
    TRUE,
    ZERO,
    Constant,
    Expression,
    Load,
    Opcode,
    Reduce,
    Reduction,
    Variable,
    find_all,
    variable,
    walk,
)
from bevel.compiler.ir.graph import Tensor, extent_of
from bevel.compiler.ir.rewrite import bind
from bevel.support.types import Array

Memory = Callable[[Any], Array]  # The contents of each source.

_REDUCERS = {
    Reduction.SUM: np.add,
    Reduction.PRODUCT: np.multiply,
    Reduction.MAXIMUM: np.maximum,
    Reduction.MINIMUM: np.minimum,
    Reduction.PEAK: np.fmax,
}
_CHUNK_POINTS = 2**18  # Bounds the temporary arrays, and keeps them in cache.


def evaluate(value: Expression, axes: Sequence[Expression], memory: Memory | None = None) -> Array:
    """An array with one dimension for each axis. It may be a view of a source, or broadcast."""
    shape, memory = _shape_of(axes), memory or functools.cache(Tensor.contents)
    if _is_one_step(value) or math.prod(shape) <= _CHUNK_POINTS:
        whole = _evaluate_whole(value, axes, memory)
        return np.broadcast_to(whole.astype(value.dtype.numpy, copy=False), shape)
    result = np.empty(shape, value.dtype.numpy)
    evaluate_into(result, value, axes, memory)
    return result


def evaluate_into(
    result: Array, value: Expression, axes: Sequence[Expression], memory: Memory
) -> None:
    if _is_view(value) or result.size <= _CHUNK_POINTS:
        result[...] = _evaluate_whole(value, axes, memory)
        return
    position = next(position for position, extent in enumerate(result.shape) if extent > 1)
    axis, extent = axes[position], result.shape[position]
    step = max(1, _CHUNK_POINTS * extent // result.size)
    for start in range(0, extent, step):
        part = variable(Variable.of(axis).name, min(step, extent - start))
        evaluate_into(
            result[(slice(None),) * position + (slice(start, start + step),)],
            bind(value, {axis: part + start}),
            [*axes[:position], part, *axes[position + 1 :]],
            memory,
        )


def _shape_of(axes: Sequence[Expression]) -> tuple[int, ...]:
    return tuple(int(extent_of(axis)) for axis in axes)


def _is_view(value: Expression) -> bool:
    return isinstance(value, Load) and value.guard is TRUE and all(map(_is_affine, value.indices))


def _is_one_step(value: Expression) -> bool:
    """A cast of a view is a view too, where the source is held in that type."""
    return _is_view(value.operands[0] if value.opcode is Opcode.CAST else value)


def _is_affine(position: Expression) -> bool:
    return all(
        term.is_constant or term.opcode is Opcode.VARIABLE for term in index.terms_of(position)
    )


def _evaluate_whole(value: Expression, axes: Sequence[Expression], memory: Memory) -> Array:
    value = elementary.expand(value)
    inner = [axis for node in find_all(Reduce, value) for axis in node.axes]
    grid = [*axes, *dict.fromkeys(inner)]
    if 0 in _shape_of(axes):
        return np.empty(_shape_of(axes), value.dtype.numpy)
    values: dict[Expression, Array] = {}
    nodes = list(walk([value], lambda node: not _is_view(node)))
    uses = Counter(operand for node in nodes if not _is_view(node) for operand in node.operands)
    for node in nodes:
        if _is_view(node):
            view = _view(Load.of(node), grid, memory(node.attribute))
            # Once in order, and not across memory at each use.
            values[node] = view.copy() if uses[node] > 1 else view
            continue
        operands = [values[operand] for operand in node.operands]
        if node.opcode is not Opcode.CAST:  # What is held in a half type is widened only for use.
            operands = list(map(_in_own_type, node.operands, operands))
        values[node] = np.asarray(_evaluate_node(node, operands, grid, memory))
        uses.subtract(node.operands)
        for operand in node.operands:
            if not uses[operand]:  # Its memory serves the next, while it is still in the cache.
                values.pop(operand, None)
    result = values[value]
    return result.reshape(result.shape[: len(axes)])


def _in_own_type(node: Expression, array: Array) -> Array:
    return array.astype(node.dtype.numpy, copy=False) if node.dtype.is_float else array


def _evaluate_node(
    node: Expression, operands: list[Array], grid: list[Expression], memory: Memory
) -> Any:
    match node.opcode:
        case Opcode.CONSTANT:
            return np.array(node.attribute, node.dtype.numpy)
        case Opcode.VARIABLE:
            return np.arange(int(node.extent)).reshape([-1 if one is node else 1 for one in grid])
        case Opcode.SUM:
            weighted = map(np.multiply, operands, node.attribute)
            return sum(sorted(weighted, key=np.size))
        case Opcode.PRODUCT:
            return math.prod(operands)
        case Opcode.LOAD:
            return _gather(memory(node.attribute), operands[0], operands[1:])
        case Opcode.REDUCE:
            return _reduce(Reduce.of(node), np.broadcast_arrays(*operands)[0], grid)
    return meaning.compute(node.opcode, node.dtype, *operands)


def _view(load: Load, grid: list[Expression], data: Array) -> Array:
    positions = load.indices
    for position, extent in zip(positions, data.shape, strict=True):
        low, high = index.bounds(position)
        if low < 0 or high >= extent:
            raise IndexError(f"{load} reads outside its source, of shape {data.shape}")
    terms = [index.terms_of(position) for position in positions]
    first = [int(bind(one, dict.fromkeys(one.variables, ZERO))) for one in positions]
    strides = [
        sum(one.get(axis, 0) * stride for one, stride in zip(terms, data.strides, strict=True))
        for axis in grid
    ]
    shape = [int(axis.extent) if axis in load.variables else 1 for axis in grid]
    corner: Any = (*(slice(start, None) for start in first), ...)
    return as_strided(data[corner], shape, strides, writeable=False)


def _gather(data: Array, guard: Array, positions: list[Array]) -> Array:
    if data.size == 0:
        return np.zeros((), data.dtype)
    if guard.all():
        return np.asarray(data[tuple(positions)])
    safe = [np.clip(one, 0, size - 1) for one, size in zip(positions, data.shape, strict=True)]
    return np.asarray(np.where(guard, data[tuple(safe)], data.dtype.type(0)))


def _reduce(node: Reduce, terms: Array, grid: list[Expression]) -> Any:
    # NumPy adds term by term along all axes but the last, which in float32 would lose digits.
    is_float_sum = node.kind is Reduction.SUM and node.dtype.is_float
    with np.errstate(all="ignore"):
        return (
            _REDUCERS[node.kind]
            .reduce(
                terms,
                axis=tuple(grid.index(axis) for axis in node.axes),
                dtype=np.float64 if is_float_sum else node.dtype.numpy,
                initial=Constant.of(identity(node.kind, node.dtype)).value,
                keepdims=True,
            )
            .astype(node.dtype.numpy)
        )
