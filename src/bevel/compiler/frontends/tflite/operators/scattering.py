"""Operators that put elements at places which come from data: scatters, segments and diagonals."""

from __future__ import annotations

import operator as python

import numpy as np

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.frontends.tflite.operators.indexing import positions_at
from bevel.compiler.ir.arithmetic import accumulate, load, maximum, minimum, select
from bevel.compiler.ir.expression import ONE, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import indexing, movement, reduction
from bevel.compiler.ops.elementwise import square_root
from bevel.compiler.ops.sizes import as_index
from bevel.support.types import INT64, DataType

_SEGMENTS = {
    "SUM": Reduction.SUM,
    "PROD": Reduction.PRODUCT,
    "MAX": Reduction.MAXIMUM,
    "MIN": Reduction.MINIMUM,
}


def _filled(call: TfliteCall, sizes: list[Expression], value: Expression) -> Tensor:
    return call.builder.compute(map(call.builder.dimension, sizes), lambda _: value)


@operator("SCATTER_ND")
def _scatter(call: TfliteCall) -> Tensor:
    """Updates that meet are added. As in LiteRT, quantized ones count as their stored integers."""
    updates = call.stored(1)
    zeros = _filled(call, call.sizes(2), constant(0, updates.dtype))
    merge = python.add if updates.dtype.is_float or updates.dtype.is_integer else python.or_
    sums = indexing.scatter_tuples(call.builder, zeros, positions_at(call, 0), updates, merge)
    return call.as_output(sums)


@operator("SPARSE_TO_DENSE")
def _sparse_to_dense(call: TfliteCall) -> Tensor:
    builder, places = call.builder, positions_at(call, 0)
    call.ignore("ValidateIndices")  # Their range is always checked, and their order never matters.
    places = movement.reshape(builder, places, [places.size, 1]) if places.rank < 2 else places
    values = movement.stretch(builder, call.moved(2), places.shape[:1])
    dense = _filled(call, call.sizes(1), call.scalar(call.moved(3)))
    return indexing.scatter_tuples(builder, dense, places, values, lambda _, new: new)


def _start_of(kind: Reduction, dtype: DataType) -> Expression:
    """What an empty segment gives. It is finite for floats too."""
    reach = np.finfo(dtype.numpy) if dtype.is_float else np.iinfo(dtype.numpy)
    values = {Reduction.MAXIMUM: reach.min, Reduction.MINIMUM: reach.max, Reduction.PRODUCT: 1}
    return constant(values.get(kind, 0), dtype)


def _by_segment(
    call: TfliteCall, x: Tensor, numbers: Tensor, count: Expression, kind: Reduction
) -> Tensor:
    """Rows with a number below 0 go to a spare segment, which is cut off."""
    builder, count = call.builder, call.builder.dimension(count)
    last = as_index(builder.resolve(reduction.reduce_all(builder, numbers, Reduction.MAXIMUM)[()]))
    builder.require(last < count, "there is no segment {} among {}", last, count)
    places = builder.compute((*numbers.shape, ONE), lambda at: maximum(numbers[at[:-1]], -1))
    start = _filled(call, [count + 1, *x.shape[numbers.rank :]], _start_of(kind, x.dtype))
    totals = indexing.scatter_tuples(
        builder, start, places, x, lambda *pair: accumulate(kind, *pair)
    )
    return movement.narrow(builder, totals, 0, 0, count)


@operator(*(f"UNSORTED_SEGMENT_{one}" for one in _SEGMENTS))
def _unsorted_segments(call: TfliteCall) -> Tensor:
    (count,), kind = call.sizes(2), _SEGMENTS[call.operator.rpartition("_")[2]]
    return _by_segment(call, call[0], positions_at(call, 1), count, kind)


@operator("SEGMENT_SUM")
def _sorted_segments(call: TfliteCall) -> Tensor:
    numbers = positions_at(call, 1)
    last = call.scalar(reduction.reduce_all(call.builder, numbers, Reduction.MAXIMUM))
    return _by_segment(call, call[0], numbers, as_index(maximum(last, -1)) + 1, Reduction.SUM)


@operator("EMBEDDING_LOOKUP_SPARSE")
def _sparse_embedding(call: TfliteCall) -> Tensor:
    """Weighted rows of a table, combined in bags. All but an index's last part name its bag."""
    builder, places, bags, weights = (
        call.builder,
        positions_at(call, 1),
        call.sizes(2)[:-1],
        call[3],
    )
    rows = indexing.gather(builder, call[4], positions_at(call, 0), 0)
    places = movement.narrow(builder, places, 1, 0, constant(len(bags)))
    weights = movement.insert_axes(builder, weights, range(1, rows.rank))

    def total(terms: Tensor) -> Tensor:
        zeros = _filled(call, [*bags, *terms.shape[1:]], constant(0, terms.dtype))
        return indexing.scatter_tuples(builder, zeros, places, terms, python.add)

    sums = total(call.map(python.mul, rows, weights))
    combiner = call.choice("Combiner", {0: "sum", 1: "mean", 2: "root"})
    if combiner == "sum":
        return sums
    if combiner == "mean":
        divisors = total(weights)
    else:
        divisors = call.map(square_root, total(call.map(python.mul, weights, weights)))
    counts = total(call.map(lambda _: constant(1, INT64), weights))
    return call.map(lambda one, by, count: select(count > 0, one / by, 0), sums, divisors, counts)


@operator("MATRIX_DIAG")
def _diagonal_matrix(call: TfliteCall) -> Tensor:
    x, zero = call.moved(0), -call.output.zero_point  # LiteRT fills it with a stored 0.
    return call.builder.compute(
        (*x.shape, x.shape[-1]), lambda at: select(at[-2].equals(at[-1]), x[at[:-1]], zero)
    )


@operator("MATRIX_SET_DIAG")
def _set_diagonal(call: TfliteCall) -> Tensor:
    x, diagonal = call.moved(0), call.moved(1)
    *batch, rows, columns = x.shape
    call.builder.require_same_shape(diagonal.shape, (*batch, minimum(rows, columns)))

    def element(at: Indices) -> Expression:
        is_on = at[-2].equals(at[-1])
        return select(is_on, load(diagonal, at[:-1], is_on), x[at])

    return call.builder.compute(x.shape, element)
