"""Reductions and running sums."""

from __future__ import annotations

from bevel.frontends.tflite.call import Call, operator
from bevel.frontends.tflite.operators.arithmetic import summed_as_tflite
from bevel.frontends.tflite.operators.movement import reversed_along
from bevel.frontends.tflite.scaling import scaled_sum, widened_for_sum
from bevel.ir import index
from bevel.ir.arithmetic import cast, clamp, minimum
from bevel.ir.expression import ZERO, Reduction, constant
from bevel.ir.graph import Tensor
from bevel.ir.types import INT32, INT64
from bevel.ops import fixed_point, indexing, movement, reduction
from bevel.ops.fixed_point import Multiplier
from bevel.ops.sizes import normal_axis, replaced

_KINDS = {
    "MEAN": Reduction.SUM,
    "SUM": Reduction.SUM,
    "REDUCE_PROD": Reduction.PRODUCT,
    "REDUCE_MAX": Reduction.MAXIMUM,
    "REDUCE_MIN": Reduction.MINIMUM,
    "REDUCE_ANY": Reduction.MAXIMUM,
    "REDUCE_ALL": Reduction.MINIMUM,
}


@operator(*_KINDS)
def _reduce(call: Call) -> Tensor:
    builder, kind, rank = call.builder, _KINDS[call.operator], call.value(0).tensor.rank
    axes = sorted({normal_axis(axis, rank) for axis in call.integers(1)}) if rank else []
    call.ignore(1)
    if call.output.is_quantised and kind is Reduction.SUM:
        result = _rescaled_sum(call, axes)
    elif call.operator == "MEAN":
        result = reduction.mean(builder, call[0], axes)
    else:
        is_choice = kind in (Reduction.MAXIMUM, Reduction.MINIMUM)
        result = reduction.reduce_axes(builder, call.moved(0) if is_choice else call[0], axes, kind)
    return result if call.option("KeepDims") else movement.remove_axes(builder, result, axes)


def _rescaled_sum(call: Call, axes: list[int]) -> Tensor:
    (x, record), limits = call.centred(0), call.output.limits
    real = float(record.scale) / float(call.output.scale)
    terms, factor = index.product(x.shape[axis] for axis in axes), Multiplier.of(real)
    x = widened_for_sum(call.builder, x, record, terms)
    total = reduction.reduce_axes(call.builder, x, axes, Reduction.SUM)
    if call.operator == "SUM":
        return call.map(lambda one: scaled_sum(one, *factor, limits), total)
    # The division goes into the factor, which keeps as many bits as it can.
    count = cast(clamp(terms, 1, INT32.highest), INT32)
    more = minimum(31 - fixed_point.leading_zeros(count), 31 + factor.shift)
    finer = constant(factor.significand, INT64) << cast(more, INT64)
    significand = cast(finer / cast(count, INT64), INT32)
    return call.map(lambda one: scaled_sum(one, significand, factor.shift - more, limits), total)


@operator("ARG_MAX", "ARG_MIN")
def _position_of_extreme(call: Call) -> Tensor:
    x, builder = call.value(0).tensor, call.builder
    call.ignore("OutputType")
    axis = call.axis(1, x.rank)
    kind = Reduction.MAXIMUM if call.operator == "ARG_MAX" else Reduction.MINIMUM
    positions = reduction.position_of_extreme(builder, x, axis, kind, last=False)
    return call.map(
        lambda one: cast(one, call.output.dtype), movement.remove_axes(builder, positions, [axis])
    )


@operator("CUMSUM")
def _running_sum(call: Call) -> Tensor:
    builder, x = call.builder, call.centred(0).tensor if call.output.is_quantised else call[0]
    axis = call.axis(1, x.rank)
    flipped = [axis] if call.option("Reverse") else []
    x = reversed_along(builder, x, flipped)
    if call.option("Exclusive"):
        before, after = (replaced([ZERO] * x.rank, axis, ZERO + one) for one in (1, -1))
        x = movement.pad(builder, x, before, after)
    sums = reversed_along(builder, indexing.running(builder, x, axis, Reduction.SUM), flipped)
    return summed_as_tflite(call, sums) if call.output.is_quantised else sums
