"""Expressions as text for people: in dumps and in error messages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from bevel.compiler.ir.expression import (
    ONE,
    TRUE,
    Access,
    Constant,
    Expression,
    Identifier,
    Lane,
    Opcode,
    Reduce,
    Shuffle,
    Sum,
    Symbol,
    VectorLoad,
    walk,
)

_INFIX = {
    Opcode.PRODUCT: "*",
    Opcode.FLOOR_DIVIDE: "//",
    Opcode.ADD: "+",
    Opcode.SUBTRACT: "-",
    Opcode.MULTIPLY: "*",
    Opcode.DIVIDE: "/",
    Opcode.BIT_AND: "&",
    Opcode.BIT_OR: "|",
    Opcode.BIT_XOR: "^",
    Opcode.SHIFT_LEFT: "<<",
    Opcode.SHIFT_RIGHT: ">>",
    Opcode.LESS: "<",
    Opcode.LESS_EQUAL: "<=",
    Opcode.EQUAL: "==",
    Opcode.AND: "and",
}
_NEEDS_PARENTHESES = {*_INFIX, Opcode.SUM, Opcode.NONNEGATIVE}
_LONGEST_REPEATED = 32


def show(root: Expression) -> str:
    """One expression. Long parts that it uses more than once are named, in `where` lines."""
    nodes = list(walk([root]))
    uses = Counter(operand for node in nodes for operand in node.operands)
    texts: dict[Expression, str] = {}
    enclosed: dict[Expression, str] = {}
    definitions: list[str] = []
    for node in nodes:
        plain = [texts[operand] for operand in node.operands]
        text = _spell(node, plain, [enclosed[operand] for operand in node.operands])
        texts[node] = text
        enclosed[node] = f"({text})" if node.opcode in _NEEDS_PARENTHESES else text
        if uses[node] > 1 and node.operands and len(text) > _LONGEST_REPEATED:
            texts[node] = enclosed[node] = f"${len(definitions)}"
            definitions.append(f"where {texts[node]} = {text}")
    return "\n".join([texts[root], *definitions])


def show_shape(shape: Sequence[Expression]) -> str:
    return f"[{', '.join(map(show, shape))}]"


def show_axis(axis: Expression) -> str:
    return f"{axis} < {axis.extent}"


def polynomial(node: Sum, terms: Sequence[str], *, wraps: bool = False) -> str:
    """A sum from the text of its monomials. C spells it the same way, but `wraps` at 64 bits."""
    text = ""
    for monomial, coefficient, term in zip(node.operands, node.coefficients, terms, strict=True):
        coefficient = (coefficient + 2**63 - 1) % 2**64 - (2**63 - 1) if wraps else coefficient
        size = abs(coefficient)
        part = str(size) if monomial is ONE else term if size == 1 else f"{size} * {term}"
        text += f" - {part}" if coefficient < 0 else f" + {part}"
    return text[3:] if text.startswith(" + ") else f"-{text[3:]}"


def _spell(node: Expression, plain: Sequence[str], enclosed: Sequence[str]) -> str:
    if node.opcode in _INFIX:
        return f" {_INFIX[node.opcode]} ".join(enclosed)
    match node:
        case Constant():
            return str(node.dtype.numpy.type(node.value) if node.dtype.is_float else int(node))
        case Symbol():
            return node.label
        case Identifier():
            return node.name
        case Sum():
            terms = zip(node.operands, plain, enclosed, strict=True)
            return polynomial(
                node, [a if one.opcode is Opcode.PRODUCT else b for one, a, b in terms]
            )
        case _ if node.opcode is Opcode.NONNEGATIVE:
            return f"{plain[0]} >= 0"
        case _ if node.opcode is Opcode.CAST:
            return f"{node.dtype}({plain[0]})"
        case Lane():
            return f"{enclosed[0]}.{node.position}"
        case Shuffle():
            return f"shuffle({', '.join(plain)}, {list(node.positions)})"
        case Access():
            where = (" :+ " if isinstance(node, VectorLoad) else ", ").join(plain[1:])
            guard = "" if node.guard is TRUE else f" if {plain[0]}"
            return f"{node.source.name}[{where}{guard}]"
        case Reduce():
            axes = ", ".join(map(show_axis, node.axes))
            return f"{node.kind.value}({plain[0]} for {axes})"
    return f"{node.opcode.name.lower()}({', '.join(plain)})"
