"""Axes that may come from data. The rank is still fixed, so each dimension becomes a choice.

For constant axes every choice here folds away.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import select
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Index, coerce, constant
from bevel.compiler.ir.graph import Shape, Tensor
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.sizes import clamp_size, normal_axes
from bevel.errors import ModelError


class Axes:
    """Distinct axes of a tensor, counted from the front."""

    def __init__(self, builder: Builder, given: Sequence[Index], rank: int) -> None:
        self._builder, axes = builder, [coerce(one) for one in given]
        self.known: list[int] | None = None
        if all(one.is_constant for one in axes):
            self.known = normal_axes(map(int, axes), rank)
            self._axes = [constant(one) for one in self.known]
            return
        if len(axes) > rank:
            raise ModelError(f"a tensor of rank {rank} does not have {len(axes)} axes")
        for one in axes:
            exists = (clamp_size(one) >= -rank) & (clamp_size(one) < rank)
            builder.require(exists, "axis {} does not exist in a tensor of rank {}", one, rank)
        self._axes = [builder.dimension(select(one < 0, one + rank, one)) for one in axes]
        for one, other in itertools.combinations(self._axes, 2):
            builder.require(~one.equals(other), "axis {} is named twice", one)

    def __len__(self) -> int:
        return len(self._axes)

    def value_at(self, axis: int, values: Sequence[Index], otherwise: Index) -> Expression:
        """Of one value for each of these axes, the one that goes with `axis`."""
        result = coerce(otherwise)
        for one, value in zip(self._axes, values, strict=True):
            result = select(one.equals(axis), value, result)
        return result

    def resized(self, shape: Shape, size: Index) -> Shape:
        """`shape` with another size on these axes."""
        sizes = (self.value_at(axis, [size] * len(self), own) for axis, own in enumerate(shape))
        return tuple(map(self._builder.dimension, sizes))

    def only(self, shape: Shape) -> Shape:
        """`shape` with 1 on all other axes."""
        sizes = (self.value_at(axis, [own] * len(self), 1) for axis, own in enumerate(shape))
        return tuple(map(self._builder.dimension, sizes))

    def removed_from(self, shape: Shape) -> Shape:
        result = [ONE] * (len(shape) - len(self))
        for axis, place in itertools.product(range(len(shape)), range(len(result))):
            result[place] = select(self._is_other(axis, place), shape[axis], result[place])
        return tuple(map(self._builder.dimension, result))

    def inserted_into(self, shape: Shape) -> Shape:
        """With a size of 1. These are axes of the result."""
        result = [ONE] * (len(shape) + len(self))
        for axis, place in itertools.product(range(len(result)), range(len(shape))):
            result[axis] = select(self._is_other(axis, place), shape[place], result[axis])
        return tuple(map(self._builder.dimension, result))

    def _is_other(self, axis: int, place: int) -> Expression:
        """Whether `axis` is that place among the axes that are not these."""
        earlier = index.combine((select(one < axis, ONE, ZERO), 1) for one in self._axes)
        return self.value_at(axis, [-1] * len(self), axis - earlier).equals(place)

    def around(self, shape: Shape) -> Shape:
        """For one axis: the number of elements before it, along it and after it."""
        (own,) = self._axes
        sides = (
            index.product(select(is_on(axis), size, ONE) for axis, size in enumerate(shape))
            for is_on in (own.__gt__, own.equals, own.__lt__)
        )
        return tuple(map(self._builder.dimension, sides))

    def moved_last(self, x: Tensor) -> Tensor:
        """`x` at twice its rank: 1 on these axes, and then 1 on all but these."""
        return self._builder.compute(
            (*self.resized(x.shape, 1), *self.only(x.shape)),
            lambda at: x[map(Expression.__add__, at[: x.rank], at[x.rank :])],
        )
