"""A model's own inputs and outputs as tensors, also where they are sequences, optionals or maps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from bevel.artifact.forms import Form
from bevel.artifact.shapes import Shapes, with_names
from bevel.compiler.frontends.onnx import alternatives
from bevel.compiler.frontends.onnx.call import OnnxScope
from bevel.compiler.frontends.onnx.carried import as_ragged
from bevel.compiler.frontends.onnx.types import (
    Absent,
    Alternative,
    AnySequence,
    ElementType,
    Map,
    TensorSequence,
    element_type,
    held_as,
)
from bevel.compiler.frontends.refusals import blaming
from bevel.compiler.frontends.signature import Declared, input_shapes
from bevel.compiler.ir.arithmetic import absolute, all_of, cast
from bevel.compiler.ir.expression import FALSE, ONE, TRUE, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Shape, Tensor
from bevel.compiler.ops import branches, ragged
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.reduction import reduce_all
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import BOOL, FLOAT64, INT32, INT64

# Exporters write these for any dimension that they cannot name, so two need not be equal.
_NAMELESS = ("", "?", "None")
# The highest rank in a sequence that declares none. What reads an item is converted for each rank.
_UNDECLARED_RANK = 5


class _Input(NamedTuple):
    form: Form
    parts: dict[str, tuple[ElementType, Declared | None]]


def take_inputs(
    scope: OnnxScope, kinds: Mapping[str, onnx.TypeProto], fixed: Shapes, typical: Shapes
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Adds them to the graph. Returns the value of each input, and that of each of its tensors."""
    builder, inputs = scope.builder, {}
    for name, proto in kinds.items():
        with blaming(f"the input {name!r}"):
            inputs[name] = _input(name, proto)
    require_distinct([part for one in inputs.values() for part in one.parts])
    parts = {name: part for one in inputs.values() for name, part in one.parts.items()}
    declared = {name: shape for name, (_, shape) in parts.items()}
    values, tensors = {}, {}
    for name, shape in input_shapes(builder, declared, with_names(fixed, kinds), typical).items():
        with blaming(f"the input {name!r}"):
            kind = parts[name][0]
            stored = builder.input(held_as(kind), shape)
            builder.graph.inputs[name], tensors[name] = stored, scope.types.from_bits(stored, kind)
    for name, (form, own) in inputs.items():
        values[name] = _assembled(scope, name, form, [tensors[one] for one in own])
        if len(own) > 1:
            builder.graph.input_forms[name] = form
    return values, tensors


def _input(name: str, kind: onnx.TypeProto) -> _Input:
    is_optional = kind.HasField("optional_type")
    kind = kind.optional_type.elem_type if is_optional else kind
    parts: list[tuple[ElementType, Declared | None]]
    if kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
        sizes = _without_names(declared_shape(name, kind) or ())
        form = Form("ragged", item_shape=sizes, is_optional=is_optional)
        parts = [(_element_of(kind), [None]), (INT64, [None, 1 + (len(sizes) or _UNDECLARED_RANK)])]
    elif kind.HasField("map_type") and not is_optional:
        if kind.map_type.key_type != onnx.TensorProto.INT64:
            raise UnsupportedError("the keys of a map are supported as int64, and not as strings")
        form, count = Form("map"), [f"{name}[0]"]
        parts = [(_element_of(kind.map_type.value_type), count), (INT64, count)]
    else:
        form, shape = Form("tensor", is_optional=is_optional), declared_shape(name, kind)
        parts = [(_element_of(kind), _without_names(shape) if is_optional and shape else shape)]
    parts += [(BOOL, ())] * is_optional
    return _Input(form, dict(zip(form.tensor_names(name), parts, strict=True)))


def _element_of(kind: onnx.TypeProto) -> ElementType:
    return element_type(kind.tensor_type.elem_type)


def _without_names(shape: Declared) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _assembled(scope: OnnxScope, name: str, form: Form, parts: Sequence[Tensor]) -> Tensor:
    value, kind = parts[0], scope.types.of(parts[0])
    if form.kind == "map":
        return Map("map", value.dtype, (), keys=parts[1], values=value)
    if form.kind == "ragged":
        value = _sequence(scope, name, form, *parts[:2])
    if form.is_optional:
        return Alternative.of(parts[-1][()], value, scope.types.absent(kind))
    return value


def _sequence(scope: OnnxScope, name: str, form: Form, pool: Tensor, table: Tensor) -> Tensor:
    builder, typical = scope.builder, scope.builder.graph.dimensions
    if pool.size in typical:  # So that there is room to make up an item.
        least = math.prod(size or 1 for size in form.item_shape)
        typical[pool.size] = max(typical[pool.size], least)
    declared = tuple(None if size is None else constant(size) for size in form.item_shape)
    items = ragged.from_parts([pool, table], declared or (ragged.MISSING,) * _UNDECLARED_RANK)
    shown = repr(name).replace("{", "(").replace("}", ")")
    builder.require(_is_sound(builder, items), f"the table of the sequence {shown} is not valid")
    return scope.types.ragged(items, scope.types.of(pool))


def _is_sound(builder: Builder, items: ragged.Ragged) -> Expression:
    """Whether each item fits the template and lies in the pool. In float64, no product wraps."""
    (pool,), (table,) = items.pool, items.table

    def is_faulty(at: Indices) -> Expression:
        start, count, is_past_rank = table[at[0], 0], constant(1, FLOAT64), FALSE
        fits = [start >= 0]
        for column, only in enumerate(items.template, 1):
            size = table[at[0], column]
            if only is ragged.MISSING:
                fits.append(size.equals(-1) | ((size >= 0) & ~is_past_rank))
            else:
                fits.append(size >= 0 if only is None else size.equals(int(only)))
            is_past_rank = size < 0
            count *= absolute(cast(size, FLOAT64))
        fits.append(cast(start, FLOAT64) + count <= cast(pool.size, FLOAT64))
        return cast(~all_of(fits), INT32)

    faults = builder.compute([items.length], is_faulty)
    return reduce_all(builder, faults, Reduction.MAXIMUM)[()] <= 0


def output_tensors(scope: OnnxScope, name: str, value: Tensor) -> dict[str, Tensor]:
    """The tensors that stand for an output. It notes the output's form in the graph."""
    value = alternatives.decided(scope, value)
    forms = list(alternatives.forms_of(value))
    if all(map(alternatives.is_plain, forms)) and len({one.rank for one in forms}) == 1:
        return {name: alternatives.as_tensor(scope, value)}
    if isinstance(value, TensorSequence) and value.items:
        form, parts = Form("sequence", length=len(value.items)), list(value.items)
    elif isinstance(value, Map):
        form, parts = Form("map"), [value.values, value.keys]
    else:
        form, parts = _varying(scope, value, forms)
    scope.builder.graph.output_forms[name] = form
    return dict(zip(form.tensor_names(name), parts, strict=True))


def _varying(scope: OnnxScope, value: Tensor, forms: Sequence[Tensor]) -> tuple[Form, list[Tensor]]:
    """For a value whose length, rank or presence is known only at run time."""
    builder, kind = scope.builder, scope.types.of(forms[0])
    present = [one for one in forms if not isinstance(one, Absent)]
    is_list = any(isinstance(one, AnySequence) for one in present)
    fullest = max((one.shape for one in present), key=len, default=())
    is_squeezed = any(one.rank < len(fullest) for one in present)
    form = Form(
        "ragged" if is_list else "squeezed" if is_squeezed else "tensor",
        is_optional=len(present) < len(forms),
    )

    def parts_of(one: Tensor) -> list[Tensor]:
        flag = [builder.scalar(not isinstance(one, Absent), BOOL)] * form.is_optional
        if is_list:
            items = scope.types.sequence([], kind) if isinstance(one, Absent) else one
            return [*_pooled(builder, items), *flag]
        if isinstance(one, Absent):
            one = builder.compute([0] * len(fullest), lambda _: constant(0, forms[0].dtype))
        return [*(_unsqueezed(builder, one, fullest) if is_squeezed else [one]), *flag]

    def merge(condition: Expression, first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
        pairs = zip(first, second, strict=True)
        return [branches.merge(builder, condition, *pair) for pair in pairs]

    elements, *others = alternatives.folded(scope, value, parts_of, merge)
    return form, [scope.types.declare(elements, kind), *others]


def _unsqueezed(builder: Builder, x: Tensor, fullest: Shape) -> list[Tensor]:
    """With the rank of `fullest`, and which axes are its own. Sizes stay where they are there."""
    own, shape = list[int](), list[Expression]()
    for axis, size in enumerate(fullest):
        rest = x.shape[len(own) :]
        if rest and (rest[0] is size or len(rest) == len(fullest) - axis):
            own.append(axis)
            shape.append(rest[0])
        else:
            shape.append(size if builder.decide(size.equals(1)) is TRUE else ONE)
    padded = builder.compute(shape, lambda at: x[[at[axis] for axis in own]])
    return [padded, builder.constant(np.isin(range(len(fullest)), own))]


def _pooled(builder: Builder, sequence: Tensor) -> list[Tensor]:
    return ragged.parts_of(builder, as_ragged(builder, sequence, ()))


def require_distinct(names: Sequence[str]) -> None:
    """A part's name is made up, so the model may have it too."""
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UnsupportedError(f"{twice!r} also names a part of another value. Rename it.")


def require_text(names: Sequence[object]) -> None:
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"the name {name!r} is not UTF-8 text, so the model is damaged.")


def declared_shape(name: str, kind: onnx.TypeProto) -> Declared | None:
    if not kind.HasField("tensor_type"):
        raise UnsupportedError(f"the input {name!r} is not a tensor, and here it has to be one.")
    if not kind.tensor_type.HasField("shape"):
        return None
    require_text([dimension.dim_param for dimension in kind.tensor_type.shape.dim])
    return [
        dimension.dim_value
        if dimension.HasField("dim_value") and dimension.dim_value >= 0
        else (None if dimension.dim_param in _NAMELESS else dimension.dim_param)
        for dimension in kind.tensor_type.shape.dim
    ]
