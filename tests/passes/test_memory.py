"""The memory planner, on seeded random lifetimes."""

import itertools
import random

import pytest

from bevel.compiler.lowering.arena import Lifetime, plan_arena


def spans(plan, sizes):
    placed = {}
    for buffer, above in plan:
        start = max((placed[other][1] for other in above), default=0)
        placed[buffer] = start, start + sizes[buffer]
    return placed


def random_lifetimes(generator, count, longest):
    firsts = [generator.randrange(count) for _ in range(count)]
    return [
        Lifetime(
            generator.choice([1, 64, 64, 256, 4096]), first, first + generator.randrange(longest)
        )
        for first in firsts
    ]


@pytest.mark.parametrize("seed", range(30))
def test_buffers_alive_together_never_overlap_at_any_sizes(seed):
    generator = random.Random(seed)
    lifetimes = random_lifetimes(generator, *generator.choice([(5, 3), (60, 8), (300, 900)]))
    plan, size = plan_arena(lifetimes)
    planned = [lifetime.size for lifetime in lifetimes]
    assert max(end for _, end in spans(plan, planned).values()) == size
    for sizes in planned, [generator.randrange(1, 5000) for _ in lifetimes]:
        placed = spans(plan, sizes)
        for (one, first), (other, second) in itertools.combinations(enumerate(lifetimes), 2):
            if first.first <= second.last and second.first <= first.last:
                assert placed[one][1] <= placed[other][0] or placed[other][1] <= placed[one][0]


@pytest.mark.parametrize("seed", range(10))
def test_the_arena_is_near_the_most_that_is_alive_at_once(seed):
    lifetimes = random_lifetimes(random.Random(seed), 100, 6)
    alive = [sum(one.size for one in lifetimes if one.first <= t <= one.last) for t in range(110)]
    assert max(alive) <= plan_arena(lifetimes)[1] <= 1.1 * max(alive)


def test_the_plan_stays_linear_when_everything_is_alive_at_once():
    plan, size = plan_arena([Lifetime(64, first, 10_000) for first in range(10_000)])
    assert size == 64 * 10_000
    assert sum(len(above) for _, above in plan) < 20_000
