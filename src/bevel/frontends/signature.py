"""The shapes of a model's inputs: what it declares, and what the user fixes or hints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from bevel import limits
from bevel.artifact.shapes import Shapes, as_sizes, sizes_by_dimension, with_names
from bevel.errors import UnsupportedError
from bevel.ir.expression import Expression, constant
from bevel.ir.graph import Shape, Tensor
from bevel.ops.builder import Builder

Declared = Sequence[int | str | None]  # A size, a dimension's name, or None for a nameless one.
# Sees each named tensor of the main graph as it is made, and may put another in its place.
Observer = Callable[[Builder, str, Tensor], Tensor]


def unobserved(builder: Builder, name: str, tensor: Tensor) -> Tensor:
    return tensor


def input_shapes(
    builder: Builder, declared: Mapping[str, Declared | None], fixed: Shapes, typical: Shapes
) -> dict[str, Shape]:
    """Dimensions that stay open become symbols, and are listed in the builder's graph."""
    fixed = with_names(fixed, declared)
    named = {name: _labelled(name, shape, fixed) for name, shape in declared.items()}
    sizes, hints = sizes_by_dimension(named, fixed), sizes_by_dimension(named, typical)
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


def _labelled(name: str, shape: Declared | None, fixed: Shapes) -> list[int | str]:
    if shape is None:
        if name not in fixed:
            raise UnsupportedError(
                f"the model does not say how many dimensions the input {name!r} has. "
                "Give its shape with --shape or shapes=."
            )
        shape = [None] * len(as_sizes(name, fixed[name]))
    return [f"{name}[{axis}]" if one is None else one for axis, one in enumerate(shape)]
