"""The shapes of a model's inputs: what it declares, and what the user fixes or hints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from bevel.artifact.decoder_inputs import DecoderInputs
from bevel.artifact.shapes import Shapes, as_sizes, fixed_axes, sizes_by_axis, with_names
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Graph, Shape, Tensor
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.dimensions import Dimensions
from bevel.errors import UnsupportedError

Declared = Sequence[int | str | None]  # A size, a dimension's name, or None for a nameless one.
# Sees each named tensor of the main graph as it is made, and may put another in its place.
Observer = Callable[[Builder, str, Tensor], Tensor]


def unobserved(builder: Builder, name: str, tensor: Tensor) -> Tensor:
    return tensor


def with_needed_ties(attempt: Callable[[Dimensions, Observer], Graph], observer: Observer) -> Graph:
    """Imports a model again for as long as that ties more dimensions. The observer sees it once."""
    dimensions = Dimensions(ties_names=False)
    while True:
        known = len(dimensions.ties)
        try:
            graph = attempt(dimensions, unobserved)
        except UnsupportedError:  # Such as an operand whose length is fixed only between equals.
            if len(dimensions.ties) > known:
                continue
            if all(size is first for size, first in dimensions.namesakes.items()):
                raise
            return attempt(Dimensions(), observer)
        if len(dimensions.ties) == known:
            return graph if observer is unobserved else attempt(dimensions, observer)


def input_shapes(
    builder: Builder, declared: Mapping[str, Declared | None], fixed: Shapes, typical: Shapes
) -> dict[str, Shape]:
    """Dimensions that stay dynamic become symbols, and are listed in the builder's graph."""
    fixed = with_names(fixed, declared)
    named = {name: _labelled(name, shape, fixed) for name, shape in declared.items()}
    sizes, hints = sizes_by_axis(named, fixed), sizes_by_axis(named, typical)
    if decoder := DecoderInputs.among(named):
        hints = decoder.sizes(*decoder.counts(hints | sizes | fixed_axes(named))) | hints
    dimensions = builder.dimensions
    guesses: dict[str, int] = {}

    def dimension(name: str, axis: int) -> Expression:
        label = sizes.get((name, axis), named[name][axis])
        if isinstance(label, int):
            return constant(label)
        guess = guesses.setdefault(label, _usual_size(label, axis, len(named[name])))
        size = dimensions.of_axis((name, axis), label, hints.get((name, axis), guess))
        if size.is_constant:
            builder.graph.forced_axes[name, axis] = label, dimensions.check_that_fixes((name, axis))
        return size

    builder.check_ties(dimensions.tied_in_module)
    return {
        name: tuple(dimension(name, axis) for axis in range(len(shape)))
        for name, shape in named.items()
    }


def _usual_size(label: str, axis: int, rank: int) -> int:
    """One item; an image's side and channels; or the length of a sequence."""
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
