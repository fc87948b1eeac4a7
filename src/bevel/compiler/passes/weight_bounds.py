"""What a GEMM's constant integer weights are found to keep within. Faster kernels rest on it."""

from __future__ import annotations

import math

import numpy as np

from bevel.compiler.ir import index
from bevel.compiler.ir.expression import ONE, Expression
from bevel.compiler.ir.graph import tensor_of
from bevel.compiler.ir.patterns import Contraction
from bevel.support.types import LARGEST_PAIR, SMALL_SUM, SMALL_VALUE

_SAMPLE = 16  # So many columns show nearly any weights that have pairs that are too large.


def pair_stride(contraction: Contraction) -> int:
    """See `Encoding.pair_stride`. The pairs lie along the left operand's contiguous axis of K."""
    weights, run = tensor_of(contraction.right), _contiguous_run(contraction)
    if weights.data is None or run is None or run not in contraction.right.indices:
        return 0
    along = contraction.right.indices.index(run)
    if weights.shape[along] is not run.extent:
        return 0
    data = np.atleast_2d(np.moveaxis(weights.data, along, -1))
    for part in data[:_SAMPLE], data:
        if np.abs(part[..., ::2] + part[..., 1::2]).max(initial=0) > LARGEST_PAIR:
            return 0
    order = list(weights.order or range(weights.rank))
    return math.prod(weights.data.shape[axis] for axis in order[order.index(along) + 1 :])


def _contiguous_run(contraction: Contraction) -> Expression | None:
    offset = tensor_of(contraction.left).offset(contraction.left.indices)
    runs = (
        run
        for run in contraction.runs()
        if (run.extent.known or 1) % 2 == 0 and index.stride_along(offset, run) is ONE
    )
    return next(runs, None)


def has_small_sums(contraction: Contraction) -> bool:
    """See `Encoding.has_small_sums`. Only windows of weights, as a convolution has, are tried."""
    weights, indices = tensor_of(contraction.right), contraction.right.indices
    summed = tuple(at for at, one in enumerate(indices) if one in contraction.depth)
    if (
        weights.data is None
        or len(contraction.depth) != 3
        or not set(contraction.depth) <= set(indices)
    ):
        return False
    return int(np.abs(weights.data).sum(summed, np.int64).max(initial=0)) * SMALL_VALUE < SMALL_SUM
