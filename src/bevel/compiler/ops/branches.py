"""Branches: the graph's `If`, and the tensors that come out of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bevel.compiler.ir.arithmetic import select
from bevel.compiler.ir.expression import TRUE, ZERO, Expression
from bevel.compiler.ir.graph import Compute, If, Measure, Node, Tensor, axes_for
from bevel.compiler.ir.uses import Uses
from bevel.compiler.ops.builder import Builder, Result
from bevel.compiler.ops.sizes import as_condition
from bevel.errors import ModelError, UnsupportedError


def branch(
    builder: Builder,
    condition: Expression,
    chosen: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> Sequence[Tensor]:
    first, *second = fork(builder, condition := as_condition(condition), chosen, otherwise)
    if not second:
        return first
    return [merge(builder, condition, *pair) for pair in zip(first, second[0], strict=True)]


def fork(
    builder: Builder,
    condition: Expression,
    chosen: Callable[[], Result],
    otherwise: Callable[[], Result],
    defers_refusals: bool = False,
) -> list[Result]:
    """What both sides give, or just the one side that can be taken.

    A side that cannot fit its operands is left out, and fails the runs that would take it. So does
    one that Bevel does not support, if it `defers_refusals`.
    """
    if (known := builder.decide(condition)).is_constant:
        return [chosen() if known is TRUE else otherwise()]
    sides: dict[Expression, tuple[list[Node], Result]] = {}
    errors: list[ModelError] = []
    for test, side in (condition, chosen), (~condition, otherwise):
        try:
            sides[test] = builder.settled_block(test, side)
        except ModelError as error:
            if isinstance(error, UnsupportedError) and not defers_refusals:
                raise
            errors.append(error)
    if not sides:
        raise errors[0]
    if errors:
        builder.rule_out(~next(iter(sides)), f"in the branch that is taken, {errors[0]}")
    for test, (nodes, _) in sides.items():
        builder.add_if(test, nodes)
    return [result for _, result in sides.values()]


def merge(builder: Builder, condition: Expression, first: Tensor, second: Tensor) -> Tensor:
    """One tensor for those of the two sides. Each side's last kernel can store straight into it."""
    if first.dtype is not second.dtype:
        raise ModelError(f"one value has both the types {first.dtype} and {second.dtype}")
    if first.rank != second.rank:
        raise UnsupportedError(f"one value has both rank {first.rank} and rank {second.rank}")
    if first is second:
        return first
    pairs = list(zip(first.shape, second.shape, strict=True))
    shape = [
        select(condition, *pair)
        if pair[0] is pair[1] or builder.graph.is_planned(condition, *pair)
        else builder.symbol()
        for pair in pairs
    ]
    result = builder.tensor(first.dtype, shape)
    for test, value in (condition, first), (~condition, second):
        with builder.block(assuming=test) as nodes:
            for size, extent, pair in zip(shape, value.shape, pairs, strict=True):
                if size is not select(condition, *pair):
                    builder.add(Measure(size, extent))
            axes = axes_for(value.shape)
            corner = None if value.shape == result.shape else (ZERO,) * value.rank
            builder.add(Compute(result, axes, builder.resolve(value[axes]), corner))
        builder.add_if(test, nodes)
    return result


def as_outputs(builder: Builder, values: Sequence[Tensor]) -> list[Tensor]:
    """A copy of each, for the model's caller. One that only leaves a branch is a copy already."""
    uses = Uses(builder.graph.nodes, is_flat=True)
    merged = {one for one, nodes in uses.writers.items() if all(type(n) is If for n in nodes)}
    unread = merged.difference(uses.readers)
    return [
        one if one in unread and values.count(one) == 1 else builder.materialize(one)
        for one in values
    ]
