"""Fourier transforms, and the matrix that takes a spectrum to the mel scale."""

from __future__ import annotations

import math

import numpy as np

from bevel.errors import ModelError, UnsupportedError
from bevel.frontends.onnx.call import Call, operator, refuses
from bevel.frontends.onnx.types import element_type
from bevel.ir import index
from bevel.ir.arithmetic import cast, maximum, minimum, select
from bevel.ir.expression import ONE, ZERO, Expression, constant
from bevel.ir.graph import Indices, Tensor
from bevel.ir.types import FLOAT32, FLOAT64
from bevel.ops import fourier, movement
from bevel.ops.elementwise import cosine, map_elements
from bevel.ops.sizes import as_index, clamp_size, normal_axis
from bevel.targets.host import require_memory

refuses("A length past 2²⁴, or with a prime factor past 4,096.", "DFT", "STFT")


def _length(call: Call, position: int, otherwise: Expression) -> int:
    length = next(iter(call.integers(position) or []), otherwise.known)
    if length is None:
        raise UnsupportedError("the length of its transform must be fixed")
    if length < 1:
        raise ModelError(f"its transform cannot have a length of {length}")
    return length


def _require_parts(x: Tensor) -> None:
    if x.rank < 2 or x.shape[-1].known not in (1, 2):
        raise ModelError("its last axis must be 1 for real numbers, or 2 for complex ones")


@operator("DFT")
def _transform(call: Call) -> Tensor:
    builder, x = call.builder, call[0]
    _require_parts(x)
    (given,) = call.integers(2) or [call.attribute("axis", -2)]
    axis, inverse = normal_axis(given, x.rank), bool(call.attribute("inverse"))
    order = [*(one for one in range(x.rank - 1) if one != axis), axis, x.rank - 1]
    *outer, samples, parts = (x := movement.transpose(builder, x, order)).shape
    is_half = bool(call.attribute("onesided"))
    length = _length(call, 1, 2 * (samples - 1) if is_half and inverse else samples)
    x = movement.reshape(builder, x, [index.product(outer), samples, parts])
    if is_half and inverse:
        x = _mirrored(call, _resized(call, x, length // 2 + 1), length)
    wanted = length // 2 + 1 if is_half and not inverse else length
    x = fourier.transform(builder, _resized(call, x, length), wanted, inverse=inverse)
    if inverse:
        x = movement.narrow(builder, x, 2, 0, ONE) if is_half else x
        x = map_elements(builder, lambda one: one / length, x)
    x = movement.reshape(builder, x, [*outer, *x.shape[1:]])
    return movement.transpose(builder, x, [order.index(one) for one in range(x.rank)])


def _resized(call: Call, x: Tensor, length: int) -> Tensor:
    return movement.pad(call.builder, x, [ZERO] * 3, [ZERO, length - x.shape[1], ZERO])


def _mirrored(call: Call, half: Tensor, length: int) -> Tensor:
    """The whole spectrum of a real signal."""

    def element(at: Indices) -> Expression:
        value = half[at[0], minimum(at[1], length - at[1]), at[2]]
        return select((2 * at[1] > length) & (at[2] > 0), -value, value)

    return call.builder.compute([half.shape[0], length, half.shape[2]], element)


@operator("STFT")
def _short_time_transform(call: Call) -> Tensor:
    builder, x, window = call.builder, call[0], call.optional(2)
    _require_parts(x)
    (batch, samples, parts), (step,) = x.shape, call.integers(1) or []
    length = _length(call, 3, window.size if window else samples)
    if step < 1:
        raise ModelError(f"its frames cannot be {step} apart")
    builder.require(
        samples >= length, "a signal of {} is shorter than a frame of {}", samples, length
    )
    count = maximum((samples - length) // step + 1, 0)
    frames = builder.compute(
        [batch, count, length, parts], lambda at: x[at[0], at[1] * step + at[2], at[3]]
    )
    if window:
        weights = movement.reshape(builder, window, [length, ONE])
        frames = map_elements(builder, Expression.__mul__, frames, weights)
    wanted = length // 2 + 1 if call.attribute("onesided") else length
    rows = movement.reshape(builder, frames, [batch * count, constant(length), parts])
    spectra = fourier.transform(builder, rows, wanted, inverse=False)
    return movement.reshape(builder, spectra, [batch, count, wanted, 2])


@operator("BlackmanWindow", "HammingWindow", "HannWindow")
def _cosine_window(call: Call) -> Tensor:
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
def _mel_weights(call: Call) -> Tensor:
    """Triangles whose corners are whole bins, and are spaced evenly in mel."""
    count, length, rate, lowest, highest = (call.setting(at).item() for at in range(5))
    if min(count, length, rate, lowest) < 0 or not lowest <= highest <= rate / 2 or not rate:
        raise ModelError("its counts are negative, or its edges are not within the spectrum")
    require_memory(32 * (length // 2 + 1) * count, "working out mel weights")
    low, high = 2595 * np.log10(1 + np.array([lowest, highest]) / 700)
    hertz = 700 * (10 ** ((low + np.arange(count + 2) * (high - low) / (count + 2)) / 2595) - 1)
    corners, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    rising = (bins - left) / np.maximum(centre - left, 1)
    falling = (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.maximum(np.where(bins < centre, rising, falling), 0))
    kind = element_type(call.attribute("output_datatype"))
    return call.types.converted(call.builder.constant(weights), kind)
