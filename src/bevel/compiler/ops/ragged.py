"""Lists of tensors whose length, and whose items' sizes, are known only at run time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, reduce, select
from bevel.compiler.ir.expression import ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Compute, Indices, Tensor, axes_for
from bevel.compiler.ops import branches, control, movement
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.sizes import replaced
from bevel.support.types import INDEX, INT64, DataType

MISSING = constant(-1)  # In a table, an axis that the item lacks; in a template, that some may.
# For each axis, the size that all items have, None, or MISSING.
Template = tuple[Expression | None, ...]
# A tensor in pieces, which are joined along the first axis only where it is read.
Pieces = tuple[Tensor, ...]


class Ragged(NamedTuple):
    pool: Pieces  # The elements of all the items that it has ever had.
    table: Pieces  # A row for each item: its start in the pool, and then its shape.
    template: Template

    @property
    def length(self) -> Expression:
        return _length(self.table)


def template_of(builder: Builder, x: Tensor) -> Template:
    """A size that comes from data may be another in the next round of a loop."""
    return tuple(size if builder.graph.is_planned(size) else None for size in x.shape)


def common(*templates: Template) -> Template:
    sizes = itertools.zip_longest(*templates, fillvalue=MISSING)
    return tuple(
        each[0] if len(set(each)) == 1 else MISSING if MISSING in set(each) else None
        for each in sizes
    )


def lowest_rank(template: Template) -> int:
    return sum(size is not MISSING for size in template)


def widened(builder: Builder, items: Ragged, template: Template) -> Ragged:
    """With a column for each axis of `template` too."""
    template = common(items.template, template)
    more = constant(len(template) - len(items.template))
    table = (movement.pad(builder, one, (ZERO, ZERO), (ZERO, more), -1) for one in items.table)
    return Ragged(items.pool, tuple(table), template)


def of_rank(builder: Builder, items: Ragged, rank: int) -> Ragged:
    """Through it, only the items that have this rank may be read."""
    table = movement.narrow(builder, whole(builder, items.table), 1, 0, constant(1 + rank))
    template = tuple(None if size is MISSING else size for size in items.template[:rank])
    return Ragged(items.pool, (table,), template)


def ranks_of(builder: Builder, items: Ragged) -> Tensor:
    """Of each item."""
    table, columns = whole(builder, items.table), range(1, 1 + len(items.template))

    def rank(at: Indices) -> Expression:
        return sum((cast(table[at[0], one] >= 0, INT64) for one in columns), constant(0, INT64))

    return builder.compute([items.length], rank)


def of(builder: Builder, items: Sequence[Tensor], dtype: DataType, template: Template) -> Ragged:
    pool = builder.constant(np.empty(0, dtype.numpy))
    table = builder.constant(np.empty((0, 1 + len(template)), np.int64))
    result = Ragged((pool,), (table,), template)
    for item in items:
        result = appended(builder, result, item)
    return result


def appended(builder: Builder, items: Ragged, x: Tensor) -> Ragged:
    items = widened(builder, items, template_of(builder, x))
    lacking = (MISSING,) * (len(items.template) - x.rank)
    sizes = [cast(size, INT64) for size in (_length(items.pool), *x.shape, *lacking)]
    row, flat = (
        builder.from_elements(sizes, [1, len(sizes)]),
        movement.reshape(builder, x, [x.size]),
    )
    return Ragged((*items.pool, flat), (*items.table, row), items.template)


def extended(builder: Builder, items: Ragged, more: Ragged) -> Ragged:
    template = common(items.template, more.template)
    items, more = (widened(builder, one, template) for one in (items, more))
    table, start = whole(builder, more.table), cast(_length(items.pool), INT64)
    rows = builder.compute(table.shape, lambda at: table[at] + select(at[1].equals(0), start, 0))
    return Ragged((*items.pool, *more.pool), (*items.table, rows), template)


def inserted(builder: Builder, items: Ragged, x: Tensor, position: Expression) -> Ragged:
    last = items.length

    def source(at: Expression) -> Expression:
        return select(at < position, at, select(at.equals(position), last, at - 1))

    return _rearranged(builder, appended(builder, items, x), last + 1, source)


def erased(builder: Builder, items: Ragged, position: Expression) -> Ragged:
    length = builder.dimension(items.length - 1)
    return _rearranged(builder, items, length, lambda at: select(at < position, at, at + 1))


def _rearranged(
    builder: Builder, items: Ragged, length: Expression, source: Callable[[Expression], Expression]
) -> Ragged:
    table = whole(builder, items.table)
    rows = builder.compute([length, table.shape[1]], lambda at: table[source(at[0]), at[1]])
    return items._replace(table=(rows,))


def item_at(builder: Builder, items: Ragged, position: Expression) -> Tensor:
    """The caller knows that it exists, and all items have one rank."""
    pool, table = whole(builder, items.pool), whole(builder, items.table)
    start, *shape = (
        builder.dimension(cast(table[position, column], INDEX)) if size is None else size
        for column, size in enumerate((None, *items.template))
    )
    return builder.compute(shape, lambda at: pool[start + index.flatten(at, shape)])


def stacked(builder: Builder, items: Ragged) -> Tensor:
    items = _in_one_piece(builder, items)
    _, (stack,) = control.repeat(
        builder, items.length, [], lambda at, _: ([], [item_at(builder, items, at)])
    )
    return stack


def concatenated(builder: Builder, items: Ragged, axis: int) -> Tensor:
    """Of at least one item."""
    items = _in_one_piece(builder, items)
    first, row = item_at(builder, items, ZERO), builder.axis(items.length)
    total = builder.compute(
        [], lambda _: reduce(Reduction.SUM, items.table[0][row, 1 + axis], [row])
    )
    shape = replaced(first.shape, axis, builder.dimension(cast(total[()], INDEX)))
    output = builder.result(first.dtype, shape)

    def write(at: Expression, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        item, start = item_at(builder, items, at), builder.dimension(cast(carried[0][()], INDEX))
        builder.require_same_shape(replaced(item.shape, axis), replaced(shape, axis))
        axes, corner = axes_for(item.shape), replaced((ZERO,) * item.rank, axis, start)
        builder.add(Compute(output, axes, item[axes], corner))
        return [builder.from_elements([cast(start + item.shape[axis], INT64)], [])], []

    control.repeat(builder, items.length, [builder.scalar(0, INT64)], write)
    return output


def collected(
    builder: Builder, count: Expression, items_at: Callable[[Expression], Sequence[Tensor | Ragged]]
) -> list[Ragged]:
    """Several lists at once. For each of `count` positions, each gets an item or a list of them."""

    def form_of(one: Tensor | Ragged) -> tuple[DataType, Template]:
        if isinstance(one, Tensor):
            return one.dtype, template_of(builder, one)
        return one.pool[0].dtype, one.template

    def grow(before: Ragged, one: Tensor | Ragged) -> Ragged:
        if isinstance(one, Tensor):
            return appended(builder, before, one)
        return extended(builder, before, one)

    with builder.block():  # Only to learn their types and shapes.
        forms = [form_of(one) for one in items_at(builder.symbol())]

    def lists(parts: Sequence[Tensor]) -> list[Ragged]:
        return [from_parts(parts[2 * at : 2 * at + 2], one) for at, (_, one) in enumerate(forms)]

    def append(at: Expression, parts: Sequence[Tensor]) -> tuple[control.Following, list[Tensor]]:
        pairs = zip(lists(parts), items_at(at), strict=True)
        grown = [(before, grow(before, item)) for before, item in pairs]
        return [part for pair in grown for part in following(builder, *pair)], []

    empty = [part for form in forms for part in parts_of(builder, of(builder, [], *form))]
    return lists(control.loop(builder, empty, lambda at, _: at < count, append)[0])


def parts_of(builder: Builder, items: Ragged) -> list[Tensor]:
    """What a loop carries for it."""
    return [whole(builder, items.pool), whole(builder, items.table)]


def from_parts(parts: Sequence[Tensor], template: Template) -> Ragged:
    pool, table = parts
    return Ragged((pool,), (table,), template)


def following(builder: Builder, before: Ragged, after: Ragged) -> control.Following:
    """The next values of the parts of `before`."""
    return [
        control.Appended(whole(builder, new[1:]))
        if new[0] is old[0] and new[1:]
        else whole(builder, new)
        for old, new in ((before.pool, after.pool), (before.table, after.table))
    ]


def merged(builder: Builder, condition: Expression, first: Ragged, second: Ragged) -> Ragged:
    """Those of the two sides of a branch. The pieces that both begin with are not copied."""

    def merge(one: Pieces, other: Pieces) -> Pieces:
        pairs = enumerate(zip(one, other, strict=False))
        shared = next((at for at, (a, b) in pairs if a is not b), min(len(one), len(other)))
        nothing = movement.narrow(builder, one[0], 0, 0, ZERO)
        rest = branches.branch(
            builder,
            condition,
            lambda: [whole(builder, one[shared:] or (nothing,))],
            lambda: [whole(builder, other[shared:] or (nothing,))],
        )
        return *one[:shared], *rest

    template = common(first.template, second.template)
    first, second = (widened(builder, one, template) for one in (first, second))
    return Ragged(merge(first.pool, second.pool), merge(first.table, second.table), template)


def whole(builder: Builder, pieces: Pieces) -> Tensor:
    return movement.concatenate(builder, pieces, 0)


def _in_one_piece(builder: Builder, items: Ragged) -> Ragged:
    return from_parts(parts_of(builder, items), items.template)


def _length(pieces: Pieces) -> Expression:
    return index.combine((piece.shape[0], 1) for piece in pieces)
