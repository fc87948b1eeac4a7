"""Follows channels through a graph, and finds those that are constant.

A tensor's *channel axis* is where a GEMM put the columns of its weights. Other nodes pass it on, as
long as they go through the channels in order: all of them, a slice, or flattened with other axes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bevel.compiler.ir import index
from bevel.compiler.ir.evaluate import evaluate
from bevel.compiler.ir.expression import (
    TRUE,
    ZERO,
    Expression,
    Load,
    constant,
    find_all,
    symbols_in,
)
from bevel.compiler.ir.graph import Compute, Graph, Indices, Tensor, extent_of, tensor_of
from bevel.compiler.ir.patterns import Contraction, contraction_in
from bevel.compiler.ir.rewrite import substitute
from bevel.support.types import Array

_MOST_CHANNELS = 2**16  # Bounds the masks, also along a flattened feature map.
_SAMPLE = 4


class Span(NamedTuple):
    """A load or a store that is at `start + variable` along `axes`, taken as one axis."""

    tensor: Tensor
    axes: tuple[int, ...]
    variable: Expression  # ZERO for a single channel.
    start: int
    channel_of: Array  # For each position along `axes`.

    @property
    def channels(self) -> Array:
        """For each value of the variable."""
        return self.channel_of[self.start :][: int(extent_of(self.variable))]


def span_of(tensor: Tensor, axis: int, indices: Indices) -> Span | None:
    """None where the indices do anything else with that axis."""
    if len(indices[axis].variables) > 1:
        return None
    variable = next(iter(indices[axis].variables), ZERO)
    axes = tuple(at for at, one in enumerate(indices) if at == axis or variable in one.variables)
    shape, own = [tensor.shape[at] for at in axes], [indices[at] for at in axes]
    start, count = (index.flatten(own, shape) - variable).known, extent_of(variable).known
    total = index.product(shape).known
    if start is None or not (count and total and 0 <= start <= total - count < _MOST_CHANNELS):
        return None
    if count > _MOST_CHANNELS or own != index.unflatten(variable + start, shape):
        return None
    channel_of = np.unravel_index(np.arange(total), list(map(int, shape)))[axes.index(axis)]
    return Span(tensor, axes, variable, start, channel_of)


@dataclass(eq=False)
class Layer:
    """A node, with those of its accesses that go through channels in order."""

    node: Compute
    gemm: Contraction | None  # Its only reduction, if that is with weights.
    reads: dict[Load, Span]
    written: Span | None = None

    @property
    def spans(self) -> list[Span]:
        return [*self.reads.values(), *filter(None, [self.written])]

    @property
    def column(self) -> Expression:
        return self.written.variable if self.written else ZERO

    @property
    def summed(self) -> Span | None:
        """The channels that the GEMM sums over."""
        span = self.gemm and self.reads.get(self.gemm.left)
        return span if self.gemm and span and span.variable in self.gemm.depth else None

    def columns_reached(self, terms: Array) -> Array:
        """Which of the results can change with these of the summed channels."""
        return _reached(self._weights, terms)

    def terms_reached(self, columns: Array) -> Array:
        """Which of the summed channels can change these results."""
        return _reached(self._weights.swapaxes(0, 1), columns)

    @cached_property
    def _weights(self) -> Array:
        """By column, by summed channel, and by all their other axes."""
        assert self.gemm
        first = [self.column, self.summed.variable if self.summed else ZERO]
        others = sorted(self.gemm.right.variables.difference(first), key=lambda axis: axis.rank)
        if self.gemm.right.dtype.is_float:  # A 0 still turns an infinity into NaN.
            return np.broadcast_to(True, [int(extent_of(axis)) for axis in first])
        return evaluate(self.gemm.right, [*first, *others])


def _reached(weights: Array, chosen: Array) -> Array:
    """Which rows have a weight in the chosen columns. A few columns settle it for nearly all."""
    columns, rest = np.flatnonzero(chosen), tuple(range(1, weights.ndim))
    found = np.asarray(weights[:, columns[:_SAMPLE]].any(rest))
    found[~found] = weights[~found][:, columns].any(rest)
    return found


class Channels:
    """Of the tensors that only `Compute` nodes read and write."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(graph.all_nodes())
        others = (node for node in nodes if not isinstance(node, Compute))
        self._fixed = graph.boundary.union(*(node.own_reads + node.own_writes for node in others))
        self.axes: dict[Tensor, int] = {}
        computes = [node for node in nodes if isinstance(node, Compute)]
        gemms = {node: _gemm_with_weights(node) for node in computes}
        for node in computes:
            self._find_axis(node, gemms[node])
        self.tangled: set[Tensor] = set()  # Some access goes through their channels in another way.
        self.layers = [self._layer(node, gemms[node]) for node in computes]

    def count(self, tensor: Tensor) -> int:
        return int(tensor.shape[self.axes[tensor]])

    def _find_axis(self, node: Compute, gemm: Contraction | None) -> None:
        if node.output in self._fixed or node.output in self.axes:
            return
        if gemm and gemm.columns:
            candidates = [gemm.columns]
        else:
            candidates = [one.indices[axis].variables for one, axis in self._loads(node)]
        for variable, *others in filter(None, candidates):
            if not others and variable in node.axes:
                axis = node.axes.index(variable)
                if 1 < (node.output.shape[axis].known or 0) <= _MOST_CHANNELS:
                    self.axes[node.output] = axis
                    return

    def _loads(self, node: Compute) -> Iterator[tuple[Load, int]]:
        if any(one in self.axes for one in node.value.sources):
            for one in find_all(Load, node.value):
                if (axis := self.axes.get(tensor_of(one))) is not None:
                    yield one, axis

    def _layer(self, node: Compute, gemm: Contraction | None) -> Layer:
        spans = ((one, self._span(tensor_of(one), one.indices)) for one, _ in self._loads(node))
        written = self._span(node.output, node.destination) if node.output in self.axes else None
        return Layer(node, gemm, {one: span for one, span in spans if span}, written)

    def _span(self, tensor: Tensor, indices: Indices) -> Span | None:
        if not (span := span_of(tensor, self.axes[tensor], indices)):
            self.tangled.add(tensor)
        return span


def _gemm_with_weights(node: Compute) -> Contraction | None:
    """Its left operand changes along the sum, and so is not also read outside it."""
    gemm = contraction_in(node)
    if not gemm or gemm.left.variables.isdisjoint(gemm.depth) or symbols_in(gemm.right):
        return None
    return gemm if all(one.data is not None for one in gemm.right.sources) else None


class Values(NamedTuple):
    """For each channel, whether it varies, and otherwise the value of all its elements."""

    varies: Array
    constants: Array  # 0 where it varies.


def values_read(load: Load, span: Span, known: Mapping[Tensor, Values]) -> Values:
    """For each value of the span's variable. Padding makes every constant but 0 vary."""
    channels = span.channels
    if span.tensor not in known:
        return Values(np.ones(len(channels), bool), np.zeros(len(channels), load.dtype.numpy))
    varies, constants = (one[channels] for one in known[span.tensor])
    if load.guard is not TRUE:
        varies = varies | (constants != 0) | np.signbit(constants)
    return Values(varies, np.where(varies, load.dtype.numpy.type(0), constants))


def constant_channels(channels: Channels) -> dict[Tensor, Values]:
    """Of the tensors that have any, and in which one node writes the whole of each channel."""
    pieces: dict[Tensor, list[Layer]] = {}
    for layer in channels.layers:
        pieces.setdefault(layer.node.output, []).append(layer)
    known: dict[Tensor, Values] = {}
    for layer in channels.layers:
        tensor, writers = layer.node.output, pieces[layer.node.output]
        spans = [one.written for one in writers if one.written]
        if layer is not writers[-1] or len(spans) < len(writers):
            continue
        order = np.concatenate([span.channels for span in spans])
        if np.array_equal(order, np.arange(channels.count(tensor))):
            parts = [_values_written(one, known) for one in writers]
            if not all(part.varies.all() for part in parts):
                known[tensor] = Values(*map(np.concatenate, zip(*parts, strict=True)))
    return known


def _values_written(layer: Layer, known: Mapping[Tensor, Values]) -> Values:
    node, column = layer.node, layer.column
    read = {one: values_read(one, span, known) for one, span in layer.reads.items()}
    varies, zeros = _varying(layer, read), np.zeros(int(extent_of(column)), node.output.dtype.numpy)
    if not varies.all():
        stand_ins: dict[Expression, Expression] = {
            one: constant(0, one.dtype) for one in _variable_loads(node)
        }
        for one, values in read.items():
            table = Tensor.constant("constants", values.constants)
            stand_ins[one] = table[layer.reads[one].variable]
        value = substitute(node.value, stand_ins)
        if value.variables <= {column} and not symbols_in(value):
            # A bad index into a table is the run's to report.
            with contextlib.suppress(IndexError):
                return Values(varies, np.where(varies, zeros, evaluate(value, [column])))
    return Values(np.ones_like(varies), zeros)


def _varying(layer: Layer, read: Mapping[Load, Values]) -> Array:
    """Which of the channels that it writes depend on a load that varies."""
    varies = np.zeros(int(extent_of(layer.column)), bool)
    for one in _variable_loads(layer.node):
        is_aligned = one in read and layer.reads[one].variable in (layer.column, ZERO)
        own = read[one].varies if is_aligned else np.True_
        if layer.gemm and one is layer.gemm.left:
            terms = read[one].varies if layer.summed else np.ones(1, bool)
            own = own & layer.columns_reached(terms)
        varies |= own
    return varies


def _variable_loads(node: Compute) -> list[Load]:
    return [one for one in find_all(Load, node.value) if tensor_of(one).data is None]
