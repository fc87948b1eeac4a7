"""Fourier and Hadamard transforms, and features of sound."""

from __future__ import annotations

import math

import numpy as np

from bevel.compiler.frontends.tflite.call import TfliteCall, custom_operator, operator
from bevel.compiler.ir.arithmetic import absolute, cast, load, maximum, select
from bevel.compiler.ir.expression import ONE, ZERO, Expression, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import fourier, linear, movement
from bevel.compiler.ops.elementwise import cosine, floor, log, square_root
from bevel.compiler.ops.trigonometry import log_of_one_plus
from bevel.errors import ModelError, UnsupportedError
from bevel.support import limits
from bevel.support.machine import require_memory
from bevel.support.types import FLOAT32, FLOAT64, Array

_LARGEST_HADAMARD = 64  # A larger transform is a Kronecker product of such matrices.
_LEAST_ENERGY = 1e-12


@operator("RFFT2D")
def _real_transform(call: TfliteCall) -> Tensor:
    builder, x = call.builder, call.floats(0)
    height, length = map(builder.dimension, call.sizes(1))
    builder.require((height > 0) & (length > 0), "it cannot transform {} by {}", height, length)
    (*outer, rows, samples), bins = x.shape, length // 2 + 1
    x = movement.pad(
        builder, x, [ZERO] * x.rank, [*[ZERO] * len(outer), height - rows, length - samples]
    )
    x = fourier.transform(builder, movement.insert_axes(builder, x, [x.rank]), bins, inverse=False)
    if height is ONE:
        return x
    swap = [*range(len(outer)), x.rank - 2, x.rank - 3, x.rank - 1]
    x = fourier.transform(builder, movement.transpose(builder, x, swap), height, inverse=False)
    return movement.transpose(builder, x, swap)


@operator("COMPLEX_ABS", "REAL", "IMAG")
def _of_complex(call: TfliteCall) -> Tensor:
    x, record = call.value(0)
    if not record.is_complex:
        raise UnsupportedError(f"it is not supported for {record.type}")
    if call.operator == "COMPLEX_ABS":
        return _magnitudes(call, x)
    return movement.pick(call.builder, x, x.rank - 1, int(call.operator == "IMAG"))


def _magnitudes(call: TfliteCall, x: Tensor, *, is_squared: bool = False) -> Tensor:
    def element(at: Indices) -> Expression:
        real, imaginary = (cast(x[(*at, part)], FLOAT64) for part in (ZERO, ONE))
        square = real * real + imaginary * imaginary
        return cast(square if is_squared else square_root(square), x.dtype)

    return call.builder.compute(x.shape[:-1], element)


@custom_operator("AudioSpectrogram")
def _spectrogram(call: TfliteCall) -> Tensor:
    """Each frame gets a Hann window, and zeros up to a power of two."""
    builder, x, (samples, channels) = call.builder, call.floats(0), call[0].shape
    size, stride = int(call.field("window_size")), int(call.field("stride"))
    if not (2 <= size <= limits.OPEN_DIMENSION and stride > 0):
        raise ModelError(f"it cannot take a window of {size} every {stride} samples")
    count = builder.dimension(maximum((samples - size) // stride + 1, 0))
    length = 1 << (size - 1).bit_length()
    frames = builder.compute(
        [channels, count, length, 1],
        lambda at: load(x, (at[1] * stride + at[2], at[0]), at[2] < size),
    )
    require_memory(32 * length, "making a window")
    hann = np.pad(np.hanning(size + 1)[:-1], (0, length - size)).astype(np.float32)
    bins = fourier.windowed(builder, frames, builder.constant(hann), constant(length // 2 + 1))
    return _magnitudes(call, bins, is_squared=bool(call.field("magnitude_squared")))


@custom_operator("Mfcc")
def _cepstrum(call: TfliteCall) -> Tensor:
    """From squared magnitudes: the cosine transform of the logarithms of mel bands."""
    builder, x = call.builder, call.floats(0)
    bands, count = (
        int(call.field(f"{one}_count")) for one in ("filterbank_channel", "dct_coefficient")
    )
    if not 0 < count <= bands:
        raise ModelError(f"{bands} bands do not give {count} coefficients")

    def wave(at: Indices) -> Expression:
        angle = (cast(at[0], FLOAT64) + 0.5) * cast(at[1], FLOAT64) * (math.pi / bands)
        return cast(cosine(angle) * math.sqrt(2 / bands), FLOAT32)

    energies = linear.matmul(builder, call.map(square_root, x), _mel_weights(call, bands))
    levels = call.map(lambda one: log(maximum(one, _LEAST_ENERGY)), energies)
    return linear.matmul(builder, levels, builder.compute([bands, count], wave))


def _mel_weights(call: TfliteCall, bands: int) -> Tensor:
    """(bin, band). The triangles are even in mels. The sample rate may come from an input."""
    low, high = (int(call.field(f"{one}_frequency_limit")) for one in ("lower", "upper"))
    if not 0 <= low < high:
        raise ModelError(f"there are no frequencies from {low} to {high}")
    bins, rate = call[0].shape[-1], cast(call.scalar(call[1]), FLOAT64)
    step, (first, last) = (
        rate / 2 / cast(bins - 1, FLOAT64),
        np.log1p([low / 700, high / 700]).tolist(),
    )
    fits = (rate > 0) & (bins > 1) & (high / step < cast(bins, FLOAT64))
    call.builder.require(fits, "its sample rate is too low for frequencies up to {}", high)

    def weight(at: Indices) -> Expression:
        number = cast(at[0], FLOAT64)
        place = (log_of_one_plus(number * step / 700) - first) * ((bands + 1) / (last - first))
        height = maximum(1 - absolute(place - cast(at[1] + 1, FLOAT64)), 0)
        return cast(select(number >= floor(1.5 + low / step), height, 0), FLOAT32)

    return call.builder.compute([bins, bands], weight)


def _hadamard(side: int) -> Array:
    return np.kron(_hadamard(side // 2), [[1, 1], [1, -1]]) if side > 1 else np.ones((1, 1))


@custom_operator("aeq.hadamard_rotation")
def _rotate(call: TfliteCall) -> Tensor:
    """Each run of that size, along the last axis. LiteRT applies no random signs."""
    builder, x, size = call.builder, call.floats(0), int(call.field("hadamard_size"))
    if size < 1 or size & size - 1:
        raise ModelError(f"its size of {size} is not a power of two")
    builder.require((x.shape[-1] % size).equals(0), "runs of {} do not fill {}", size, x.shape[-1])
    result, done = x, 1
    while done < size:
        side = min(size // done, _LARGEST_HADAMARD)
        matrix = builder.constant((_hadamard(side) / math.sqrt(side)).astype(np.float32))
        if done == 1:
            result = linear.matmul(
                builder, movement.reshape(builder, x, [x.size // side, side]), matrix
            )
        else:
            runs = movement.reshape(builder, result, [x.size // (side * done), side, done])
            result = linear.matmul(builder, matrix, runs)
        done *= side
    return movement.reshape(builder, result, x.shape)
