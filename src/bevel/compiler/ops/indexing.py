"""Operations whose indices or sizes come from data. Indices are checked before any is used."""

from __future__ import annotations

from collections.abc import Callable

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, identity, select
from bevel.compiler.ir.caches import PAST_THE_LIMIT
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Opcode, Reduction
from bevel.compiler.ir.graph import Indices, Scan, Scatter, Tensor, axes_for, points_in
from bevel.compiler.ir.patterns import is_long_sum
from bevel.compiler.ir.rewrite import estimate
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.decoders import role_of
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.movement import narrow, pad
from bevel.compiler.ops.reduction import reduce_all
from bevel.compiler.ops.sizes import as_index, clamp_size, replaced
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, FLOAT64, INDEX, DataType

_SPARSE = 2  # With so many elements for each update, three scatters beat two conversions.

Merge = Callable[[Expression, Expression], Expression]  # The old element and its update.


def require_in_range(
    builder: Builder,
    indices: Tensor,
    extent: Expression,
    *,
    from_end: bool = True,
    are_positions: bool = False,
) -> None:
    """A decoder's tokens and their positions are refused in its user's words."""
    role, message = role_of(builder, indices), "index {} is out of range for an axis of size {}"
    are_positions |= role == "positions"
    if role == "tokens":
        name = builder.input_behind(indices)
        message = f"the token {{}} in {name!r} is outside the vocabulary of {{}} tokens"
    is_empty = indices.size.equals(0)
    for position in builder.once(_outermost, builder, indices, from_end):
        held = clamp_size(position)
        fits = held >= (-extent if from_end else 0)
        if are_positions:
            builder.once(
                builder.require, is_empty | (held < extent), PAST_THE_LIMIT, held + 1, extent
            )
        else:
            fits = (held < extent) & fits
        builder.once(builder.require, is_empty | fits, message, position, extent)
    builder.note_index_limit(indices, extent)
    if are_positions and extent.known:
        builder.graph.limit_context(extent.known)


def _outermost(builder: Builder, indices: Tensor, from_end: bool) -> list[Expression]:
    """Indices that are in range only if all are. Among those from data, one pass finds one."""
    if builder.is_known(indices) or not indices.dtype.is_signed:
        kinds = Reduction.MAXIMUM, Reduction.MINIMUM
        return [as_index(builder.resolve(reduce_all(builder, indices, one)[()])) for one in kinds]
    signed, top = indices.dtype, 8 * indices.dtype.size - 1

    def rank(position: Expression) -> Expression:
        """The zigzag code counts 0, -1, 1, -2 and so on. Without it, -1 is the largest."""
        code = position << 1 ^ position >> top if from_end else position
        return code ^ signed.lowest

    code = reduce_all(builder, map_elements(builder, rank, indices), Reduction.MAXIMUM)[()]
    code ^= signed.lowest
    return [cast((code >> 1 & signed.highest) ^ -(code & 1) if from_end else code, INDEX)]


def require_lengths(
    builder: Builder,
    lengths: Tensor,
    most: Expression,
    message: str = "a length of {} is not from 0 to {}",
) -> None:
    for length in builder.once(_outermost, builder, lengths, False):
        fits = (clamp_size(length) >= 0) & (clamp_size(length) <= most)
        builder.once(builder.require, lengths.size.equals(0) | fits, message, length, most)
    builder.note_index_limit(lengths, most + 1)


def position_of(builder: Builder, value: Expression, extent: Expression) -> Expression:
    """Negative indices count from the end."""
    position = as_index(builder.resolve(value))
    return select(position < 0, position + extent, position)


def gather(builder: Builder, x: Tensor, indices: Tensor, axis: int, batch: int = 0) -> Tensor:
    """The first `batch` axes of both go together."""
    if not 0 <= batch <= min(axis, indices.rank):
        raise ModelError(f"{batch} batch dimensions do not fit")
    builder.require_same_shape(indices.shape[:batch], x.shape[:batch])
    extent, end = x.shape[axis], axis + indices.rank - batch
    require_in_range(builder, indices, extent)

    def element(at: Indices) -> Expression:
        position = position_of(builder, indices[(*at[:batch], *at[axis:end])], extent)
        return x[(*at[:axis], position, *at[end:])]

    return builder.compute(replaced(x.shape, axis, *indices.shape[batch:]), element)


def _element_indices(
    builder: Builder, x: Tensor, indices: Tensor, axis: int
) -> Callable[[Indices], Indices]:
    if indices.rank != x.rank:
        raise ModelError(f"the indices have rank {indices.rank}, and the data rank {x.rank}")
    for used, extent in zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=True):
        builder.require(used <= extent, "indices span {} of an axis of size {}", used, extent)
    require_in_range(builder, indices, x.shape[axis])
    return lambda at: replaced(at, axis, position_of(builder, indices[at], x.shape[axis]))


def gather_elements(builder: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    locate = _element_indices(builder, x, indices, axis)
    return builder.compute(indices.shape, lambda at: x[locate(at)])


def _tuple_indices(
    builder: Builder, x: Tensor, indices: Tensor, batch: int
) -> tuple[Indices, Callable[[Indices], Indices]]:
    """The shape that tuples along the last axis of `indices` pick, and where each element is."""
    last, depth = indices.rank - 1, indices.shape[-1].known
    if depth is None or not 0 <= batch <= last or batch + depth > x.rank:
        raise ModelError(f"index tuples of length {indices.shape[-1]} do not fit rank {x.rank}")
    for one, other in zip(indices.shape[:batch], x.shape, strict=False):
        builder.require(one.equals(other), "batch dimensions of {} and {} must match", one, other)
    extents = x.shape[batch : batch + depth]
    for number, extent in enumerate(extents):
        require_in_range(builder, narrow(builder, indices, last, number, ONE), extent)

    def locate(at: Indices) -> Indices:
        picked = [position_of(builder, indices[(*at[:last], n)], e) for n, e in enumerate(extents)]
        return (*at[:batch], *picked, *at[last:])

    return (*indices.shape[:last], *x.shape[batch + depth :]), locate


def gather_tuples(builder: Builder, x: Tensor, indices: Tensor, batch: int) -> Tensor:
    shape, locate = _tuple_indices(builder, x, indices, batch)
    return builder.compute(shape, lambda at: x[locate(at)])


def scatter_elements(
    builder: Builder, x: Tensor, indices: Tensor, updates: Tensor, axis: int, merge: Merge
) -> Tensor:
    locate = _element_indices(builder, x, indices, axis)
    return _scatter(builder, x, indices.shape, locate, updates, merge)


def scatter_tuples(
    builder: Builder, x: Tensor, indices: Tensor, updates: Tensor, merge: Merge
) -> Tensor:
    shape, locate = _tuple_indices(builder, x, indices, 0)
    return _scatter(builder, x, shape, locate, updates, merge)


def scatter_by_position(builder: Builder, x: Tensor, positions: Tensor, updates: Tensor) -> Tensor:
    """The positions count through all of `x` in row-major order."""
    require_in_range(builder, positions, x.size)

    def locate(at: Indices) -> Indices:
        return tuple(index.unflatten(position_of(builder, positions[at], x.size), x.shape))

    return _scatter(builder, x, positions.shape, locate, updates, lambda _, new: new)


def _scatter(
    builder: Builder,
    x: Tensor,
    shape: Indices,
    locate: Callable[[Indices], Indices],
    updates: Tensor,
    merge: Merge,
) -> Tensor:
    builder.require_same_shape(updates.shape, shape)
    axes = axes_for(shape)
    place, update = locate(axes), updates[axes]
    # Only updates that differ along these axes can meet in one element.
    meeting = points_in(axis for axis in axes if axis not in place)
    if merge(x[place], update).opcode is Opcode.ADD and is_long_sum(meeting) and x.dtype is FLOAT32:
        return _with_long_sums(builder, x, axes, place, update)
    output = builder.materialize(x)
    builder.add(Scatter(output, axes, merge(output[place], update), place))
    return output


def _with_long_sums(
    builder: Builder, x: Tensor, axes: Indices, place: Indices, update: Expression
) -> Tensor:
    """They are added in float64. Where updates are few, only their elements are converted."""
    is_sparse = estimate(points_in(axes), {}) * _SPARSE < estimate(x.size, {})
    if is_sparse:
        sums = builder.tensor(FLOAT64, x.shape)
        builder.add(Scatter(sums, axes, cast(x[place], FLOAT64), place))
    else:
        sums = builder.materialize(_converted(builder, x, FLOAT64))
    builder.add(Scatter(sums, axes, sums[place] + cast(update, FLOAT64), place))
    if not is_sparse:
        return _converted(builder, sums, x.dtype)
    output = builder.materialize(x)
    builder.add(Scatter(output, axes, cast(sums[place], x.dtype), place))
    return output


def _converted(builder: Builder, x: Tensor, dtype: DataType) -> Tensor:
    return map_elements(builder, lambda one: cast(one, dtype), x)


def reverse_each(builder: Builder, x: Tensor, lengths: Tensor, batch: int, time: int) -> Tensor:
    """Along `time`, each item's first `lengths` elements change places."""
    builder.require_same_shape(lengths.shape, (x.shape[batch],))
    require_lengths(builder, lengths, x.shape[time])

    def element(at: Indices) -> Expression:
        length = cast(lengths[at[batch]], INDEX)
        return x[replaced(at, time, select(at[time] < length, length - 1 - at[time], at[time]))]

    return builder.compute(x.shape, element)


def running(
    builder: Builder,
    x: Tensor,
    axis: int,
    kind: Reduction,
    *,
    is_reversed: bool = False,
    is_exclusive: bool = False,
) -> Tensor:
    """The reduction up to each position of an axis, from its start or its end."""
    if is_exclusive:
        none, shift = (ZERO,) * x.rank, -ONE if is_reversed else ONE
        before, after = replaced(none, axis, shift), replaced(none, axis, -shift)
        x = pad(builder, x, before, after, identity(kind, x.dtype))
    if x.shape[axis] is ONE:
        return x
    output, axes = builder.tensor(x.dtype, x.shape), axes_for(x.shape)
    place = replaced(axes, axis, x.shape[axis] - 1 - axes[axis]) if is_reversed else axes
    builder.add(Scan(output, axes, x[place], axes[axis], kind, place))
    return output
