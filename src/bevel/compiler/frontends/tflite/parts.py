"""The part of a TFLite model that the user has selected."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bevel.compiler.frontends.dataflow import Dataflow, DataflowStep
from bevel.compiler.frontends.tflite.records import OperatorRecord, Signature, Subgraph, TfliteModel
from bevel.errors import InputError
from bevel.options import ModelPart

_DEFAULT = "serving_default"


def select(model: TfliteModel, part: ModelPart) -> TfliteModel:
    model = _with_signature(model, _chosen(model.signatures, part.signature))
    if not part.outputs:
        return model
    named = model.signature.outputs
    kept = {name: named[name] for name in part.outputs if name in named}
    model = replace(model, signature=replace(model.signature, outputs=kept))
    return _cut(model, [named.get(name, name) for name in part.outputs])


def first_graph(model: TfliteModel) -> TfliteModel:
    """What LiteRT's `invoke` runs, whichever signature it belongs to."""
    signatures = (one for one in model.signatures.values() if one.subgraph == 0)
    return _with_signature(model, next(signatures, Signature()))


def _chosen(signatures: Mapping[str, Signature], name: str | None) -> Signature:
    if name is None and len(signatures) <= 1:
        return next(iter(signatures.values()), Signature())
    if found := signatures.get(_DEFAULT if name is None else name):
        return found
    if not signatures:
        raise InputError(f"the model has no signatures, so leave out the signature {name!r}.")
    lacking = f"no signature {name!r}" if name is not None else f"no {_DEFAULT!r}"
    raise InputError(
        f"the model has {lacking}; its signatures are {', '.join(map(repr, signatures))}. "
        "Choose one with --signature or signature=."
    )


def _with_signature(model: TfliteModel, signature: Signature) -> TfliteModel:
    model = replace(model, signature=signature)
    return model.with_main(
        outputs=tuple(dict.fromkeys([*model.main.outputs, *signature.outputs.values()]))
    )


def dataflow_of(subgraph: Subgraph) -> Dataflow:
    steps = [DataflowStep([*filter(None, one.inputs)], one.outputs) for one in subgraph.operators]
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
        outputs=tuple(dict.fromkeys(names)),
        operators=tuple(
            one for one in main.operators if one in keepers or not needed.isdisjoint(one.outputs)
        ),
    )


def _keeping_state(main: Subgraph, needed: set[str]) -> list[OperatorRecord]:
    """The operators that may change a variable which the needed tensors read."""
    variables = {one.name: one.options for one in main.operators if one.kind == "VAR_HANDLE"}
    used = [variable for name, variable in variables.items() if name in needed]
    handles = {name for name, variable in variables.items() if variable in used}
    has_subgraphs = any(one.callees and one.name in needed for one in main.operators)
    return [
        one
        for one in main.operators
        if (one.kind == "CALL_ONCE" and (handles or has_subgraphs))
        or (one.kind != "READ_VARIABLE" and not handles.isdisjoint(one.inputs))
    ]
