"""Sequences and optionals.

A sequence is a Python list of tensors while its length and the positions in it are known when
compiling, and costs nothing. Otherwise it is ragged.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx

from bevel.compiler.frontends.onnx import alternatives
from bevel.compiler.frontends.onnx.alternatives import is_plain
from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.carried import as_only_item, as_ragged, by_rank, item_of
from bevel.compiler.frontends.onnx.types import (
    Absent,
    Alternative,
    AnySequence,
    ElementType,
    RaggedSequence,
    TensorSequence,
    element_type,
)
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, minimum, select
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import indexing, movement, ragged
from bevel.compiler.ops.builder import MOST_TRACKED_ELEMENTS
from bevel.compiler.ops.reduction import reduce_all
from bevel.compiler.ops.sizes import as_condition, as_index, clamp_size, normal_axis
from bevel.errors import ModelError
from bevel.support.types import BOOL, INDEX, INT64

_MOST_LISTED = 1024  # Each item of a list has kernels of its own.


def _length_of(sequence: Tensor) -> Expression:
    if isinstance(sequence, RaggedSequence):
        return sequence.items.length
    if not isinstance(sequence, TensorSequence):
        raise ModelError("it needs a sequence")
    return constant(len(sequence.items))


def _listed(call: OnnxCall, position: Expression = ONE) -> list[Tensor] | None:
    """The first input's items, if they and the position are known."""
    sequence = call[0]
    is_known = isinstance(sequence, TensorSequence) and position.is_constant
    return list(sequence.items) if is_known and isinstance(sequence, TensorSequence) else None


def _ragged(call: OnnxCall, sequence: Tensor, *newcomers: Tensor) -> ragged.Ragged:
    known = [*(sequence.items if isinstance(sequence, TensorSequence) else ()), *newcomers]
    own = sequence.items.template if isinstance(sequence, RaggedSequence) else ()
    template = ragged.template_of(call.builder, known[0]) if known else own
    return as_ragged(call.builder, sequence, template)


def _of_one_rank(call: OnnxCall, value: Tensor) -> Tensor:
    """For an operator that treats all items alike."""
    if not isinstance(value, RaggedSequence):
        return value
    builder, items = call.builder, value.items
    if ragged.lowest_rank(items.template) == len(items.template):
        return value
    ranks, ends = ragged.ranks_of(builder, items), (Reduction.MINIMUM, Reduction.MAXIMUM)
    least, most = (reduce_all(builder, ranks, one)[()] for one in ends)
    builder.require(least >= most, "its sequence has items of rank {} and {}", least, most)
    empty = call.types.sequence([], call.types.of(value))
    ranked = by_rank(call.scope, items, call.types.of(value), ZERO)
    return Alternative.of(as_condition(items.length.equals(0)), empty, ranked)


def _like_first(call: OnnxCall, items: Sequence[Tensor] | ragged.Ragged) -> Tensor:
    kind = call.types.of(call[0])
    if isinstance(items, ragged.Ragged):
        return call.types.ragged(items, kind)
    return call.types.sequence(items, kind)


def _position(call: OnnxCall, operand: int, spare: int = 0) -> Expression:
    """By default the last place, of which there are `spare` more than items."""
    length, given = _length_of(call[0]), call.optional_scalar(operand)
    position = length + spare - 1 if given is None else clamp_size(as_index(given))
    exists = (position >= -length) & (position < length + spare)
    call.builder.require(exists, "a sequence of {} has no position {}", length, position)
    return call.builder.dimension(select(position < 0, position + length, position))


@operator("SequenceEmpty")
def _empty(call: OnnxCall) -> Tensor:
    return call.types.sequence([], element_type(call.attribute("dtype", 1)))


@operator("SequenceConstruct")
def _construct(call: OnnxCall) -> Tensor:
    return _like_first(call, call.inputs())


@operator("SequenceInsert")
def _insert(call: OnnxCall) -> Tensor:
    kind, new = call.types.of(call[0]), call[1]
    if call.types.of(new) is not kind:
        raise ModelError(f"a sequence of {kind} cannot take {call.types.of(new)}")
    position = _position(call, 2, spare=1)
    if (items := _listed(call, position)) is not None:
        return _like_first(call, [*items[: int(position)], new, *items[int(position) :]])
    before = _ragged(call, call[0], new)
    if call.optional(2) is None:
        return _like_first(call, ragged.appended(call.builder, before, new))
    return _like_first(call, ragged.inserted(call.builder, before, new, position))


@operator("SequenceErase")
def _erase(call: OnnxCall) -> Tensor:
    position = _position(call, 1)
    if (items := _listed(call, position)) is not None:
        return _like_first(call, [*items[: int(position)], *items[int(position) + 1 :]])
    return _like_first(call, ragged.erased(call.builder, _ragged(call, call[0]), position))


@operator("SequenceAt")
def _item(call: OnnxCall) -> Tensor:
    position = _position(call, 1)
    if items := _listed(call, position):
        return items[int(position)]
    return item_of(call.scope, _ragged(call, call[0]), call.types.of(call[0]), position)


@operator("SequenceLength")
def _length(call: OnnxCall) -> Tensor:
    return call.builder.from_elements([cast(_length_of(call[0]), INT64)], [])


@operator("SequenceMap")
def _map(call: OnnxCall) -> list[Tensor]:
    given = call.inputs()
    builder, body = call.builder, call.attribute("body")
    count = _length_of(given[0])
    for length in (_length_of(one) for one in given if isinstance(one, AnySequence)):
        builder.require(length.equals(count), "its sequences have {} and {} items", count, length)
    kinds: list[ElementType] = []

    def mapped(items: Sequence[Tensor]) -> list[Tensor]:
        values = call.scope.run_subgraph(body, items)
        kinds[:] = (call.types.of(next(alternatives.forms_of(one))) for one in values)
        return values

    if count is ZERO or not any(isinstance(one, RaggedSequence) for one in given):
        rows = [
            mapped([one.items[at] if isinstance(one, TensorSequence) else one for one in given])
            for at in range(int(count))
        ]
        if not rows:
            kinds = [element_type(one.type.tensor_type.elem_type) for one in body.output]
        return [_of_items(call, [row[at] for row in rows], one) for at, one in enumerate(kinds)]
    lists = {one: _ragged(call, one) for one in given if isinstance(one, AnySequence)}

    def items_at(at: Expression) -> list[Tensor | ragged.Ragged]:
        items = {one: item_of(call.scope, lists[one], call.types.of(one), at) for one in lists}
        values = mapped([items[one] if isinstance(one, AnySequence) else one for one in given])
        return [one if is_plain(one) else as_only_item(call.scope, one) for one in values]

    return list(map(call.types.ragged, ragged.collected(builder, count, items_at), kinds))


def _of_items(call: OnnxCall, items: Sequence[Tensor], kind: ElementType) -> Tensor:
    """A run may decide their ranks."""
    if all(map(is_plain, items)):
        return call.types.sequence(items, kind)
    lists = (as_only_item(call.scope, one) for one in items)
    joined = functools.reduce(functools.partial(ragged.extended, call.builder), lists)
    return call.types.ragged(joined, kind)


@operator("SplitToSequence")
def _split(call: OnnxCall) -> Tensor:
    builder, x, axis, split = call.builder, call[0], call.axis(call[0].rank), call.optional(1)
    keeps_axis, extent = call.attribute("keepdims") or split, x.shape[axis]
    if split and split.rank:
        return _split_by_sizes(call, x, axis, split)
    each = builder.dimension(as_index(call.scalar(1))) if split else ONE
    builder.require(each > 0, "its parts cannot have a size of {}", each)
    count = builder.dimension(index.ceiling_divide(extent, each))

    def part(at: Expression) -> Tensor:
        if not keeps_axis:
            return movement.pick(builder, x, axis, at)
        size = ONE if each is ONE else builder.dimension(minimum(extent - at * each, each))
        return movement.narrow(builder, x, axis, at * each, size)

    if count.known is not None and count.known <= _MOST_LISTED:
        return _like_first(call, [part(constant(at)) for at in range(count.known)])
    return _like_first(call, ragged.collected(builder, count, lambda at: [part(at)])[0])


def _split_by_sizes(call: OnnxCall, x: Tensor, axis: int, split: Tensor) -> Tensor:
    builder, (count,), extent = call.builder, split.shape, x.shape[axis]
    if count.known is not None and count.known <= MOST_TRACKED_ELEMENTS:
        return _like_first(call, movement.split(builder, x, axis, builder.indices(split)))
    ends = indexing.running(builder, split, 0, Reduction.SUM)

    def part(at: Expression) -> list[Tensor]:
        size, end = (builder.dimension(cast(one[at], INDEX)) for one in (split, ends))
        fits = (end >= size) & (end <= extent) & (end.equals(extent) | (at < count - 1))
        builder.require(fits, "parts of {} in all do not make {}", end, extent)
        return [movement.narrow(builder, x, axis, end - size, size)]

    return _like_first(call, ragged.collected(builder, count, part)[0])


@operator("ConcatFromSequence")
def _join(call: OnnxCall) -> Sequence[Tensor]:
    given = [_of_one_rank(call, call[0])]
    return alternatives.for_each_form(call.scope, given, lambda one: [_joined(call, one[0])])


def _joined(call: OnnxCall, sequence: Tensor) -> Tensor:
    builder, axis, stacks = call.builder, call.attribute("axis"), call.attribute("new_axis")
    builder.require(_length_of(sequence) > 0, "an empty sequence cannot be joined")
    if isinstance(sequence, TensorSequence) and (items := sequence.items):
        items = [movement.insert_axes(builder, one, [axis]) for one in items] if stacks else items
        joined = movement.concatenate(builder, items, call.axis(items[0].rank))
    elif stacks:
        stack = ragged.stacked(builder, _ragged(call, sequence))
        order = list(range(1, stack.rank))
        order.insert(normal_axis(axis, stack.rank), 0)
        joined = movement.transpose(builder, stack, order)
    else:
        parts = _ragged(call, sequence)
        joined = ragged.concatenated(builder, parts, call.axis(len(parts.template)))
    return call.types.declare(joined, call.types.of(sequence))


@operator("Optional")
def _optional(call: OnnxCall) -> Tensor:
    """One that holds something is that thing."""
    declared: onnx.TypeProto | None = call.attribute("type")
    if value := call.optional(0):
        return value
    if declared is None:
        raise ModelError("it has neither an input nor a type")
    is_sequence = declared.HasField("sequence_type")
    tensor = (declared.sequence_type.elem_type if is_sequence else declared).tensor_type
    return call.types.absent(element_type(tensor.elem_type))


@operator("OptionalGetElement")
def _element(call: OnnxCall) -> Tensor:
    if isinstance(call[0], Absent):
        raise ModelError("the optional is empty")
    return call[0]


@operator("OptionalHasElement")
def _is_present(call: OnnxCall) -> Tensor:
    return call.builder.scalar(not isinstance(call.optional(0), Absent | None), BOOL)
