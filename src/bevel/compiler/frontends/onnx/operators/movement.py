"""Operators that only move elements."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.compiler.frontends.onnx import alternatives
from bevel.compiler.frontends.onnx.call import OnnxCall, operator, refuses
from bevel.compiler.frontends.onnx.open_lengths import RANKS, up_to_rank, with_length_among
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import capped_product, maximum, select
from bevel.compiler.ir.expression import FALSE, ONE, TRUE, ZERO, Expression, constant, symbols_in
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import movement
from bevel.compiler.ops.axes import Axes
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.sizes import as_index, clamp_size, normal_axes
from bevel.errors import ModelError
from bevel.support import limits

refuses(
    "A dynamic size of its own input that turns out to be 0, on an axis where 0 would stand for "
    "another dimension. Allowing for that would slow every model with dynamic shapes.",
    "Reshape",
)


@operator("Reshape")
@with_length_among(1, lambda _: RANKS)
def _reshape(call: OnnxCall) -> Tensor:
    builder, x = call.builder, call[0]
    wanted = builder.indices(call[1])
    if not call.attribute("allowzero"):
        wanted = [_with_zero_copied(call, axis, size) for axis, size in enumerate(wanted)]
    is_inferred = [size.equals(-1) for size in wanted]
    inferred_count = index.combine((select(one, ONE, ZERO), 1) for one in is_inferred)
    builder.require(inferred_count <= 1, "{} dimensions are -1", inferred_count)
    given = [
        builder.dimension(select(one, ONE, size))
        for one, size in zip(is_inferred, wanted, strict=True)
    ]
    rest = index.product(given)
    inferred = x.size // (rest if x.size % rest is ZERO else capped_product(given))
    if any(one is TRUE for one in is_inferred) and x.size % rest is not ZERO:
        inferred = _as_namesake(builder, inferred, x.size, rest)
    shape = [
        size if one is FALSE else builder.dimension(select(one, inferred, size))
        for one, size in zip(is_inferred, given, strict=True)
    ]
    return movement.reshape(builder, x, shape)


def _as_namesake(
    builder: Builder, quotient: Expression, size: Expression, divisor: Expression
) -> Expression:
    """A symbol for a quotient that would be exact if namesakes were equal."""
    named, divisor = map(builder.dimensions.by_name, (size, divisor))
    if not builder.graph.is_planned(quotient) or named % divisor is not ZERO:
        return quotient
    result = builder.dimensions.derive(builder.dimension(quotient), named // divisor)
    builder.require(quotient <= index.bounds(result)[1], "a size of {} is past the limit", quotient)
    return builder.dimensions.settled(result)


def _with_zero_copied(call: OnnxCall, axis: int, size: Expression) -> Expression:
    """A 0 stands for the input's own dimension."""
    if axis >= call[0].rank:
        call.builder.require(~size.equals(0), "a 0 has no dimension to copy")
        return size
    own = call[0].shape[axis]
    if size.is_constant or size.sources or size is own or not _is_own_size(size, call):
        return select(size.equals(0), own, size)
    # Keeping this size as it is keeps shapes simple. It is 0 only if the input is all but empty.
    message = "a size is 0, which stands for the input's own size of {} here; that is not supported"
    call.builder.require(~size.equals(0) | own.equals(0), message, own)
    return size


def _is_own_size(size: Expression, call: OnnxCall) -> bool:
    """Whether it depends on no name of a dimension that the input lacks."""
    size, *shape = map(call.builder.dimensions.by_name, (size, *call[0].shape))
    return set(symbols_in(size)) <= set(symbols_in(*shape))


@operator("Flatten")
def _flatten(call: OnnxCall) -> Tensor:
    shape, axis = call[0].shape, call.attribute("axis")
    if abs(axis) > len(shape):
        raise ModelError(f"axis {axis} does not exist in a tensor of rank {len(shape)}")
    halves = [index.product(shape[:axis]), index.product(shape[axis:])]
    return movement.reshape(call.builder, call[0], halves)


@operator("Squeeze")
@with_length_among(1, up_to_rank)
def _squeeze(call: OnnxCall) -> Tensor | Sequence[Tensor]:
    x, given = call[0], call.axes(1, call[0].rank)
    if (axes := given.known) is None:
        for size in given.only(x.shape):
            call.builder.require(size.equals(1), "an axis of size {} is not 1", size)
        return movement.reshape(call.builder, x, given.removed_from(x.shape))
    return movement.remove_axes(call.builder, x, axes) if axes else _without_ones(call, [], 0)


def _without_ones(call: OnnxCall, removed: Sequence[int], axis: int) -> Sequence[Tensor]:
    """Without the axes that are `removed`, and each from `axis` on that turns out to be 1."""
    if axis == (x := call[0]).rank:
        result = movement.remove_axes(call.builder, x, removed)
        return [call.types.declare(result, call.types.of(x))]
    return alternatives.choose(
        call.scope,
        x.shape[axis].equals(1),
        lambda: _without_ones(call, [*removed, axis], axis + 1),
        lambda: _without_ones(call, removed, axis + 1),
    )


@operator("Unsqueeze")
@with_length_among(1, lambda call: range(max(len(RANKS) - call[0].rank, 2)))
def _unsqueeze(call: OnnxCall) -> Tensor:
    x, given = call[0], call.sizes(1, "axes") or []
    axes = Axes(call.builder, given, x.rank + len(given))
    return movement.reshape(call.builder, x, axes.inserted_into(x.shape))


@operator("Transpose")
def _transpose(call: OnnxCall) -> Tensor:
    permutation = call.attribute("perm") or list(reversed(range(call[0].rank)))
    return movement.transpose(call.builder, call[0], permutation)


@operator("Expand")
@with_length_among(1, lambda _: RANKS)
def _expand(call: OnnxCall) -> Tensor:
    shape = tuple(map(call.builder.dimension, call.builder.indices(call[1])))
    return movement.expand(call.builder, call[0], shape)


@operator("Tile")
@with_length_among(1, lambda call: [call[0].rank])
def _tile(call: OnnxCall) -> Tensor:
    return movement.tile(call.builder, call[0], call.builder.indices(call[1]))


@operator("Slice", "DynamicSlice")
@with_length_among((1, 2, 3, 4), up_to_rank)
def _slice(call: OnnxCall) -> Tensor:
    x, starts, stops = call[0], call.sizes(1, "starts") or [], call.sizes(2, "ends") or []
    axes, steps = call.axes(3, x.rank, range(len(starts))), call.sizes(4) or [ONE] * len(starts)
    for axis in range(x.rank) if axes.known is None else axes.known:
        whole = (starts, 0), (stops, x.shape[axis]), (steps, 1)
        x = movement.slice_axis(
            call.builder, x, axis, *(axes.value_at(axis, *one) for one in whole)
        )
    return x


@operator("Split")
@with_length_among(1, lambda call: [call.outputs_declared])
def _split(call: OnnxCall) -> list[Tensor]:
    builder, x, count = call.builder, call[0], call.outputs_declared
    axis = call.axis(x.rank)
    extent, sizes = x.shape[axis], call.sizes(1, "split")
    if call.attribute("num_outputs", count) != count or (sizes and len(sizes) != count):
        raise ModelError(f"it has {count} outputs, but asks for another number of parts")
    if not sizes:
        each = index.ceiling_divide(extent, count)
        sizes = [each] * (count - 1) + [extent - each * (count - 1) if call.opset >= 18 else each]
    return movement.split(builder, x, axis, sizes)


@operator("Concat")
def _concatenate(call: OnnxCall) -> Tensor:
    return call.scope.integers.concatenate(call.inputs(), call.axis(call[0].rank))


def _padded_axes(call: OnnxCall) -> Axes:
    return call.axes(3, call[0].rank, () if call.optional(3) else range(call[0].rank))


@operator("Pad")
@with_length_among(3, up_to_rank)
@with_length_among(1, lambda call: [2 * len(_padded_axes(call))])
def _pad(call: OnnxCall) -> Tensor:
    x, amounts = call[0], [clamp_size(one) for one in call.sizes(1, "pads") or []]
    for amount in amounts:
        call.builder.require(
            maximum(amount, -amount) <= limits.TENSOR_BYTES, "a pad is past the limit"
        )
    axes = _padded_axes(call)
    if len(amounts) != 2 * len(axes):
        raise ModelError(f"{len(amounts)} pads do not fit {len(axes)} axes")
    before, after = (
        [axes.value_at(axis, side, 0) for axis in range(x.rank)]
        for side in (amounts[: len(axes)], amounts[len(axes) :])
    )
    fill = call.optional_scalar(2)
    modes: tuple[movement.PadMode, ...] = ("constant", "edge", "reflect", "wrap")
    return movement.pad(
        call.builder,
        x,
        before,
        after,
        constant(call.attribute("value", 0), x.dtype) if fill is None else fill,
        call.choice("mode", {mode: mode for mode in modes}),
    )


@operator("CenterCropPad")
@with_length_among(1, lambda call: [len(call.attribute("axes") or call[0].shape)])
def _crop_or_pad(call: OnnxCall) -> Tensor:
    builder, x = call.builder, call[0]
    axes = normal_axes(call.attribute("axes") or range(x.rank), x.rank)
    before, after = [ZERO] * x.rank, [ZERO] * x.rank
    for axis, size in zip(axes, builder.indices(call[1]), strict=True):
        growth = builder.dimension(clamp_size(size)) - x.shape[axis]
        before[axis] = maximum(growth, 0) // 2 - maximum(-growth, 0) // 2
        after[axis] = growth - before[axis]
    return movement.pad(builder, x, before, after)


@operator("DepthToSpace", "SpaceToDepth")
def _rearrange_blocks(call: OnnxCall) -> Tensor:
    side = call.attribute("blocksize")
    batch, channels, height, width = call[0].shape
    if side < 1:
        raise ModelError(f"its block size is {side}")
    is_depth_first = call.choice("mode", {"DCR": False, "CRD": True}, "DCR")
    if call.operator == "DepthToSpace":
        depth = channels // side**2
        split = [
            batch,
            *([depth, side, side] if is_depth_first else [side, side, depth]),
            height,
            width,
        ]
        order = [0, 1, 4, 2, 5, 3] if is_depth_first else [0, 3, 4, 1, 5, 2]
        shape = [batch, depth, height * side, width * side]
    else:
        split = [batch, channels, height // side, side, width // side, side]
        order = [0, 1, 3, 5, 2, 4] if is_depth_first else [0, 3, 5, 1, 2, 4]
        shape = [batch, channels * side**2, height // side, width // side]
    blocks = movement.transpose(call.builder, movement.reshape(call.builder, call[0], split), order)
    return movement.reshape(call.builder, blocks, shape)


@operator("Trilu")
def _triangle(call: OnnxCall) -> Tensor:
    x, shift, is_upper = call[0], call.optional_scalar(1), call.attribute("upper")
    diagonal = ZERO if shift is None else clamp_size(as_index(shift))

    def element(at: Indices) -> Expression:
        above = at[-1] - at[-2] - diagonal
        return select(above >= 0 if is_upper else above <= 0, x[at], 0)

    return call.builder.compute(x.shape, element)
