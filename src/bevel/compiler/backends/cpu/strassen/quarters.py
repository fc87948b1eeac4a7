"""Strassen's formulas, and the GEMMs that they can be applied to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.nest import Nest, flat_position
from bevel.compiler.backends.cpu.gemm.tiling import TiledGemm, as_tiled_gemm
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import multiply_add, select
from bevel.compiler.ir.expression import TRUE, Expression, constant
from bevel.compiler.ir.graph import points_in
from bevel.compiler.ir.loops import ALIGNMENT, Buffer, buffer_of
from bevel.compiler.ir.remarks import holds, remark
from bevel.compiler.ir.rewrite import substitute
from bevel.support.types import FLOAT32

RUN = ALIGNMENT // FLOAT32.size  # Steps of a left operand's row that are stored together.

Combination = Mapping[int, int]  # The sign of each term. The first is positive.


class Product(NamedTuple):
    """The quarters of an operand are numbered as they are stored: by row of M or by panel of N,
    and then by half of K."""

    left: Combination
    right: int
    less: int | None = None  # The quarter that is taken from `right`.

    @property
    def quarters(self) -> tuple[int, int]:
        return self.right, self.right if self.less is None else self.less


# With these signs, the right operands need only subtractions.
PRODUCTS = (
    Product({0: 1, 3: 1}, 0, 3),
    Product({2: 1, 3: 1}, 0),
    Product({0: 1}, 3, 2),
    Product({3: 1}, 1, 0),
    Product({0: 1, 1: 1}, 3),
    Product({2: 1, 0: -1}, 0, 2),
    Product({1: 1, 3: -1}, 1, 3),
)
# Of the products, by panel and by row.
RESULTS: Sequence[Sequence[Combination]] = (
    ({0: 1, 3: 1, 4: 1, 6: 1}, {1: 1, 3: 1}),
    ({4: 1, 2: -1}, {1: 1, 0: -1, 2: -1, 5: -1}),
)


def combined(combination: Combination, terms: Sequence[Expression]) -> Expression:
    (first, _), *others = combination.items()
    total = terms[first]
    for number, sign in others:
        total = total + terms[number] if sign > 0 else total - terms[number]
    return total


@dataclass(frozen=True)
class StrassenSchedule:
    kind: ClassVar = "strassen"
    rows: int  # Of a register tile. Each stands for a pair.
    vectors: int
    tiles_in_block: int
    slices: int = 1  # Of each half of K.


@dataclass(frozen=True)
class BalancedGemm:
    """A GEMM whose columns are divided by their scales, which the epilogue then restores."""

    gemm: TiledGemm
    shares: Buffer  # The largest that each channel has of any column.

    @property
    def half(self) -> int:
        return int(points_in(self.gemm.k)) // 2

    @property
    def pairs(self) -> Expression:
        """Of rows."""
        return index.ceiling_divide(points_in(self.gemm.m), 2)


def as_balanced_gemm(nest: Nest, context: Context) -> BalancedGemm | None:
    if not (nest.scales and (gemm := as_tiled_gemm(nest, context))):
        return None
    orders = flat_position((*gemm.k, *gemm.n)), flat_position((*gemm.n, *gemm.k))
    is_plain = not (gemm.batch or gemm.preparations or buffer_of(gemm.left).encoding)
    if not (is_plain and gemm.left.guard is TRUE and gemm.right.offset in orders):
        remark("not Strassen: an operand is padded, permuted or narrow")
        return None
    if not holds(context.is_planned(points_in(gemm.m)), "not Strassen: M depends on data"):
        return None
    shares, scales = nest.scales
    scale = scales.read(flat_position(gemm.n))
    # Adding 0 gives a column of zeros the sign that a direct sum would.
    value = substitute(nest.value, {gemm.reduction: multiply_add(gemm.reduction, scale, 0)})
    inverse = select(scale > 0, 1 / scale, constant(0, FLOAT32))
    scaled = replace(gemm, nest=replace(nest, value=value), scale=inverse)
    return BalancedGemm(scaled, shares)
