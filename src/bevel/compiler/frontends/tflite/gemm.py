"""A GEMM with weights, in whichever arithmetic the types of its operands call for."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from bevel.compiler.frontends.tflite.call import TfliteCall, Value
from bevel.compiler.frontends.tflite.records import TensorRecord
from bevel.compiler.frontends.tflite.scaling import (
    Limits,
    activated,
    limits_of,
    rescaled,
    rounded_once,
)
from bevel.compiler.ir.arithmetic import cast, maximum, select
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import blocks, linear, quantized
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.movement import reshape, transpose
from bevel.compiler.ops.quantized import Multiplication, round_away_within
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import FLOAT32, FLOAT64, INT8, INT32, INT64, Array

_LONGEST_EXACT_SUM = 2**24 // (255 * 8)  # Of products of a byte and 4 bits, in float32.


@dataclass(frozen=True)
class Layer:
    """`multiply` leaves the output's channels last."""

    x: Value
    weights: Value
    bias: Value | None
    multiply: Multiplication
    channels: Expression
    # Integer weights with a float input, which is then quantized as it comes, over these axes.
    dynamic_axes: Collection[int]
    is_asymmetric: bool
    has_wide_sums: bool = True  # For 16 bits, where no bias says so.
    is_dense: bool = False  # Whether each row of the weights is a channel.
    rounds_once: bool = False  # In float64, as LiteRT does where TFLite Micro has no kernel.

    def result(self, call: TfliteCall) -> Tensor:
        if self.x.record.is_quantized != call.output.is_quantized:
            raise UnsupportedError("it is not supported with only one side quantized")
        if self.x.record.is_quantized:
            return self.in_integers(call.builder, call.output, limits_of(call))
        return activated(call, self.in_floats(call.builder))

    def in_floats(self, builder: Builder) -> Tensor:
        if self.weights.record.blocks:
            return self._with_bias(builder, self._by_blocks(builder))
        if not self.weights.record.is_quantized:
            return self._with_bias(builder, self.multiply(self.x.tensor, self.weights.tensor))
        quantize = _asymmetric if self.is_asymmetric else _symmetric
        integers, scale = quantize(builder, self.x.tensor, self.dynamic_axes)
        sums, scales = self._sums(builder, integers), builder.constant(self._scales())
        real = map_elements(
            builder, lambda x, a, b: cast(x, FLOAT32) * (a * b), sums, scale, scales
        )
        return self._with_bias(builder, real)

    def in_integers(self, builder: Builder, output: TensorRecord, limits: Limits) -> Tensor:
        x, weights, scales = self.x.tensor, self.weights.tensor, self._scales()
        is_wide = self.bias.record.type != "int32" if self.bias else self.has_wide_sums
        if self.x.record.type != "int16" or not is_wide:
            sums = self.multiply(x, weights)
        elif self.weights.record.type == "int16":
            sums = self.multiply(*(map_elements(builder, _widened, one) for one in (x, weights)))
        else:
            sums = quantized.wide_sums(
                builder, self.multiply, x, weights, weights.size // self.channels
            )
        sums = self._with_bias(builder, sums)
        if self.rounds_once:
            factor = (
                float(self.x.record.scale) * float(self.weights.record.scale) / float(output.scale)
            )
            return map_elements(builder, lambda one: rounded_once(one, factor, limits), sums)
        factors = scales.astype(np.float64) * float(self.x.record.scale) / float(output.scale)
        return rescaled(builder, sums, factors, limits)

    def _sums(self, builder: Builder, integers: Tensor) -> Tensor:
        """A matrix of under 8 bits stays packed, for as long as float32 sums it exactly."""
        weights = signed_weights(builder, self.weights)
        is_short = (integers.shape[-1].known or math.inf) <= _LONGEST_EXACT_SUM
        if not (self.is_dense and is_short and (packed := packed_integers(builder, self.weights))):
            return self.multiply(integers, weights)
        return self.multiply(
            map_elements(builder, lambda one: cast(one, FLOAT32), integers), packed
        )

    def _by_blocks(self, builder: Builder) -> Tensor:
        """The weights stay packed. LiteRT quantizes the input too, and always with a zero point."""
        weights = transpose(builder, dequantized_blocks(builder, self.weights.record), [1, 0])
        integers, scale = _asymmetric(builder, self.x.tensor, self.dynamic_axes)
        whole = map_elements(builder, lambda one: cast(one, FLOAT32), integers)
        return map_elements(builder, python.mul, linear.matmul(builder, whole, weights), scale)

    def _scales(self) -> Array:
        if not self.weights.record.is_quantized:
            raise ModelError(f"its input is quantized, and {self.weights.record.name!r} is not")
        return self.weights.record.scales_for(self.channels.known or 1)

    def _with_bias(self, builder: Builder, sums: Tensor) -> Tensor:
        if self.bias is None:
            return sums
        builder.require_same_shape((self.bias.tensor.size,), (self.channels,))
        flat = reshape(builder, self.bias.tensor, [self.channels])
        if self.bias.record.type == "int16":
            flat = map_elements(builder, lambda one: cast(one, sums.dtype), flat)
        return map_elements(builder, python.add, sums, flat)


def dequantized_blocks(builder: Builder, record: TensorRecord) -> Tensor:
    assert record.blocks
    data, (size, scales, zero_points) = record.data, record.blocks
    if data is None or data.itemsize > 1:
        raise UnsupportedError("weights in blocks must be constant, and of at most 8 bits")
    zeros = np.zeros((), np.uint8) if zero_points is None else zero_points
    return blocks.Quantized(data, scales, zeros).by_block(builder, data.ndim - 1, size)


def packed_integers(builder: Builder, weights: Value) -> Tensor | None:
    """As float32 without their scales, if they are constant and of under 8 bits."""
    tensor, record = weights
    if not record.bits or tensor.data is None or tensor.rank != 2 or not tensor.data.size:
        return None
    one, zero = np.ones((), np.float32), np.zeros((), np.int8)
    return blocks.Quantized(tensor.data.astype(np.int8), one, zero).by_channel(builder, 0)


def signed_weights(builder: Builder, weights: Value) -> Tensor:
    """For a float input. Early converters called such weights uint8, though they are signed."""
    tensor, record = weights
    if record.type != "uint8" or record.zero_point or record.bits:
        return tensor
    return map_elements(builder, lambda one: cast(cast(one, INT8), INT32), tensor)


def _widened(x: Expression) -> Expression:
    return cast(x, INT64)


def _symmetric(builder: Builder, x: Tensor, axes: Collection[int]) -> tuple[Tensor, Tensor]:
    """Centred integers, and their scale."""
    ends = quantized.extremes(builder, x, axes)
    reach = map_elements(builder, lambda low, high: _or_one(maximum(-low, high)), *ends)
    integers = map_elements(
        builder, lambda value, most: round_away_within(value * (127 / most), -127, 127), x, reach
    )
    return integers, map_elements(builder, lambda most: most / 127, reach)


def _asymmetric(builder: Builder, x: Tensor, axes: Collection[int]) -> tuple[Tensor, Tensor]:
    def step(low: Expression, high: Expression) -> Expression:
        return _or_one((cast(high, FLOAT64) - cast(low, FLOAT64)) / 255)

    def zero_point(low: Expression, high: Expression) -> Expression:
        return round_away_within(
            cast(-128 - cast(low, FLOAT64) / step(low, high), FLOAT32), -128, 127
        )

    def integer(value: Expression, size: Expression, zero: Expression) -> Expression:
        return round_away_within(value * (1 / size) + cast(zero, FLOAT32), -128, 127) - zero

    ends = quantized.extremes(builder, x, axes)
    scale = map_elements(builder, lambda low, high: cast(step(low, high), FLOAT32), *ends)
    return map_elements(builder, integer, x, scale, map_elements(builder, zero_point, *ends)), scale


def _or_one(size: Expression) -> Expression:
    return select(size.equals(0), 1, size)
