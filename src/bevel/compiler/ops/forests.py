"""Decision trees as arrays, and their reduction to one kind of test: a key above a threshold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bevel.compiler.ops.ordered_keys import keys_of
from bevel.errors import ModelError
from bevel.support.types import Array, DataType


class Test(IntEnum):
    """Of a feature against a branch's threshold. The numbers are ONNX's."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


@dataclass(frozen=True)
class Forest:
    """A *link* is the number of a branch, or the complement of the number of a leaf."""

    roots: Array  # A link for each tree.
    # For each branch:
    tests: Array
    features: Array
    thresholds: Array
    passes_nan: Array  # Whether a missing value passes the test.
    links: Array  # Where a row goes if it passes, and if it fails.
    leaves: int
    # For each score. A leaf may have any number, each for one of the `targets`.
    score_leaves: Array
    score_targets: Array
    scores: Array
    targets: int
    members: Mapping[int, Array] = field(default_factory=dict)  # The sets of `Test.MEMBER`.

    @cached_property
    def levels(self) -> list[Array]:
        return levels_of(self.links)

    @cached_property
    def sole_targets(self) -> Array | None:
        """For each tree, if each has scores for just one target, and in every leaf."""
        if not np.array_equal(np.sort(self.score_leaves), np.arange(self.leaves)):
            return None
        by_link = np.empty(len(self.links) + self.leaves, np.int64)  # Leaves count from the end.
        by_link[~self.score_leaves] = self.score_targets
        for level in reversed(self.levels):
            passed, failed = by_link[self.links[level].T]
            if (passed != failed).any():
                return None
            by_link[level] = passed
        return by_link[self.roots]


def levels_of(links: Array) -> list[Array]:
    """All branches, each in a later level than those that lead to it."""
    waiting = np.bincount(links[links >= 0], minlength=len(links))
    levels, level = [], np.flatnonzero(waiting == 0)
    while len(level):
        levels.append(level)
        reached = links[level]
        reached, counts = np.unique(reached[reached >= 0], return_counts=True)
        waiting[reached] -= counts
        level = reached[waiting[reached] == 0]
    if waiting.any():
        raise ModelError("one of its trees has a cycle")
    return levels


class Splits(NamedTuple):
    """Branches that take their second link where the key of a feature is above a threshold."""

    features: Array
    is_nan_above: Array  # NaN has the highest key here, and elsewhere the lowest.
    thresholds: Array
    links: Array


def splits_of(forest: Forest, dtype: DataType) -> Splits:
    """For features of a type. Branches keep their numbers, and those for sets get more below."""
    tests, wanted = forest.tests, forest.thresholds
    with np.errstate(over="ignore"):
        rounded = wanted.astype(dtype.numpy)
    is_strict, passes_above = (
        np.isin(tests, (Test.LT, Test.GTE)),
        np.isin(tests, (Test.GT, Test.GTE)),
    )
    thresholds = keys_of(rounded) - np.where(is_strict, rounded >= wanted, rounded > wanted)
    is_set = (tests >= Test.EQ) | np.isnan(wanted)
    splits = Splits(
        forest.features.copy(),
        (forest.passes_nan == passes_above) & ~is_set,
        thresholds,
        np.where(passes_above[:, None], forest.links[:, ::-1], forest.links),
    )
    return _with_searches(forest, splits, np.flatnonzero(is_set), dtype) if is_set.any() else splits


def _with_searches(forest: Forest, splits: Splits, branches: Array, dtype: DataType) -> Splits:
    """Membership of a set becomes a binary search among the ends of its members."""
    added: list[tuple[int, int, int, int]] = []

    def split(feature: int, cuts: Sequence[int], links: Sequence[int]) -> tuple[int, int, int, int]:
        half = len(cuts) // 2
        below = search(feature, cuts[:half], links[: half + 1])
        return feature, cuts[half], below, search(feature, cuts[half + 1 :], links[half + 1 :])

    def search(feature: int, cuts: Sequence[int], links: Sequence[int]) -> int:
        if not cuts:
            return links[0]
        added.append(split(feature, cuts, links))
        return len(splits.links) + len(added) - 1

    for branch in branches.tolist():
        _, threshold, *links = split(forest.features[branch], *_intervals(forest, branch, dtype))
        splits.thresholds[branch], splits.links[branch] = threshold, links
    more = np.array(added, np.int64).reshape(-1, 4)
    parts = more[:, 0], np.zeros(len(more), bool), more[:, 1].astype(splits.thresholds.dtype)
    return Splits(*map(np.concatenate, zip(splits, (*parts, more[:, 2:]), strict=True)))


def _intervals(forest: Forest, branch: int, dtype: DataType) -> tuple[list[int], list[int]]:
    """The last key of each interval but the highest, and each interval's link."""
    wanted = forest.members.get(branch, forest.thresholds[branch : branch + 1])
    with np.errstate(over="ignore"):
        rounded = wanted.astype(dtype.numpy)
    keys = sorted(set(keys_of(rounded[rounded == wanted]).tolist()))
    passed, failed = forest.links[branch].tolist()
    inside, outside = (failed, passed) if forest.tests[branch] == Test.NEQ else (passed, failed)
    cuts = [cut for key in keys for cut in (key - 1, key)]
    links = [outside, *[inside, outside] * len(keys)]
    missing = passed if forest.passes_nan[branch] else outside
    if missing == outside and cuts:
        return cuts, links
    return [int(dtype.as_integer(signed=True).lowest), *cuts], [missing, *links]
