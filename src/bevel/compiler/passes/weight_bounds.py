"""What a GEMM's constant integer weights are found to keep within. Faster kernels rest on it."""

from __future__ import annotations

import math

import numpy as np

from bevel.compiler.ir import index
from bevel.compiler.ir.encodings import LARGEST_PAIR, SMALL_SUM, SMALL_VALUE
from bevel.compiler.ir.expression import ONE, TRUE, Expression
from bevel.compiler.ir.graph import tensor_of
from bevel.compiler.ir.patterns import Contraction
from bevel.support.types import INT8, Array

FLIPPED_VECTORS = 2  # In a panel, at most.

_SAMPLE = 64  # So many columns stand for all, where that decides only the speed.
_MOST_FLIPPED = 0.35  # Of the steps. With more, or with shorter runs, 16 bits are as fast.
_SHORTEST_FLIPPED_RUN = 64


def pair_stride(contraction: Contraction) -> int:
    """See `IntegerEncoding`. The pairs lie along the left operand's contiguous axis of K.

    Where a load may pass the weights' ends, a kernel cannot tell from its offset which pair it has.
    """
    weights, along = tensor_of(contraction.right), _axis_of_pairs(contraction)
    if weights.data is None or along is None or contraction.right.guard is not TRUE:
        return 0
    data = np.atleast_2d(np.moveaxis(weights.data, along, -1))
    if _large_pairs(data[:_SAMPLE]).any() or _large_pairs(data).any():
        return 0
    order = list(weights.order or range(weights.rank))
    return math.prod(weights.data.shape[axis] for axis in order[order.index(along) + 1 :])


def may_flip(contraction: Contraction, lanes: int) -> bool:
    """See `IntegerEncoding.may_flip`, and the CPU's `flipping.py`."""
    weights, along = tensor_of(contraction.right), _axis_of_pairs(contraction)
    across = [at for at, one in enumerate(contraction.right.indices) if one in contraction.columns]
    if weights.data is None or along is None or len(across) != 1:
        return False
    data, width = np.moveaxis(weights.data, (*across, along), (0, -1)), FLIPPED_VECTORS * lanes
    fills_panels = len(data) >= width and -len(data) % width <= len(data) / 20
    if not fills_panels or data.shape[-1] % 4 or data.shape[-1] < _SHORTEST_FLIPPED_RUN:
        return False
    sample = data[: min(len(data), _SAMPLE) // width * width]
    steps = _large_pairs(sample).reshape(len(sample) // width, width, -1, 2).any((1, 3))
    return bool(steps.mean() <= _MOST_FLIPPED and data.min() > INT8.lowest)


def _large_pairs(data: Array) -> Array:
    return np.asarray(np.abs(data[..., ::2] + data[..., 1::2]) > LARGEST_PAIR)


def _axis_of_pairs(contraction: Contraction) -> int | None:
    weights, run = tensor_of(contraction.right), _contiguous_run(contraction)
    found = (at for at, one in enumerate(contraction.right.indices) if one is run)
    return next((at for at in found if run is not None and weights.shape[at] is run.extent), None)


def _contiguous_run(contraction: Contraction) -> Expression | None:
    offset = tensor_of(contraction.left).offset(contraction.left.indices)
    runs = (
        run
        for run in contraction.runs()
        if (run.extent.known or 1) % 2 == 0 and index.stride_along(offset, run) is ONE
    )
    return next(runs, None)


def has_small_sums(contraction: Contraction) -> bool:
    """See `IntegerEncoding`. Only windows of weights, as a convolution has, are tried."""
    weights, indices = tensor_of(contraction.right), contraction.right.indices
    summed = tuple(at for at, one in enumerate(indices) if one in contraction.depth)
    if (
        weights.data is None
        or len(contraction.depth) != 3
        or not set(contraction.depth) <= set(indices)
    ):
        return False
    return int(np.abs(weights.data).sum(summed, np.int64).max(initial=0)) * SMALL_VALUE < SMALL_SUM
