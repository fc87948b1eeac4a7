"""Rewrites a cache that is extended through views as one plain concatenation.

Some exporters take keys and values out of one stacked past, or transpose it, append to each view,
and put the results back together. Here each view's new piece goes straight to its place in the
whole, and its readers read that. `caches.py` then finds an input with something appended.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.expression import TRUE, ZERO, Expression, Load
from bevel.compiler.ir.graph import (
    Compute,
    Elementwise,
    Graph,
    Indices,
    Node,
    Tensor,
    axes_for,
    extent_of,
    tensor_of,
)
from bevel.compiler.ir.rewrite import bind, rewrite_loads
from bevel.compiler.ir.uses import Uses


class _View(NamedTuple):
    """A concatenation that `copy` puts into a larger or transposed tensor."""

    copy: Compute
    source: Load
    pieces: list[Compute]

    def place(self, indices: Indices) -> Indices:
        """Where its element at `indices` ends up."""
        point = {
            one: at for one, at in zip(self.source.indices, indices, strict=True) if one is not ZERO
        }
        return tuple(bind(one, point) for one in self.copy.destination)

    @property
    def past(self) -> Tensor | None:
        """The tensor from which its first piece takes each element to that same place."""
        first = self.pieces[0]
        if not isinstance(value := first.value, Load) or value.guard is not TRUE:
            return None
        is_in_place = first.destination == first.axes and value.indices == self.place(first.axes)
        return tensor_of(value) if is_in_place else None


def straighten_caches(graph: Graph) -> None:
    uses, inputs, boundary = Uses(graph.nodes), set(graph.inputs.values()), graph.boundary
    for block in graph.blocks():
        local, members = uses.local_to(block) - boundary, set(block)
        for whole in dict.fromkeys(node.output for node in block if isinstance(node, Compute)):
            found = [_view_in(node, uses, local) for node in uses.writers[whole]]
            views = [one for one in found if one and members.issuperset([one.copy, *one.pieces])]
            past = _past_of(whole, views) if len(views) == len(found) else None
            if past and past in inputs and graph.is_planned(*whole.shape):
                _straighten(block, past, views, uses)
                members = set(block)


def _view_in(node: Node, uses: Uses, local: set[Tensor]) -> _View | None:
    if not (isinstance(node, Compute) and isinstance(value := node.value, Load)):
        return None
    source = tensor_of(value)
    pieces = [one for one in uses.writers[source] if isinstance(one, Compute) and one.corner]
    if source not in local or not pieces or pieces != uses.writers[source]:
        return None
    axes = [axis for axis in value.indices if axis is not ZERO]
    is_permuted = len(axes) == len(set(axes)) and {*axes, ZERO} == {*node.axes, ZERO}
    is_whole = is_permuted and tuple(map(extent_of, value.indices)) == source.shape
    # Its pieces move ahead of any check that it fits.
    sizes = zip(map(extent_of, node.axes), node.output.shape, strict=True)
    is_whole &= all(own is room or (own.is_constant and room.is_constant) for own, room in sizes)
    can_follow = all(isinstance(one, Elementwise) for one in uses.readers[source])
    return _View(node, value, pieces) if is_whole and can_follow and value.guard is TRUE else None


def _past_of(whole: Tensor, views: list[_View]) -> Tensor | None:
    """The one that their first pieces copy between them, unless they are plain already."""
    pasts = {view.past for view in views}
    if len(pasts) != 1 or not (past := pasts.pop()):
        return None
    copied = (index.product(map(extent_of, view.pieces[0].axes)) for view in views)
    is_whole = index.combine((count, 1) for count in copied) is past.size
    is_plain = all(view.source.indices == view.copy.destination for view in views)
    are_apart = len({view.source.source for view in views}) == len(views)
    is_longer = (
        sum(one is not other for one, other in zip(past.shape, whole.shape, strict=True)) == 1
    )
    return past if is_whole and is_longer and are_apart and not is_plain else None


def _straighten(block: list[Node], past: Tensor, views: list[_View], uses: Uses) -> None:
    whole, axes = views[0].copy.output, axes_for(past.shape)
    first = min((view.pieces[0] for view in views), key=block.index)
    changes: dict[Node, Node | None] = {}
    for view in views:
        changes |= dict.fromkeys([view.copy, view.pieces[0]])
        for reader in uses.readers[tensor_of(view.source)]:
            reader.rewrite(functools.partial(_reading_whole, view))
        for piece in view.pieces[1:]:
            assert piece.corner
            corner = view.place(piece.corner)
            own = tuple(
                one - start
                for one, start in zip(view.place(piece.destination), corner, strict=True)
            )
            piece.output, piece.axes, piece.corner = whole, own, corner
    changes[first] = replace(
        first, output=whole, axes=axes, value=past[axes], corner=(ZERO,) * past.rank
    )
    block[:] = [kept for node in block if (kept := changes.get(node, node))]


def _reading_whole(view: _View, root: Expression) -> Expression:
    def moved(one: Load) -> Expression:
        if one.source is not view.source.source:
            return one
        return load(view.copy.output, view.place(one.indices), one.guard)

    return rewrite_loads(root, moved)
