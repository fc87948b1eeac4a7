"""Weights in 8 bits, with a scale for each channel, and the bias that goes with them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bevel.quantization.layers import FloatLayer, LayerWeights, Scheme
from bevel.support.types import Array

_LARGEST_BIAS = 2**28


class Rounded(NamedTuple):
    integers: Array
    scales: Array

    def real(self, axis: int) -> Array:
        return np.asarray(self.integers * _along(self.scales, axis, self.integers.ndim))


def rounded(weights: LayerWeights, least_scales: Array | float = 0) -> Rounded:
    values = weights.values
    others = tuple(at for at in range(values.ndim) if at != weights.axis)
    largest = np.abs(values).max(others, initial=0)
    if weights.has_small_pairs and (depth := weights.depth_axis) is not None:
        # Their sums get 127 steps too. Rounding both adds at most 1, which makes LARGEST_PAIR.
        pairs = np.add.reduceat(values, range(0, values.shape[depth], 2), depth)
        largest = np.maximum(largest, np.abs(pairs).max(others, initial=0))
    scales = np.maximum(largest / 127, least_scales)
    scales = np.where(scales > 0, np.maximum(scales, 1e-15), 1e-6).astype(np.float32)
    steps = np.rint(values / _along(scales, weights.axis, values.ndim))
    return Rounded(np.clip(steps, -127, 127).astype(np.int8), scales)


def with_bias(layer: FloatLayer, scheme: Scheme, step: float) -> tuple[Rounded, Rounded]:
    """`step` is the input's. Where the bias would not fit, the weights get coarser steps."""
    weights, (source,) = layer.weights, layer.inputs
    assert weights
    channels = weights.values.shape[weights.axis]
    bias = np.zeros(channels) if weights.bias is None else weights.bias.astype(np.float64)
    result = rounded(weights, np.abs(bias) / (step * _LARGEST_BIAS))
    means = scheme.statistics[source].channel_means(weights.input_axis)
    if scheme.settings.corrects_bias and means is not None:
        bias = bias - _drift(weights, result.real(weights.axis) - weights.values, means)
    scales = np.float32(step) * result.scales
    steps = np.clip(np.rint(bias / scales), -2 * _LARGEST_BIAS + 1, 2 * _LARGEST_BIAS - 1)
    return result, Rounded(steps.astype(np.int32), scales)


def _drift(weights: LayerWeights, errors: Array, means: Array) -> Array | float:
    """What the errors of the weights add to each channel of the output, on average."""
    if weights.depth_axis is None:
        return 0
    ordered = np.moveaxis(errors, (weights.axis, weights.depth_axis), (0, 1))
    channels, depth = ordered.shape[:2]
    by_group = ordered.reshape(means.size // depth, -1, depth, ordered[0, 0].size).sum(3)
    return np.asarray(np.einsum("gcd,gd->gc", by_group, means.reshape(-1, depth))).reshape(channels)


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape(-1, *[1] * (rank - axis - 1))
