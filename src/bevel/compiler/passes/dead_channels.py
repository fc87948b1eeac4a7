"""Removes the channels that nothing needs: those never read, and constants that a bias can take.

A variable and the tensors that it goes through keep the same channels, so all indices stay as
plain as they were. A weight of 0 frees a channel only among integers: 0 times infinity is NaN.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import load, reduce, select
from bevel.compiler.ir.evaluate import evaluate
from bevel.compiler.ir.expression import (
    ZERO,
    Expression,
    Load,
    Opcode,
    Reduce,
    Reduction,
    Variable,
    constant,
    find,
    find_all,
    symbols_in,
    variable,
    walk,
)
from bevel.compiler.ir.graph import Graph, Shape, Tensor, tensor_of
from bevel.compiler.ir.patterns import reductions_in
from bevel.compiler.ir.remarks import about, remark
from bevel.compiler.ir.rewrite import rewrite_loads, substitute
from bevel.compiler.ops.sizes import replaced
from bevel.compiler.passes.channels import (
    Channels,
    Layer,
    Span,
    Values,
    constant_channels,
    span_of,
    values_read,
)
from bevel.support.types import Array

Masks = dict[Expression, Array]  # For each variable of a layer, the values that it keeps.


def remove_dead_channels(graph: Graph, multiple: int) -> None:
    """What remains of an axis is a `multiple` of channels, or all of them."""
    channels = Channels(graph)
    known = constant_channels(channels)
    liveness = _Liveness(channels, known)
    liveness.round_up(multiple)
    kept = {tensor: mask for tensor, mask in liveness.kept.items() if not mask.all()}
    shrinker = _Shrinker(channels, kept)
    for layer in channels.layers:
        if any(span.tensor in kept for span in layer.spans):
            masks = {one: mask for one, mask in liveness.masks(layer).items() if not mask.all()}
            _fold_constants(layer, masks, known)
            shrinker.shrink(layer, masks)
    for tensor, shape in shrinker.shapes.items():
        tensor.shape = shape


class _Liveness:
    """The channels to keep, which grow from none until every layer has what it needs."""

    def __init__(self, channels: Channels, known: Mapping[Tensor, Values]) -> None:
        self._layers, self._known = [one for one in channels.layers if one.spans], known
        self.kept = {
            tensor: np.full(channels.count(tensor), tensor in channels.tangled)
            for tensor in channels.axes
        }
        self._users: dict[Tensor, list[Layer]] = defaultdict(list)
        for layer in self._layers:
            for span in layer.spans:
                self._users[span.tensor].append(layer)
        self._free = {layer: _free_variables(layer) for layer in self._layers}
        self._settle(self._layers)

    def masks(self, layer: Layer) -> Masks:
        masks: Masks = {}
        for span in layer.spans:
            others = masks.get(span.variable, span.variable not in self._free[layer])
            masks[span.variable] = self.kept[span.tensor][span.channels] | others
        if layer.gemm and (summed := layer.summed) and not masks[summed.variable].all():
            varies = values_read(layer.gemm.left, summed, self._known).varies
            columns = masks[layer.column] if layer.written else np.ones(1, bool)
            masks[summed.variable] |= varies & layer.terms_reached(columns)
        return masks

    def round_up(self, multiple: int) -> None:
        """From the end, since one more result can need more of the layer before."""
        is_settled = False
        while not is_settled:
            is_settled = True
            for layer in reversed([one for one in self._layers if not self._is_whole(one)]):
                for axis, mask in self.masks(layer).items():
                    missing = -mask.sum() % multiple if mask.any() else multiple
                    if missing and not mask.all():
                        mask[np.flatnonzero(~mask)[:missing]] = True
                        self._settle(self._keep(layer, {axis: mask}))
                        is_settled = False
                        break

    def _is_whole(self, layer: Layer) -> bool:
        return all(self.kept[span.tensor].all() for span in layer.spans)

    def _settle(self, layers: Iterable[Layer]) -> None:
        pending = dict.fromkeys(layers)
        while pending:
            if not self._is_whole(layer := pending.popitem()[0]):
                pending |= dict.fromkeys(self._keep(layer, self.masks(layer)))

    def _keep(self, layer: Layer, masks: Masks) -> list[Layer]:
        """Returns the layers to look at again."""
        affected = []
        for span in (one for one in layer.spans if one.variable in masks):
            kept, needed = self.kept[span.tensor], span.channels[masks[span.variable]]
            if not kept[needed].all():
                kept[needed] = True
                affected += self._users[span.tensor]
        return affected


def _free_variables(layer: Layer) -> set[Expression]:
    """Those that can lose values, since they only ever pick a channel or a channel's constants."""
    value = layer.node.value
    free = {span.variable for span in (layer.written, layer.summed) if span} - {ZERO}
    roots = [value, *(one.term for one in reductions_in(value))]
    for one in find_all(Load, value):
        spans = [layer.reads[one]] if one in layer.reads else _constant_spans(one, free)
        spanned = {axis for span in spans for axis in span.axes}
        roots += [one.guard, *(at for axis, at in enumerate(one.indices) if axis not in spanned)]
    return free.difference(walk(roots, lambda node: not isinstance(node, Load | Reduce)))


def _constant_spans(access: Load, variables: Iterable[Expression]) -> list[Span]:
    tensor, indices = tensor_of(access), access.indices
    axes = (at for at, one in enumerate(indices) if not one.variables.isdisjoint(variables))
    spans = (span_of(tensor, axis, indices) for axis in axes if tensor.data is not None)
    return [span for span in spans if span and len(span.axes) == 1]


def _fold_constants(layer: Layer, masks: Masks, known: Mapping[Tensor, Values]) -> None:
    """Adds what the channels that a sum loses gave to it."""
    node, gemm, span = layer.node, layer.gemm, layer.summed
    if not (gemm and span and span.variable in masks):
        return
    # Those that stay count as 0, and must not meet a weight that is infinite.
    is_lost = Tensor.constant("lost", ~masks[span.variable])[span.variable]
    constants = values_read(gemm.left, span, known).constants
    left = Tensor.constant("constants", constants)[span.variable]
    bias = reduce(Reduction.SUM, select(is_lost, left * gemm.right, 0), gemm.depth)
    axes = [axis for axis in node.axes if axis in bias.variables]
    if not evaluate(bias, axes).any():
        return
    whole: Expression = gemm.reduction
    for addition in () if bias.dtype.is_float else find(Opcode.ADD, node.value):
        first, second = addition.operands
        if first is gemm.reduction and _is_table(second, axes):
            whole, bias = addition, bias + second
            break
    folded = Tensor.constant(f"{node.output.name}_bias", evaluate(bias, axes))
    total = gemm.reduction + folded[axes]
    node.value = substitute(node.value, {gemm.reduction: total, whole: total})


def _is_table(value: Expression, axes: Iterable[Expression]) -> bool:
    is_known = all(one.data is not None for one in value.sources) and not symbols_in(value)
    return is_known and value.variables <= set(axes)


class _Shrinker:
    def __init__(self, channels: Channels, kept: Mapping[Tensor, Array]) -> None:
        self._axes, self._kept = channels.axes, kept
        self._constants: dict[tuple[Tensor, int, bytes], Tensor] = {}  # Shared ones stay shared.
        self.shapes: dict[Tensor, Shape] = {
            tensor: replaced(tensor.shape, channels.axes[tensor], constant(mask.sum()))
            for tensor, mask in kept.items()
        }

    def shrink(self, layer: Layer, masks: Masks) -> None:
        node = layer.node
        shorter = {one: variable(Variable.of(one).name, int(masks[one].sum())) for one in masks}
        value = rewrite_loads(node.value, lambda one: self._load(one, masks, shorter))
        node.value = substitute(value, shorter)
        node.axes = tuple(shorter.get(axis, axis) for axis in node.axes)
        if (span := layer.written) and node.corner:
            node.corner = replaced(node.corner, span.axes[0], constant(self._start(span)))
        if (mask := masks.get(layer.column)) is not None:
            with about(node.origins):
                remark(f"only {mask.sum()} of its {mask.size} channels are computed")

    def _load(
        self, access: Load, masks: Masks, shorter: Mapping[Expression, Expression]
    ) -> Expression:
        tensor, indices = tensor_of(access), list(access.indices)
        if tensor in self._kept:
            span = span_of(tensor, self._axes[tensor], access.indices)
            assert span
            position = shorter.get(span.variable, span.variable) + self._start(span)
            shape = [self.shapes[tensor][axis] for axis in span.axes]
            for axis, at in zip(span.axes, index.unflatten(position, shape), strict=True):
                indices[axis] = at
        for span in _constant_spans(access, masks):
            tensor = self._taken(tensor, span.axes[0], span.channels[masks[span.variable]])
            indices[span.axes[0]] = shorter[span.variable]
        return load(tensor, indices, access.guard)

    def _start(self, span: Span) -> int:
        kept = self._kept.get(span.tensor)
        return span.start if kept is None else int(kept[span.channel_of[: span.start]].sum())

    def _taken(self, tensor: Tensor, axis: int, positions: Array) -> Tensor:
        if (key := (tensor, axis, positions.tobytes())) not in self._constants:
            assert tensor.data is not None
            name = f"{tensor.name}_{len(self._constants)}"
            self._constants[key] = Tensor.constant(name, tensor.data.take(positions, axis))
        return self._constants[key]
