"""Rebuilding expressions with parts replaced. Results are simplified again on the way up."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

from bevel.compiler.ir import arithmetic, index
from bevel.compiler.ir.expression import (
    TRUE,
    ZERO,
    Expression,
    Load,
    Opcode,
    Reduce,
    Symbol,
    constant,
    holding,
    make,
    memoized,
    walk,
)

_STRUCTURAL = (Opcode.BROADCAST, Opcode.VECTOR, Opcode.LANE, Opcode.VECTOR_LOAD, Opcode.DOT_ADD)


def rebuild(node: Expression, operands: Sequence[Expression]) -> Expression:
    """The operation of `node` on other operands."""
    match node.opcode:
        case Opcode.SUM:
            return index.combine(zip(operands, node.attribute, strict=True))
        case Opcode.PRODUCT:
            return index.product(operands)
        case Opcode.SELECT:
            return arithmetic.select(*operands)
        case Opcode.SHORTCUT:
            return arithmetic.shortcut(*operands)
        case Opcode.CAST if not node.spelling:
            return arithmetic.cast(operands[0], node.dtype)
        case Opcode.REINTERPRET:
            return arithmetic.reinterpret(operands[0], node.dtype)
        case Opcode.LOAD:
            return arithmetic.load(node.attribute, operands[1:], operands[0])
        case Opcode.REDUCE:
            return arithmetic.reduce(node.attribute, operands[0], operands[1:])
    if node.opcode in _STRUCTURAL or node.attribute is not None:
        return make(node.opcode, node.dtype, tuple(operands), node.attribute, node.lanes)
    return arithmetic.apply(node.opcode, *operands)


def rewrite(
    root: Expression,
    rule: Callable[[Expression], Expression],
    descend: Callable[[Expression], bool] | None = None,
) -> Expression:
    """Applies `rule` to each node, after its operands. Nodes that `descend` rejects stay whole."""
    done: dict[Expression, Expression] = {}
    for node in walk([root], descend):
        if descend is None or descend(node):
            done[node] = rule(_with_operands(node, done))
    return done.get(root, root)


def _with_operands(node: Expression, done: Mapping[Expression, Expression]) -> Expression:
    before = node.operands
    operands = tuple(map(done.get, before, before))
    if operands == before:
        return node
    if node.sources or any(operand.sources for operand in operands):
        return rebuild(node, operands)
    return _rebuild_without_loads(node, operands)


_rebuild_without_loads = memoized(rebuild)


def substitute(root: Expression, replacements: Mapping[Expression, Expression]) -> Expression:
    """Replaces whole nodes, all at once. Reductions' own variables may only be renamed."""
    done, opcodes = dict(replacements), sum({1 << node.opcode for node in replacements})
    for node in walk([root], lambda node: bool(node.opcodes & opcodes) and node not in done):
        if node.opcodes & opcodes and node not in done:
            done[node] = _with_operands(node, done)
    return done.get(root, root)


def bind(root: Expression, values: Mapping[Expression, Expression]) -> Expression:
    """Gives values to free variables: `substitute`, passing over all that cannot change."""
    done = dict(values)
    for node in walk([root], lambda node: not node.variables.isdisjoint(values)):
        if node not in values and not node.variables.isdisjoint(values):
            done[node] = _with_operands(node, done)
    return done.get(root, root)


def rewrite_loads(root: Expression, rule: Callable[[Load], Expression]) -> Expression:
    """Applies `rule` once to each load, and not again where `max(a, a)` simplifies to one."""
    done: dict[Expression, Expression] = {}
    for node in holding([root], 1 << Opcode.LOAD):
        rebuilt = _with_operands(node, done)
        done[node] = rule(rebuilt) if type(node) is Load and type(rebuilt) is Load else rebuilt
    return done.get(root, root)


def guarded(condition: Expression, value: Expression) -> Expression:
    """`value` where `condition` holds. Elsewhere it reads nothing, and is of no use."""
    if condition is TRUE:
        return value
    return rewrite_loads(value, lambda load: rebuild(load, (condition & load.guard, *load.indices)))


def inline(
    source: object, axes: Sequence[Expression], value: Expression, root: Expression
) -> Expression:
    """`root` without its loads of `source`, whose element at `axes` is `value`."""

    def replace(load: Load) -> Expression:
        if load.source is not source:
            return load
        point = {axis: at for axis, at in zip(axes, load.indices, strict=True) if axis is not ZERO}
        return arithmetic.select(load.guard, guarded(load.guard, bind(value, point)), 0)

    return rewrite_loads(root, replace)


def unroll(reduction: Reduce) -> Expression:
    """A reduction over fixed extents, written out term by term."""
    term, axes = reduction.term, reduction.axes
    points = itertools.product(*(map(constant, range(int(axis.extent))) for axis in axes))
    terms = (bind(term, dict(zip(axes, point, strict=True))) for point in points)
    return functools.reduce(functools.partial(arithmetic.accumulate, reduction.kind), terms)


def estimate(size: Expression, typical: Mapping[Expression, int], otherwise: int = 64) -> int:
    """The value of a size when its symbols have their typical values."""
    if size.known is None:
        size = rewrite(
            size,
            lambda node: (
                constant(typical.get(node, otherwise)) if isinstance(node, Symbol) else node
            ),
        )
    return otherwise if size.known is None else size.known
