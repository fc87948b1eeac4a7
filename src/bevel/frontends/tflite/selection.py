"""The part of a TFLite model that the user has selected."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.errors import InputError
from bevel.frontends.selection import Dataflow, Selection, Step
from bevel.frontends.tflite.records import OperatorRecord, Subgraph, TfliteModel


def select(model: TfliteModel, selection: Selection) -> TfliteModel:
    if selection.signature is not None:
        raise InputError(f"the model has no signature {selection.signature!r}.")
    return _cut(model, selection.outputs) if selection.outputs else model


def dataflow_of(subgraph: Subgraph) -> Dataflow:
    steps = [Step([*filter(None, one.inputs)], one.outputs) for one in subgraph.operators]
    return Dataflow(subgraph.inputs, steps, subgraph.outputs)


def _cut(model: TfliteModel, names: Sequence[str]) -> TfliteModel:
    """Operators and inputs that the new outputs do not need, in this run or later, are left out."""
    main, flow = model.main, dataflow_of(model.main)
    flow.require_known(names)
    needed = flow.behind(names)
    while True:  # What assigns to a variable may need other variables.
        keepers = _keeping_state(main, needed)
        reads = {name for one in keepers for name in one.inputs if name}
        if reads <= needed:
            break
        needed = flow.behind(needed | reads)
    return model.with_main(
        inputs=tuple(name for name in main.inputs if name in needed),
        outputs=tuple(names),
        operators=tuple(
            one for one in main.operators if one in keepers or not needed.isdisjoint(one.outputs)
        ),
    )


def _keeping_state(main: Subgraph, needed: set[str]) -> list[OperatorRecord]:
    """The operators that may change a variable which the needed tensors read."""
    variables = {one.name: one.options for one in main.operators if one.kind == "VAR_HANDLE"}
    used = [variable for name, variable in variables.items() if name in needed]
    handles = {name for name, variable in variables.items() if variable in used}
    has_subgraphs = any(
        one.kind in ("IF", "WHILE") and one.name in needed for one in main.operators
    )
    return [
        one
        for one in main.operators
        if (one.kind == "CALL_ONCE" and (handles or has_subgraphs))
        or (one.kind != "READ_VARIABLE" and not handles.isdisjoint(one.inputs))
    ]
