"""Recognises a dense 3x3 window that slides by one, over contiguous channels, in a nest."""

from __future__ import annotations

import math
from dataclasses import dataclass

from bevel.ir import index
from bevel.ir.expression import ONE, ZERO, Expression, variable
from bevel.ir.graph import points_in
from bevel.ir.patterns import Product, as_product, reductions_in
from bevel.ir.rewrite import bind, guarded
from bevel.ir.types import FLOAT32, INT16, DataType
from bevel.kernels.generator import Context
from bevel.kernels.nest import Axes, Nest
from bevel.kernels.winograd.matrices import TAPS
from bevel.targets import Instruction


@dataclass(frozen=True)
class Window:
    nest: Nest
    product: Product
    instruction: Instruction
    pictures: Axes  # The other axes that only the input depends on.
    sides: Axes  # The two that the window slides along.
    taps: Axes  # For each of those.
    channel: Expression
    column: Expression

    @property
    def operands(self) -> DataType:
        """The type of the transformed input and weights."""
        return self.instruction.dot.left if self.instruction.dot else self.instruction.dtype

    @property
    def steps(self) -> int:
        """Of a register tile, along the channels."""
        return math.ceil(int(self.channel.extent) / self.instruction.depth)

    def input_at(self, point: dict[Expression, Expression]) -> Expression:
        """The load for a point of the padded input, which may lie past what any window reads."""
        load = bind(self.product.left, point | dict.fromkeys(self.taps, ZERO))
        for side in self.sides:
            load = guarded(point[side] < side.extent + TAPS - 1, load)
        return load


def as_window(nest: Nest, context: Context) -> Window | None:
    reductions = reductions_in(nest.value)
    product = as_product(reductions[0], nest.constants) if len(reductions) == 1 else None
    instruction = product and _instruction_for(product, context)
    if not (product and instruction) or (instruction.dtype.is_float and not nest.allows_winograd):
        return None
    if product.shared or len(product.columns) != 1 or not product.right.sources <= nest.constants:
        return None
    (column,), (guard, offset) = product.columns, product.left.operands
    rows = [axis for axis in nest.axes if axis is not column]
    slides = {
        tap: side
        for tap in product.depth
        for side in rows
        if tap.extent.known == TAPS and _slides(product.left, side, tap)
    }
    channel, *others = [axis for axis in product.depth if axis not in slides] or [ZERO]
    if len(set(slides.values())) != 2 or len(slides) != 2 or others or channel is ZERO:
        return None
    is_contiguous = index.stride_along(offset, channel) is ONE and channel not in guard.variables
    if not (is_contiguous and channel.extent.is_constant and column.extent.is_constant):
        return None
    taps = sorted(slides, key=lambda tap: rows.index(slides[tap]))
    sides = tuple(slides[tap] for tap in taps)
    pictures = tuple(axis for axis in rows if axis not in sides)
    return Window(nest, product, instruction, pictures, sides, tuple(taps), channel, column)


def _instruction_for(product: Product, context: Context) -> Instruction | None:
    """Integers are exact, if their transforms fit in 16 bits and four times their sums in 32."""
    if product.reduction.dtype is FLOAT32:
        return context.target.instruction_for(FLOAT32)
    encodings = (load.attribute.encoding for load in (product.left, product.right))
    most = index.bounds(points_in(product.depth))[1] * 255**2
    if not all(one and one.is_small for one in encodings) or most >= 2**29:
        return None
    return next(
        (one for one in context.target.instructions if one.dot and one.dot.left is INT16), None
    )


def _slides(load: Expression, side: Expression, tap: Expression) -> bool:
    """Whether the load depends on the two only through their sum."""
    total = variable("total", side.extent + TAPS - 1)
    by_total = bind(load, {side: total, tap: ZERO})
    return tap in load.variables and bind(by_total, {total: side + tap}) is load
