"""Gives scales to the float GEMMs that may use Strassen's method. All others stay direct.

Its kernels screen their rows as they run, but the weights have to be screened here. As with
Winograd's method, they have to be dense, and nothing may depend on sums being exact.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bevel.compiler.backends.cpu.passes.winograd import any_counts, tolerant_nodes
from bevel.compiler.backends.cpu.strassen.quarters import RUN
from bevel.compiler.ir import index
from bevel.compiler.ir.evaluate import evaluate
from bevel.compiler.ir.expression import constant, symbols_in
from bevel.compiler.ir.graph import Graph, Tensor, points_in, tensor_of
from bevel.compiler.ir.patterns import Contraction, contraction_in
from bevel.compiler.ir.remarks import about, remark
from bevel.support.types import FLOAT32, Array

# Of M, N and K. With less, it could not pay. With more of K, its plain sums would be too long.
_LEAST_ROWS, _LEAST_COLUMNS, _DEPTHS = 64, 128, range(256, 2**14 + 1, 2 * RUN)
_WIDEST_RATIO = 2.0**12  # Of two columns' sizes.
_SIZES = 2.0**-30, 2.0**30  # Of a column: the sum of its absolute weights.
_NEGLIGIBLE = 1 / 512  # Of the largest in a weight's channel, once the columns are alike.
_MOST_NEGLIGIBLE = 1 / 4  # Of a column's weights,
_MOST_ZEROS = 1 / 32  # and those that are 0.
_FIRST_FEW = 64  # Of a column's weights, which show whether it was written by hand.
_CHUNK = 2**16  # Weights that stay in the cache.


def allow_strassen(graph: Graph) -> None:
    for node, sensitive in tolerant_nodes(graph):
        contraction = contraction_in(node)
        if not (contraction and _is_large_and_plain(contraction)):
            continue
        with about(node.origins):
            if contraction.reduction in sensitive:
                remark("not Strassen: the result is compared, rounded or rooted")
            elif (scales := _scales(_by_column(contraction))) is None:
                remark("not Strassen: the weights count or select, or differ too much in size")
            else:
                node.scales = Tensor("scales", FLOAT32, (constant(len(scales)),), scales)


def _by_column(contraction: Contraction) -> Array:
    """The weights, with the columns in the order that they are stored."""
    right = contraction.right
    offset = tensor_of(right).offset(right.indices)
    columns = sorted(contraction.columns, key=lambda axis: -index.terms_of(offset).get(axis, 0))
    weights = evaluate(right, [*columns, *contraction.depth], lambda tensor: tensor.data)
    return weights.reshape(-1, weights.shape[-1])


def _is_large_and_plain(contraction: Contraction) -> bool:
    reduction, _, right = contraction
    is_known = all(one.data is not None for one in right.sources) and not symbols_in(right)
    return (
        reduction.dtype is FLOAT32
        and is_known
        and (len(contraction.depth), len(contraction.shared)) == (1, 0)
        and index.bounds(points_in(reduction.variables - contraction.columns))[1] >= _LEAST_ROWS
        and int(points_in(contraction.columns)) >= _LEAST_COLUMNS
        and int(points_in(contraction.depth)) in _DEPTHS
    )


def _scales(weights: Array) -> Array | None:
    """See `Compute.scales`. None unless the weights look like those that training gives."""
    with np.errstate(all="ignore"):
        sizes = np.zeros(len(weights), np.float32)
        for columns, _, part in _absolute_parts(weights):
            sizes[columns] += part @ np.ones(part.shape[1], np.float32)
    is_live = sizes != 0  # A column of zeros has a scale of 0, which makes its results exact.
    least, most = sizes[is_live].min(initial=np.inf), sizes.max()
    if not _SIZES[0] < least <= most < min(least * _WIDEST_RATIO, _SIZES[1]):
        return None
    inverses = np.where(is_live, np.exp2(-np.rint(np.log2(np.maximum(sizes, least) / least))), 0)
    peaks = np.zeros(weights.shape[1], np.float32)
    for columns, channels, part in _absolute_parts(weights):
        part *= inverses[columns, None]
        peaks[channels] = np.maximum(peaks[channels], part.max(0))
    if any_counts(np.abs(weights[is_live, :_FIRST_FEW])) or _any_selects(weights, inverses, peaks):
        return None
    return np.concatenate([peaks, np.where(is_live, 1 / np.where(is_live, inverses, 1), 0)])


def _any_selects(weights: Array, inverses: Array, peaks: Array) -> bool:
    """Whether a column passes over many channels, which then say little about its results."""
    negligible, zeros = np.zeros((2, len(weights)))
    for columns, channels, part in _absolute_parts(weights):
        part *= inverses[columns, None]
        negligible[columns] += np.count_nonzero(part < peaks[channels] * _NEGLIGIBLE, 1)
        if not part.all():
            zeros[columns] += np.count_nonzero((part == 0) & (peaks[channels] > 0), 1)
    limit = np.where(inverses > 0, np.count_nonzero(peaks), np.inf)
    return bool(np.any(negligible > limit * _MOST_NEGLIGIBLE) | np.any(zeros > limit * _MOST_ZEROS))


def _absolute_parts(weights: Array) -> Iterator[tuple[slice, slice, Array]]:
    """In the order that they are stored, with the columns and the channels of each."""
    outer = int(weights.strides[1] > weights.strides[0])
    step = max(_CHUNK // weights.shape[1 - outer], 1)
    for start in range(0, weights.shape[outer], step):
        part, whole = slice(start, start + step), slice(None)
        columns, channels = (whole, part) if outer else (part, whole)
        yield columns, channels, np.abs(weights[columns, channels])
