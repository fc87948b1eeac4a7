"""Reasoning about axes and dimensions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import capped_product, cast, clamp
from bevel.compiler.ir.expression import TRUE, Expression, Index, Opcode, constant, walk
from bevel.compiler.ir.rewrite import rebuild
from bevel.errors import ModelError
from bevel.support.types import BOOL, INDEX, INT64

_SAME_ON_INDICES = {
    Opcode.ADD,
    Opcode.SUBTRACT,
    Opcode.MULTIPLY,
    Opcode.NEGATE,
    Opcode.MINIMUM,
    Opcode.MAXIMUM,
    Opcode.LESS,
    Opcode.LESS_EQUAL,
    Opcode.EQUAL,
    Opcode.AND,
    Opcode.NOT,
    Opcode.SELECT,
}


def as_index(value: Expression) -> Expression:
    """An integer value as an index. Arithmetic on sizes carries over, so that it simplifies."""
    return cast(value if value.sources else _lifted(value), INDEX)


def as_condition(value: Expression) -> Expression:
    """Likewise, so that one test of sizes has one spelling."""
    return value if value.sources else _lifted(value)


def _lifted(value: Expression) -> Expression:
    lifted: dict[Expression, Expression] = {}
    for node in walk([value], lambda node: node.dtype is not INDEX):
        lifted[node] = _lift(node, [lifted.get(operand, operand) for operand in node.operands])
    return lifted[value]


def _lift(node: Expression, operands: list[Expression]) -> Expression:
    if node.dtype is INDEX or node.dtype.is_float:
        return node
    opaque = node if node.dtype is BOOL else cast(node, INDEX)
    if not operands or any(operand.dtype not in (INDEX, BOOL) for operand in operands):
        return opaque
    if node.opcode is Opcode.CAST:
        result = operands[0]
    elif node.opcode in _SAME_ON_INDICES:
        result = rebuild(node, operands)
    elif node.opcode is Opcode.DIVIDE and (operands[0] >= 0) & (operands[1] > 0) is TRUE:
        result = operands[0] // operands[1]
    else:
        return opaque
    if node.dtype is BOOL:
        return result
    # Values wrap and indices do not. In int64, only a constant can come near that: a size that
    # did would be past the limit for a tensor.
    low, high = index.bounds(result)
    fits = node.dtype.lowest <= low and high <= node.dtype.highest
    is_modest = all(abs(coefficient) < 2**40 for coefficient in index.terms_of(result).values())
    return result if fits or (node.dtype is INT64 and is_modest) else opaque


def clamp_size(value: Index) -> Expression:
    """An index from data, kept past any real size but short of overflowing in a sum."""
    return clamp(value, -(2**60), 2**60)


def products_in(size: Expression) -> Iterator[list[Expression]]:
    """The factors of each multiplication of indices that working out `size` takes."""
    for part in walk([size]):
        if part.opcode in (Opcode.SUM, Opcode.PRODUCT):
            for monomial, coefficient in index.terms_of(part).items():
                factors = [
                    *index.factors_of(monomial),
                    *[constant(coefficient)] * (abs(coefficient) > 1),
                ]
                if len(factors) > 1:
                    yield factors


def same_size(first: Sequence[Expression], second: Sequence[Expression]) -> Expression:
    """Whether two shapes hold as many elements, even where their products would overflow."""
    if index.product(first) is index.product(second):
        return TRUE
    return capped_product(first).equals(capped_product(second))


def normal_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> list[int]:
    result = [normal_axis(axis, rank) for axis in axes]
    if len(set(result)) != len(result):
        raise ModelError(f"the axes {result} name one axis twice")
    return result


def replaced(
    indices: Sequence[Expression], axis: int, *values: Expression
) -> tuple[Expression, ...]:
    """`indices`, or a shape, with any number of values in place of one axis."""
    return (*indices[:axis], *values, *indices[axis + 1 :])
