"""Pooling, and normalization over neighbouring channels."""

from __future__ import annotations

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.frontends.tflite.operators.layers import (
    channels_last,
    channels_second,
    windows_of,
)
from bevel.compiler.frontends.tflite.scaling import activated, widened_for_sum
from bevel.compiler.ir.arithmetic import cast, select
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import window
from bevel.compiler.ops.elementwise import power, square_root
from bevel.compiler.ops.movement import reshape
from bevel.compiler.ops.window import Window
from bevel.support.types import FLOAT32, INT32


@operator("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def _pool(call: TfliteCall) -> Tensor:
    builder, is_of_squares = call.builder, call.operator == "L2_POOL_2D"
    takes_integers = call.operator == "MAX_POOL_2D" or call.output.is_quantized
    x = call.moved(0) if takes_integers and not is_of_squares else call.floats(0)
    x = channels_second(builder, call.map(lambda one: one * one, x) if is_of_squares else x)
    sizes = [call.option("FilterHeight"), call.option("FilterWidth")]
    windows = windows_of(call, sizes, x.shape[2:])
    if call.operator == "MAX_POOL_2D":
        result = window.pool(builder, x, windows, Reduction.MAXIMUM)
    elif call.output.is_quantized:
        result = _rounded_average(call, x, windows)
    else:
        result = window.average_pool(builder, x, windows, counts_padding=False)
    result = call.map(square_root, result) if is_of_squares else result
    return activated(call, channels_last(builder, result))


def _rounded_average(call: TfliteCall, x: Tensor, windows: list[Window]) -> Tensor:
    """Halves go away from the stored zero, which is not the real one."""
    zero_point = call.output.zero_point

    def average(total: Expression, count: Expression) -> Expression:
        total += count * zero_point
        stored = (total + select(total > 0, count >> 1, -(count >> 1))) / count
        return cast(stored, INT32) - zero_point

    x = widened_for_sum(call.builder, x, call.output, constant(windows[0].size * windows[1].size))
    totals = window.pool(call.builder, x, windows, Reduction.SUM)
    return call.map(average, totals, window.counts(call.builder, x, windows, counts_padding=False))


@operator("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(call: TfliteCall) -> Tensor:
    x, radius = call.floats(0), call.option("Radius")
    bias, alpha, beta = (call.option(name) for name in ("Bias", "Alpha", "Beta"))
    squares = reshape(
        call.builder, call.map(lambda one: one * one, x), [1, x.size // x.shape[-1], x.shape[-1]]
    )
    span = Window(2 * radius + 1, before=constant(radius), after=constant(radius))
    sums = reshape(call.builder, window.pool(call.builder, squares, [span], Reduction.SUM), x.shape)
    exponent = constant(-beta, FLOAT32)
    return call.map(lambda one, total: one * power(bias + alpha * total, exponent), x, sums)
