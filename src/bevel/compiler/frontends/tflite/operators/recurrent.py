"""Plain recurrent layers, SVDF, and what LSTM shares with them. State lasts from run to run."""

from __future__ import annotations

import operator as python
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bevel.compiler.frontends.tflite.call import TfliteCall, Value, operator
from bevel.compiler.frontends.tflite.operators.control import state_for
from bevel.compiler.frontends.tflite.operators.layers import dense
from bevel.compiler.frontends.tflite.records import TensorRecord
from bevel.compiler.frontends.tflite.scaling import ACTIVATION, SPANS, rescaled, within
from bevel.compiler.ir.arithmetic import cast, reduce
from bevel.compiler.ir.expression import Expression, Reduction
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import control, elementwise, movement
from bevel.compiler.ops.tables import Function
from bevel.errors import UnsupportedError
from bevel.support.types import FLOAT32, INT16, INT32

TANH = 4
ACTIVATIONS: dict[int, Function] = {
    **{code: lambda x, span=span: within(x, span) for code, span in SPANS.items()},
    TANH: elementwise.tanh,
}


def state_at(call: TfliteCall, position: int) -> Value:
    """Quantized state is kept centred, so that it starts as a real 0."""
    record = call.value(position).record
    if not record.is_variable:
        raise UnsupportedError(f"its state {record.name!r} is not marked as a variable")
    dtype = INT16 if record.is_quantized else record.dtype
    return Value(state_for(call, record, dtype, record.shape), record)


def widened(call: TfliteCall, kept: Tensor) -> Tensor:
    return call.map(lambda x: cast(x, INT32), kept) if kept.dtype is INT16 else kept


def in_floats(call: TfliteCall, value: Value) -> Tensor:
    """For weights that take no part in a GEMM."""
    tensor, record = value
    if not record.is_quantized:
        return tensor
    return call.map(lambda x: cast(x, FLOAT32) * float(record.scale), tensor)


class Recurrence(NamedTuple):
    """`step` goes from a time and the states to the next states, of which the first is output."""

    states: Sequence[Tensor]
    step: Callable[[Expression, Sequence[Tensor]], Sequence[Tensor]]

    def run(self, call: TfliteCall, count: Expression, *, is_backward: bool) -> Tensor:
        """The outputs, with time first."""
        builder = call.builder

        def body(done: Expression, kept: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            time = count - 1 - done if is_backward else done
            following = self.step(time, [widened(call, one) for one in kept])
            narrowed = [
                call.map(lambda x, to=to: cast(x, to.dtype), one)
                for one, to in zip(following, kept, strict=True)
            ]
            return narrowed, [following[0]]

        final, (results,) = control.repeat(builder, count, self.states, body)
        for state, value in zip(self.states, final, strict=True):
            control.overwrite(builder, state, value)
        return (
            movement.narrow(builder, results, 0, count - 1, count, -1) if is_backward else results
        )


# From a direction's number, its input and its second input, both with time first.
Direction = Callable[[int, Value, Value | None], Recurrence]


def along_time(
    call: TfliteCall, direction: Direction, second: Value | None = None, *, is_linked: bool = False
) -> list[Tensor]:
    """Both directions read `second` if it `is_linked`. If not, it is the backward one's input."""
    builder, is_two_way = call.builder, call.operator.startswith("BIDIRECTIONAL")
    is_one_step = "SEQUENCE" not in call.operator and call.value(0).tensor.rank == 2
    default = call.operator in ("LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM")
    order = [0, 1, 2] if is_one_step or call.option("TimeMajor", default) else [1, 0, 2]

    def by_time(value: Value) -> Value:
        tensor = movement.insert_axes(builder, value.tensor, [0] * is_one_step)
        return Value(movement.transpose(builder, tensor, order), value.record)

    x, other, results = by_time(call.value(0)), by_time(second) if second else None, []
    for number in range(1 + is_two_way):
        own = other if number and other and not is_linked else x
        builder.require_same_shape(own.tensor.shape[:2], x.tensor.shape[:2])
        recurrence = direction(number, own, other if is_linked else None)
        builder.require_same_shape(own.tensor.shape[1:2], recurrence.states[0].shape[:1])
        rows = recurrence.run(call, x.tensor.shape[0], is_backward=number > 0)
        rows = movement.transpose(builder, rows, order)
        results.append(movement.remove_axes(builder, rows, [0] * is_one_step))
    return [movement.concatenate(builder, results, 2)] if call.option("MergeOutputs") else results


@operator("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(call: TfliteCall) -> list[Tensor]:
    activation = call.choice(ACTIVATION, ACTIVATIONS)

    def matmul(x: Value, position: int, bias: Value | None = None) -> Tensor:
        if x.record.is_quantized:
            raise UnsupportedError("it is not supported with a quantized input")
        return dense(call, x, call.value(position), bias).in_floats(call.builder)

    def direction(number: int, x: Value, second: Value | None) -> Recurrence:
        first = 1 + 4 * number
        shares, state = matmul(x, first, call.value(first + 2)), state_at(call, first + 3)
        shares = call.map(python.add, shares, matmul(second, 10 + number)) if second else shares

        def step(time: Expression, states: Sequence[Tensor]) -> list[Tensor]:
            now = movement.pick(call.builder, shares, 0, time)
            recurrent = matmul(Value(states[0], state.record), first + 1)
            return [call.map(lambda one, other: activation(one + other), now, recurrent)]

        return Recurrence([state.tensor], step)

    return along_time(call, direction, call.optional(9), is_linked=bool(call.optional(10)))


@operator("SVDF")
def _svdf(call: TfliteCall) -> Tensor:
    """Each filter keeps its latest responses, and weighs them over time."""
    builder, x, (state, record) = call.builder, call.value(0), state_at(call, 4)
    over_time, time_record = call.value(2)
    (filters, length), rank = over_time.shape, call.option("Rank")
    earlier = widened(call, control.snapshot(builder, state))
    earlier = movement.reshape(builder, earlier, [x.tensor.shape[0], filters, length])
    newest = movement.insert_axes(builder, _responses(call, record), [2])
    history = movement.concatenate(
        builder, [movement.narrow(builder, earlier, 2, 1, length - 1), newest], 2
    )
    kept = call.map(
        lambda one: cast(one, state.dtype), movement.reshape(builder, history, state.shape)
    )
    control.overwrite(builder, state, kept)
    if not x.record.is_quantized:
        over_time = in_floats(call, call.value(2))
    if rank < 1 or int(filters) % rank:
        raise ValueError(f"{filters} filters do not make units of rank {rank}")
    member, age = builder.axis(rank), builder.axis(length)

    def total(at: Indices) -> Expression:
        term = history[at[0], at[1] * rank + member, age] * over_time[at[1] * rank + member, age]
        return reduce(Reduction.SUM, term, [member, age])

    sums = builder.compute([x.tensor.shape[0], filters // rank], total)
    sums = call.map(python.add, sums, call[3]) if call.optional(3) else sums
    if not x.record.is_quantized:
        return call.map(call.choice(ACTIVATION, ACTIVATIONS), sums)
    call.ignore(ACTIVATION)  # As TFLite does: the output's range is all that limits it.
    factor = float(record.scale) * float(time_record.scale) / float(call.output.scale)
    return rescaled(builder, sums, np.array(factor), call.output.limits)


def _responses(call: TfliteCall, state: TensorRecord) -> Tensor:
    x, weights = call.value(0), call.value(1)
    layer = dense(call, x, weights, None)
    if not x.record.is_quantized:
        return layer.in_floats(call.builder)
    factor = float(x.record.scale) * float(weights.record.scale) / float(state.scale)
    sums, plain = layer.multiply(x.tensor, weights.tensor), replace(state, zero_points=None)
    # TFLite Micro limits a response before it adds the zero point, and so lets it wrap.
    return call.map(
        lambda one: cast(cast(one + state.zero_point, state.dtype), INT32) - state.zero_point,
        rescaled(call.builder, sums, np.array(factor), plain.limits),
    )
