"""How operators end: with a fused activation and, for integers, a step to the output's scale."""

from __future__ import annotations

import math

import numpy as np

from bevel.compiler.frontends.tflite.call import TfliteCall
from bevel.compiler.frontends.tflite.records import TensorRecord
from bevel.compiler.ir.arithmetic import cast, clamp, maximum, minimum, select
from bevel.compiler.ir.expression import Expression, Operand, coerce, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import fixed_point
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.fixed_point import Multiplier
from bevel.compiler.ops.tables import round_half_away
from bevel.support.types import FLOAT64, INT32, INT64, Array

Limits = tuple[int, int]
Span = tuple[float, float]

ACTIVATION = "FusedActivationFunction"
SPANS: dict[int, Span] = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}


def within(x: Expression, span: Span) -> Expression:
    low, high = span
    x = maximum(x, low) if math.isfinite(low) else x
    return minimum(x, high) if math.isfinite(high) else x


def activated(call: TfliteCall, tensor: Tensor) -> Tensor:
    """For a result that is on the output's scale already."""
    span = limits_of(call) if call.output.is_quantized else call.choice(ACTIVATION, SPANS)
    return tensor if span == SPANS[0] else call.map(lambda x: within(x, span), tensor)


def limits_of(call: TfliteCall) -> Limits:
    return limits_within(call.output, call.choice(ACTIVATION, SPANS))


def limits_within(record: TensorRecord, span: Span) -> Limits:
    steps = round_half_away(np.array(span, np.float32) / record.scale)
    low, high = np.clip(steps, *record.limits)
    return int(low), int(high)


def rounded_once(total: Expression, factor: float, limits: Limits) -> Expression:
    real = clamp(cast(total, FLOAT64) * factor, *limits)
    return clamp(cast(real + select(real < 0, constant(-0.5, FLOAT64), 0.5), INT32), *limits)


def widened_for_sum(builder: Builder, x: Tensor, record: TensorRecord, terms: Expression) -> Tensor:
    """As int64, if a sum of that many of its elements might not fit in int32."""
    fits = terms.known is not None and terms.known * 2 ** (8 * record.dtype.size) < 2**31
    return x if fits else map_elements(builder, lambda one: cast(one, INT64), x)


def scaled_sum(
    total: Expression, significand: Operand, shift: Operand, limits: Limits
) -> Expression:
    """With TFLite's roundings where it fits in int32. Beyond that, TFLite's own sum wraps."""

    def scaled(x: Expression, by: Expression) -> Expression:
        return clamp(fixed_point.scaled(x, significand, by), *limits)

    narrow, shift = cast(total, INT32), coerce(shift, INT32)
    if total.dtype is INT32:
        return scaled(narrow, shift)
    spare = maximum(-shift - 12, 0)  # Bits that lie far below a step of the result.
    coarse = cast(clamp(total >> cast(spare, INT64), INT32.lowest, INT32.highest), INT32)
    fits = cast(narrow, INT64).equals(total)
    return select(fits, scaled(narrow, shift), scaled(coarse, shift + spare))


def rescaled(builder: Builder, sums: Tensor, factors: Array, limits: Limits) -> Tensor:
    """`sums` times one real factor, or one for each position of the last axis."""
    parts = np.array([Multiplier.of(one) for one in np.ravel(factors).tolist()], np.int32)
    parts[parts[:, 0] == 0, 1] = -1  # A dead channel gives 0 at any shift, even in the short form.
    (significands, shifts), is_wide = parts.T, sums.dtype is INT64
    if is_wide and shifts.max() > 7:
        raise ValueError("its output's scale is far finer than its inputs'")
    only_shrinks = not is_wide and shifts.max() < 0  # The usual case, which has a shorter form.

    def element(x: Expression, significand: Expression, shift: Expression) -> Expression:
        significand, shift = builder.resolve(significand), builder.resolve(shift)
        if only_shrinks:
            high = fixed_point.product(x, significand)
            x = fixed_point.shift_product_right(high, shift, is_signed=limits[0] < 0)
        else:
            scaled = fixed_point.scaled_from_64_bits if is_wide else fixed_point.scaled
            x = scaled(x, significand, shift)
        return clamp(x, *limits)

    arrays = significands.copy(), -shifts - 1 if only_shrinks else shifts.copy()
    return map_elements(builder, element, sums, *map(builder.constant, arrays))
