"""Recognizes a stencil in a nest: a window of a fixed size over one input, that mixes few channels.

Those that it does mix count as taps, which slide along no axis.
Nests have only flat offsets, so which tap slides along which axis is told from their strides.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from bevel.compiler.backends.common.gemm import contraction_of
from bevel.compiler.backends.common.nest import Axes, Nest, coordinates
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import conjuncts, identity
from bevel.compiler.ir.expression import (
    ONE,
    TRUE,
    ZERO,
    Expression,
    Load,
    Opcode,
    Reduce,
    Reduction,
    constant,
    variable,
)
from bevel.compiler.ir.graph import Point, extent_of, points_in
from bevel.compiler.ir.patterns import Contraction, as_contraction, is_long_sum, reductions_in
from bevel.compiler.ir.rewrite import bind, substitute

_MANY_CHANNELS = 16
_DEEPEST = 256  # Taps times channels.
_JOINED_WIDTHS = (2, 4, 8, 16)  # Each vector then starts a group, or lies within one.


class Slide(NamedTuple):
    """The input depends on an axis and a tap only through their *position*.

    That is `axis * stride + tap * dilation`, where the two numbers have no common factor.
    """

    axis: Expression
    tap: Expression = ZERO  # None, where the window is one wide.
    stride: int = 1
    dilation: int = 1

    @property
    def taps(self) -> int:
        return int(extent_of(self.tap))

    @property
    def overlaps(self) -> bool:
        """Whether any two of its windows share an input."""
        return self.stride < self.taps and self.dilation < index.bounds(self.axis.extent)[1]

    @property
    def position(self) -> Expression:
        return self.axis * self.stride + self.tap * self.dilation

    def span(self, outputs: Expression) -> Expression:
        """How many positions lie under so many neighbouring windows."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def at(self, position: Expression) -> Point:
        """Values that have this position, by Bézout's identity. They may be out of range."""
        if self.tap is ZERO:
            return {self.axis: position}
        tap = pow(self.dilation, -1, self.stride)
        axis = (1 - tap * self.dilation) // self.stride
        return {self.axis: position * axis, self.tap: position * tap}


@dataclass(frozen=True)
class Stencil:
    nest: Nest
    reduction: Reduce
    input: Load  # Without its guard.
    margins: Axes  # Where any is negative, the input is padding, and takes no part.
    weights: Load | None
    slides: tuple[Slide, ...]
    joined: Expression | None = None  # The axis of the output channels of all groups, if any.

    @property
    def taps(self) -> Axes:
        return self.reduction.axes

    @property
    def input_axes(self) -> Axes:
        """Those that the input or its padding depends on: all but a group's output channels."""
        used = self.input.variables.union(*(margin.variables for margin in self.margins))
        return tuple(one for one in self.nest.axes if one in used)

    @property
    def still_taps(self) -> Axes:
        """Those that slide along no axis, such as the input's channels."""
        sliding = {slide.tap for slide in self.slides}
        return tuple(tap for tap in self.taps if tap not in sliding)

    def slide_along(self, axis: Expression) -> Slide:
        return next((one for one in self.slides if one.axis is axis), Slide(axis))

    def shares_weights_along(self, axis: Expression) -> bool:
        return self.weights is None or axis not in self.weights.variables


def as_stencil(original: Nest) -> Stencil | None:
    nest, contraction = original, contraction_of(original)
    if contraction and contraction.columns:
        if not _is_shallow(nest, contraction):
            return None
        nest = _with_groups_joined(nest, contraction)
    reductions = reductions_in(nest.value)
    if len(reductions) != 1:
        return None
    reduction, taps = reductions[0], points_in(reductions[0].axes)
    term, weights = _term_and_weights(reduction, nest)
    if not taps.is_constant or is_long_sum(taps) or not (found := unpadded(term, reduction.kind)):
        return None
    data, tests = found
    is_dense = data.variables >= set(reduction.axes) and reduction.variables >= set(nest.axes)
    if not (is_dense and all(map(_is_linear_bound, tests))):
        return None
    margins = tuple(test.operands[0] for test in tests)
    axes = [axis for axis in nest.axes if weights is None or axis not in weights.variables]
    slides = _slides(axes, reduction.axes, [data.offset, *margins])
    is_plain_reduction = not margins and not any(one.overlaps for one in slides)
    joined = None if nest is original else nest.axes[-1]
    stencil = Stencil(nest, reduction, data, margins, weights, slides, joined)
    return None if is_plain_reduction else stencil


def _term_and_weights(reduction: Reduce, nest: Nest) -> tuple[Expression, Load | None]:
    if not (contraction := as_contraction(reduction, nest.constants)):
        return reduction.term, None
    _, left, right = contraction
    return (right, left) if left.variables < right.variables else (left, right)


def _is_shallow(nest: Nest, contraction: Contraction) -> bool:
    """Whether a stencil might beat a GEMM. That has better instructions for dense integers."""
    suits_type = contraction.reduction.dtype.is_float or bool(contraction.shared)
    is_wide = index.bounds(points_in(contraction.columns))[0] >= _MANY_CHANNELS
    is_dense = is_wide and nest.allows_winograd  # It then has many input channels too.
    is_depthwise = contraction.left.variables < contraction.right.variables
    depth = index.bounds(points_in(contraction.depth))[1]
    return is_depthwise or (suits_type and depth <= _DEEPEST and not is_dense)


def _with_groups_joined(nest: Nest, contraction: Contraction) -> Nest:
    """Where channels are last, a vector can hold the output channels of several small groups."""
    if len(nest.axes) < 3 or contraction.columns != {nest.axes[-1]}:
        return nest
    *others, group, column = nest.axes
    width, depth = column.extent.known, index.stride_along(contraction.left.offset, group)
    if group not in contraction.shared or width not in _JOINED_WIDTHS:
        return nest
    if depth is None or not index.is_nonnegative(width - depth):
        return nest
    whole = variable("n0", points_in([group, column]))
    offset, value = (
        bind(one, coordinates(whole, [group, column])) for one in (nest.offset, nest.value)
    )
    is_contiguous = index.stride_along(offset, whole) is ONE
    return (
        replace(nest, axes=(*others, whole), offset=offset, value=value) if is_contiguous else nest
    )


def unpadded(term: Expression, kind: Reduction) -> tuple[Load, list[Expression]] | None:
    """A term that is a load with padding that takes no part, as a plain load and its tests."""
    neutral, tests = identity(kind, term.dtype), []
    if term.opcode is Opcode.SELECT and term.operands[2] is neutral:
        tests, term = conjuncts(term.operands[0]), term.operands[1]
    elif isinstance(term, Load) and neutral is constant(0, term.dtype):
        tests = conjuncts(term.guard)
    data = substitute(term, dict.fromkeys(tests, TRUE))
    if not isinstance(data, Load) or data.guard is not TRUE:
        return None
    return None if any(one.sources for one in (*data.indices, *tests)) else (data, tests)


def _is_linear_bound(test: Expression) -> bool:
    if test.opcode is not Opcode.NONNEGATIVE:
        return False
    strides = (index.stride_along(test.operands[0], one) for one in test.variables)
    return all(stride is not None and stride.is_constant for stride in strides)


def _slides(axes: Sequence[Expression], taps: Axes, indices: list[Expression]) -> tuple[Slide, ...]:
    """Without padding, a tap may suit several axes. Any is right, and the nearest shares most."""
    suited = (one for axis in axes for tap in taps for one in _slide_of(axis, tap, indices))
    chosen: list[Slide] = []
    for slide in sorted(suited, key=lambda one: one.stride * one.dilation):
        if not any(slide.axis is one.axis or slide.tap is one.tap for one in chosen):
            chosen.append(slide)
    return tuple(chosen)


def _slide_of(axis: Expression, tap: Expression, indices: list[Expression]) -> Iterator[Slide]:
    """One, if each of `indices` moves with the two in the same ratio."""
    ratios: set[Fraction] = set()
    for one in indices:
        strides = [index.stride_along(one, along) for along in (axis, tap)]
        if strides[0] is None or strides[1] is None:
            return
        by_axis, by_tap = index.terms_of(strides[0]), index.terms_of(strides[1])
        if by_axis.keys() != by_tap.keys():
            return
        ratios |= {Fraction(by_axis[term], by_tap[term]) for term in by_axis}
    if len(ratios) == 1 and (ratio := ratios.pop()) > 0:
        yield Slide(axis, tap, ratio.numerator, ratio.denominator)
