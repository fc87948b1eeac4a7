"""From energies to features: mel bands, noise reduction, gain control and the logarithm."""

from __future__ import annotations

import math

import numpy as np

from bevel.compiler.frontends.tflite.call import TfliteCall
from bevel.compiler.frontends.tflite.operators.signal.operands import (
    fixed,
    memory,
    operand,
    setting,
    signal_operator,
)
from bevel.compiler.ir.arithmetic import cast, clamp, maximum, minimum, reduce, select
from bevel.compiler.ir.expression import Expression, Operand, Reduction, coerce, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import control
from bevel.compiler.ops.bands import Bands
from bevel.compiler.ops.elementwise import square_root
from bevel.compiler.ops.fixed_point import leading_zeros
from bevel.errors import ModelError, UnsupportedError
from bevel.support.machine import require_memory
from bevel.support.types import FLOAT32, INDEX, INT16, INT32, INT64, UINT32, UINT64, Array

_GAINS = 125  # Three for the inputs up to 2, and then four for each power of two, less one.
_SEGMENT_BITS = 7  # Of the table for logarithms.


@signal_operator("FilterBank")
def _filter_bank(call: TfliteCall) -> Tensor:
    builder, x = call.builder, operand(call, 0, UINT32, rank=1)
    bands = Bands.of(_filters(call, fixed(x.size)))
    starts, weights = map(builder.constant, bands)
    step = builder.axis(bands.width)

    def element(at: Indices) -> Expression:
        energy = cast(x[cast(starts[at], INDEX) + step], INT64)
        return cast(
            reduce(Reduction.SUM, energy * cast(weights[at[0], step], INT64), [step]), UINT64
        )

    return builder.compute(starts.shape, element)


def _filters(call: TfliteCall, bins: int) -> Array:
    """The bins are in stretches. A channel rises over one, and falls over the next."""
    channels = setting(call, "num_channels", 1)
    tables = [operand(call, at, INT16, rank=1).data for at in range(1, 6)]
    if any(one is None for one in tables):
        raise UnsupportedError("its filters must be known when compiling")
    falling, rising, *stretches = (np.asarray(one, np.int32) for one in tables)
    if min(map(len, stretches)) <= channels:
        raise ModelError(f"its tables do not describe {channels} channels")
    firsts, places, widths = (one[: channels + 1] for one in stretches)
    widths, count = widths.clip(0), min(len(falling), len(rising))
    if min(firsts.min(), places.min()) < 0 or np.any((widths > 0) & (places + widths > count)):
        raise ModelError(f"its tables point outside its bins or its {count} weights")
    reach = int(np.max(firsts + widths, initial=1))
    require_memory(8 * (channels + 2) * reach, "making filters")
    matrix = np.zeros((channels + 2, reach), np.int32)
    for at, (first, place, width) in enumerate(zip(firsts, places, widths, strict=True)):
        for row, weights in (at, falling), (at + 1, rising):
            matrix[row, first : first + width] += weights[place : place + width]
    if not bins or matrix[1:-1, bins:].any():
        raise ModelError(f"its filters reach past its {bins} bins")
    return matrix[1:-1, :bins]


@signal_operator("FilterBankSquareRoot")
def _root(call: TfliteCall) -> Tensor:
    """Its second input undoes the shift of SignalFftAutoScale."""
    x, bits = operand(call, 0, UINT64, rank=1), operand(call, 1, INT32, rank=0)
    return call.map(lambda one, count: _nearest_root(one) >> cast(count & 31, UINT32), x, bits)


def _nearest_root(x: Expression) -> Expression:
    """Float32 comes within 512 of it, and within 1 when what that leaves is divided out."""

    def left_by(root: Expression) -> Expression:
        return cast(x, INT64) - root * root

    estimate = square_root(cast(maximum(x, 1), FLOAT32))
    root = cast(estimate, INT64)
    root += cast(cast(cast(left_by(root), FLOAT32) / (estimate + estimate), INT32), INT64)
    root += cast(left_by(root) > root, INT64) - cast(left_by(root) <= -root, INT64)
    most = select(x < 2**32, constant(2**16 - 1, INT64), 2**32 - 1)
    return cast(clamp(root, 0, most), UINT32)


def _wide(left: Expression, right: Operand) -> Expression:
    return cast(left, UINT64) * cast(coerce(right, UINT32), UINT64)


@signal_operator("FilterBankSpectralSubtraction")
def _subtract_noise(call: TfliteCall) -> list[Tensor]:
    """The noise, which is its second result, is a running mean of each channel."""
    builder, x = call.builder, operand(call, 0, UINT32, rank=1)
    builder.require_same_shape(x.shape, (constant(setting(call, "num_channels")),))
    extra_bits = setting(call, "smoothing_bits", high=31)
    fraction_bits = setting(call, "spectral_subtraction_bits", high=63)
    state = memory(call, "noise", UINT32, x.shape)
    before = control.snapshot(builder, state)

    def weight(name: str, channel: Expression) -> Expression:
        even, odd = (
            constant(setting(call, prefix + name), UINT32) for prefix in ("", "alternate_")
        )
        return select((cast(channel, INT32) & 1).equals(0), even, odd)

    def mean(at: Indices) -> Expression:
        new = _wide(signal := x[at] << extra_bits, weight("smoothing", *at))
        old = _wide(before[at], weight("one_minus_smoothing", *at))
        value = cast(new + old >> fraction_bits, UINT32)
        return minimum(value, signal) if call.field("clamping") else value

    def rest(signal: Expression, noise: Expression) -> Expression:
        least = cast(_wide(signal, setting(call, "min_signal_remaining")) >> fraction_bits, UINT32)
        return maximum(maximum(signal << extra_bits, noise) - noise >> extra_bits, least)

    control.overwrite(builder, state, noise := builder.compute(x.shape, mean))
    return [call.map(rest, x, noise), noise]


def _bit_length(x: Expression) -> Expression:
    """Of a uint32, and at least 2."""
    return 33 - leading_zeros(cast(x >> 1, INT32))


def _fraction(x: Expression, length: Expression, bits: int) -> Expression:
    """That many bits from below the highest one, of a uint32 with that bit length."""
    return cast(x << cast(33 - length, UINT32) >> 32 - bits, INT32)


@signal_operator("PCAN")
def _control_gain(call: TfliteCall) -> Tensor:
    """Per-channel amplitude normalization: a gain that follows from the noise, and a soft floor."""
    x, noise = (operand(call, at, UINT32, rank=1) for at in (0, 1))
    table, shift = operand(call, 2, INT16, rank=1), setting(call, "snr_shift", high=63)
    call.builder.require_same_shape(noise.shape, x.shape)
    call.builder.require(table.size >= _GAINS, f"it has {{}} gains, and needs {_GAINS}", table.size)

    def gain(level: Expression, length: Expression) -> Expression:
        """A parabola for each power of two."""
        place = cast(select(level <= 2, cast(level, INT32), 4 * length - 6), INDEX)
        base, slope, bend = (cast(table[place + at], INT32) for at in range(3))
        fraction = _fraction(level, length, 10)
        change = ((bend * fraction >> 5) + slope * 32) * fraction + 2**14 >> 15
        return cast(base + select(level <= 2, 0, change), INT16)

    def shrunk(signal: Expression, factor: Expression) -> Expression:
        ratio = cast(_wide(signal, cast(factor, UINT32)) >> shift, UINT32)
        return select(ratio < 2**13, ratio * ratio >> 20, (ratio >> 6) - 2**6)

    return call.map(shrunk, x, call.map(gain, noise, call.map(_bit_length, noise)))


@signal_operator("FilterBankLog")
def _logarithm(call: TfliteCall) -> Tensor:
    """The natural one, from that to base 2 with 16 bits of fraction."""
    correction, scale = (
        setting(call, "input_correction_bits", high=31),
        setting(call, "output_scale"),
    )
    x = call.map(lambda one: one << correction, operand(call, 0, UINT32, rank=1))
    steps = np.arange(2**_SEGMENT_BITS + 1) / 2**_SEGMENT_BITS
    table = call.builder.constant(np.round((np.log2(1 + steps) - steps) * 2**16).astype(np.int16))

    def element(value: Expression, length: Expression) -> Expression:
        fraction, rest_bits = _fraction(value, length, 16), 16 - _SEGMENT_BITS
        low, high = (cast(table[cast(fraction >> rest_bits, INDEX) + at], INT32) for at in (0, 1))
        bulge = low + ((high - low) * (fraction & 2**rest_bits - 1) >> 16)
        binary = cast((length - 1 << 16) + fraction + bulge, UINT32)
        natural = cast(_wide(binary, round(math.log(2) * 2**16)) + 2**15 >> 16, UINT32)
        scaled = minimum(natural * scale + 2**15 >> 16, INT16.highest)
        return cast(select(value > 1, scaled, 0), INT16)

    return call.map(element, x, call.map(_bit_length, x))
