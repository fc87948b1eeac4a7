"""Branches, loops and variables."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.frontends.tflite.records import TensorRecord
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import branches, control, quantized
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import BOOL, DataType


def state_for(call: TfliteCall, key: Hashable, dtype: DataType, shape: Sequence[int]) -> Tensor:
    states = call.scope.states
    if key not in states:
        states[key] = call.builder.state(dtype, shape)
    if states[key].dtype is not dtype or [int(size) for size in states[key].shape] != list(shape):
        raise UnsupportedError("a variable changes its type or its shape")
    return states[key]


def _centred(call: TfliteCall, record: TensorRecord, stored: Tensor) -> Tensor:
    if record.type != "resource" and stored.dtype is not record.dtype:
        raise ModelError(f"{record.name!r} is {record.type}, and is given {stored.dtype}")
    return (
        quantized.centre(call.builder, stored, record.zero_point) if record.is_quantized else stored
    )


def from_stored(call: TfliteCall, stored: Sequence[Tensor]) -> list[Tensor]:
    return [_centred(call, *pair) for pair in zip(call.outputs, stored, strict=True)]


@operator("IF")
def _branch(call: TfliteCall) -> list[Tensor]:
    inputs = [call.stored(at) for at in range(1, call.count)]
    chosen, other = call.option("ThenSubgraphIndex"), call.option("ElseSubgraphIndex")
    results = branches.branch(
        call.builder,
        call.scalar(call[0]),
        lambda: call.scope.run_subgraph(chosen, inputs),
        lambda: call.scope.run_subgraph(other, inputs),
    )
    return from_stored(call, results)


@operator("STABLEHLO_CASE")
def _case(call: TfliteCall) -> list[Tensor]:
    """An index that is out of range chooses the last branch."""
    inputs, index = [call.stored(at) for at in range(1, call.count)], call.scalar(call[0])
    bodies = call.option("BranchSubgraphIndices", [])

    def among(first: int, stop: int) -> Sequence[Tensor]:
        """Halving keeps the nesting shallow."""
        if stop - first <= 1:
            return call.scope.run_subgraph(bodies[first], inputs)
        middle = (first + stop) // 2
        return branches.branch(
            call.builder,
            (index >= 0) & (index < middle),
            lambda: among(first, middle),
            lambda: among(middle, stop),
        )

    return from_stored(call, among(0, len(bodies)))


@operator("STABLEHLO_COMPOSITE")
def _composite(call: TfliteCall) -> list[Tensor]:
    """Its name is only a hint. Fusion finds the likes of attention in the decomposition."""
    call.ignore("Name", "Version", "CompositeAttributes", "CompositeAttributesFormat")
    inputs = [call.stored(at) for at in range(call.count)]
    body = call.option("DecompositionSubgraphIndex")
    return from_stored(call, call.scope.run_subgraph(body, inputs))


@operator("WHILE")
def _loop(call: TfliteCall) -> list[Tensor]:
    """Whether to go on is carried too, as the first value."""
    scope, initial = call.scope, [call.stored(at) for at in range(call.count)]
    test, body = call.option("CondSubgraphIndex"), call.option("BodySubgraphIndex")

    def with_handles(carried: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(initial, carried[1:], strict=True)
        return [first if first in scope.resources else now for first, now in pairs]

    def step(_: Expression, carried: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        following = scope.run_subgraph(body, with_handles(carried))
        return [*scope.run_subgraph(test, following), *following], []

    first = [*scope.run_subgraph(test, initial), *initial]
    final, _ = control.loop(call.builder, first, lambda _, carried: call.scalar(carried[0]), step)
    return from_stored(call, with_handles(final))


@operator("CALL_ONCE")
def _call_once(call: TfliteCall) -> list[Tensor]:
    builder, number = call.builder, call.option("InitSubgraphIndex")
    is_done = state_for(call, ("initialized", number), BOOL, [])

    def initialize() -> list[Tensor]:
        call.scope.run_subgraph(number, [])
        control.overwrite(builder, is_done, builder.scalar(True, BOOL))
        return []

    branches.branch(builder, control.snapshot(builder, is_done)[()], list, initialize)
    return []


@operator("VAR_HANDLE")
def _handle(call: TfliteCall) -> Tensor:
    handle = call.builder.scalar(False, BOOL)
    call.scope.resources[handle] = call.option("Container", ""), call.option("SharedName", "")
    return handle


def _variable(call: TfliteCall, record: TensorRecord) -> Tensor:
    key = call.scope.resources.get(call[0])
    if key is None:
        raise UnsupportedError("its variable must be known when compiling")
    return state_for(call, key, record.dtype, record.shape)


@operator("READ_VARIABLE")
def _read(call: TfliteCall) -> list[Tensor]:
    return from_stored(call, [control.snapshot(call.builder, _variable(call, call.output))])


@operator("ASSIGN_VARIABLE")
def _assign(call: TfliteCall) -> list[Tensor]:
    control.overwrite(call.builder, _variable(call, call.value(1).record), call.stored(1))
    return []
