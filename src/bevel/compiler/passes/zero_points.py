"""Takes zero points that differ by channel out of a GEMM's weights, which then fit in bytes.

The sum of x (w + z) is that of x w, plus z times the sum of x. That is exact even if they wrap.
"""

from __future__ import annotations

import functools

import numpy as np

from bevel.compiler.ir.arithmetic import load, reduce
from bevel.compiler.ir.expression import ONE, TRUE, ZERO, Reduction
from bevel.compiler.ir.graph import Compute, Graph, Node, Tensor, axes_for, points_in, tensor_of
from bevel.compiler.ir.patterns import Contraction, contraction_in
from bevel.compiler.ir.rewrite import bind, substitute
from bevel.support.types import INT32, UINT8

_FEWEST_COLUMNS = 64  # With fewer, the sums of x would take a noticeable share of the time.
_FEWEST_WEIGHTS = 2**14


def separate_zero_points(graph: Graph) -> None:
    separated = functools.cache(_separated)
    for block in graph.blocks():
        result: list[Node] = []
        for node in block:
            if isinstance(node, Compute) and (gemm := contraction_in(node)) and _suits(gemm):
                indices = enumerate(gemm.right.indices)
                summed = tuple(at for at, one in indices if one.variables.intersection(gemm.depth))
                if parts := separated(tensor_of(gemm.right), summed):
                    result.append(_correct_by_row_sums(node, gemm, *parts))
            result.append(node)
        block[:] = result


def _suits(gemm: Contraction) -> bool:
    data, columns = tensor_of(gemm.right).data, points_in(gemm.columns).known or 0
    is_large = data is not None and data.size >= _FEWEST_WEIGHTS and columns >= _FEWEST_COLUMNS
    return is_large and gemm.right.dtype is INT32 and gemm.right.guard is TRUE


def _separated(weights: Tensor, summed: tuple[int, ...]) -> tuple[Tensor, Tensor] | None:
    """As bytes and each channel's offset, if only that makes bytes of them."""
    data = weights.contents()
    low, high = (one(data, summed, keepdims=True).astype(np.int64) for one in (np.min, np.max))
    if not np.max(high - low) <= UINT8.highest < high.max() - low.min():
        return None
    offsets = ((low + high + 1) // 2).astype(np.int32)
    return (
        Tensor.constant(f"{weights.name}_bytes", data - offsets),
        Tensor.constant(f"{weights.name}_offsets", offsets),
    )


def _correct_by_row_sums(
    node: Compute, gemm: Contraction, weights: Tensor, offsets: Tensor
) -> Compute:
    """Changes the node. Returns the one that has to come before it."""
    rows = [axis for axis in node.axes if axis in gemm.left.variables]
    sums = Tensor(f"{node.output.name}_row_sums", INT32, tuple(axis.extent for axis in rows))
    axes, indices = axes_for(sums.shape), gemm.right.indices
    channel = [ZERO if size is ONE else at for at, size in zip(indices, offsets.shape, strict=True)]
    products = reduce(Reduction.SUM, gemm.left * load(weights, indices), gemm.depth)
    corrected = products + sums[tuple(rows)] * load(offsets, channel)
    node.value = substitute(node.value, {gemm.reduction: corrected})
    left = bind(gemm.left, dict(zip(rows, axes, strict=True)))
    return Compute(sums, axes, reduce(Reduction.SUM, left, gemm.depth), origins=set(node.origins))
