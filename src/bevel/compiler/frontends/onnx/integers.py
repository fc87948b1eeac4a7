"""Follows quantized tensors through a model, so that its GEMMs can be done in integers.

A QDQ model spells a float operator between DequantizeLinear and QuantizeLinear. Each float tensor
that is known to be integers times a scale is noted here. An operator that can use that computes
with the integers too, and whichever of the two results nothing reads is removed as dead code.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, clamp
from bevel.compiler.ir.expression import ONE, Expression
from bevel.compiler.ir.graph import Origin, Tensor
from bevel.compiler.ops import quantized
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.integer_sums import BYTE_REACH, Finish, IntegerGemm, reach_of
from bevel.compiler.ops.movement import concatenate, reshape
from bevel.compiler.ops.quantized import Multiplication
from bevel.support.types import FLOAT32, INT32, DataType

_LARGEST_BIAS = 2**29


class Scaled(NamedTuple):
    integers: Tensor  # Centred.
    scale: Tensor  # It broadcasts against them.
    bits: int

    def scale_along(self, axis: int | None) -> bool:
        """Whether the scale varies along no other axis."""
        skipped = self.integers.rank - self.scale.rank
        return all(size is ONE or at == axis for at, size in enumerate(self.scale.shape, skipped))


def only_value(tensor: Tensor | None) -> float | None:
    """Of a constant whose elements are all the same. An absent zero point is 0."""
    if tensor is None:
        return 0
    data = tensor.data
    is_uniform = data is not None and data.size and np.all(data == data.flat[0])
    return data.flat[0].item() if is_uniform and data is not None else None


class Integers:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        # A weight's form is made when first wanted, since it is four times as large.
        self._scaled: dict[Tensor, Callable[[], Scaled | None]] = {}
        self._sums: dict[Tensor, tuple[Tensor, Tensor, Origin | None]] = {}
        self._concats: dict[Tensor, tuple[Sequence[Tensor], int]] = {}  # Their parts and axes.
        self.parameters: dict[
            Tensor, set[tuple[float | None, float | None]]
        ] = {}  # Of stored ones.
        self._centred: ChainMap[tuple[Tensor, int], Tensor] = ChainMap()  # By a zero point too.

    @contextmanager
    def in_subgraph(self) -> Iterator[None]:
        """What is centred there may never be worked out, so nothing outside can use it."""
        outer, self._centred = self._centred, self._centred.new_child()
        try:
            yield
        finally:
            self._centred = outer

    def centre(self, stored: Tensor, zero_point: Tensor | None) -> Tensor:
        offset = only_value(zero_point)
        if offset is None and zero_point:
            wide = self.centre(stored, None)
            return map_elements(
                self._builder, lambda x, zero: x - cast(zero, INT32), wide, zero_point
            )
        key = stored, int(offset or 0)
        if key not in self._centred:
            self._centred[key] = quantized.centre(self._builder, *key)
        return self._centred[key]

    def store(self, centred: Tensor, zero_point: int, dtype: DataType) -> Tensor:
        stored = quantized.uncentre(self._builder, centred, zero_point, dtype)
        self._centred[stored, zero_point] = centred
        return stored

    def real(self, form: Scaled) -> Tensor:
        result = map_elements(self._builder, lambda x, scale: cast(x, FLOAT32) * scale, *form[:2])
        return self.note(result, lambda: form)

    def note(self, x: Tensor, form: Callable[[], Scaled | None]) -> Tensor:
        self._scaled[x] = functools.cache(form)
        return x

    def _form_of(self, x: Tensor) -> Scaled | None:
        return self._scaled[x]() if x in self._scaled else None

    def quantize(
        self, x: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DataType
    ) -> Tensor:
        builder, offset = self._builder, only_value(zero_point)
        if offset is None and zero_point:
            rounded = self._steps(x, scale, (-(2**17), 2**17))
            whole = quantized.centred_range(dtype, 0)
            wide = map_elements(
                builder,
                lambda one, zero: clamp(one + cast(zero, INT32), *whole),
                rounded,
                zero_point,
            )
            return self.store(wide, 0, dtype)
        limits = quantized.centred_range(dtype, int(offset or 0))
        return self.store(self._steps(x, scale, limits), int(offset or 0), dtype)

    def _steps(self, x: Tensor, scale: Tensor, limits: tuple[int, int]) -> Tensor:
        builder, form = self._builder, self._form_of(x)
        if x in self._concats and scale.size is ONE and scale.data is not None:
            # Each part's producer can then store its integers straight into the result.
            parts, axis = self._concats[x]
            return concatenate(builder, [self._steps(one, scale, limits) for one in parts], axis)
        if form is None:
            steps = self._in_steps(x, scale)
            return map_elements(builder, lambda one: quantized.round_within(one, *limits), steps)
        ratio = map_elements(builder, Expression.__truediv__, form.scale, scale)
        if only_value(ratio) == 1 and form.integers.dtype is INT32:
            return map_elements(builder, lambda one: clamp(one, *limits), form.integers)

        def rescale(one: Expression, factor: Expression) -> Expression:
            return quantized.round_within(cast(one, FLOAT32) * factor, *limits)

        return map_elements(builder, rescale, form.integers, ratio)

    def _in_steps(self, x: Tensor, scale: Tensor) -> Tensor:
        """`x / scale`. A sum of scaled integers and constants is divided when compiling."""
        builder, (*addends, origin) = self._builder, self._sums.get(x, (None,))
        forms = [self._form_of(one) for one in addends]
        factors = (form.scale if form else one for one, form in zip(addends, forms, strict=True))
        ratios = [map_elements(builder, Expression.__truediv__, one, scale) for one in factors]
        if not ratios or any(one.data is None or not np.isfinite(one.data).all() for one in ratios):
            return map_elements(builder, Expression.__truediv__, x, scale)
        terms = [
            self.real(form._replace(scale=ratio)) if form else ratio
            for form, ratio in zip(forms, ratios, strict=True)
        ]
        own, builder.origin = builder.origin, origin  # So that a profile names the sum's node.
        total = map_elements(builder, Expression.__add__, *terms)
        builder.origin = own
        return total

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        total = map_elements(self._builder, Expression.__add__, left, right)
        is_scaled = left in self._scaled or right in self._scaled
        if is_scaled and all(
            self._builder.is_constant(one) or self._form_of(one) for one in (left, right)
        ):
            self._sums[total] = left, right, self._builder.origin
        return total

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        result = concatenate(self._builder, parts, axis)
        if result not in parts and result.data is None:
            self._concats[result] = parts, axis
        return result

    def follow(self, x: Tensor, result: Tensor, again: Callable[[Tensor], Tensor]) -> None:
        """For an operator that a positive scale passes through. `again` repeats it on integers."""

        def followed() -> Scaled | None:
            form = self._form_of(x)
            if not (form and (scale := only_value(form.scale)) and scale > 0):
                return None
            return Scaled(again(form.integers), self._builder.scalar(scale, FLOAT32), form.bits)

        if x in self._scaled and result is not x:
            self.note(result, followed)
            if not self._builder.is_constant(x):  # Its nodes belong here.
                self._form_of(result)

    def gemm(
        self,
        operands: tuple[Tensor, Tensor],
        multiply: Multiplication,
        channel_axis: int,
        trailing: int = 0,
    ) -> Tensor:
        """The right operand's `channel_axis` is the result's, with `trailing` axes after it."""
        builder, left = self._builder, self._form_of(operands[0])
        right = left and self._form_of(operands[1])
        if not (left and right and left.scale_along(None) and right.scale_along(channel_axis)):
            return multiply(*operands)
        if left.bits > 16 or right.bits > 8 or not 0 <= channel_axis < right.integers.rank:
            return multiply(*operands)
        shape = right.integers.shape
        filters = shape if trailing else shape[-2:]  # A MatMul's other axes are a batch.
        depth = index.product(
            size for at, size in enumerate(filters, len(shape) - len(filters)) if at != channel_axis
        )
        reaches = max(2**left.bits - 1, BYTE_REACH), BYTE_REACH, _LARGEST_BIAS
        sums = self.sums(
            IntegerGemm(
                multiply, left.integers, right.integers, depth, shape[channel_axis], *reaches
            )
        )
        scales = reshape(builder, right.scale, [right.scale.size, *[ONE] * trailing])
        factor = reshape(builder, left.scale, [])
        return self.real(
            Scaled(sums, map_elements(builder, Expression.__mul__, factor, scales), 32)
        )

    def sums(self, gemm: IntegerGemm, finish: Finish = lambda sums: sums) -> Tensor:
        """For a `Scaled`. Where K is dynamic so is their width, so they come as float32."""

        def in_floats(sums: Tensor) -> Tensor:
            return map_elements(self._builder, lambda one: cast(one, FLOAT32), finish(sums))

        return gemm.sums(self._builder, finish if gemm.depth.is_constant else in_floats)

    def add_bias(self, x: Tensor, bias: Tensor, shaped: Callable[[Tensor], Tensor]) -> Tensor:
        """In integers if both are on one scale. `shaped` makes the bias broadcast against `x`."""
        sums, addend = self._form_of(x), self._form_of(bias)
        if sums and addend and _can_add(sums, addend):
            total = map_elements(
                self._builder,
                lambda one, more: one + cast(more, one.dtype),
                sums.integers,
                shaped(addend.integers),
            )
            return self.real(sums._replace(integers=total))
        return self.add(x, shaped(bias))


def _can_add(sums: Scaled, bias: Scaled) -> bool:
    first, second, values = sums.scale.data, bias.scale.data, bias.integers.data
    if first is None or second is None or values is None or values.ndim != 1:
        return False
    fits = 1 in (first.size, second.size) or first.size == second.size
    is_small = reach_of(bias.integers) < _LARGEST_BIAS
    return bool(fits and is_small and np.allclose(first.ravel(), second.ravel(), rtol=1e-6, atol=0))
