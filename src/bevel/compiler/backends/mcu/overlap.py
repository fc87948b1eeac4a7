"""Places buffers of fixed sizes in the smallest arena, letting an output lie over a dying input.

A kernel that goes forwards can write a little below where it reads, and one that goes backwards a
little above. A chain of layers therefore runs nearly in place, turning round at the arena's ends.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bevel.compiler.lowering.arena import Lifetime, offsets_apart

_EFFORT = 40_000  # The layouts kept at each buffer, times the buffers alive there, over all.
_WIDEST_SEARCH = 64


class Overlap(NamedTuple):
    """The least distance between the starts of an output and an input."""

    below: int  # With the tasks in order.
    above: int  # With them in reverse.


class Sharing(NamedTuple):
    output: int
    inputs: Mapping[int, Overlap]
    group: int  # In reverse, this many tasks are done at a time.


class Layout(NamedTuple):
    size: int
    offsets: Sequence[int]
    backwards: Sequence[int]  # The steps that go in reverse.


class _Choice(NamedTuple):
    """One buffer's place, after those of `before`."""

    before: _Choice | None
    buffer: int
    offset: int
    is_backwards: bool
    reversals: int


def plan_overlapping(
    lifetimes: Sequence[Lifetime], sharings: Mapping[int, Sharing], alignment: int
) -> Layout:
    """`sharings` are by step. Sizes are multiples of `alignment`."""
    offsets = offsets_apart(lifetimes)
    best, search = _layout(lifetimes, offsets, []), _Search(lifetimes, sharings, alignment)
    too_small = max((one.size for one in lifetimes), default=0) - alignment
    while search.width and best.size - too_small > alignment:
        limit = (best.size + too_small) // 2 // alignment * alignment
        if found := search.within(limit):
            best = found
        else:
            too_small = limit
    return best


def _layout(lifetimes: Sequence[Lifetime], offsets: Sequence[int], backwards: list[int]) -> Layout:
    ends = (offset + one.size for offset, one in zip(offsets, lifetimes, strict=True))
    return Layout(max(ends, default=0), offsets, backwards)


class _Search:
    """Takes buffers in order of birth, and keeps several layouts of those that are alive."""

    def __init__(
        self, lifetimes: Sequence[Lifetime], sharings: Mapping[int, Sharing], alignment: int
    ) -> None:
        self._lifetimes, self._alignment = lifetimes, alignment
        self._sharings = {one.output: one for one in sharings.values()}
        sized = (at for at, one in enumerate(lifetimes) if one.size)
        self._order = sorted(sized, key=lambda at: (lifetimes[at].first, -lifetimes[at].size))
        self._alive: list[list[int]] = []  # Before each.
        alive: list[int] = []
        room = _EFFORT
        for buffer in self._order:
            alive = [one for one in alive if lifetimes[one].last >= lifetimes[buffer].first]
            self._alive.append(alive)
            alive, room = [*alive, buffer], room - len(alive) - 1
            if room < 0:
                break
        self.width = min(_EFFORT // max(_EFFORT - room, 1), _WIDEST_SEARCH)

    def within(self, limit: int) -> Layout | None:
        layouts: list[tuple[dict[int, int], _Choice | None]] = [({}, None)]
        for buffer, alive in zip(self._order, self._alive, strict=True):
            distinct: dict[tuple[int, ...], _Choice | None] = {}
            for offsets, choice in layouts:
                distinct.setdefault(tuple(offsets[one] for one in alive), choice)
            layouts = [
                (placed | {buffer: choice.offset}, choice)
                for key, before in itertools.islice(distinct.items(), self.width)
                for placed in [dict(zip(alive, key, strict=True))]
                for choice in self._choices(buffer, placed, before, limit)
            ]
            layouts.sort(key=lambda pair: pair[1].reversals if pair[1] else 0)
        return self._unwound(layouts[0][1]) if layouts else None

    def _choices(
        self, buffer: int, placed: Mapping[int, int], before: _Choice | None, limit: int
    ) -> Iterator[_Choice]:
        """The ends of each free stretch."""
        highest, reversals = limit - self._lifetimes[buffer].size, before.reversals if before else 0
        for is_backwards in (False, True) if buffer in self._sharings else (False,):
            taken = [self._between(buffer, *pair, is_backwards) for pair in placed.items()]
            for offset in dict.fromkeys([0, highest, *itertools.chain(*taken)]):
                if 0 <= offset <= highest and not any(low < offset < high for low, high in taken):
                    yield _Choice(before, buffer, offset, is_backwards, reversals + is_backwards)

    def _between(self, buffer: int, other: int, start: int, is_backwards: bool) -> tuple[int, int]:
        """The buffer may start at these two offsets, but not between them."""
        below, above = self._lifetimes[buffer].size, self._lifetimes[other].size
        sharing = self._sharings.get(buffer)
        if overlap := sharing and sharing.inputs.get(other):
            if is_backwards:
                above = min(above, self._aligned(overlap.above))
            else:
                below = min(below, self._aligned(overlap.below))
        return start - below, start + above

    def _aligned(self, size: int) -> int:
        return -(-size // self._alignment) * self._alignment

    def _unwound(self, choice: _Choice | None) -> Layout:
        offsets, backwards = [0] * len(self._lifetimes), []
        while choice:
            offsets[choice.buffer] = choice.offset
            backwards += [self._lifetimes[choice.buffer].first] * choice.is_backwards
            choice = choice.before
        return _layout(self._lifetimes, offsets, backwards)
