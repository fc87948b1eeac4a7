"""Operators that index by data, and those that make a tensor from sizes."""

from __future__ import annotations

import numpy as np

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.frontends.tflite.gemm import dequantized_blocks, packed_integers, signed_weights
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import all_of, cast, clamp, load, select
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import compaction, indexing, movement, sorting
from bevel.compiler.ops.elementwise import Broadcast
from bevel.compiler.ops.progressions import progression
from bevel.compiler.ops.sizes import normal_axis, replaced
from bevel.support.types import FLOAT32, INDEX, INT32, INT64, UINT8


def positions_at(call: TfliteCall, position: int) -> Tensor:
    if not call[position].dtype.is_integer:
        raise ValueError("its indices are not integers")
    return call[position]


@operator("GATHER")
def _gather(call: TfliteCall) -> Tensor:
    x, positions = call.moved(0), positions_at(call, 1)
    axis, batch = normal_axis(call.option("Axis"), x.rank), call.option("BatchDims")
    return indexing.gather(call.builder, x, positions, axis, batch + positions.rank * (batch < 0))


@operator("GATHER_ND")
def _gather_tuples(call: TfliteCall) -> Tensor:
    return indexing.gather_tuples(call.builder, call.moved(0), positions_at(call, 1), 0)


@operator("EMBEDDING_LOOKUP")
def _embedding(call: TfliteCall) -> Tensor:
    builder, positions, (table, record) = call.builder, positions_at(call, 0), call.value(1)

    def rows(tensor: Tensor) -> Tensor:
        return indexing.gather(builder, tensor, positions, 0)

    if record.type == call.output.type:
        return rows(call.moved(1))
    if record.blocks:
        return rows(dequantized_blocks(builder, record))
    scales = np.broadcast_to(record.scales_for(int(table.shape[0])), int(table.shape[0]))
    by_row = builder.constant(scales.reshape(-1, *[1] * (table.rank - 1)))
    weights = call.value(1)
    integers = rows(packed_integers(builder, weights) or signed_weights(builder, weights))
    return call.map(lambda one, scale: cast(one, FLOAT32) * scale, integers, rows(by_row))


@operator("DYNAMIC_UPDATE_SLICE")
def _update_slice(call: TfliteCall) -> Tensor:
    x, update = call.moved(0), call.moved(1)
    starts = []
    for start, extent, size in zip(call.sizes(2), x.shape, update.shape, strict=True):
        call.builder.require(size <= extent, "an update of {} does not fit in {}", size, extent)
        starts.append(clamp(start, 0, extent - size))

    def element(at: Indices) -> Expression:
        places = [position - start for position, start in zip(at, starts, strict=True)]
        inside = all_of(
            (one >= 0) & (one < size) for one, size in zip(places, update.shape, strict=True)
        )
        return select(inside, load(update, places, inside), x[at])

    return call.builder.compute(x.shape, element)


@operator("ONE_HOT")
def _one_hot(call: TfliteCall) -> Tensor:
    positions, (depth,) = positions_at(call, 0), call.sizes(1)
    axis = normal_axis(call.option("Axis"), positions.rank + 1)
    chosen, other = call.moved(2), call.moved(3)

    def element(at: Indices) -> Expression:
        is_hit = cast(positions[replaced(at, axis)], INT64).equals(cast(at[axis], INT64))
        return select(is_hit, call.scalar(chosen), call.scalar(other))

    shape = (*positions.shape[:axis], call.builder.dimension(depth), *positions.shape[axis:])
    return call.builder.compute(shape, element)


@operator("TOPK_V2")
def _largest(call: TfliteCall) -> list[Tensor]:
    x, (count,) = call.moved(0), call.sizes(1)
    positions = sorting.positions_of_extremes(call.builder, x, call.builder.dimension(count), True)
    values = indexing.gather_elements(call.builder, x, positions, x.rank - 1)
    return [values, call.map(lambda one: cast(one, call.outputs[1].dtype), positions)]


@operator("WHERE")
def _where(call: TfliteCall) -> Tensor:
    return movement.transpose(
        call.builder, compaction.nonzero(call.builder, call.stored(0)), [1, 0]
    )


def _from_sizes(call: TfliteCall, sizes: tuple[Expression, ...]) -> Tensor:
    dtype = call.output.dtype
    if not sizes:
        return call.builder.constant(np.empty(0, dtype.numpy))
    return call.builder.from_elements([cast(size, dtype) for size in sizes], [len(sizes)])


@operator("SHAPE")
def _shape(call: TfliteCall) -> Tensor:
    call.ignore("OutType")
    return _from_sizes(call, call.value(0).tensor.shape)


@operator("RANK")
def _rank(call: TfliteCall) -> Tensor:
    return call.builder.scalar(call.value(0).tensor.rank, INT32)


@operator("BROADCAST_ARGS")
def _broadcast_shape(call: TfliteCall) -> Tensor:
    shapes = [tuple(map(call.builder.dimension, call.sizes(at))) for at in (0, 1)]
    return _from_sizes(call, Broadcast(call.builder, shapes).shape)


@operator("FILL")
def _fill(call: TfliteCall) -> Tensor:
    value = call.scalar(call.moved(1))
    return call.builder.compute(map(call.builder.dimension, call.sizes(0)), lambda _: value)


@operator("ZEROS_LIKE")
def _zeros(call: TfliteCall) -> Tensor:
    x, output = call.moved(0), call.output
    zero = constant(-output.zero_point if output.is_quantized else 0, x.dtype)
    return call.builder.compute(x.shape, lambda _: zero)


@operator("RANGE")
def _range(call: TfliteCall) -> Tensor:
    return progression(call.builder, *(call.scalar(call[position]) for position in range(3)))


@operator("UNIQUE")
def _unique(call: TfliteCall) -> list[Tensor]:
    builder, x = call.builder, call.moved(0)
    call.ignore("IdxOutType")
    (count,) = x.shape
    found = sorting.distinct_rows(
        builder, movement.reshape(builder, x, [count, 1]), is_sorted=False
    )
    numbers = call.map(lambda one: cast(one, call.outputs[1].dtype), found.groups)
    return [sorting.taken(builder, x, 0, found.firsts), numbers]


def _count_passed(call: TfliteCall, x: Tensor, ordered: Tensor) -> Tensor:
    """How many of an ascending vector are not above each element, by binary search."""
    (extent,) = ordered.shape
    counts = call.map(lambda _: constant(0, INT32), x)
    for bit in reversed(range(int(min(index.bounds(extent)[1], INT32.highest)).bit_length())):

        def further(one: Expression, count: Expression, step: int = 1 << bit) -> Expression:
            last = cast(count, INDEX) + step - 1
            is_passed = (last < extent) & ~(
                one < cast(load(ordered, [last], last < extent), one.dtype)
            )
            return select(is_passed, count + step, count)

        counts = call.map(further, x, counts)
    return counts


@operator("BUCKETIZE")
def _bucketize(call: TfliteCall) -> Tensor:
    boundaries = np.array(call.option("Boundaries", None) or (), np.float32)
    if np.any(np.diff(boundaries) < 0):
        raise ValueError("its boundaries do not ascend")
    x = call[0] if call[0].dtype.is_float else call.map(lambda one: cast(one, FLOAT32), call[0])
    return _count_passed(call, x, call.builder.constant(boundaries))


@operator("HASHTABLE_LOOKUP")
def _look_up(call: TfliteCall) -> list[Tensor]:
    """The keys ascend. One that is missing gives a row of zeros."""
    wanted, keys, table = positions_at(call, 0), positions_at(call, 1), call.stored(2)
    call.builder.require_same_shape(keys.shape, table.shape[:1])
    counts = _count_passed(call, wanted, keys)

    def find(item: Expression) -> tuple[Expression, Expression]:
        row = cast(counts[item], INDEX) - 1
        return row, (row >= 0) & load(keys, [row], row >= 0).equals(wanted[item])

    def element(at: Indices) -> Expression:
        row, is_hit = find(at[0])
        return load(table, [row, *at[1:]], is_hit)

    return [
        call.as_output(call.builder.compute((*wanted.shape, *table.shape[1:]), element)),
        call.builder.compute(wanted.shape, lambda at: cast(find(at[0])[1], UINT8)),
    ]
