"""A chain of layers, each of which reads a few lines of the one before for a line of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bevel.compiler.ir.expression import ONE, ZERO, Expression, Load, find_all
from bevel.compiler.ir.graph import Compute, Tensor, extent_of
from bevel.compiler.ir.patterns import contraction_in
from bevel.compiler.passes.slicing import ReceptiveField, Ring, receptive_field, sliced


class Stage(NamedTuple):
    node: Compute
    item_axis: int | None  # Positions in the node's axes. None is for a batch of one.
    line_axis: int

    @property
    def items(self) -> Expression:
        return ONE if self.item_axis is None else self.node.axes[self.item_axis].extent

    @property
    def width(self) -> Expression:
        """The pixels in a line."""
        node, outer = self.node, (self.item_axis, self.line_axis)
        contraction = contraction_in(node)
        channels = contraction.columns | contraction.shared if contraction else ()
        axes = (node.axes[at] for at in _stored_order(node) if at not in outer)
        return next((axis.extent for axis in axes if axis not in channels), ONE)


@dataclass(frozen=True)
class Chain:
    stages: tuple[Stage, ...]
    windows: tuple[ReceptiveField, ...] = ()  # Of each stage but the first, in the one before.

    @classmethod
    def of(cls, nodes: Sequence[Compute]) -> Chain | None:
        chain = cls((stage,)) if (stage := _as_stored(nodes[0])) else None
        for node in nodes[1:]:
            chain = chain and chain.followed_by(node)
        return chain

    @property
    def items(self) -> Expression:
        return self.stages[0].items

    @property
    def lines(self) -> tuple[Expression, ...]:
        return tuple(extent_of(stage.node.axes[stage.line_axis]) for stage in self.stages)

    def followed_by(self, node: Compute) -> Chain | None:
        """None unless the node reads the last result through one window that slides down it."""
        last = self.stages[-1]
        reads = [one for one in find_all(Load, node.value) if one.source is last.node.output]
        if len(reads) != 1 or last != _as_stored(last.node):
            return None
        position = reads[0].indices[last.line_axis]
        item = None if last.item_axis is None else reads[0].indices[last.item_axis]
        if item is not None and (item not in node.axes or extent_of(item) is not last.items):
            return None
        match [axis for axis in node.axes if axis in position.variables]:
            case [axis] if axis is not item and (window := receptive_field(position, axis)):
                item_axis = None if item is None else node.axes.index(item)
                stage = Stage(node, item_axis, node.axes.index(axis))
                return Chain((*self.stages, stage), (*self.windows, window))
        return None

    def for_one_line(self, item: Expression, line: Expression) -> list[Compute]:
        """The nodes, with line buffers between them."""
        of_items: dict[Tensor, Ring] = {}
        of_lines: dict[Tensor, Ring] = {}
        for (node, item_axis, line_axis), window in zip(self.stages, self.windows, strict=False):
            tensor = node.output
            if item_axis is not None:
                tensor = of_items.setdefault(tensor, Ring(tensor, item_axis, 1)).tensor
            of_lines[tensor] = Ring(tensor, line_axis, window.lines, window.low)
        return [
            sliced(
                node if axis is None else sliced(node, axis, item, of_items), side, line, of_lines
            )
            for node, axis, side in self.stages
        ]


def _as_stored(node: Compute) -> Stage | None:
    """A line is the two axes that are stored innermost, which are the width and the channels."""
    tensor = node.output
    is_whole = all(
        extent_of(axis) is extent for axis, extent in zip(node.axes, tensor.shape, strict=True)
    )
    match _stored_order(node):
        case [line, _, _] if is_whole:
            return Stage(node, None, line)
        case [item, line, _, _] if is_whole:
            return Stage(node, item, line)
    return None


def _stored_order(node: Compute) -> list[int]:
    """Of the axes that are longer than 1."""
    return [at for at in node.output.order or range(len(node.axes)) if node.axes[at] is not ZERO]
