"""Finds the outputs that are an input with something appended, and lets them grow in place.

Such an output is stored with a pitch, and the graph reads it in place of the input. The host says
where it lies. If that is the input's memory, the copy from the input is skipped.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, load, rounded_to, select
from bevel.compiler.ir.caches import IN_PLACE, Cache, Extend
from bevel.compiler.ir.expression import TRUE, ZERO, Expression, Load, Opcode, symbol
from bevel.compiler.ir.graph import (
    Compute,
    Elementwise,
    Graph,
    If,
    Measure,
    Node,
    Require,
    Scatter,
    Tensor,
    extent_of,
    tensor_of,
)
from bevel.compiler.ir.patterns import loads_in
from bevel.compiler.ir.remarks import about, holds
from bevel.compiler.ir.rewrite import rewrite_loads
from bevel.compiler.ir.uses import Uses
from bevel.support import limits
from bevel.support.types import INDEX, INT64, DataType


@dataclass(eq=False)
class _Site:
    """The nodes that write an output in one branch of the model."""

    tensor: Tensor
    writers: list[Node]
    past: Tensor | None = None  # The input that the first writer copies, if the rest only add.
    axis: int | None = None  # Along which they add.
    copies: list[Node] = field(default_factory=list)  # That lead from `tensor` to the output.

    @property
    def scatter(self) -> Scatter | None:
        last = self.writers[-1]
        return last if self.past and isinstance(last, Scatter) else None

    @property
    def rounding(self) -> DataType | None:
        """The half type that the past is cast to. If all that is added is rounded to it too, then
        that cast changes nothing in a bound cache."""
        return self.tensor.precision if self.past and _only_rounds(self.writers[0]) else None


def grow_caches_in_place(graph: Graph) -> None:
    finder = _Finder(graph)
    for output in graph.outputs.values():
        sites = finder.sites(output)
        if cache := finder.cache_of(output, sites):
            finder.convert(cache, sites)


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._uses = graph, Uses(graph.nodes)
        self._inputs, self._boundary = set(graph.inputs.values()), graph.boundary
        self._blocks: dict[Node, list[Node]] = {}
        self._branches: dict[Node, If] = {}  # The innermost around a node.
        self._listings: dict[Hashable, Compute] = {}  # All layers scatter to the same positions.
        self._survey(graph.nodes)

    def _survey(self, block: list[Node]) -> None:
        """It stays out of loops, since a cache is extended once in a run."""
        for node in block:
            self._blocks[node] = block
            if isinstance(node, If):
                for side in node.blocks:
                    self._branches |= dict.fromkeys(side, node)
                    self._survey(side)

    def _within(self, node: Node, block: list[Node]) -> Node | None:
        """The node of that block that is or holds this one."""
        if self._blocks.get(node) is block:
            return node
        return self._within(self._branches[node], block) if node in self._branches else None

    def sites(self, tensor: Tensor) -> list[_Site]:
        """None at all if a loop writes it."""
        by_block: dict[int, list[Node]] = defaultdict(list)
        for node in self._uses.writers[tensor]:
            if node not in self._blocks:
                return []
            by_block[id(self._blocks[node])].append(node)
        return [site for nodes in by_block.values() for site in self._followed(tensor, nodes)]

    def _followed(self, tensor: Tensor, writers: list[Node]) -> list[_Site]:
        """Through a copy, to the sites of its source if the past is appended to there."""
        first, source = writers[0], self._copied_by(writers[0])
        if source in self._inputs:
            return [_appending(tensor, writers, source) or _Site(tensor, writers)]
        is_copy = len(writers) == 1 and not _only_rounds(first)
        if source and is_copy and source not in self._boundary:
            block, inner = self._blocks[first], self.sites(source)
            is_local = all(self._within(one, block) for one in self._uses.writers[source])
            if is_local and any(site.past for site in inner):
                return [replace(site, copies=[*site.copies, first]) for site in inner]
        return [_Site(tensor, writers)]

    def _copied_by(self, node: Node) -> Tensor | None:
        """The tensor that it copies, whole, to the start of its output. It may round it."""
        if not isinstance(node, Compute):
            return None
        if not isinstance(value := _unrounded(node), Load):
            return None
        source = tensor_of(value)
        is_plain = value.indices == node.axes == node.destination
        is_plain &= value.guard is TRUE or node.clears_unused
        sizes = zip(map(extent_of, node.axes), source.shape, strict=True)
        return source if is_plain and all(self._are_equal(*pair, node) for pair in sizes) else None

    def _are_equal(self, one: Expression, other: Expression, node: Node) -> bool:
        """A branch may restate a size, once it has checked that the two are equal."""
        if one is other:
            return True
        equal = {one}
        checks = (check.condition for check in self._blocks[node] if isinstance(check, Require))
        pairs = [_sides_of(check) for check in checks if check.opcode is Opcode.EQUAL]
        while more := [pair for pair in pairs if len(pair & equal) == 1 < len(pair)]:
            equal.update(*more)
        return other in equal

    def cache_of(self, output: Tensor, sites: Sequence[_Site]) -> Cache | None:
        pasts = {site.past for site in sites if site.past}
        axes = {site.axis for site in sites if site.axis is not None}
        if len(pasts) != 1 or len(axes) > 1:
            return None
        (past,), axis = pasts, next(iter(axes), None)
        if past not in self._inputs or past.encoding != output.encoding:
            return None
        if len(sites) > 1 and any(site.rounding for site in sites):
            return None  # Another branch may leave values that are not rounded.
        with about(sites[0].writers[0].origins):
            readers = [] if axis is None else self._uses.readers[past]
            is_free = all(self._site_of(one, sites) for one in readers)
            if not holds(is_free, "not in place: another node needs the past as it was"):
                return None
            if not holds(all(map(self._knows_places, sites)), "not in place: it scatters too late"):
                return None
        pitch = symbol(f"pitch_{output.name}", "pitch", limits.TENSOR_BYTES)
        return Cache(past, output, axis, pitch)

    def _knows_places(self, site: _Site) -> bool:
        """Whether the places that it scatters to are worked out before it copies the past."""
        if not site.scatter:
            return True
        block = self._blocks[first := site.writers[0]]
        since = block[block.index(first) : block.index(site.scatter)]
        needed = {tensor for one in site.scatter.indices for tensor in one.sources}
        return not any(isinstance(one, Measure) or needed & set(one.writes) for one in since)

    def _site_of(self, reader: Node, sites: Sequence[_Site]) -> _Site | None:
        """The one whose tensor can stand for the past in that node."""
        for site in (one for one in sites if one.past):
            first = site.writers[0]
            is_steady = not (site.scatter or site.rounding) and self._graph.is_planned(
                *site.tensor.shape
            )
            is_inside = self._within(reader, self._blocks[first])
            if reader is first or (is_steady and is_inside and isinstance(reader, Elementwise)):
                return site
        return None

    def convert(self, cache: Cache, sites: Sequence[_Site]) -> None:
        self._inputs.remove(cache.past)
        tensors = {site.tensor for site in sites}
        for copy in dict.fromkeys(one for site in sites for one in site.copies):
            self._blocks[copy].remove(copy)
            tensors.update(copy.writes)
        self._boundary |= tensors
        self._graph.aliases |= dict.fromkeys(tensors - {cache.present}, cache.present)
        for tensor in tensors:
            tensor.encoding = cache.present.encoding
            if cache.axis is not None and not cache.past.shape[cache.axis].is_constant:
                tensor.pitch = cache.axis, cache.pitch
        readers = [] if cache.axis is None else self._uses.readers[cache.past]
        for site in sites:
            if half := site.rounding:
                for piece in site.writers[1:]:
                    assert isinstance(piece, Elementwise)
                    piece.value = rounded_to(piece.value, half)
            self._extend(cache, site, [one for one in readers if self._site_of(one, sites) is site])

    def _extend(self, cache: Cache, site: _Site, readers: list[Node]) -> None:
        """Before the first of those that read the past, which then read the site's tensor."""
        first = site.writers[0]
        block, nodes = self._blocks[first], list[Node]()
        place = min(block.index(self._within(one, block) or first) for one in [first, *readers])
        positions = None
        if site.scatter and cache.axis is not None:
            listing = _positions_of(site.scatter, cache.axis)
            key = id(block), listing.axes, listing.value
            if self._listings.get(key) not in block[:place]:
                nodes.append(listing)
                self._listings[key] = listing
            positions = self._listings[key].output
        written = [site.tensor, *(one for copy in site.copies for one in copy.writes)]
        nodes.append(Extend(cache, written, bool(site.past), positions, origins=first.origins))
        if site.past:
            block.remove(first)
            nodes.append(If(IN_PLACE.equals(0), [first], origins=first.origins))
        block[place:place] = nodes

        def from_present(one: Load) -> Expression:
            return load(site.tensor, one.indices, one.guard) if one.source is cache.past else one

        for reader in readers:
            if reader is not first:
                reader.rewrite(lambda root: rewrite_loads(root, from_present))


def _only_rounds(node: Node) -> bool:
    return isinstance(node, Compute) and _unrounded(node) is not node.value


def _unrounded(node: Compute) -> Expression:
    """The load that it only rounds to its output's precision, or else its value."""
    if half := node.output.precision:
        for one in loads_in(node.value):
            if one.dtype is half.wide and node.value is select(one.guard, rounded_to(one, half), 0):
                return one
    return node.value


def _sides_of(equality: Expression) -> set[Expression]:
    """Less what both have, as in `keys + 1 == values + 1`."""
    left, right = equality.operands
    if left.dtype is not INDEX:
        return set()
    ours, theirs = index.terms_of(left), index.terms_of(right)
    common = index.from_terms(dict(ours.items() & theirs.items()))
    return {left - common, right - common}


def _appending(tensor: Tensor, writers: list[Node], past: Tensor) -> _Site | None:
    """If the writers after the copy of `past` fill what lies beyond it. The last may scatter."""
    copy, *pieces = writers
    assert isinstance(copy, Compute)
    if not pieces:
        return _Site(tensor, writers, past)
    scatter = pieces.pop() if isinstance(pieces[-1], Scatter) else None
    sizes = list(map(extent_of, copy.axes))
    axes = {at for at, size in enumerate(sizes) if size is not tensor.shape[at]}
    if isinstance(scatter, Scatter):
        if len(scatter.axes) != tensor.rank:
            return None
        axes |= {at for at, one in enumerate(scatter.indices) if one is not scatter.axes[at]}
    if len(axes) != 1:
        return None
    (axis,) = axes
    may_keep_size = scatter and index.bounds(tensor.shape[axis] - sizes[axis])[0] <= 0
    if sizes[axis].is_constant and not may_keep_size:
        return None  # The output could not be bound to the input.
    is_beyond = all(
        isinstance(one, Compute)
        and one.corner
        and index.is_nonnegative(one.corner[axis] - sizes[axis])
        for one in pieces
    )
    is_listed = not isinstance(scatter, Scatter) or _can_list_positions(scatter, axis)
    return _Site(tensor, writers, past, axis) if is_beyond and is_listed else None


def _can_list_positions(scatter: Scatter, axis: int) -> bool:
    """Each must stand for a run of elements, or listing them would cost as much as the scatter."""
    sizes = tuple(map(extent_of, scatter.axes))
    inner = {one for one in scatter.axes[axis + 1 :] if one is not ZERO}
    has_runs = bool(inner) and inner.isdisjoint(scatter.indices[axis].variables)
    return has_runs and sizes[:axis] == scatter.output.shape[:axis]


def _positions_of(scatter: Scatter, axis: int) -> Compute:
    axes = scatter.axes[: axis + 1]
    positions = Tensor(f"{scatter.output.name}_positions", INT64, tuple(map(extent_of, axes)))
    return Compute(positions, axes, cast(scatter.indices[axis], INT64), origins=scatter.origins)
