"""Loop, Scan and If."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import onnx

from bevel.compiler.frontends.onnx import alternatives
from bevel.compiler.frontends.onnx.call import OnnxCall, operator, refuses
from bevel.compiler.frontends.onnx.carried import Carrier, Outgrown, carrier_for
from bevel.compiler.ir.arithmetic import cast
from bevel.compiler.ir.expression import TRUE, ZERO, Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import control
from bevel.compiler.ops.movement import narrow, pad, pick, reshape, transpose
from bevel.compiler.ops.sizes import as_condition, normal_axis
from bevel.errors import ModelError
from bevel.support.types import INDEX, INT64

_Way = tuple[int, int]  # An axis, and whether it is scanned backwards.


refuses(
    "Stacking a value whose rank a branch decides, in a run that gives it less than its highest.",
    "Loop",
    "Scan",
)


@operator("If")
def _if(call: OnnxCall) -> Sequence[Tensor]:
    chosen, otherwise = (
        functools.partial(call.scope.run_subgraph, call.attribute(f"{one}_branch"), [])
        for one in ("then", "else")
    )
    return alternatives.choose(call.scope, call.scalar(0), chosen, otherwise, defers_refusals=False)


@operator("Loop")
def _loop(call: OnnxCall) -> list[Tensor]:
    graph, most, first_test = call.attribute("body"), *map(call.optional_scalar, (0, 1))
    carriers = [carrier_for(call.scope, one) for one in call.inputs(2)]
    if most is None and first_test is None:
        raise ModelError("it has neither a trip count nor a condition, so it would never end")
    if len(graph.output) <= len(carriers):
        raise ModelError(f"its body must give a condition and {len(carriers)} carried values")
    while True:
        try:
            return _loop_with(call, graph, carriers, most, first_test)
        except Outgrown as outgrown:
            carriers[carriers.index(outgrown.old)] = outgrown.new


def _loop_with(
    call: OnnxCall,
    graph: onnx.GraphProto,
    carriers: Sequence[Carrier],
    most: Expression | None,
    first_test: Expression | None,
) -> list[Tensor]:
    """The first carried tensor is the condition, and then come the parts of each value."""
    builder, initial = call.builder, [one.initial() for one in carriers]
    ends = list(itertools.accumulate(map(len, initial), initial=1))
    spans = list(zip(carriers, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))
    counters: list[Expression] = []
    rows: list[Tensor] = []
    is_counted = False  # Whether the condition is true to begin with, and stays so.

    def goes_on(counter: Expression, carried: Sequence[Tensor]) -> Expression:
        has_rounds_left = TRUE if most is None else as_condition(cast(counter, INT64) < most)
        return has_rounds_left & (TRUE if first_test is None or is_counted else carried[0][()])

    def values(counter: Expression, carried: Sequence[Tensor]) -> list[Tensor]:
        return [carrier.value(counter, carried[span]) for carrier, span in spans]

    def body(
        counter: Expression, carried: Sequence[Tensor]
    ) -> tuple[control.Following, list[Tensor]]:
        nonlocal is_counted
        counters.append(counter)
        number = builder.from_elements([cast(counter, INT64)], [])
        test, *results = call.scope.run_subgraph(
            graph, [number, carried[0], *values(counter, carried)]
        )
        pairs = zip(spans, results, strict=False)
        parts = [part for (one, span), new in pairs for part in one.following(carried[span], new)]
        test, *rows[:] = _as_tensors(call, [test, *results[len(carriers) :]])
        stays = test is carried[0] or (test.data is not None and bool(test.data.all()))
        is_counted = stays and first_test is TRUE
        return [reshape(builder, test, []), *parts], rows

    test = builder.from_elements([TRUE if first_test is None else first_test], [])
    carried, stacks = control.loop(builder, [test, *itertools.chain(*initial)], goes_on, body)
    return [*values(counters[-1], carried), *call.types.declare_like(stacks, rows)]


def _as_tensors(call: OnnxCall, values: Sequence[Tensor]) -> list[Tensor]:
    return [alternatives.as_tensor(call.scope, one) for one in values]


@operator("Scan")
def _scan(call: OnnxCall) -> list[Tensor]:
    given = call.inputs(int(call.opset < 9))
    count, graph = call.attribute("num_scan_inputs"), call.attribute("body")
    stacks = len(graph.output) - (len(given) - count)
    if not 0 < count <= len(given) or stacks < 0:
        raise ModelError("its number of scanned inputs does not fit its inputs and its body")
    if call.opset < 9:
        return _scan_each_item(call, given, call.attribute("directions") or [0] * count)
    return _scan_along(call, given, _ways(call, "input", count), _ways(call, "output", stacks))


def _scan_along(
    call: OnnxCall, given: Sequence[Tensor], inward: Sequence[_Way], outward: Sequence[_Way]
) -> list[Tensor]:
    builder, states = call.builder, len(given) - len(inward)
    scanned = list(zip(given[states:], inward, strict=True))
    length, *others = (x.shape[normal_axis(axis, x.rank)] for x, (axis, _) in scanned)
    for other in others:
        builder.require(other.equals(length), "it scans over both {} and {}", length, other)
    results: list[Tensor] = []

    def body(counter: Expression, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        items = [
            pick(builder, x, axis % x.rank, length - 1 - counter if is_reversed else counter)
            for x, (axis, is_reversed) in scanned
        ]
        inputs = call.types.declare_like([*carried, *items], given)
        results[:] = _as_tensors(call, call.scope.run_subgraph(call.attribute("body"), inputs))
        return results[:states], results[states:]

    finals, stacks = control.repeat(builder, length, given[:states], body)
    for stack, (axis, is_reversed) in zip(stacks, outward, strict=True):
        order = list(range(1, stack.rank))
        order.insert(normal_axis(axis, stack.rank), 0)
        rows = narrow(builder, stack, 0, length - 1, length, -1) if is_reversed else stack
        finals.append(transpose(builder, rows, order))
    return call.types.declare_like(finals, results)


def _scan_each_item(
    call: OnnxCall, given: Sequence[Tensor], directions: Sequence[int]
) -> list[Tensor]:
    """At opset 8 all operands have a batch, and each item has a length of its own."""
    builder, lengths, states = call.builder, call.optional(0), len(given) - len(directions)
    batch, longest = given[-1].shape[:2]
    for x in given:
        builder.require_same_shape(x.shape[:1], (batch,))
    for x in given[states:]:
        builder.require_same_shape(x.shape[1:2], (longest,))
    builder.require_same_shape(lengths.shape if lengths else (batch,), (batch,))
    outward = [(0, 0)] * (len(call.attribute("body").output) - states)
    results: list[Tensor] = []

    def body(item: Expression, _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        length = builder.dimension(cast(lengths[item], INDEX)) if lengths else longest
        builder.require(length <= longest, "a length of {} is past {}", length, longest)
        own = [pick(builder, x, 0, item) for x in given]
        own[states:] = [narrow(builder, x, 0, 0, length) for x in own[states:]]
        inward = [(0, one) for one in directions]
        results[:] = _scan_along(call, call.types.declare_like(own, given), inward, outward)
        padded = [
            pad(builder, x, [ZERO] * x.rank, [longest - length, *[ZERO] * (x.rank - 1)])
            for x in results[states:]
        ]
        return [], [*results[:states], *padded]

    return call.types.declare_like(control.repeat(builder, batch, [], body)[1], results)


def _ways(call: OnnxCall, side: str, count: int) -> list[_Way]:
    axes, directions = (call.attribute(f"scan_{side}_{one}") for one in ("axes", "directions"))
    return list(zip(axes or [0] * count, directions or [0] * count, strict=True))
