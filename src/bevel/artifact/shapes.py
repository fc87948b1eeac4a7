"""Shapes as users give them: by the name of an input, or of a dimension."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from bevel.errors import InputError
from bevel.support import limits

Shapes = Mapping[str, int | Sequence[int]]
GivenShapes = Shapes | Sequence[int]  # A bare shape is that of a model's only input.
Labelled = Mapping[str, Sequence[int | str]]  # Inputs' shapes, with names where they are open.
Place = tuple[str, int]  # An axis of an input.
ONLY_INPUT = ""  # Its name, until the model is known.


def checked(given: GivenShapes | None) -> dict[str, list[int]]:
    """In one spelling, whichever came."""
    if isinstance(given, tuple | list) and given:
        return {ONLY_INPUT: as_sizes("the input", given)}
    if not isinstance(given, Mapping | None):
        raise InputError(f"shapes go in a dict, by the name of an input or a dimension: {given!r}.")
    return {name: as_sizes(name, value) for name, value in (given or {}).items()}


def with_names(given: Shapes, inputs: Collection[str]) -> dict[str, list[int]]:
    shapes = checked(given)
    if ONLY_INPUT not in shapes or ONLY_INPUT in inputs:
        return shapes
    bare, names = shapes.pop(ONLY_INPUT), list(inputs)
    if len(names) != 1:
        raise InputError(
            f"the shape {bare} does not say which of the inputs {names} it is for. Name it, as in "
            f"--shape NAME={'x'.join(map(str, bare))} or shapes={{NAME: {bare}}}."
        )
    if shapes.setdefault(names[0], bare) != bare:
        raise InputError(f"two shapes were given for {names[0]!r}.")
    return shapes


def open_axes(inputs: Labelled) -> dict[Place, str]:
    return {
        (name, axis): size
        for name, shape in inputs.items()
        for axis, size in enumerate(shape)
        if isinstance(size, str)
    }


def fixed_axes(inputs: Labelled) -> dict[Place, int]:
    return {
        (name, axis): size
        for name, shape in inputs.items()
        for axis, size in enumerate(shape)
        if not isinstance(size, str)
    }


def sizes_by_dimension(inputs: Labelled, given: Shapes) -> dict[str, int]:
    """For a model in which each name stands for one size."""
    axes, sizes = open_axes(inputs), dict[str, int]()
    for place, size in sizes_by_axis(inputs, given).items():
        _require_same(axes[place], sizes.setdefault(axes[place], size), size)
    return sizes


def sizes_by_axis(inputs: Labelled, given: Shapes) -> dict[Place, int]:
    """An input's shape also settles its namesakes, where nothing else does."""
    axes = open_axes(inputs)
    labels, sizes, by_label = dict.fromkeys(axes.values()), dict[Place, int](), dict[str, int]()
    for name, wanted in with_names(given, inputs).items():
        if name in labels and len(wanted) == 1:
            by_label[name] = wanted[0]
        elif name in inputs:
            _require_fit(name, list(inputs[name]), wanted)
            sizes |= {
                (name, axis): size for axis, size in enumerate(wanted) if (name, axis) in axes
            }
        else:
            rest = f"its dynamic dimensions, which take one size, are {list(labels)}."
            rest = rest if labels else "it has no dynamic dimensions. Leave that shape out."
            raise InputError(
                f"a shape of {wanted} was given for {name!r}, but the model's inputs are "
                f"{list(inputs)}, and {rest}"
            )
    for place, size in sizes.items():
        _require_same(axes[place], size, by_label.get(axes[place], size))
    for label in labels.keys() - by_label.keys():
        if len(found := {size for place, size in sizes.items() if axes[place] == label}) == 1:
            by_label[label] = found.pop()
    return {place: by_label[label] for place, label in axes.items() if label in by_label} | sizes


def _require_same(label: str, first: int, second: int) -> None:
    if first != second:
        raise InputError(f"the dimension {label!r} cannot be both {first} and {second}.")


def _require_fit(name: str, shape: list[int | str], wanted: Sequence[int]) -> None:
    if len(shape) != len(wanted) or any(
        isinstance(one, int) and one != size for one, size in zip(shape, wanted, strict=True)
    ):
        raise InputError(f"the input {name!r} has the shape {shape}, so it cannot be {wanted}.")


def as_sizes(name: str, value: Any) -> list[int]:
    try:
        is_single = not hasattr(value, "__len__")
        sizes = [operator.index(size) for size in ([value] if is_single else value)]
    except TypeError:
        raise InputError(f"the shape of {name!r} must be whole numbers, not {value!r}.") from None
    if not all(0 <= size <= limits.OPEN_DIMENSION for size in sizes):
        raise InputError(f"the sizes of {name!r} must be 0 to {limits.OPEN_DIMENSION}: {sizes}.")
    return sizes
