"""Most vectors of an axis lie where its loads are plain: no padding, clamping or wrapping."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bevel.compiler.ir import index
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Opcode, symbols_in
from bevel.compiler.ir.rewrite import bind, rewrite

_SHORTEST_PERIOD = 4  # In vectors. With less, too many of them straddle two periods.


def straightened(
    offset: Expression, position: Expression
) -> tuple[Expression, Sequence[Expression]]:
    """The offset unclamped and unwrapped, and margins that are at least 0 where that is right.

    If there is none, it is the offset as it was, with no margins.
    """
    margins: list[Expression] = []

    def straighten(node: Expression) -> Expression:
        for line, *needed in _lines(node, position) if position in node.variables else ():
            margins.extend(needed)
            return line
        return node

    if offset.sources or index.stride_along(offset, position) is not None:
        return offset, ()
    result = rewrite(offset, straighten, lambda node: position in node.variables)
    return (offset, ()) if _is_bent(result, position) else (result, margins)


def _is_bent(offset: Expression, position: Expression) -> bool:
    """A division of the lane alone is no bend, since it is the same shuffle in every vector."""
    terms = (term for term in index.terms_of(offset) if position in term.variables)
    return any(term.variables != {position} or symbols_in(term) for term in terms)


def _lines(node: Expression, position: Expression) -> Iterator[tuple[Expression, ...]]:
    """What a bent index is on its rising part, and the margins of that."""
    if node.opcode in (Opcode.MINIMUM, Opcode.MAXIMUM):
        for line, other in node.operands, node.operands[::-1]:
            stride = index.stride_along(line, position)
            if stride is not None and (stride.known or 0) > 0:
                yield line, other - line if node.opcode is Opcode.MINIMUM else line - other
    elif node.opcode is Opcode.FLOOR_DIVIDE:
        dividend, period = node.operands
        is_long = index.bounds(period)[1] >= _SHORTEST_PERIOD * int(position.extent)
        if is_long and not period.variables and index.stride_along(dividend, position) is ONE:
            quotient = bind(dividend, {position: ZERO}) // period
            yield quotient, (quotient + 1) * period - 1 - dividend
