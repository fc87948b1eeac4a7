"""Gives a half type to the float32 weights that lose nothing by it, where GEMVs wait for them.

Many models are trained in float16 or bfloat16, and exported in float32. Their results stay the
same, and each token of a decoder reads half as much memory.
"""

from __future__ import annotations

import numpy as np

from bevel.compiler.backends.common.context import Context
from bevel.compiler.ir.graph import Graph, Tensor, points_in, tensor_of
from bevel.compiler.ir.patterns import contraction_in
from bevel.support.types import BFLOAT16, FLOAT16, Array

_FIRST_FEW = 64


def narrow_exact_weights(graph: Graph, context: Context) -> None:
    streamed = _read_by_gemvs(graph, context)
    if sum(int(one.size) * one.dtype.size for one in streamed) <= context.target.core.level_2_bytes:
        return
    for tensor in streamed:
        assert tensor.data is not None
        if _ends_in_zeros(tensor.data, 16):  # A bfloat16 is the upper half of a float32.
            tensor.data = tensor.data.astype(BFLOAT16.numpy)
        elif context.target.isa.half_conversions and _ends_in_zeros(tensor.data, 13):
            with np.errstate(all="ignore"):
                narrow = tensor.data.astype(FLOAT16.numpy)
            tensor.data = narrow if np.array_equal(narrow, tensor.data) else tensor.data


def _read_by_gemvs(graph: Graph, context: Context) -> set[Tensor]:
    found = set()
    for gemm in filter(None, map(contraction_in, graph.all_nodes())):
        weights, rows = tensor_of(gemm.right), points_in(gemm.reduction.variables - gemm.columns)
        is_wide = weights.data is not None and weights.data.dtype == np.float32
        if is_wide and gemm.columns and context.likely_values(rows)[0] == 1:
            found.add(weights)
    return found


def _ends_in_zeros(data: Array, bits: int) -> bool:
    """For most models, the first few weights say no."""
    parts = data.flat[:_FIRST_FEW], data
    return not any(np.bitwise_or.reduce(one.view(np.uint32), None) % 2**bits for one in parts)
