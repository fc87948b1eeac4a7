"""Loops, and the tensors that change in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bevel.compiler.ir.expression import ONE, ZERO, Expression, symbols_in
from bevel.compiler.ir.graph import (
    Compute,
    Copy,
    Loop,
    Measure,
    Node,
    Shape,
    Tensor,
    axes_for,
    nodes_in,
)
from bevel.compiler.ops.builder import Builder
from bevel.errors import ModelError, UnsupportedError


class Appended(NamedTuple):
    """A carried tensor's next value: itself, and then `tail` along the first axis.

    It grows in place, so that the time of a round does not depend on how many came before.
    """

    tail: Tensor


Following = Sequence[Tensor | Appended]
# From the count of finished rounds and the carried tensors: the next ones, and rows to stack.
Body = Callable[[Expression, Sequence[Tensor]], tuple[Following, Sequence[Tensor]]]
Condition = Callable[[Expression, Sequence[Tensor]], Expression]


def loop(
    builder: Builder, initial: Sequence[Tensor], condition: Condition, body: Body
) -> tuple[list[Tensor], list[Tensor]]:
    """The carried tensors after the last round, and the stacked rows of all rounds."""
    counter = builder.symbol()
    carried = [builder.tensor(tensor.dtype, tensor.shape) for tensor in initial]
    varying: set[Expression] = set()
    while True:  # Each attempt opens the dimensions that the last one found to change.
        with builder.block() as nodes:
            following, rows = body(counter, carried)
            widened = [
                _cover(builder, *pair, varying) for pair in zip(carried, following, strict=True)
            ]
            if widened == carried:
                changing = {counter, *varying, *_symbols_set_by(nodes)}
                stacks = [_stack(builder, row, counter, changing) for row in rows]
                _assign(builder, following, carried, varying)
                break
        carried = widened
    _assign(builder, initial, carried, varying)
    for size in (size for _, sizes in stacks for size in sizes):
        builder.add(Measure(size, ZERO))
    builder.add(Loop(condition(counter, carried), counter, nodes))
    return carried, [stack for stack, _ in stacks]


def repeat(
    builder: Builder,
    count: Expression,
    initial: Sequence[Tensor],
    body: Callable[[Expression, list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]],
) -> tuple[list[Tensor], list[Tensor]]:
    """A `loop` of `count` rounds, whose carried tensors keep their shapes."""
    counter, carried = builder.symbol(), [snapshot(builder, tensor) for tensor in initial]
    measured: list[Expression] = []
    with builder.block() as nodes:
        following, rows = body(counter, carried)
        changing, stacks = {counter, *_symbols_set_by(nodes)}, []
        for row in rows:
            shape, sizes = _steady_shape(builder, row, counter, changing)
            stacks.append(builder.result(row.dtype, (count, *shape)))
            axes, corner = axes_for(row.shape), (counter, *[ZERO] * row.rank)
            builder.add(Compute(stacks[-1], (ZERO, *axes), row[axes], corner))
            measured += sizes
        for value, holder in zip(following, carried, strict=True):
            _require_same_form(builder, holder, value)
        _assign(builder, following, carried, set())
    for size in measured:
        builder.add(Measure(size, ZERO))
    builder.add(Loop(counter < count, counter, nodes, rounds=count))
    return carried, stacks


def snapshot(builder: Builder, changing: Tensor) -> Tensor:
    """A copy of what it holds now, which no fusion moves past a later `overwrite`."""
    copy = builder.tensor(changing.dtype, changing.shape)
    builder.add(Copy(changing, copy))
    return copy


def overwrite(builder: Builder, changing: Tensor, value: Tensor) -> None:
    _require_same_form(builder, changing, value)
    builder.add(Copy(value, changing))


def _require_same_form(builder: Builder, changing: Tensor, value: Tensor) -> None:
    builder.require_same_shape(value.shape, changing.shape)
    if value.dtype is not changing.dtype:
        raise ModelError(f"one value has both the types {changing.dtype} and {value.dtype}")


def _symbols_set_by(block: Sequence[Node]) -> list[Expression]:
    nodes = list(nodes_in(block))
    measured = [node.symbol for node in nodes if isinstance(node, Measure)]
    return measured + [node.counter for node in nodes if isinstance(node, Loop)]


def _cover(
    builder: Builder, holder: Tensor, value: Tensor | Appended, varying: set[Expression]
) -> Tensor:
    """`holder` if it has the shape of `value`, or a tensor that can have the shape of either."""
    if isinstance(value, Appended):
        tail = value.tail
        value = builder.tensor(tail.dtype, (holder.shape[0] + tail.shape[0], *holder.shape[1:]))
    if holder.dtype is not value.dtype:
        raise ModelError(f"one value has both the types {holder.dtype} and {value.dtype}")
    if holder.rank != value.rank:
        raise UnsupportedError(f"one value has both rank {holder.rank} and rank {value.rank}")
    shape = list(holder.shape)
    for axis, extent in enumerate(value.shape):
        if extent is not shape[axis] and shape[axis] not in varying:
            shape[axis] = builder.symbol()
            varying.add(shape[axis])
    return holder if tuple(shape) == holder.shape else builder.tensor(holder.dtype, shape)


def _assign(
    builder: Builder, values: Following, holders: Sequence[Tensor], varying: set[Expression]
) -> None:
    """Sets all holders at once: values and their sizes may depend on the holders' old ones."""
    changes = [
        (holder, _frozen(builder, value, holder, varying), isinstance(value, Appended))
        for value, holder in zip(values, holders, strict=True)
        if value is not holder
    ]
    for holder, value, is_appended in changes:
        if is_appended:
            builder.add(Copy(value, holder, length := holder.shape[0]))
            extents = (length + value.shape[0], *holder.shape[1:])
        else:
            extents = value.shape
        for size, extent in zip(holder.shape, extents, strict=True):
            if size in varying:
                builder.add(Measure(size, extent))
        if not is_appended:
            builder.add(Copy(value, holder))


def _frozen(
    builder: Builder, value: Tensor | Appended, holder: Tensor, varying: set[Expression]
) -> Tensor:
    """A copy whose sizes stay what they are now."""
    source, shape = value.tail if isinstance(value, Appended) else value, list(holder.shape)
    for axis, extent in enumerate(source.shape):
        if shape[axis] in varying and not extent.is_constant:
            shape[axis] = builder.symbol()
            builder.add(Measure(shape[axis], extent))
        elif extent.is_constant:
            shape[axis] = extent
    return builder.materialize(source, shape)


def _stack(
    builder: Builder, row: Tensor, counter: Expression, changing: set[Expression]
) -> tuple[Tensor, list[Expression]]:
    shape, measured = _steady_shape(builder, row, counter, changing)
    stack, last = (builder.tensor(row.dtype, (count, *shape)) for count in (counter, ONE))
    axes = axes_for(last.shape)
    builder.add(Compute(last, axes, builder.resolve(row[axes[1:]])))
    builder.add(Copy(last, stack, counter))
    return stack, measured


def _steady_shape(
    builder: Builder, row: Tensor, counter: Expression, changing: set[Expression]
) -> tuple[Shape, list[Expression]]:
    """With new symbols, which it returns too, for the sizes that each round works out anew."""
    shape, measured = list(row.shape), []
    for axis, extent in enumerate(row.shape):
        if not changing.isdisjoint(symbols_in(extent)):
            size = shape[axis] = builder.symbol()
            message = "a stacked output changes its size from {} to {}"
            builder.require(counter.equals(0) | size.equals(extent), message, size, extent)
            builder.add(Measure(size, extent))
            measured.append(size)
    return tuple(shape), measured
