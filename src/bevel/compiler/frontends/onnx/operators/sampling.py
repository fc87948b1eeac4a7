"""Operators that read a feature map at places that come from data."""

from __future__ import annotations

import functools
import math

from bevel.compiler.frontends.onnx.call import OnnxCall, operator, refuses
from bevel.compiler.frontends.onnx.open_lengths import with_length_among
from bevel.compiler.frontends.onnx.operators.window import sliding_windows, with_bias
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    absolute,
    all_of,
    cast,
    clamp,
    maximum,
    minimum,
    multiply_add,
    reduce,
    select,
)
from bevel.compiler.ir.expression import ONE, Expression, Reduction, coerce, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import indexing, movement, reduction, resize, sampling, window
from bevel.compiler.ops.elementwise import ceiling, convert, floor, map_elements
from bevel.compiler.ops.sampling import Border, Tap, taps_around
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import INDEX, INT32, INT64

_SPARE_SAMPLES = 4  # Enough to reach past the margin of a pixel around the feature map.
_CUBIC = functools.partial(resize.cubic_weights, -0.75)
_BORDERS: dict[str, Border] = {"zeros": "zeros", "border": "border", "reflection": "reflection"}

refuses(
    "More than three axes of space, which ONNX Runtime refuses too.", "DeformConv", "GridSample"
)
refuses("Integers, likewise.", "GridSample")


@operator("GridSample")
def _sample_grid(call: OnnxCall) -> Tensor:
    builder, x, grid, sides = call.builder, call[0], call[1], call[0].rank - 2
    modes = {"nearest": None, "linear": resize.linear_weights, "cubic": _CUBIC}
    weights = call.choice("mode", modes | {"bilinear": modes["linear"], "bicubic": _CUBIC})
    border, margin = (
        call.choice("padding_mode", _BORDERS),
        0 if call.attribute("align_corners") else 0.5,
    )
    if not 1 <= sides <= 3 or not x.dtype.is_float:
        raise UnsupportedError("it is supported for floats, with one to three axes of space")
    builder.require_same_shape(
        grid.shape, (x.shape[0], *grid.shape[1 : sides + 1], constant(sides))
    )
    sampling.require_something_to_sample(builder, x)

    def taps(place: Indices, side: int) -> list[Tap]:
        extent, normalized = x.shape[2 + side], grid[(*place, sides - 1 - side)]
        coordinate = (
            (normalized + 1) * (cast(extent - 1, grid.dtype) + 2 * margin) - 2 * margin
        ) / 2
        if weights is not _CUBIC:
            return taps_around(sampling.folded_in(coordinate, extent, border, margin), weights)
        return [
            tap._replace(position=sampling.folded_in(tap.position, extent, border, margin))
            for tap in taps_around(coordinate, weights)
        ]

    def element(at: Indices) -> Expression:
        each = [taps((at[0], *at[2:]), side) for side in range(sides)]
        return sampling.total(sampling.weighted(x, at[:2], each))

    return builder.compute((*x.shape[:2], *grid.shape[1:-1]), element)


@operator("AffineGrid")
@with_length_among(1, lambda _: (4, 5))
def _affine_grid(call: OnnxCall) -> Tensor:
    builder, matrices, is_aligned = call.builder, call[0], call.attribute("align_corners")
    sizes = [builder.dimension(size) for size in builder.indices(call[1])]
    if len(sizes) not in (4, 5):
        raise ModelError(f"its size has {len(sizes)} dimensions, not 4 or 5")
    (batch, _, *space), sides = sizes, len(sizes) - 2
    builder.require_same_shape(matrices.shape, (batch, constant(sides), constant(sides + 1)))

    def element(at: Indices) -> Expression:
        """An axis of one element has it in the middle, as in PyTorch."""
        total = matrices[at[0], at[-1], sides]
        for column, (position, extent) in enumerate(zip(at[-2:0:-1], space[::-1], strict=True)):
            span = cast(maximum(extent - 1, 1) if is_aligned else extent, total.dtype)
            coordinate = cast(2 * position + 1 - extent, total.dtype) / span
            total = multiply_add(matrices[at[0], at[-1], column], coordinate, total)
        return total

    return builder.compute((batch, *space, sides), element)


def _most(call: OnnxCall, counts: Tensor) -> Expression:
    """A length for a loop that has to cover each of `counts`."""
    most = reduction.reduce_all(call.builder, counts, Reduction.MAXIMUM)[()]
    return call.builder.dimension(cast(maximum(most, 1), INDEX))


@operator("RoiAlign")
def _align_regions(call: OnnxCall) -> Tensor:
    builder, x, regions, items = call.builder, call[0], call[1], call[2]
    is_mean, scale = (
        call.choice("mode", {"avg": True, "max": False}),
        call.attribute("spatial_scale"),
    )
    modes = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = call.choice("coordinate_transformation_mode", modes, "output_half_pixel")
    bins, ratio = (
        [call.attribute(f"output_{one}") for one in ("height", "width")],
        call.attribute("sampling_ratio"),
    )
    count, (batch, channels, _, _) = items.size, x.shape
    builder.require_same_shape((*regions.shape, *items.shape), (count, constant(4), count))
    sampling.require_something_to_sample(builder, x)
    indexing.require_in_range(builder, items, batch, from_end=False)

    def span(region: Expression, side: int) -> tuple[Expression, Expression]:
        """Where its bins start, and the size of each."""
        start, end = (regions[region, at - side] * scale - shift for at in (1, 3))
        return start, (end - start if shift else maximum(end - start, 1)) / bins[side]

    def samples(region: Expression, side: int) -> Expression:
        return (
            constant(ratio, INT32) if ratio > 0 else convert(ceiling(span(region, side)[1]), INT32)
        )

    def most_samples(side: int) -> Expression:
        """Adaptive samples are over half a pixel apart, so only so many lie in the map."""
        if ratio > 0:
            return constant(ratio)
        most = _most(call, builder.compute([count], lambda at: samples(at[0], side)))
        return minimum(most, 2 * x.shape[2 + side] + 4 * _SPARE_SAMPLES)

    steps = [builder.axis(most_samples(side)) for side in (0, 1)]

    def sample(at: Indices, side: int) -> tuple[Expression, Expression]:
        """Its coordinate, and whether the bin has it. Most that lie before the map are skipped."""
        (start, size), number = span(at[0], side), cast(samples(at[0], side), x.dtype)
        origin, step = start + cast(at[2 + side], x.dtype) * size, cast(steps[side], x.dtype)
        if ratio <= 0:
            skipped = floor(-origin * number / size) - _SPARE_SAMPLES
            step += select(skipped > 0, minimum(skipped, number - 1), 0)
        return origin + (step + 0.5) * size / number, step < number

    def taps(at: Indices, side: int) -> tuple[list[Tap], Expression]:
        place, extent = sample(at, side)[0], cast(x.shape[2 + side], x.dtype)
        is_inside = (place >= -1) & (place <= extent)
        return taps_around(clamp(place, 0, extent - 1), resize.linear_weights), is_inside

    def element(at: Indices) -> Expression:
        (rows, row_counts), (columns, column_counts) = taps(at, 0), taps(at, 1)
        terms = sampling.weighted(x, (cast(items[at[0]], INDEX), at[1]), [rows, columns])
        value = sampling.total(terms) if is_mean else functools.reduce(maximum, terms)
        value = select(row_counts & column_counts, value, 0)
        is_used = all_of(sample(at, side)[1] for side in (0, 1))
        down, across = (cast(maximum(samples(at[0], side), 0), x.dtype) for side in (0, 1))
        number = down * across
        if is_mean:
            return reduce(Reduction.SUM, select(is_used, value, 0), steps) / maximum(number, 1)
        return select(
            number > 0, reduce(Reduction.MAXIMUM, select(is_used, value, -math.inf), steps), 0
        )

    return builder.compute([count, channels, *bins], element)


@operator("MaxRoiPool")
def _pool_regions(call: OnnxCall) -> Tensor:
    builder, x, regions = call.builder, call[0], call[1]
    (height, width), scale = call.attribute("pooled_shape"), call.attribute("spatial_scale")
    count, (batch, channels, _, _) = regions.shape[0], x.shape
    builder.require_same_shape(regions.shape, (count, constant(5)))
    sampling.require_something_to_sample(builder, x)
    items = builder.compute([count], lambda at: convert(regions[at[0], 0], INT64))
    indexing.require_in_range(builder, items, batch, from_end=False)

    def edges(side: int, bins: int, rounding: int) -> Tensor:
        """Where each bin starts or, with a `rounding` of 1, ends."""

        def edge(at: Indices) -> Expression:
            first, last = (_round_half_away(regions[at[0], one - side] * scale) for one in (2, 4))
            within = cast(at[1] + rounding, x.dtype) * (maximum(last - first + 1, 1) / bins)
            whole = convert((ceiling(within) if rounding else floor(within)) + first, INT32)
            return clamp(whole, 0, cast(x.shape[2 + side], INT32))

        return builder.compute([count, bins], edge)

    spans = [
        [edges(side, bins, end) for end in (0, 1)] for side, bins in enumerate((height, width))
    ]
    steps = [
        builder.axis(_most(call, map_elements(builder, lambda a, b: b - a, *one))) for one in spans
    ]

    def element(at: Indices) -> Expression:
        starts, ends = (
            [spans[side][end][at[0], at[2 + side]] for side in (0, 1)] for end in (0, 1)
        )
        # Steps past a bin's end read its last element again.
        places = [
            cast(maximum(minimum(start + cast(step, INT32), end - 1), 0), INDEX)
            for start, step, end in zip(starts, steps, ends, strict=True)
        ]
        best = reduce(Reduction.MAXIMUM, x[(cast(items[at[0]], INDEX), at[1], *places)], steps)
        return select((starts[0] < ends[0]) & (starts[1] < ends[1]), best, 0)

    return builder.compute([count, channels, height, width], element)


def _round_half_away(x: Expression) -> Expression:
    size = floor(absolute(x) + 0.5)
    return select(x < 0, -size, size)


@operator("DeformConv")
def _deformed_convolution(call: OnnxCall) -> Tensor:
    """The samples of each tap become channels, for a convolution with a window of 1."""
    builder, x, weights, offsets, mask = call.builder, call[0], call[1], call[2], call.optional(4)
    windows, groups = sliding_windows(call, weights), call.attribute("offset_group")
    sizes, (batch, channels, *_) = [coerce(one.size) for one in windows], x.shape
    space, taps = window.output_space(builder, x, windows), index.product(sizes)
    if groups < 1 or len(windows) > 3:
        raise ModelError(f"{groups} groups of offsets do not fit {len(windows)} axes of space")
    builder.require(
        (channels % groups).equals(0), "{} channels do not divide into groups", channels
    )
    builder.require_same_shape(offsets.shape, (batch, groups * taps * len(windows), *space))
    if mask:
        builder.require_same_shape(mask.shape, (batch, groups * taps, *space))
    sampling.require_something_to_sample(builder, x)

    def sample(at: Indices) -> Expression:
        item, channel, tap, *place = at
        slot, each = channel // (channels // groups) * taps + tap, []
        for side, (one, step) in enumerate(zip(windows, index.unflatten(tap, sizes), strict=True)):
            usual = cast(one.position(place[side], step) - one.before, x.dtype)
            shift = offsets[(item, slot * len(windows) + side, *place)]
            each.append(taps_around(usual + shift, resize.linear_weights))
        value = sampling.total(sampling.weighted(x, (item, channel), each))
        return value * mask[(item, slot, *place)] if mask else value

    samples = builder.compute((batch, channels, taps, *space), sample)
    samples = movement.reshape(builder, samples, (batch, channels * taps, *space))
    flat = movement.reshape(
        builder, weights, (weights.shape[0], weights.shape[1] * taps, *[ONE] * len(space))
    )
    ones = [window.Window(1)] * len(space)
    return with_bias(
        call, window.convolution(builder, samples, flat, ones, call.attribute("group")), 3
    )
