"""From a frame of samples to the energy of each frequency, and back from a spectrum."""

from __future__ import annotations

import math
from collections.abc import Callable

from bevel.compiler.frontends.tflite.call import TfliteCall
from bevel.compiler.frontends.tflite.operators.signal.operands import (
    fixed,
    operand,
    setting,
    signal_operator,
)
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    absolute,
    cast,
    clamp,
    identity,
    load,
    maximum,
    reduce,
    select,
)
from bevel.compiler.ir.expression import ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import branches, fixed_fourier, fourier, movement
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.fixed_point import leading_zeros
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, INT16, INT32, UINT32


@signal_operator("Window")
def _window(call: TfliteCall) -> Tensor:
    x, weights = operand(call, 0, INT16), operand(call, 1, INT16, rank=1)
    shift, size = setting(call, "shift", high=31), weights.size
    fits = (size > 0) & (x.size % maximum(size, 1)).equals(0)
    call.builder.require(fits, "windows of {} do not fill {} samples", size, x.size)

    def element(at: Indices) -> Expression:
        product = cast(x[at], INT32) * cast(weights[index.flatten(at, x.shape) % size], INT32)
        return cast(clamp(product >> shift, INT16.lowest, INT16.highest), INT16)

    return call.builder.compute(x.shape, element)


@signal_operator("FftAutoScale")
def _auto_scale(call: TfliteCall) -> list[Tensor]:
    """Shifts the samples left as far as the largest allows, and gives that count too."""
    builder, x = call.builder, operand(call, 0, INT16, rank=1)
    plain = _peak(builder, x, constant(0, INT32))
    (peak,) = branches.branch(
        builder,
        plain[()] > INT16.highest,
        lambda: [_peak(builder, x, _end_of_overflow(builder, x))],
        lambda: [plain],
    )
    bits = call.map(lambda one: select(one > 0, leading_zeros(one) - 17, 0), peak)
    return [call.map(lambda one, count: cast(cast(one, INT32) << count, INT16), x, bits), bits]


def _peak(builder: Builder, x: Tensor, first: Expression) -> Tensor:
    at = builder.axis(x.size)
    size = absolute(cast(x[at], INT32))
    term = size if first.known == 0 else select(cast(at, INT32) >= first, size, 0)
    return builder.compute([], lambda _: reduce(Reduction.MAXIMUM, term, [at]))


def _end_of_overflow(builder: Builder, x: Tensor) -> Expression:
    """TFLite Micro's running peak wraps at -32768. It then follows the samples while they are
    negative and rising, and so forgets all up to the end of that run."""

    def position(kind: Reduction, holds: Callable[[Expression], Expression]) -> Expression:
        at = builder.axis(x.size)
        term = select(holds(at), cast(at, INT32), identity(kind, INT32))
        return builder.compute([], lambda _: reduce(kind, term, [at]))[()]

    def ends_run(at: Expression) -> Expression:
        return (cast(at, INT32) > last) & ((x[at] >= 0) | (x[at] <= load(x, [at - 1], at > 0)))

    last = position(Reduction.MAXIMUM, lambda at: x[at].equals(INT16.lowest))
    return position(Reduction.MINIMUM, ends_run)


def _length(call: TfliteCall) -> int:
    if (length := setting(call, "fft_length", 2)) % 2:
        raise ModelError(f"its length of {length} is odd")
    return length


@signal_operator("Rfft")
def _transform(call: TfliteCall) -> Tensor:
    """The two parts of each bin lie side by side in the last axis."""
    builder, x, length = call.builder, operand(call, 0, INT16, INT32, FLOAT32), _length(call)
    *rows, samples = x.shape
    builder.require(samples <= length, "{} samples do not fit a length of {}", samples, length)
    x = movement.pad(builder, x, [ZERO] * x.rank, [*[ZERO] * len(rows), length - samples])
    if x.dtype.is_integer:
        return fixed_fourier.transform(builder, x)
    x = movement.insert_axes(builder, x, [x.rank])
    bins = fourier.transform(builder, x, length // 2 + 1, inverse=False)
    return movement.reshape(builder, bins, [*rows, length + 2])


@signal_operator("Irfft")
def _inverse(call: TfliteCall) -> Tensor:
    builder, x, length = call.builder, operand(call, 0, INT16, INT32, FLOAT32), _length(call)
    *rows, parts = x.shape
    if fixed(parts) != length + 2:
        raise ModelError(f"a length of {length} needs {length + 2} numbers, and not {parts}")
    if x.dtype.is_integer:
        return fixed_fourier.inverse(builder, x)
    bins = movement.reshape(builder, x, [*rows, length // 2 + 1, 2])
    signal = fourier.inverse_of_half(builder, bins, constant(length))
    return movement.reshape(builder, signal, [*rows, length])


@signal_operator("Energy")
def _energy(call: TfliteCall) -> Tensor:
    """It is 0 outside its range of bins."""
    x, bins = operand(call, 0, INT16, rank=1), math.prod(call.output.shape)
    end = setting(call, "end_index", high=min(bins, fixed(x.size) // 2))
    start = setting(call, "start_index")

    def element(at: Indices) -> Expression:
        is_inside = (at[0] >= start) & (at[0] < end)
        real, imag = (cast(load(x, [2 * at[0] + part], is_inside), INT32) for part in (0, 1))
        return cast(real * real + imag * imag, UINT32)

    return call.builder.compute([bins], element)
