"""Fourier transforms, and the matrix that takes a spectrum to the mel scale."""

from __future__ import annotations

import math

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.open_lengths import with_length_among
from bevel.compiler.frontends.onnx.types import element_type
from bevel.compiler.ir.arithmetic import cast, maximum, select
from bevel.compiler.ir.expression import ZERO, Expression, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import fourier, movement
from bevel.compiler.ops.axes import Axes
from bevel.compiler.ops.elementwise import cosine, exp, floor, log, map_elements
from bevel.compiler.ops.sizes import as_index, clamp_size
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, FLOAT64

_SWAP = (0, 2, 1, 3)


def _count(call: OnnxCall, position: int, otherwise: Expression, what: str) -> Expression:
    count = clamp_size(next(iter(call.sizes(position) or []), otherwise))
    call.builder.require(count > 0, f"its {what} cannot be {{}}", count)
    return call.builder.dimension(count)


def _require_parts(x: Tensor) -> None:
    if x.rank < 2 or x.shape[-1].known not in (1, 2):
        raise ModelError("its last axis must be 1 for real numbers, or 2 for complex ones")


@operator("DFT")
@with_length_among(0, lambda _: (1, 2))
def _transform(call: OnnxCall) -> Tensor:
    builder, x = call.builder, call[0]
    _require_parts(x)
    (given,) = call.sizes(2) or [constant(call.attribute("axis", -2))]
    builder.require(~given.equals(-1) & ~given.equals(x.rank - 1), "its axis is the last one")
    axis = Axes(builder, [select(given < 0, given + 1, given)], x.rank - 1)
    (before, samples, after), parts = axis.around(x.shape[:-1]), x.shape[-1]
    x = movement.transpose(
        builder, movement.reshape(builder, x, [before, samples, after, parts]), _SWAP
    )
    x = _of_rows(call, x)
    shape = (*axis.resized(call[0].shape[:-1], x.shape[2]), x.shape[3])
    return movement.reshape(builder, movement.transpose(builder, x, _SWAP), shape)


def _of_rows(call: OnnxCall, x: Tensor) -> Tensor:
    builder, samples = call.builder, x.shape[2]
    is_half, inverse = (bool(call.attribute(name)) for name in ("onesided", "inverse"))
    length = _count(call, 1, 2 * (samples - 1) if is_half and inverse else samples, "length")
    if is_half and inverse:
        return fourier.inverse_of_half(builder, _resized(call, x, length // 2 + 1), length)
    wanted = length // 2 + 1 if is_half else length
    x = fourier.transform(builder, _resized(call, x, length), wanted, inverse=inverse)
    return map_elements(builder, lambda one: one / cast(length, x.dtype), x) if inverse else x


def _resized(call: OnnxCall, x: Tensor, length: Expression) -> Tensor:
    return movement.pad(call.builder, x, [ZERO] * 4, [ZERO, ZERO, length - x.shape[2], ZERO])


@operator("STFT")
@with_length_among(0, lambda call: (1, 2) if call[0].rank > 2 else ())
def _short_time_transform(call: OnnxCall) -> Tensor:
    """PyTorch exports a real signal without its last axis of 1."""
    builder, window = call.builder, call.optional(2)
    x = movement.insert_axes(builder, call[0], [2]) if call[0].rank == 2 else call[0]
    _require_parts(x)
    (batch, samples, parts), step = x.shape, _count(call, 1, ZERO, "step")
    length = _count(call, 3, window.size if window else samples, "length of a frame")
    if window:
        builder.require_same_shape((window.size,), (length,))
        length = length if length.is_constant else window.size
    message = "a signal of {} is shorter than a frame of {}"
    builder.require(samples >= length, message, samples, length)
    count = maximum((samples - length) // step + 1, 0)
    frames = builder.compute(
        [batch, count, length, parts], lambda at: x[at[0], at[1] * step + at[2], at[3]]
    )
    wanted = length // 2 + 1 if call.attribute("onesided") else length
    if window:
        return fourier.windowed(builder, frames, window, wanted)
    return fourier.transform(builder, frames, wanted, inverse=False)


@operator("BlackmanWindow", "HammingWindow", "HannWindow")
def _cosine_window(call: OnnxCall) -> Tensor:
    """Worked out in float64. A symmetric window of one element is 1, as in NumPy and PyTorch."""
    size = call.builder.dimension(clamp_size(as_index(call.scalar(0))))
    period = size if call.attribute("periodic") else size - 1
    kind = element_type(call.attribute("output_datatype"))
    first, *others = {
        "BlackmanWindow": (0.42, -0.5, 0.08),
        "HammingWindow": (call.attribute("alpha", 25 / 46), -call.attribute("beta", 21 / 46)),
        "HannWindow": (0.5, -0.5),
    }[call.operator]

    def element(at: Indices) -> Expression:
        angle = cast(at[0], FLOAT64) * math.tau / cast(period, FLOAT64)
        terms = (cosine(angle * harmonic) * one for harmonic, one in enumerate(others, 1))
        value = select(period > 0, sum(terms, constant(first, FLOAT64)), 1)
        # Through float32, so that an integer peak does not fall short of 1.
        return value if kind is FLOAT64 else cast(value, FLOAT32)

    return call.types.converted(call.builder.compute([size], element), kind)


@operator("MelWeightMatrix")
def _mel_weights(call: OnnxCall) -> Tensor:
    """Triangles whose corners are whole bins, and are spaced evenly in mel."""
    builder = call.builder
    count, length = (builder.dimension(clamp_size(as_index(call.scalar(at)))) for at in (0, 1))
    rate, lowest, highest = (cast(call.scalar(at), FLOAT64) for at in (2, 3, 4))
    is_within = (rate > 0) & (lowest >= 0) & (lowest <= highest) & (highest <= rate / 2)
    builder.require(is_within, "its edges are not within the spectrum")
    low, high = (log(1 + hertz / 700) for hertz in (lowest, highest))

    def corner(at: Indices) -> Expression:
        growth = exp(low + (high - low) * cast(at[0], FLOAT64) / cast(count + 2, FLOAT64))
        hertz = select(at[0] > 0, 700 * (growth - 1), lowest)
        return floor(cast(length + 1, FLOAT64) * hertz / rate)

    corners = builder.compute([count + 2], corner)

    def weight(at: Indices) -> Expression:
        place, (left, centre, right) = cast(at[0], FLOAT64), (corners[at[1] + n] for n in range(3))
        rising = (place - left) / maximum(centre - left, 1)
        falling = (right - place) / maximum(right - centre, 1)
        return select(place.equals(centre), 1, maximum(select(place < centre, rising, falling), 0))

    weights = builder.compute([length // 2 + 1, count], weight)
    return call.types.converted(weights, element_type(call.attribute("output_datatype")))
