"""Operators that only move elements."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.frontends.tflite.scaling import activated
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, maximum, minimum, select
from bevel.compiler.ir.expression import ONE, ZERO, Expression, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import indexing, movement
from bevel.compiler.ops.axes import Axes
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.quantized import round_away_within
from bevel.compiler.ops.sizes import normal_axes, normal_axis
from bevel.errors import ModelError
from bevel.support import limits
from bevel.support.types import FLOAT32

_FAR = limits.TENSOR_BYTES


def _with_rest(call: TfliteCall, sizes: Sequence[Expression], rest: Expression) -> list[Expression]:
    """With `rest` in place of a size of -1."""
    return [call.builder.dimension(select(size.equals(-1), rest, size)) for size in sizes]


@operator("RESHAPE")
def _reshape(call: TfliteCall) -> Tensor:
    x, given, option = call.moved(0), call.optional(1), call.option("NewShape", None)
    if given and given.tensor.rank == 1:
        sizes = call.sizes(1)
    else:  # An old spelling of a scalar's shape is a single 0.
        sizes = [
            constant(size) for size in (call.output.shape if option in (None, [0]) else option)
        ]
    known = index.product(_with_rest(call, sizes, ONE))
    return movement.reshape(call.builder, x, _with_rest(call, sizes, x.size // known))


@operator("SQUEEZE")
def _squeeze(call: TfliteCall) -> Tensor:
    x = call.moved(0)
    ones = [axis for axis, size in enumerate(x.shape) if size is ONE]
    axes = normal_axes(call.option("SqueezeDims", None) or ones, x.rank)
    return movement.remove_axes(call.builder, x, axes)


@operator("EXPAND_DIMS")
def _expand_dimensions(call: TfliteCall) -> Tensor:
    x = call.moved(0)
    return movement.reshape(call.builder, x, call.axis(1, x.rank + 1).inserted_into(x.shape))


@operator("TRANSPOSE")
def _transpose(call: TfliteCall) -> Tensor:
    x = call.moved(0)
    order, axes = Axes(call.builder, call.sizes(1), x.rank), range(x.rank)
    if order.known is not None:
        return movement.transpose(call.builder, x, order.known)
    places = [order.value_at(axis, axes, -1) for axis in axes]
    sizes = (
        sum(
            (select(one.equals(place), size, 0) for one, size in zip(places, x.shape, strict=True)),
            ZERO,
        )
        for place in axes
    )
    return call.builder.compute(
        map(call.builder.dimension, sizes),
        lambda at: x[(order.value_at(one, at, 0) for one in axes)],
    )


@operator("BROADCAST_TO")
def _broadcast(call: TfliteCall) -> Tensor:
    shape = tuple(map(call.builder.dimension, call.sizes(1)))
    return movement.stretch(call.builder, call.moved(0), shape)


@operator("TILE")
def _tile(call: TfliteCall) -> Tensor:
    return movement.tile(call.builder, call.moved(0), call.sizes(1))


def reversed_along(builder: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    for axis in axes:
        x = movement.narrow(builder, x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@operator("REVERSE_V2")
def _reverse(call: TfliteCall) -> Tensor:
    x = call.moved(0)
    axes = call.axes(1, x.rank)

    def place(axis: int, own: Expression) -> Expression:
        return axes.value_at(axis, [x.shape[axis] - 1 - own] * len(axes), own)

    return call.builder.compute(x.shape, lambda at: x[map(place, range(x.rank), at)])


@operator("REVERSE_SEQUENCE")
def _reverse_each(call: TfliteCall) -> Tensor:
    x = call.moved(0)
    batch, time = normal_axes([call.option("BatchDim"), call.option("SeqDim")], x.rank)
    return indexing.reverse_each(call.builder, x, call[1], batch, time)


@operator("SLICE")
def _slice(call: TfliteCall) -> Tensor:
    x, builder = call.moved(0), call.builder
    for axis, (extent, start, size) in enumerate(
        zip(x.shape, call.sizes(1), call.sizes(2), strict=True)
    ):
        (count,) = _with_rest(call, [size], extent - start)
        message = "{} elements from {} on do not lie within an axis of size {}"
        builder.require((start >= 0) & (start + count <= extent), message, count, start, extent)
        x = movement.narrow(builder, x, axis, start, count)
    return x


@operator("STRIDED_SLICE")
def _strided_slice(call: TfliteCall) -> Tensor:
    x, builder, axis = call.moved(0), call.builder, 0
    entries = list(zip(call.sizes(1), call.sizes(2), call.sizes(3), strict=True))
    begins, ends, ellipses, added, shrunk = (
        [bool(call.option(f"{name}Mask") >> at & 1) for at in range(len(entries))]
        for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")
    )
    is_relative = call.option("Offset")
    for at, (start, stop, step) in enumerate(entries):
        if ellipses[at]:
            axis = x.rank - added[at + 1 :].count(False)
        elif added[at]:
            x, axis = movement.insert_axes(builder, x, [axis]), axis + 1
        elif shrunk[at]:
            x = _one_position(builder, x, axis, ZERO if begins[at] else start)
        else:
            if is_relative:
                stop += select(start < 0, start + x.shape[axis], start)
            far = select(step > 0, constant(_FAR), -_FAR)
            span = -far if begins[at] else start, far if ends[at] else stop
            x, axis = movement.slice_axis(builder, x, axis, *span, step), axis + 1
    return x


def _one_position(builder: Builder, x: Tensor, axis: int, position: Expression) -> Tensor:
    extent, message = x.shape[axis], "index {} is out of range for an axis of size {}"
    builder.require((position >= -extent) & (position < extent), message, position, extent)
    return movement.pick(builder, x, axis, select(position < 0, position + extent, position))


@operator("SPLIT", "SPLIT_V")
def _split(call: TfliteCall) -> list[Tensor]:
    is_even, count = call.operator == "SPLIT", len(call.outputs)
    call.ignore("NumSplits")
    x = call.moved(1 if is_even else 0)
    chosen, shape = call.axis(0 if is_even else 2, x.rank), x.shape
    x, axis = along_one_axis(call.builder, x, chosen)
    extent = x.shape[axis]
    sizes = [extent // count] * count if is_even else call.sizes(1)
    sizes = _with_rest(call, sizes, extent - sum(sizes, ONE))
    parts = zip(movement.split(call.builder, x, axis, sizes), sizes, strict=True)
    return _alike(
        call,
        [movement.reshape(call.builder, one, chosen.resized(shape, size)) for one, size in parts],
    )


def along_one_axis(builder: Builder, x: Tensor, axis: Axes) -> tuple[Tensor, int]:
    """If the axis comes from data, `x` is reshaped to have it in the middle of three."""
    if axis.known is not None:
        return x, axis.known[0]
    return movement.reshape(builder, x, axis.around(x.shape)), 1


@operator("UNPACK")
def _unpack(call: TfliteCall) -> list[Tensor]:
    x, count = call.moved(0), len(call.outputs)
    axis = normal_axis(call.option("Axis"), x.rank)
    call.ignore("Num")
    call.builder.require(x.shape[axis].equals(count), "{} parts are not {}", x.shape[axis], count)
    return _alike(call, [_one_position(call.builder, x, axis, constant(at)) for at in range(count)])


def _alike(call: TfliteCall, parts: list[Tensor]) -> list[Tensor]:
    if len({(one.type, one.is_quantized, one.zero_point) for one in call.outputs}) > 1:
        raise ModelError("its outputs differ in type or zero point")
    return parts


@operator("CONCATENATION")
def _concatenate(call: TfliteCall) -> Tensor:
    parts = [_on_output_scale(call, at) for at in range(call.count)]
    joined = movement.concatenate(
        call.builder, parts, normal_axis(call.option("Axis"), parts[0].rank)
    )
    return activated(call, joined) if call.option("FusedActivationFunction") else joined


def _on_output_scale(call: TfliteCall, position: int) -> Tensor:
    (x, record), output = call.value(position), call.output
    if not (record.is_quantized and output.is_quantized) or (record.scale, record.zero_point) == (
        output.scale,
        output.zero_point,
    ):
        return call.moved(position)
    factor = record.scale * (1 / output.scale)
    zero_point, bias = record.zero_point, float(-record.zero_point * factor)

    def element(one: Expression) -> Expression:
        return round_away_within(
            cast(one + zero_point, FLOAT32) * float(factor) + bias, *output.limits
        )

    return call.map(element, x)


@operator("PACK")
def _pack(call: TfliteCall) -> Tensor:
    call.ignore("ValuesCount")
    axis = normal_axis(call.option("Axis"), call.value(0).tensor.rank + 1)
    parts = [movement.insert_axes(call.builder, call.moved(at), [axis]) for at in range(call.count)]
    return movement.concatenate(call.builder, parts, axis)


def _amounts(call: TfliteCall, position: int) -> tuple[list[Expression], list[Expression]]:
    amounts = call.sizes(position)
    for amount in amounts:
        call.builder.require((amount >= 0) & (amount <= _FAR), "{} is no amount of padding", amount)
    return amounts[::2], amounts[1::2]


@operator("PAD", "PADV2")
def _pad(call: TfliteCall) -> Tensor:
    fill = call.scalar(call.moved(2)) if call.optional(2) else 0
    return movement.pad(call.builder, call.moved(0), *_amounts(call, 1), fill)


@operator("MIRROR_PAD")
def _mirror(call: TfliteCall) -> Tensor:
    x, skipped = call.moved(0), call.choice("Mode", {0: 1, 1: 0})  # REFLECT leaves the edge out.
    sides = list(zip(x.shape, *_amounts(call, 1), strict=True))
    for extent, before, after in sides:
        most = maximum(before, after)
        call.builder.require(
            most <= extent - skipped, "{} is too much to mirror of {}", most, extent
        )

    def source(at: Indices) -> Expression:
        places = [position - before for position, (_, before, _) in zip(at, sides, strict=True)]
        mirrored = (
            minimum(maximum(place, skipped - 1 - place), 2 * extent - 1 - skipped - place)
            for place, extent in zip(places, x.shape, strict=True)
        )
        return x[mirrored]

    return call.builder.compute([call.builder.dimension(sum(side, ZERO)) for side in sides], source)


def _rearranged(
    builder: Builder,
    x: Tensor,
    split: Sequence[Expression],
    order: Sequence[int],
    shape: Sequence[Expression],
) -> Tensor:
    blocks = movement.transpose(builder, movement.reshape(builder, x, split), order)
    return movement.reshape(builder, blocks, shape)


@operator("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _rearrange_depth(call: TfliteCall) -> Tensor:
    x, (side,) = call.moved(0), call.positive([call.option("BlockSize")], "its block size")
    batch, height, width, channels = x.shape
    if call.operator == "DEPTH_TO_SPACE":
        split = [batch, height, width, side, side, channels // (side * side)]
        shape = [batch, height * side, width * side, split[-1]]
    else:
        split = [batch, height // side, side, width // side, side, channels]
        shape = [batch, split[1], split[3], channels * side * side]
    return _rearranged(call.builder, x, split, [0, 1, 3, 2, 4, 5], shape)


@operator("SPACE_TO_BATCH_ND")
def _space_to_batch(call: TfliteCall) -> Tensor:
    x, sides = call.moved(0), call.positive(call.sizes(1), "its block size")
    count = len(sides)
    before, after = ([ZERO, *one, *[ZERO] * (x.rank - count - 1)] for one in _amounts(call, 2))
    x = movement.pad(call.builder, x, before, after)
    batch, space, rest = x.shape[0], x.shape[1 : count + 1], x.shape[count + 1 :]
    blocks = [extent // side for extent, side in zip(space, sides, strict=True)]
    split = [batch, *(one for pair in zip(blocks, sides, strict=True) for one in pair), *rest]
    order = [
        *range(2, 2 * count + 1, 2),
        0,
        *range(1, 2 * count, 2),
        *range(2 * count + 1, len(split)),
    ]
    return _rearranged(
        call.builder, x, split, order, [batch * index.product(sides), *blocks, *rest]
    )


@operator("BATCH_TO_SPACE_ND")
def _batch_to_space(call: TfliteCall) -> Tensor:
    x, sides = call.moved(0), call.positive(call.sizes(1), "its block size")
    count = len(sides)
    batch, blocks, rest = (
        x.shape[0] // index.product(sides),
        x.shape[1 : count + 1],
        x.shape[count + 1 :],
    )
    split = [*sides, batch, *blocks, *rest]
    pairs = (one for at in range(count) for one in (count + 1 + at, at))
    order = [count, *pairs, *range(2 * count + 1, len(split))]
    space = [extent * side for extent, side in zip(blocks, sides, strict=True)]
    x = _rearranged(call.builder, x, split, order, [batch, *space, *rest])
    before, after = (
        [ZERO, *(-one for one in side), *[ZERO] * len(rest)] for side in _amounts(call, 2)
    )
    return movement.pad(call.builder, x, before, after)
