"""RNN, GRU and LSTM. The inputs of all steps go through their weights at once, before the loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.ir.arithmetic import cast, clamp, maximum, select
from bevel.compiler.ir.expression import TRUE, ZERO, Expression, constant
from bevel.compiler.ir.graph import Indices, Shape, Tensor
from bevel.compiler.ops import control, indexing, linear, movement
from bevel.compiler.ops import elementwise as scalar
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import INT32

Function = Callable[[Expression], Expression]
# Multiplies by all gates of one direction's weights, which are at a position and transposed.
Multiply = Callable[[Tensor, int, int], Tensor]

# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expression], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "elu": (scalar.elu, (1,)),
    "hardsigmoid": (scalar.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: select(x < 0, x * alpha, x), (0.01,)),
    "relu": (lambda x: maximum(x, 0), ()),
    "scaledtanh": (lambda x, alpha, beta: scalar.tanh(x * beta) * alpha, (1, 1)),
    "sigmoid": (scalar.sigmoid, ()),
    "softplus": (scalar.softplus, ()),
    "softsign": (scalar.softsign, ()),
    "tanh": (scalar.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: select(x > alpha, x, 0), (1,)),
}
_USUAL_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Cell:
    """One direction's weights. Its gates lie side by side along the last axis."""

    call: OnnxCall
    kind: str
    multiply: Multiply | None
    direction: int
    functions: list[Function]
    size: Expression

    @property
    def builder(self) -> Builder:
        return self.call.builder

    def own(self, position: int, first: int, count: int) -> Tensor | None:
        """Some gates' part of an operand."""
        whole = self.call.optional(position)
        part = whole and movement.pick(self.builder, whole, 0, self.direction)
        return part and movement.narrow(self.builder, part, 0, first * self.size, count * self.size)

    def matmul(self, x: Tensor, position: int, first: int, count: int) -> Tensor:
        """With the weights of the input or of the state, and the bias that goes with those."""
        if self.multiply:
            result = self.multiply(x, self.direction, position)
        else:
            weights = self.own(position, first, count)
            assert weights
            weights = movement.transpose(self.builder, weights, [1, 0])
            result = linear.matmul(self.builder, x, weights)
        bias = self.own(3, (position - 1) * _GATES[self.kind] + first, count)
        return map_elements(self.builder, Expression.__add__, result, bias) if bias else result

    def gates(self, joined: Tensor) -> list[Tensor]:
        starts = range(int(joined.shape[1] // self.size))
        return [
            movement.narrow(self.builder, joined, 1, at * self.size, self.size) for at in starts
        ]

    def activated(self, number: int, *terms: Tensor) -> Tensor:
        limit, function = self.call.attribute("clip"), self.functions[number]

        def element(*values: Expression) -> Expression:
            total = sum(values[1:], values[0])
            return function(total if limit is None else clamp(total, -limit, limit))

        return map_elements(self.builder, element, *terms)


def _plain_step(cell: _Cell, given: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [cell.activated(0, given, cell.matmul(state[0], 2, 0, 1))]


def _gated_step(cell: _Cell, given: Tensor, state: list[Tensor]) -> list[Tensor]:
    each, (hidden,), inputs = (
        functools.partial(map_elements, cell.builder),
        state,
        cell.gates(given),
    )
    resets_last = bool(cell.call.attribute("linear_before_reset"))
    recurrent = cell.gates(cell.matmul(hidden, 2, 0, 2 + resets_last))
    update, reset = (cell.activated(0, inputs[at], recurrent[at]) for at in (0, 1))
    if resets_last:
        remembered = each(Expression.__mul__, reset, recurrent[2])
    else:
        remembered = cell.matmul(each(Expression.__mul__, reset, hidden), 2, 2, 1)
    new = cell.activated(1, inputs[2], remembered)
    return [each(lambda share, one, old: (1 - share) * one + share * old, update, new, hidden)]


def _memory_step(cell: _Cell, given: Tensor, state: list[Tensor]) -> list[Tensor]:
    each, (hidden, memory) = functools.partial(map_elements, cell.builder), state
    sums = cell.gates(each(Expression.__add__, given, cell.matmul(hidden, 2, 0, 4)))

    def gate(number: int, seen: Tensor) -> Tensor:
        peephole = cell.own(7, number, 1)
        return cell.activated(
            0, sums[number], *([each(Expression.__mul__, peephole, seen)] if peephole else [])
        )

    admitted = gate(0, memory)
    kept = (
        each(lambda one: 1 - one, admitted)
        if cell.call.attribute("input_forget")
        else gate(2, memory)
    )
    memory = each(
        lambda f, old, i, new: f * old + i * new, kept, memory, admitted, cell.activated(1, sums[3])
    )
    return [
        each(lambda shown, one: shown * cell.functions[2](one), gate(1, memory), memory),
        memory,
    ]


_STEPS = {"RNN": _plain_step, "GRU": _gated_step, "LSTM": _memory_step}


@operator(*_STEPS)
def _recurrent(call: OnnxCall) -> list[Tensor]:
    return recurrence(call, call.operator)


def recurrence(call: OnnxCall, kind: str, multiply: Multiply | None = None) -> list[Tensor]:
    builder, backwards = call.builder, call.choice("direction", _BACKWARDS, "forward")
    is_batch_first = call.choice("layout", {0: False, 1: True}, 0)

    def swapped(x: Tensor) -> Tensor:
        return movement.transpose(builder, x, [1, 0, 2]) if is_batch_first else x

    x, size = swapped(call[0]), call[2].shape[1 if multiply else -1]
    size = constant(call.attribute("hidden_size", 0)) if size.known is None else size
    shape = (constant(len(backwards)), x.shape[1], size)
    zeros = builder.compute(shape, lambda _: constant(0, x.dtype))
    given = (call.optional(at) for at in ((5, 6) if kind == "LSTM" else (5,)))
    initial = [swapped(one) if one else zeros for one in given]
    _require_shapes(call, _GATES[kind] * size, x, shape, initial, bool(multiply))
    usual = _USUAL_ACTIVATIONS[kind]
    functions, count = list(_activations(call, usual * len(backwards))), len(usual)
    runs = [
        _run(
            _Cell(call, kind, multiply, at, functions[at * count :], size), x, initial, is_backwards
        )
        for at, is_backwards in enumerate(backwards)
    ]
    steps, *finals = (
        movement.concatenate(
            builder, [movement.insert_axes(builder, one, [-3]) for one in each], each[0].rank - 2
        )
        for each in zip(*runs, strict=True)
    )
    return [
        movement.transpose(builder, steps, [2, 0, 1, 3]) if is_batch_first else steps,
        *map(swapped, finals),
    ]


def _require_shapes(
    call: OnnxCall,
    gates: Expression,
    x: Tensor,
    shape: Shape,
    initial: list[Tensor],
    is_transposed: bool,
) -> None:
    (directions, batch, size), (length, _, width) = shape, x.shape
    if not size.known:
        raise UnsupportedError("its hidden_size must be given or fixed by its weights, and above 0")
    if call.attribute("hidden_size", size.known) != size.known:
        raise ModelError(f"its hidden_size is not the {size} of its weights")
    expected = {1: (gates, width), 2: (gates, size), 3: (2 * gates,), 7: (3 * size,)}
    for position, rest in expected.items():
        if operand := call.optional(position):
            call.builder.require_same_shape(
                operand.shape, (directions, *(rest[::-1] if is_transposed else rest))
            )
    for state in initial:
        call.builder.require_same_shape(state.shape, shape)
    if lengths := call.optional(4):
        call.builder.require_same_shape(lengths.shape, (batch,))
        indexing.require_lengths(call.builder, lengths, length)


def _activations(call: OnnxCall, usual: list[str]) -> Iterator[Function]:
    """Only those that take an alpha or a beta use one up."""
    names = [one.decode(errors="replace") for one in call.attribute("activations", [])] or usual
    if len(names) < len(usual):
        raise ModelError(f"it needs {len(usual)} activations, not {len(names)}")
    given = [iter(call.attribute(f"activation_{one}", [])) for one in ("alpha", "beta")]
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        values = [next(source, default) for source, default in zip(given, defaults, strict=False)]
        yield functools.partial(lambda function, values, x: function(x, *values), function, values)


def _run(cell: _Cell, x: Tensor, initial: list[Tensor], is_backwards: bool) -> list[Tensor]:
    """The state at each step, and the last states. Past an item's own length, its state waits."""
    builder, length, lengths = cell.builder, x.shape[0], cell.call.optional(4)
    inputs = cell.matmul(x, 1, 0, _GATES[cell.kind])

    def is_within(time: Expression, item: Expression) -> Expression:
        return cast(time, INT32) < lengths[item] if lengths else TRUE

    def step(counter: Expression, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        time = length - 1 - counter if is_backwards else counter

        def chosen(new: Tensor, old: Tensor) -> Tensor:
            return builder.compute(
                new.shape, lambda at: select(is_within(time, at[0]), new[at], old[at])
            )

        following = _STEPS[cell.kind](cell, movement.pick(builder, inputs, 0, time), state)
        following = list(map(chosen, following, state)) if lengths else following
        return following, following[:1]

    starts = [movement.pick(builder, one, 0, cell.direction) for one in initial]
    finals, (rows,) = control.repeat(builder, length, starts, step)

    def in_order(at: Indices) -> Expression:
        value = rows[length - 1 - at[0] if is_backwards else at[0], at[1], at[2]]
        return select(is_within(at[0], at[1]), value, 0)

    def unless_empty(final: Tensor) -> Tensor:
        """The specification is silent on an item of no steps. ONNX Runtime gives 0."""
        return builder.compute(final.shape, lambda at: select(is_within(ZERO, at[0]), final[at], 0))

    return [builder.compute(rows.shape, in_order), *map(unless_empty, finals)]
