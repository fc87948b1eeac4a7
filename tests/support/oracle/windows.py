"""Formulas for convolution, pooling and resizing."""

import functools
import math

import numpy as np

from tests.support.oracle.roughening import LONGEST_SUM


def _taps(x, fill, kernel_shape, strides=None, pads=None, dilations=None, ceil_mode=0, past=None):
    """What each tap of the window sees. `fill` is in the padding, and `past` beyond that."""
    rank = len(kernel_shape)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0, 0] * rank
    ends = np.add(x.shape[2:], pads[:rank])
    room = ends + pads[rank:] - np.multiply(dilations, np.subtract(kernel_shape, 1)) - 1
    if min(room) < 0:
        raise ValueError("the window is larger than the input")
    counts = room // strides + 1
    if ceil_mode:
        counts += (room % strides > 0) & (counts * strides < ends)
    amounts = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
    x = np.pad(x, amounts, constant_values=fill)
    if ceil_mode:
        amounts = [(0, 0), (0, 0), *((0, stride) for stride in strides)]
        x = np.pad(x, amounts, constant_values=fill if past is None else past)
    for tap in np.ndindex(*kernel_shape):
        yield x[..., *_strided(np.multiply(tap, dilations), counts, strides)]


def _strided(starts, counts, strides):
    return map(slice, starts, starts + counts * np.array(strides), strides)


def per_channel(values, like):
    return values.reshape(like.shape[1], *[1] * (like.ndim - 2))


def _correlate(x, weights, bias, group=1, **window):
    taps = np.stack(list(_taps(x, 0, **window | {"kernel_shape": weights.shape[2:]})), 2)
    depth, space = math.prod(weights.shape[1:]), taps.shape[3:]
    columns = taps.reshape(len(x), group, depth, math.prod(space))
    result = weights.reshape(group, -1, depth) @ columns
    return result.reshape(len(x), len(weights), *space) + np.reshape(bias, (-1, *[1] * len(space)))


def _convolution(r, x, weights, bias=0.0, **window):
    correlate = functools.partial(_correlate, **window)
    result = r.summed(correlate, [x, weights, bias], weights[0].size)
    if not r.has_errors or weights.shape[2:] != (3, 3) or window.get("group", 1) > 1:
        return result
    # Winograd's method mixes a filter's taps, so its error follows all that the window holds.
    window_sums = correlate(np.abs(x).sum(1, keepdims=True), np.ones((1, 1, 3, 3)), 0)
    typical_weights = per_channel(np.abs(weights).mean((1, 2, 3)), result)
    return r(result, LONGEST_SUM, window_sums * typical_weights)


def _integer_convolution(r, x, weights, zero, **window):
    return _correlate(x.astype(float) - zero, weights, 0, **window).astype(np.int64).astype("i4")


def _transposed_convolution(r, x, weights, group, kernel_shape, strides, pads):
    space, rank = np.array(x.shape[2:]), x.ndim - 2
    sizes, outputs = (space - 1) * strides + kernel_shape, group * weights.shape[1]

    def spread(x, weights):
        result = np.zeros((len(x), outputs, *sizes))
        grouped = x.reshape(len(x), group, len(weights) // group, space.prod())
        for tap in np.ndindex(*kernel_shape):
            matrices = weights[..., *tap].reshape(group, -1, weights.shape[1]).swapaxes(1, 2)
            part = (matrices @ grouped).reshape(len(x), outputs, *space)
            result[..., *_strided(np.array(tap), space, strides)] += part
        return result[..., *map(slice, pads[:rank], sizes - pads[rank:])]

    return r.summed(spread, [x, weights], weights[:, 0].size)


def _window_sums(r, x, **window):
    return r.summed(lambda x: sum(_taps(x, 0, **window)), [x], math.prod(window["kernel_shape"]))


def _average_pool(r, x, count_include_pad=0, **window):
    counts = sum(_taps(np.ones((1, 1, *x.shape[2:])), count_include_pad, past=0, **window))
    return r(_window_sums(r, x, **window) / counts, 2)


def _lp_pool(r, x, p, **window):
    return r(_window_sums(r, r(np.abs(x) ** p), **window) ** (1 / p), 2)


def _max_pool(r, x, **window):
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    taps = np.stack(list(_taps(x, lowest, **window)))
    places = np.stack(list(_taps(np.arange(x.size).reshape(x.shape), x.size, **window)))
    largest = taps.max(0)
    first = np.where(taps == largest, places, x.size).min(0)
    return [largest, r.unspecified(first, ~(largest > lowest))]


def _resize(r, x, roi, scales, mode):
    """With half-pixel coordinates."""
    for axis in np.flatnonzero(scales != 1):
        size, x = x.shape[axis], np.moveaxis(x, axis, -1)
        places = (np.arange(int(size * scales[axis])) + 0.5) / scales[axis] - 0.5
        if mode == "nearest":
            x = x[..., np.clip(np.ceil(places - 0.5), 0, size - 1).astype(int)]
        else:
            x = _interpolate(r, x, np.clip(places, 0, size - 1))
        x = np.moveaxis(x, -1, axis)
    return x


def _interpolate(r, x, places):
    """The error in a coordinate, or a weight of 0, can bring in a neighbour on either side."""
    below = places.astype(int)
    before, low, high = (x[..., np.clip(below + step, 0, x.shape[-1] - 1)] for step in (-1, 0, 1))
    share = places - below
    near = np.abs(low) + np.abs(high) + np.where(share == 0, np.abs(before), 0)
    result = r(low * (1 - share) + high * share, 4 + 2 * places, near)
    return r.unspecified(result, ~np.isfinite(near))


FORMULAS = {
    "Conv": _convolution,
    "ConvInteger": _integer_convolution,
    "ConvTranspose": _transposed_convolution,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "Resize": _resize,
}
