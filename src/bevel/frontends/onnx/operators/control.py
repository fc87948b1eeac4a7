"""Loop and If."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.errors import ModelError
from bevel.frontends.onnx.call import Call, operator
from bevel.ir.arithmetic import cast
from bevel.ir.expression import TRUE, Expression
from bevel.ir.graph import Tensor
from bevel.ir.types import INT64
from bevel.ops import control
from bevel.ops.movement import reshape


@operator("Loop")
def _loop(call: Call) -> list[Tensor]:
    builder, graph, initial = call.builder, call.attribute("body"), call.inputs(2)
    most, first_test = call.optional_scalar(0), call.optional_scalar(1)
    if most is None and first_test is None:
        raise ModelError("it has neither a trip count nor a condition, so it would never end")
    if len(graph.output) <= len(initial):
        raise ModelError(f"its body must give a condition and {len(initial)} carried values")

    def goes_on(counter: Expression, carried: Sequence[Tensor]) -> Expression:
        has_rounds_left = TRUE if most is None else cast(counter, INT64) < most
        return has_rounds_left & (TRUE if first_test is None else carried[0][()])

    def body(counter: Expression, carried: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        number = builder.from_elements([cast(counter, INT64)], [])
        test, *results = call.scope.run_subgraph(graph, [number, *carried])
        return [reshape(builder, test, []), *results[: len(initial)]], results[len(initial) :]

    test = builder.from_elements([TRUE if first_test is None else first_test], [])
    carried, stacks = control.loop(builder, [test, *initial], goes_on, body)
    return [*carried[1:], *stacks]


@operator("If")
def _if(call: Call) -> Sequence[Tensor]:
    chosen, otherwise = call.attribute("then_branch"), call.attribute("else_branch")
    return control.branch(
        call.builder,
        call.scalar(0),
        lambda: call.scope.run_subgraph(chosen, []),
        lambda: call.scope.run_subgraph(otherwise, []),
    )
