"""The arithmetic of an LSTM's step: in floats, or in integers as each reference has it."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bevel.compiler.frontends.tflite.call import TfliteCall, Value
from bevel.compiler.frontends.tflite.operators.layers import dense
from bevel.compiler.frontends.tflite.operators.recurrent import ACTIVATIONS, TANH, in_floats
from bevel.compiler.frontends.tflite.records import TensorRecord
from bevel.compiler.frontends.tflite.scaling import ACTIVATION, rescaled
from bevel.compiler.ir.arithmetic import cast, clamp, select
from bevel.compiler.ir.expression import Expression, Reduction
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import elementwise, fixed_point, reduction, tables
from bevel.compiler.ops.fixed_point import Multiplier, shift_right, times
from bevel.errors import UnsupportedError
from bevel.support.types import INT32, INT64

SHORT = (-(2**15), 2**15 - 1)
_GATE = TensorRecord("gate", "int16", (), scales=np.array([2**-12], np.float32))


class Gate(NamedTuple):
    weights: Value
    recurrent: Value
    bias: Value
    peephole: Value | None
    norm: Value | None  # The factors of a layer normalization, which comes before the bias.
    second_weights: Value | None
    inner: TensorRecord | None  # It has the scale of what is normalized.

    @property
    def early_bias(self) -> Value | None:
        return None if self.norm else self.bias


class LstmWeights(NamedTuple):
    gates: Mapping[int, Gate]
    projection: Value | None
    projection_bias: Value | None
    hidden: Value
    memory: Value


class FloatCell:
    def __init__(self, call: TfliteCall, weights: LstmWeights) -> None:
        self._call, self._weights = call, weights
        self._activation = call.choice(ACTIVATION, ACTIVATIONS)

    def share(self, gate: Gate, x: Value, second: Value | None) -> Tensor:
        total = self._matmul(x, gate.weights, gate.early_bias)
        if second and gate.second_weights:
            return self._call.map(python.add, total, self._matmul(second, gate.second_weights))
        return total

    def gate(self, gate: Gate, share: Tensor, hidden: Tensor, memory: Tensor) -> Tensor:
        """Before its function."""
        call = self._call
        if gate.recurrent.tensor.rank == 1:  # A diagonal.
            recurrent = call.map(python.mul, hidden, in_floats(call, gate.recurrent))
        else:
            recurrent = self._matmul(Value(hidden, self._weights.hidden.record), gate.recurrent)
        total = call.map(python.add, share, recurrent)
        if gate.peephole:
            total = call.map(_plus_product, total, memory, in_floats(call, gate.peephole))
        if gate.norm:
            standard = reduction.standardize(call.builder, total, [1], 1e-8)[0]
            total = call.map(_plus_product, gate.bias.tensor, standard, gate.norm.tensor)
        return total

    def memory(
        self, old: Expression, new: Expression, keep: Expression, admit: Expression | None = None
    ) -> Expression:
        """Without an input gate, it admits as much as it forgets."""
        admitted = elementwise.sigmoid(-keep if admit is None else admit)
        value = old * elementwise.sigmoid(keep) + admitted * self._activation(new)
        return self._clipped(value, "CellClip")

    def output(self, memory: Expression, gate: Expression) -> Expression:
        return self._activation(memory) * elementwise.sigmoid(gate)

    def projected(self, output: Tensor) -> Tensor:
        _, projection, bias, hidden, _ = self._weights
        if not projection:
            return output
        result = self._matmul(Value(output, hidden.record), projection, bias)
        return self._call.map(lambda one: self._clipped(one, "ProjClip"), result)

    def _matmul(self, x: Value, weights: Value, bias: Value | None = None) -> Tensor:
        return dense(self._call, x, weights, bias).in_floats(self._call.builder)

    def _clipped(self, x: Expression, option: str) -> Expression:
        clip = self._call.option(option)
        return clamp(x, -clip, clip) if clip > 0 else x


def _plus_product(total: Expression, left: Expression, right: Expression) -> Expression:
    return total + left * right


def _memory_limits(call: TfliteCall, weights: LstmWeights) -> tuple[int, int]:
    record, clip = weights.memory.record, call.option("CellClip")
    call.choice(ACTIVATION, {TANH: None})
    if record.type != "int16" or record.zero_point or not weights.hidden.record.is_quantized:
        raise UnsupportedError("in integers, its cell state must be int16 with no zero point")
    most = int(min(clip / float(record.scale), SHORT[1]))
    return (-most, most) if clip > 0 else SHORT


class MicroCell:
    """As TFLite Micro. Gates count in 2**-12 before their function, and in 2**-15 after it."""

    def __init__(self, call: TfliteCall, weights: LstmWeights) -> None:
        self._call, self._limits = call, _memory_limits(call, weights)
        self._hidden, self._scale = weights.hidden.record, float(weights.memory.record.scale)

    def share(self, gate: Gate, x: Value, _: Value | None) -> Tensor:
        return self._matmul(x, gate.weights, gate.bias)

    def gate(self, gate: Gate, share: Tensor, hidden: Tensor, _: Tensor) -> Tensor:
        recurrent = self._matmul(Value(hidden, self._hidden), gate.recurrent, None)
        return self._call.map(lambda one, other: clamp(one + other, *SHORT), share, recurrent)

    def memory(
        self, old: Expression, new: Expression, keep: Expression, admit: Expression
    ) -> Expression:
        kept = times(self._sigmoid(keep) * old, 2**-15)
        added = times(self._sigmoid(admit) * self._tanh(new * 3), 2**-30 / self._scale)
        return clamp(clamp(kept, *SHORT) + clamp(added, *SHORT), *self._limits)

    def output(self, memory: Expression, gate: Expression) -> Expression:
        shift = 12 + round(math.log2(self._scale))
        if not -16 < shift < 15:
            raise UnsupportedError(f"its cell state's scale of {self._scale:g} is out of range")
        steps = memory * (3 << shift) if shift >= 0 else memory * 3 + (1 << -shift - 1) >> -shift
        product = self._tanh(steps) * self._sigmoid(gate)
        return clamp(times(product, 2**-30 / float(self._hidden.scale)), *self._hidden.limits)

    def projected(self, output: Tensor) -> Tensor:
        return output

    def _matmul(self, x: Value, weights: Value, bias: Value | None) -> Tensor:
        return dense(self._call, x, weights, bias).in_integers(self._call.builder, _GATE, SHORT)

    def _sigmoid(self, gate: Expression) -> Expression:
        return tables.sigmoid_of_16_bits(self._call.builder, gate * 3)

    def _tanh(self, steps: Expression) -> Expression:
        return tables.tanh_of_16_bits(self._call.builder, steps)


class IntegerCell:
    """As LiteRT, for the forms that TFLite Micro lacks. It combines scales in float32."""

    def __init__(self, call: TfliteCall, weights: LstmWeights) -> None:
        self._call, self._weights, self._limits = call, weights, _memory_limits(call, weights)
        scale, self._inner = weights.memory.record.scale, call.intermediates[4]
        self._whole_bits = 15 + round(math.log2(scale))
        if not 0 <= self._whole_bits <= 6:
            raise UnsupportedError(f"its cell state's scale of {scale:g} is out of range")

    def share(self, gate: Gate, x: Value, _: Value | None) -> Tensor:
        return self._matmul(x, gate.weights, gate.early_bias, self._scale_of(gate), SHORT)

    def gate(self, gate: Gate, share: Tensor, hidden: Tensor, memory: Tensor) -> Tensor:
        call, scale, before = self._call, self._scale_of(gate), self._weights.hidden
        wide = 2 * SHORT[0], 2 * SHORT[1] + 1  # Only the sum saturates.
        recurrent = self._matmul(Value(hidden, before.record), gate.recurrent, None, scale, wide)
        total = call.map(lambda one, other: clamp(one + other, *SHORT), share, recurrent)
        if gate.peephole:
            factor = float(gate.peephole.record.scale / scale) * 2.0 ** (self._whole_bits - 15)
            total = call.map(
                lambda one, old, weight: clamp(one + times(old * weight, factor), *SHORT),
                *(total, memory, gate.peephole.tensor),
            )
        return _normalized(call, total, gate.norm, gate.bias.tensor) if gate.norm else total

    def memory(
        self, old: Expression, new: Expression, keep: Expression, admit: Expression | None = None
    ) -> Expression:
        keep = fixed_point.sigmoid(keep, 3, 16)
        admit = SHORT[1] - keep if admit is None else fixed_point.sigmoid(admit, 3, 16)
        added = shift_right(admit * fixed_point.tanh(new, 3, 16), 15 + self._whole_bits)
        return clamp(shift_right(keep * old, 15) + added, *self._limits)

    def output(self, memory: Expression, gate: Expression) -> Expression:
        fine = fixed_point.sigmoid(gate, 3, 16) * fixed_point.tanh(memory, self._whole_bits, 16)
        result = clamp(times(fine, float(2**-30 / self._inner.scale)), *self._inner.limits)
        change = self._inner.zero_point - self._weights.hidden.record.zero_point
        return result if self._weights.projection else result + change

    def projected(self, output: Tensor) -> Tensor:
        _, projection, bias, (_, record), _ = self._weights
        if not projection:
            return output
        limits = record.limits
        if most := int(min(max(self._call.option("ProjClip"), 0) / record.scale, 127)):
            limits = -most - record.zero_point, most - record.zero_point  # Of the stored numbers.
        return self._matmul(Value(output, self._inner), projection, bias, record.scale, limits)

    def _scale_of(self, gate: Gate) -> np.float32:
        return gate.inner.scale if gate.norm and gate.inner else _GATE.scale

    def _matmul(
        self, x: Value, weights: Value, bias: Value | None, to: np.float32, limits: tuple[int, int]
    ) -> Tensor:
        sums = dense(self._call, x, weights, None).multiply(x.tensor, weights.tensor)
        sums = self._call.map(python.add, sums, bias.tensor) if bias else sums
        factor = np.array(weights.record.scale * x.record.scale / to)
        return rescaled(self._call.builder, sums, factor, limits)


def _normalized(call: TfliteCall, x: Tensor, norm: Value, bias: Tensor) -> Tensor:
    """The mean and the standard scores count in 1024ths."""
    count, factor = int(x.shape[1]), Multiplier.of(float(norm.record.scale) * 2**12)
    least = max(int(10000 * norm.record.scale), 1)  # In place of a variance of 0.

    def total(power: int) -> Tensor:
        terms = call.map(lambda one: cast(one * one if power == 2 else one, INT64), x)
        return reduction.reduce_axes(call.builder, terms, [1], Reduction.SUM)

    def variance(squares: Expression, mean: Expression) -> Expression:
        rough = cast((squares * (2**20 // count) - mean * mean) / 2**20, INT32)
        return select(rough < 1, least, rough)

    def element(one: Expression, *others: Expression) -> Expression:
        mean, significand, shift, weight, offset = others
        score = fixed_point.scaled(one * 1024 - cast(mean, INT32), significand, shift)
        return clamp(fixed_point.scaled(shift_right(score * weight + offset, 10), *factor), *SHORT)

    means = call.map(lambda one: one * 1024 / count, total(1))
    variances = call.map(variance, total(2), means)
    inverse = (
        call.map(lambda one, at=at: fixed_point.inverse_square_root(one)[at], variances)
        for at in (0, 1)
    )
    return call.map(element, x, means, *inverse, norm.tensor, bias)


Cell = FloatCell | MicroCell | IntegerCell
