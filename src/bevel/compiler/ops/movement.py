"""Operations that only move elements. All but Concat are a load with other indices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    all_of,
    capped_product,
    clamp,
    load,
    maximum,
    minimum,
    select,
)
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Index, Operand, coerce
from bevel.compiler.ir.graph import Compute, Indices, Shape, Tensor, axes_for
from bevel.compiler.ops.builder import MOST_TRACKED_ELEMENTS, Builder
from bevel.compiler.ops.elementwise import Broadcast, stretched_index
from bevel.compiler.ops.sizes import clamp_size, normal_axes, replaced, same_size
from bevel.errors import ModelError
from bevel.support.machine import require_memory

PadMode = Literal["constant", "edge", "reflect", "wrap"]


def reshape(builder: Builder, x: Tensor, sizes: Sequence[Index]) -> Tensor:
    shape = tuple(map(coerce, sizes))
    if shape == x.shape:
        return x
    message = "{} elements cannot take a shape that holds {}"
    builder.require(
        same_size(x.shape, shape), message, capped_product(x.shape), capped_product(shape)
    )
    if x.data is not None and x.data.flags.c_contiguous and all(one.is_constant for one in shape):
        return builder.constant(x.data.reshape([int(extent) for extent in shape]))

    def element(at: Indices) -> Expression:
        indices = []
        for old, new in _matching_runs(x.shape, shape):
            indices += index.unflatten(index.flatten(at[new], shape[new]), x.shape[old])
        return x[indices]

    return builder.compute(shape, element)


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Cuts two shapes into runs of axes that hold equally many elements."""
    old_start = new_start = 0
    for old_end in range(1, len(old)):
        size = index.product(old[old_start:old_end])
        for new_end in range(new_start, len(new) + 1):
            if index.product(new[new_start:new_end]) is size:
                yield slice(old_start, old_end), slice(new_start, new_end)
                old_start, new_start = old_end, new_end
                break
    yield slice(old_start, None), slice(new_start, None)


def insert_axes(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(normal_axes(axes, x.rank + len(axes))):
        shape.insert(axis, ONE)
    return reshape(builder, x, shape)


def remove_axes(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    removed = normal_axes(axes, x.rank)
    for axis in removed:
        builder.require(x.shape[axis].equals(1), "an axis of size {} is not 1", x.shape[axis])
    return reshape(builder, x, [size for axis, size in enumerate(x.shape) if axis not in removed])


def transpose(builder: Builder, x: Tensor, permutation: Sequence[int]) -> Tensor:
    if sorted(permutation) != list(range(x.rank)):
        raise ModelError(f"{list(permutation)} is not an order of {x.rank} axes")
    return builder.compute(
        [x.shape[axis] for axis in permutation],
        lambda at: x[[at[permutation.index(axis)] for axis in range(x.rank)]],
    )


def expand(builder: Builder, x: Tensor, shape: Shape) -> Tensor:
    common = Broadcast(builder, [x.shape, shape])
    return builder.compute(common.shape, lambda at: x[common.indices(x.shape, at)])


def stretch(builder: Builder, x: Tensor, shape: Shape) -> Tensor:
    """`x` broadcast to `shape`, which it may not enlarge."""
    if x.rank > len(shape):
        raise ModelError(f"an operand of rank {x.rank} does not broadcast to rank {len(shape)}")
    for extent, whole in zip(x.shape[::-1], shape[::-1], strict=False):
        fits = extent.equals(whole) | extent.equals(1)
        builder.require(fits, "a dimension of {} does not broadcast to {}", extent, whole)
    skipped = len(shape) - x.rank
    return builder.compute(
        shape, lambda at: x[map(stretched_index, x.shape, shape[skipped:], at[skipped:])]
    )


def fitted(builder: Builder, x: Tensor, shape: Shape) -> Tensor:
    """As `stretch`, for the operand of a map. A weight is not spelled out for each row."""
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    fits = x.rank <= len(shape) and all(
        extent is whole or extent.known == 1 for extent, whole in pairs
    )
    return x if fits and x.data is not None else stretch(builder, x, shape)


def tile(builder: Builder, x: Tensor, repeats: Sequence[Expression]) -> Tensor:
    pairs = zip(x.shape, repeats, strict=True)
    return builder.compute(
        [builder.dimension(extent * builder.dimension(count)) for extent, count in pairs],
        lambda at: x[[position % extent for position, extent in zip(at, x.shape, strict=True)]],
    )


def narrow(
    builder: Builder, x: Tensor, axis: int, start: Index, count: Expression, step: Index = 1
) -> Tensor:
    """`count` elements along an axis, which the caller knows to exist."""
    return builder.compute(
        replaced(x.shape, axis, count), lambda at: x[replaced(at, axis, at[axis] * step + start)]
    )


def pick(builder: Builder, x: Tensor, axis: int, position: Index) -> Tensor:
    """One position of an axis, which the caller knows to exist. The axis goes."""
    return builder.compute(
        replaced(x.shape, axis), lambda at: x[(*at[:axis], position, *at[axis:])]
    )


def split(builder: Builder, x: Tensor, axis: int, sizes: Sequence[Expression]) -> list[Tensor]:
    parts, start, extent = [], ZERO, x.shape[axis]
    sizes = [builder.dimension(size) for size in sizes]
    total = index.combine((size, 1) for size in sizes)
    builder.require(total.equals(extent), "parts of {} in all do not make {}", total, extent)
    for size in sizes:
        parts.append(narrow(builder, x, axis, start, size))
        start += size
    return parts


def slice_axis(
    builder: Builder, x: Tensor, axis: int, start: Expression, stop: Expression, step: Index
) -> Tensor:
    """As a Python slice: bounds may count from the end, and are clipped."""
    extent, (start, stop, step) = x.shape[axis], map(clamp_size, (start, stop, step))
    builder.require(~step.equals(0), "a slice has a step of 0")
    is_forwards, pace = step > 0, maximum(maximum(step, -step), 1)
    pace = pace if pace.is_constant else builder.dimension(minimum(pace, maximum(extent, 1)))
    low = select(is_forwards, ZERO, -ONE)
    first = clamp(select(start < 0, start + extent, start), 0, extent + low)
    last = clamp(select(stop < 0, stop + extent, stop), low, extent + low)
    count = maximum(index.ceiling_divide(select(is_forwards, last - first, first - last), pace), 0)
    return narrow(
        builder, x, axis, first, builder.dimension(count), select(is_forwards, pace, -pace)
    )


def concatenate(builder: Builder, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Each part writes its own piece, so its producer can store straight into the result."""
    first = parts[0]
    for part in parts[1:]:
        if part.rank != first.rank:
            raise ModelError(f"tensors of rank {first.rank} and {part.rank} cannot be joined")
        for one, other in zip(*(replaced(t.shape, axis) for t in (first, part)), strict=True):
            builder.require(one.equals(other), "dimensions of {} and {} must match", one, other)
    parts = [part for part in parts if part.shape[axis] is not ZERO] or [first]
    if len(parts) == 1:
        return parts[0]
    shape = replaced(first.shape, axis, index.combine((part.shape[axis], 1) for part in parts))
    if all(map(builder.is_constant, parts)) and len(set(parts)) == len(
        parts
    ):  # It outgrows nothing.
        arrays = list(map(builder.values, parts))
        require_memory(sum(array.nbytes for array in arrays), "joining constants")
        return builder.constant(np.concatenate(arrays, axis))
    is_short = len(shape) == 1 and (shape[0].known or math.inf) <= MOST_TRACKED_ELEMENTS
    if is_short and all(map(builder.is_known, parts)):
        return builder.from_elements([e for part in parts for e in builder.elements(part)], shape)
    output = builder.result(first.dtype, shape)
    start = ZERO
    for part in parts:
        axes = axes_for(part.shape)
        corner = replaced((ZERO,) * part.rank, axis, start)
        builder.add(Compute(output, axes, builder.resolve(part[axes]), corner))
        start += part.shape[axis]
    return output


def pad(
    builder: Builder,
    x: Tensor,
    before: Sequence[Expression],
    after: Sequence[Expression],
    fill: Operand = 0,
    mode: PadMode = "constant",
) -> Tensor:
    """Negative amounts cut elements off."""
    if all(amount is ZERO for amount in (*before, *after)):
        return x
    sides = list(zip(x.shape, before, after, strict=True))
    shape = [builder.dimension(extent + first + last) for extent, first, last in sides]
    if mode == "constant":
        return builder.compute(shape, lambda at: _or_fill(x, at, before, fill))
    kept = [extent + minimum(first, 0) + minimum(last, 0) for extent, first, last in sides]
    for count, extent in zip(kept, shape, strict=True):
        builder.require((count > 0) | extent.equals(0), "an empty axis has nothing to repeat")
    return builder.compute(
        shape,
        lambda at: x[
            [
                _fold_back(position - maximum(first, 0), count, mode) - minimum(first, 0)
                for position, first, count in zip(at, before, kept, strict=True)
            ]
        ],
    )


def _or_fill(x: Tensor, at: Indices, before: Sequence[Expression], fill: Operand) -> Expression:
    source = [position - amount for position, amount in zip(at, before, strict=True)]
    inside = all_of(
        (position >= 0) & (position < extent)
        for position, extent in zip(source, x.shape, strict=True)
    )
    return select(inside, load(x, source, inside), fill)


def _fold_back(position: Expression, extent: Expression, mode: PadMode) -> Expression:
    if index.is_nonnegative(position) and index.is_nonnegative(extent - 1 - position):
        return position
    if mode == "edge":
        return clamp(position, 0, extent - 1)
    if mode == "wrap":
        return position % extent
    period = maximum(2 * extent - 2, 1)
    if index.is_nonnegative(position + extent - 1) and index.is_nonnegative(period - position):
        distance = maximum(position, -position)  # It meets each mirror at most once.
        return minimum(distance, period - distance)
    return minimum(position % period, period - position % period)
