"""LSTM, for one step or a sequence, in one direction or both."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.compiler.frontends.tflite.call import TfliteCall, Value, operator
from bevel.compiler.frontends.tflite.operators.layers import dense
from bevel.compiler.frontends.tflite.operators.lstm_cells import (
    SHORT,
    Cell,
    FloatCell,
    Gate,
    IntegerCell,
    LstmWeights,
    MicroCell,
)
from bevel.compiler.frontends.tflite.operators.recurrent import (
    Recurrence,
    along_time,
    state_at,
    widened,
)
from bevel.compiler.ir.arithmetic import cast, clamp
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import control, elementwise, fixed_point, movement
from bevel.compiler.ops.fixed_point import shift_right
from bevel.errors import UnsupportedError

_INPUT, _FORGET, _CELL, _OUTPUT = range(4)  # The gates, in the order of their weights.
_PEEPHOLES = {_INPUT: 8, _FORGET: 9, _OUTPUT: 10}


def _weights(call: TfliteCall, direction: int) -> LstmWeights:
    is_two_way, first = call.operator.startswith("BIDIRECTIONAL"), 1 + 17 * direction

    def gate(number: int) -> Gate:
        return Gate(
            call.value(first + number),
            call.value(first + 4 + number),
            call.value(first + 11 + number),
            call.optional(first + _PEEPHOLES[number]) if number in _PEEPHOLES else None,
            None if is_two_way else call.optional(20 + number),
            call.optional(40 + 4 * direction + number),
            call.intermediates[number] if call.intermediates else None,
        )

    states = 35 + 2 * direction if is_two_way else 18
    return LstmWeights(
        {number: gate(number) for number in range(0 if call.optional(first) else 1, 4)},
        call.optional(first + 15),
        call.optional(first + 16),
        state_at(call, states),
        state_at(call, states + 1),
    )


def _cell(call: TfliteCall, x: Value, weights: LstmWeights) -> Cell:
    if not x.record.is_quantized:
        return FloatCell(call, weights)
    has_extras = any(one.peephole or one.norm for one in weights.gates.values())
    is_plain = len(weights.gates) == 4 and not has_extras and not weights.projection
    if is_plain and call.operator == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        return MicroCell(call, weights)
    if x.record.type != "int8" or len(call.intermediates) != 5 or len(call.outputs) > 1:
        raise UnsupportedError("in integers, it must be int8 with the scales of 5 inner results")
    return IntegerCell(call, weights)


@operator("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(call: TfliteCall) -> list[Tensor]:
    if call.choice("KernelType", {0: False, 1: True}):
        return _basic(call)
    call.ignore("ProjClip", "DiagonalRecurrentTensors")  # The weights say if either applies.

    def direction(number: int, x: Value, second: Value | None) -> Recurrence:
        weights = _weights(call, number)
        cell = _cell(call, x, weights)
        # The input's share of each gate needs no earlier step, so it is one GEMM for all steps.
        shares = {at: cell.share(gate, x, second) for at, gate in weights.gates.items()}

        def step(time: Expression, states: Sequence[Tensor]) -> list[Tensor]:
            def gate(at: int, memory: Tensor) -> Tensor:
                now = movement.pick(call.builder, shares[at], 0, time)
                return cell.gate(weights.gates[at], now, states[0], memory)

            gates = (gate(at, states[1]) for at in (_CELL, _FORGET, _INPUT) if at in shares)
            memory = call.map(cell.memory, states[1], *gates)
            return [cell.projected(call.map(cell.output, memory, gate(_OUTPUT, memory))), memory]

        return Recurrence([weights.hidden.tensor, weights.memory.tensor], step)

    results = along_time(call, direction, call.optional(39), is_linked=bool(call.optional(41)))
    if call.output.is_quantized and (
        change := call.value(18).record.zero_point - call.output.zero_point
    ):
        return [call.map(lambda one: one + change, *results)]
    return results


def _basic(call: TfliteCall) -> list[Tensor]:
    """Early converters' form: one step, with one matrix. Its working tensors are outputs too."""
    builder, x, weights, bias = call.builder, call.value(0), call.value(2), call.value(3)
    call.ignore("FusedActivationFunction")  # Always tanh.
    if x.record.type not in ("float32", "uint8"):
        raise UnsupportedError(f"its basic form is not supported for {x.record.type}")
    states = {at: state_at(call, at).tensor for at in (1, 4) if call.value(at).record.is_variable}
    hidden, memory = (
        widened(call, control.snapshot(builder, states[at]))
        if at in states
        else call.value(at).tensor
        for at in (1, 4)
    )
    joined = movement.concatenate(builder, [x.tensor, hidden], 1)
    layer = dense(call, x._replace(tensor=joined), weights, bias)
    if x.record.is_quantized:
        factor, sums = 4096 * float(bias.record.scale), layer.multiply(joined, weights.tensor)
        sums = call.map(lambda one, more: _integer_gate(one + more, factor), sums, bias.tensor)
        functions = _integer_memory, _integer_output
    else:
        sums, functions = layer.in_floats(builder), (_float_memory, _float_output)
    *gates, last = movement.split(builder, sums, 1, [memory.shape[1]] * 4)
    memory = call.map(functions[0], memory, *gates)
    following = {1: call.map(functions[1], memory, last), 4: memory}
    for at, state in states.items():
        kept = call.map(lambda one, to=state.dtype: cast(one, to), following[at])
        control.overwrite(builder, state, kept)
    return [*following.values(), joined, sums]


def _float_memory(
    old: Expression, admit: Expression, new: Expression, keep: Expression
) -> Expression:
    return elementwise.sigmoid(admit) * elementwise.tanh(new) + elementwise.sigmoid(keep) * old


def _float_output(memory: Expression, gate: Expression) -> Expression:
    return elementwise.sigmoid(gate) * elementwise.tanh(memory)


def _integer_gate(total: Expression, factor: float) -> Expression:
    """LiteRT has only its optimized kernel for this form, which rounds ties up."""
    significand, shift = fixed_point.Multiplier.of(factor)
    high, count = fixed_point.scaled(total, significand, max(shift, 0)), max(-shift, 0)
    return clamp(high + (1 << count >> 1) >> count, *SHORT)


def _integer_memory(
    old: Expression, admit: Expression, new: Expression, keep: Expression
) -> Expression:
    """It has 4 whole bits, and a gate has 3."""
    admit, keep = (fixed_point.sigmoid(one, 3, 16) for one in (admit, keep))
    added = shift_right(fixed_point.product(admit, fixed_point.tanh(new, 3, 16), 16), 4)
    return clamp(added + fixed_point.product(keep, old, 16), *SHORT)


def _integer_output(memory: Expression, gate: Expression) -> Expression:
    squashed = fixed_point.tanh(fixed_point.shift_left(memory, 1, 16), 3, 16)
    fine = fixed_point.product(fixed_point.sigmoid(gate, 3, 16), squashed, 16)
    return clamp(shift_right(fine, 8), -128, 127)
