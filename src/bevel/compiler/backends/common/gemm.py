"""Recognizes a GEMM in a nest, and gives each axis its role.

An axis that only the left operand depends on is part of M, one that only the right depends on is
part of N, and one that both do is a batch. The summed axes are K. A MatMul has one of each, and a
convolution has several for M and three for K; nothing below tells them apart.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

from bevel.compiler.backends.common.nest import Axes, Nest, coordinates
from bevel.compiler.ir.expression import Load, Reduce, variable
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.patterns import Contraction, as_contraction, reductions_in
from bevel.compiler.ir.remarks import holds
from bevel.compiler.ir.rewrite import bind


@dataclass(frozen=True)
class Gemm:
    nest: Nest
    reduction: Reduce  # What accumulators hold of the nest's value. The rest is the epilogue.
    left: Load
    right: Load  # It gets packed.
    batch: Axes
    m: Axes
    n: Axes
    k: Axes

    def with_flat_k(self) -> Gemm:
        """As im2col sees it."""
        whole = variable("flat", points_in(self.k))
        at = coordinates(whole, self.k)
        left, right = (cast(Load, bind(one, at)) for one in (self.left, self.right))
        return replace(self, left=left, right=right, k=(whole,))


def contraction_of(nest: Nest) -> Contraction | None:
    """Its only reduction, if that is one."""
    reductions = reductions_in(nest.value)
    return as_contraction(reductions[0], nest.constants) if len(reductions) == 1 else None


def as_gemm(nest: Nest) -> Gemm | None:
    if not (found := contraction_of(nest)) or not found.columns:
        return None
    n = tuple(axis for axis in nest.axes if axis in found.columns)
    batch = tuple(axis for axis in nest.axes if axis in found.shared)
    m = tuple(axis for axis in nest.axes if axis not in n and axis not in batch)
    is_worth_packing = holds(
        m or found.right.sources <= nest.constants,
        "not a GEMM: M is 1, so packing at run time would cost more than multiplying",
    )
    return Gemm(nest, *found, batch, m, n, found.depth) if is_worth_packing else None
