"""The shapes of a model's inputs: what it declares, and what the user fixes or hints."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from bevel import limits
from bevel.errors import InputError, UnsupportedError
from bevel.ir.expression import Expression, constant
from bevel.ir.graph import Shape
from bevel.ops.builder import Builder

Shapes = Mapping[str, int | Sequence[int]]  # By the name of an input or of a dimension.
Declared = Sequence[int | str | None]  # A size, a dimension's name, or None for a nameless one.


def input_shapes(
    builder: Builder, declared: Mapping[str, Declared | None], fixed: Shapes, typical: Shapes
) -> dict[str, Shape]:
    """Dimensions that stay open become symbols, and are listed in the builder's graph."""
    named = {name: _with_names(name, shape, fixed) for name, shape in declared.items()}
    sizes, hints = _sizes_by_dimension(named, fixed), _sizes_by_dimension(named, typical)
    values: dict[str, Expression] = {name: constant(size) for name, size in sizes.items()}
    for shape in named.values():
        for axis, label in enumerate(shape):
            if isinstance(label, str) and label not in values:
                values[label] = builder.symbol(label, limits.OPEN_DIMENSION)
                guess = _usual_size(label, axis, len(shape))
                builder.graph.dimensions[values[label]] = hints.get(label, guess)
    return {
        name: tuple(values[one] if isinstance(one, str) else constant(one) for one in shape)
        for name, shape in named.items()
    }


def _usual_size(label: str, axis: int, rank: int) -> int:
    """One item; a picture's side and colours; or the length of a sequence."""
    if axis == 0 and (rank > 1 or "batch" in label.lower()):
        return 1
    if rank == 4:
        return 3 if "channel" in label.lower() else 224
    return 128


def _with_names(name: str, shape: Declared | None, fixed: Shapes) -> list[int | str]:
    if shape is None:
        if name not in fixed:
            raise UnsupportedError(
                f"the model does not say how many dimensions the input {name!r} has. "
                "Give its shape with --shape or shapes=."
            )
        shape = [None] * len(_as_sizes(name, fixed[name]))
    return [f"{name}[{axis}]" if one is None else one for axis, one in enumerate(shape)]


def _sizes_by_dimension(inputs: Mapping[str, list[int | str]], given: Shapes) -> dict[str, int]:
    labels = dict.fromkeys(
        one for shape in inputs.values() for one in shape if isinstance(one, str)
    )
    sizes: dict[str, int] = {}
    for name, value in given.items():
        wanted = _as_sizes(name, value)
        if name in labels and len(wanted) == 1:
            shape: list[int | str] = [name]
        elif name in inputs:
            shape = inputs[name]
        else:
            raise InputError(
                f"a shape of {wanted} was given for {name!r}, but the model's inputs are "
                f"{list(inputs)}, and its open dimensions, which take one size, are {list(labels)}."
            )
        if len(shape) != len(wanted) or any(
            isinstance(one, int) and one != size for one, size in zip(shape, wanted, strict=True)
        ):
            raise InputError(f"the input {name!r} has the shape {shape}, so it cannot be {wanted}.")
        for one, size in zip(shape, wanted, strict=True):
            if isinstance(one, str) and sizes.setdefault(one, size) != size:
                raise InputError(f"the dimension {one!r} cannot be both {sizes[one]} and {size}.")
    return sizes


def _as_sizes(name: str, value: Any) -> list[int]:
    try:
        is_single = not hasattr(value, "__len__")
        sizes = [operator.index(size) for size in ([value] if is_single else value)]
    except TypeError:
        raise InputError(f"the shape of {name!r} must be whole numbers, not {value!r}.") from None
    if not all(0 <= size <= limits.OPEN_DIMENSION for size in sizes):
        raise InputError(f"the sizes of {name!r} must be 0 to {limits.OPEN_DIMENSION}: {sizes}.")
    return sizes
