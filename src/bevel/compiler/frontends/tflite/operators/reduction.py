"""Reductions and running sums."""

from __future__ import annotations

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.frontends.tflite.operators.arithmetic import summed_as_tflite
from bevel.compiler.frontends.tflite.operators.movement import along_one_axis
from bevel.compiler.frontends.tflite.scaling import scaled_sum, widened_for_sum
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, clamp, minimum
from bevel.compiler.ir.expression import ONE, Expression, Reduction, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import control, fixed_point, indexing, movement, reduction
from bevel.compiler.ops.axes import Axes
from bevel.compiler.ops.fixed_point import Multiplier
from bevel.errors import UnsupportedError
from bevel.support.types import INT32, INT64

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
def _reduce(call: TfliteCall) -> Tensor:
    builder, kind = call.builder, _KINDS[call.operator]
    is_choice = kind in (Reduction.MAXIMUM, Reduction.MINIMUM)
    is_scaled = call.output.is_quantized and not is_choice
    x = call.centred(0).tensor if is_scaled else call.moved(0) if is_choice else call[0]
    call.ignore(1)
    chosen, shape = call.axes(1, x.rank) if x.rank else Axes(builder, [], 0), x.shape
    if (axes := chosen.known) is None:
        x, axes = chosen.moved_last(x), list(range(x.rank, 2 * x.rank))
    if is_scaled:
        result = (_rescaled_sum if kind is Reduction.SUM else _rescaled_product)(
            call, x, sorted(axes)
        )
    elif call.operator == "MEAN" and x.dtype.is_integer:  # Its sum may not fit its own type.
        wide = reduction.mean(builder, call.map(lambda one: cast(one, INT64), x), sorted(axes))
        result = call.map(lambda one: cast(one, call.output.dtype), wide)
    elif call.operator == "MEAN":
        result = reduction.mean(builder, x, sorted(axes))
    else:
        result = reduction.reduce_axes(builder, x, sorted(axes), kind)
    final = chosen.resized(shape, 1) if call.option("KeepDims") else chosen.removed_from(shape)
    return movement.reshape(builder, result, final)


def _rescaled_product(call: TfliteCall, x: Tensor, axes: list[int]) -> Tensor:
    """Each term brings an equal share of the factor, so that the product keeps its size."""
    builder, others = call.builder, [axis for axis in range(x.rank) if axis not in axes]
    terms, size = (index.product(x.shape[axis] for axis in side) for side in (axes, others))
    if not terms.known:
        raise UnsupportedError("in integers, its number of terms must be fixed, and not 0")
    share = float(call.value(0).record.scale) / float(call.output.scale) ** (1 / terms.known)
    if share >= 2**7:
        raise ValueError("its output's scale is far finer than its input's")
    significand, shift = (constant(one, INT32) for one in Multiplier.of(share))
    rows = movement.reshape(builder, movement.transpose(builder, x, axes + others), [terms, size])

    def scaled(total: Expression, term: Expression) -> Expression:
        wide = cast(total, INT64) * cast(term, INT64)
        return fixed_point.scaled_from_64_bits(wide, significand, shift)

    def step(done: Expression, totals: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [call.map(scaled, *totals, movement.pick(builder, rows, 0, done + 1))], []

    totals, _ = control.repeat(builder, terms - 1, [movement.pick(builder, rows, 0, 0)], step)
    return call.map(lambda one: clamp(scaled(one, ONE), *call.output.limits), *totals)


def _rescaled_sum(call: TfliteCall, x: Tensor, axes: list[int]) -> Tensor:
    record, limits = call.value(0).record, call.output.limits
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
def _position_of_extreme(call: TfliteCall) -> Tensor:
    x, builder = call.value(0).tensor, call.builder
    call.ignore("OutputType")
    chosen, shape = call.axis(1, x.rank), x.shape
    x, axis = along_one_axis(builder, x, chosen)
    kind = Reduction.MAXIMUM if call.operator == "ARG_MAX" else Reduction.MINIMUM
    positions = reduction.position_of_extreme(builder, x, axis, kind, last=False)
    return call.map(
        lambda one: cast(one, call.output.dtype),
        movement.reshape(builder, positions, chosen.removed_from(shape)),
    )


@operator("CUMSUM")
def _running_sum(call: TfliteCall) -> Tensor:
    builder, x = call.builder, call.centred(0).tensor if call.output.is_quantized else call[0]
    shape, (x, axis) = x.shape, along_one_axis(builder, x, call.axis(1, x.rank))
    ways = {"is_reversed": call.option("Reverse"), "is_exclusive": call.option("Exclusive")}
    sums = indexing.running(builder, x, axis, Reduction.SUM, **ways)
    sums = movement.reshape(builder, sums, shape)
    return summed_as_tflite(call, sums) if call.output.is_quantized else sums
