"""Reads a tensor between its elements, at coordinates that come from data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from bevel.compiler.ir.arithmetic import absolute, all_of, cast, clamp, maximum, minimum, select
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import convert, floor, round_even
from bevel.support.types import INDEX, INT32

Weights = Callable[[Expression], list[Expression]]  # As in `resize`.
Border = Literal["zeros", "border", "reflection"]


class Tap(NamedTuple):
    position: Expression  # A whole number, as a float. It may lie anywhere, or be NaN.
    weight: Expression


def taps_around(coordinate: Expression, weights: Weights | None) -> list[Tap]:
    """Without weights, the nearest alone."""
    if weights is None:
        return [Tap(round_even(coordinate), constant(1, coordinate.dtype))]
    below = floor(coordinate)
    each = weights(coordinate - below)
    return [Tap(below + shift, one) for shift, one in enumerate(each, 1 - len(each) // 2)]


def require_something_to_sample(builder: Builder, x: Tensor) -> None:
    for extent in x.shape[2:]:
        builder.require(extent > 0, "an empty feature map cannot be sampled")


def weighted(x: Tensor, outer: Indices, taps: Sequence[Sequence[Tap]]) -> list[Expression]:
    """A term for each combination of one tap on each last axis. Outside the tensor, it is 0."""
    terms = []
    for corner in itertools.product(*taps):
        places = [
            _place(tap, extent) for tap, extent in zip(corner, x.shape[len(outer) :], strict=True)
        ]
        value = x[(*outer, *(index for index, _ in places))]
        weight = math.prod((tap.weight for tap in corner[1:]), start=corner[0].weight)
        terms.append(
            select(all_of(inside for _, inside in places), value * cast(weight, x.dtype), 0)
        )
    return terms


def _place(tap: Tap, extent: Expression) -> tuple[Expression, Expression]:
    """An index that can be read, and whether it is the tap's own."""
    whole, last = convert(tap.position, INT32), cast(extent - 1, INT32)
    return cast(clamp(whole, 0, last), INDEX), ~((whole < 0) | (whole > last))


def total(terms: Sequence[Expression]) -> Expression:
    return sum(terms[1:], terms[0])


def folded_in(
    position: Expression, extent: Expression, border: Border, margin: float
) -> Expression:
    """A mirror lies `margin` beyond the centre of each last element."""
    last = cast(extent - 1, position.dtype)
    if border == "reflection":
        span = maximum(last + 2 * margin, 1)
        distance = absolute(position + margin)
        rest = distance - floor(distance / (2 * span)) * (2 * span)
        position = minimum(rest, 2 * span - rest) - margin
    return position if border == "zeros" else clamp(position, 0, last)
