"""StableHLO's gather, scatter, padding and windows, which converted JAX programs keep."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.frontends.tflite.operators.indexing import positions_at
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    accumulate,
    all_of,
    cast,
    clamp,
    load,
    maximum,
    reduce,
    select,
)
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Indices, Shape, Tensor
from bevel.compiler.ops import indexing, movement
from bevel.compiler.ops.sizes import as_index, clamp_size, normal_axes, replaced
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import INT64

_BODIES = {
    "ADD": Reduction.SUM,
    "MUL": Reduction.PRODUCT,
    "MULTIPLY": Reduction.PRODUCT,
    "MINIMUM": Reduction.MINIMUM,
    "MAXIMUM": Reduction.MAXIMUM,
    "AND": Reduction.MINIMUM,
    "LOGICAL_AND": Reduction.MINIMUM,
    "LOGICAL_OR": Reduction.MAXIMUM,
    "OR": Reduction.MAXIMUM,
}
_FUNCTIONS = dict(enumerate(["ADD", "MUL", "MINIMUM", "MAXIMUM", "AND", "OR"], 1))
_STEP = "a window's size, stride or dilation"


def _numbers(call: TfliteCall, option: str) -> list[int]:
    return list(call.option(option, None) or ())


def _reduction(name: str, x: Tensor) -> Reduction:
    is_bitwise = name in ("AND", "OR") and x.dtype.is_integer
    if name not in _BODIES or is_bitwise:
        raise UnsupportedError(f"it cannot combine {x.dtype} elements with {name}")
    return _BODIES[name]


def _body(call: TfliteCall, option: str) -> str | None:
    """The name of its one operator, if it has any."""
    names = [one.kind for one in call.scope.subgraph(call.option(option)).operators]
    if len(names) > 1:
        raise UnsupportedError("its body has more than one operator")
    return names[0].removeprefix("STABLEHLO_") if names else None


class _Slices:
    """A tensor of slices of `x`, whose starts are vectors along one axis of the second input."""

    def __init__(
        self, call: TfliteCall, x: Tensor, within: str, dropped: str, started: str
    ) -> None:
        self._x, starts, self._along = x, positions_at(call, 1), call.option("IndexVectorDim")
        if not 0 <= self._along <= starts.rank:
            raise ModelError(f"its indices have no axis {self._along}")
        is_implied = self._along == starts.rank
        self._starts = movement.insert_axes(call.builder, starts, [self._along] * is_implied)
        self._started = normal_axes(_numbers(call, started), x.rank)
        call.builder.require_same_shape(
            (self._starts.shape[self._along],), (constant(len(self._started)),)
        )
        self.batch = replaced(self._starts.shape, self._along)
        gone = normal_axes(_numbers(call, dropped), x.rank)
        kept = [axis for axis in range(x.rank) if axis not in gone]
        own = normal_axes(_numbers(call, within), len(self.batch) + len(kept))
        self.within = dict(zip(own, kept, strict=True))  # From its axes to those of `x`.

    def shape(self, sizes: Sequence[Expression]) -> Shape:
        batch, rank = iter(self.batch), len(self.batch) + len(self.within)
        return tuple(
            sizes[self.within[axis]] if axis in self.within else next(batch) for axis in range(rank)
        )

    def starts_and_offsets(self, at: Indices) -> list[tuple[Expression, Expression]]:
        """For each axis of `x`."""
        batch = [one for axis, one in enumerate(at) if axis not in self.within]
        starts = {
            axis: self._starts[(*batch[: self._along], constant(n), *batch[self._along :])]
            for n, axis in enumerate(self._started)
        }
        offsets = {axis: at[own] for own, axis in self.within.items()}
        return [
            (clamp_size(as_index(starts.get(axis, ZERO))), offsets.get(axis, ZERO))
            for axis in range(self._x.rank)
        ]


@operator("STABLEHLO_GATHER")
def _gather(call: TfliteCall) -> Tensor:
    """A slice that would stick out is moved back in."""
    x, sizes = call.moved(0), [constant(one) for one in _numbers(call, "SliceSizes")]
    call.ignore("IndicesAreSorted")
    slices = _Slices(call, x, "OffsetDims", "CollapsedSliceDims", "StartIndexMap")
    spans = [one if at in slices.within.values() else ONE for at, one in enumerate(sizes)]
    for size, extent in zip(spans, x.shape, strict=True):
        call.builder.require(size <= extent, "a slice of {} does not fit in {}", size, extent)

    def element(at: Indices) -> Expression:
        parts = zip(slices.starts_and_offsets(at), x.shape, spans, strict=True)
        return x[(clamp(start, 0, extent - size) + more for (start, more), extent, size in parts)]

    return call.builder.compute(slices.shape(sizes), element)


@operator("STABLEHLO_SCATTER")
def _scatter(call: TfliteCall) -> Tensor:
    """An update that lies outside goes to a spare element, which is cut off."""
    builder, x, updates = call.builder, call[0], call[2]
    call.ignore("IndicesAreSorted", "UniqueIndices")
    slices = _Slices(call, x, "UpdateWindowDims", "InsertedWindowDims", "ScatterDimsToOperandDims")
    batch = [size for axis, size in enumerate(updates.shape) if axis not in slices.within]
    builder.require_same_shape(tuple(batch), slices.batch)
    name = _body(call, "UpdateComputationSubgraphIndex")

    def place(at: Indices) -> Expression:
        full = [start + offset for start, offset in slices.starts_and_offsets(at[:-1])]
        inside = all_of((a >= 0) & (a < b) for a, b in zip(full, x.shape, strict=True))
        return cast(select(inside, index.flatten(full, x.shape), x.size), INT64)

    def merge(old: Expression, new: Expression) -> Expression:
        return accumulate(_reduction(name, x), old, new) if name else new

    flat = movement.pad(builder, movement.reshape(builder, x, [x.size]), [ZERO], [ONE])
    places = builder.compute((*updates.shape, ONE), place)
    flat = indexing.scatter_tuples(builder, flat, places, updates, merge)
    return movement.reshape(builder, movement.narrow(builder, flat, 0, 0, x.size), x.shape)


def _dilated(
    call: TfliteCall, x: Tensor, steps: Sequence[Expression | int], fill: Expression
) -> Tensor:
    sides = list(zip(x.shape, call.positive(steps, "a dilation"), strict=True))

    def element(at: Indices) -> Expression:
        pairs = [(one, step) for one, (_, step) in zip(at, sides, strict=True)]
        is_own = all_of((one % step).equals(0) for one, step in pairs)
        return select(is_own, load(x, [one // step for one, step in pairs], is_own), fill)

    sizes = (maximum((extent - 1) * step + 1, 0) for extent, step in sides)
    return call.builder.compute(map(call.builder.dimension, sizes), element)


def _padded(
    call: TfliteCall, x: Tensor, before: Sequence[int], after: Sequence[int], fill: Expression
) -> Tensor:
    amounts = ([clamp_size(one) for one in side] for side in (before, after))
    return movement.pad(call.builder, x, next(amounts), next(amounts), fill)


@operator("DILATE")
def _dilate(call: TfliteCall) -> Tensor:
    return _dilated(call, call.moved(0), call.sizes(1), call.scalar(call.moved(2)))


@operator("STABLEHLO_PAD")
def _pad(call: TfliteCall) -> Tensor:
    fill, steps = call.scalar(call.moved(1)), [one + 1 for one in _numbers(call, "InteriorPadding")]
    before, after = _numbers(call, "EdgePaddingLow"), _numbers(call, "EdgePaddingHigh")
    return _padded(call, _dilated(call, call.moved(0), steps, fill), before, after, fill)


@operator("REDUCE_WINDOW", "STABLEHLO_REDUCE_WINDOW")
def _reduce_windows(call: TfliteCall) -> Tensor:
    """The initial value also fills the padding."""
    builder, x, initial = call.builder, call[0], call.scalar(call[1])
    if call.operator == "REDUCE_WINDOW":
        name = call.choice("ReduceFunction", _FUNCTIONS)
        sizes, strides, dilations = (call.positive(call.sizes(at), _STEP) for at in (2, 3, 4))
    else:
        name, ones = _body(call, "BodySubgraphIndex") or "nothing", [1] * x.rank
        sizes, strides, dilations = (
            call.positive(_numbers(call, f"Window{one}") or ones, _STEP)
            for one in ("Dimensions", "Strides", "Dilations")
        )
        amounts = _numbers(call, "Padding") or [0, 0] * x.rank
        x = _dilated(call, x, _numbers(call, "BaseDilations") or ones, initial)
        x = _padded(call, x, amounts[::2], amounts[1::2], initial)
    kind, taps = _reduction(name, x), [builder.axis(size) for size in sizes]
    counts = (
        maximum((extent - (size - 1) * dilation - 1) // stride + 1, 0)
        for extent, size, stride, dilation in zip(x.shape, sizes, strides, dilations, strict=True)
    )

    def element(at: Indices) -> Expression:
        parts = zip(at, strides, taps, dilations, strict=True)
        term = x[(one * stride + tap * dilation for one, stride, tap, dilation in parts)]
        return accumulate(kind, initial, reduce(kind, term, taps))

    return builder.compute(map(builder.dimension, counts), element)
