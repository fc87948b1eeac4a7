"""The index simplifier against Python's own integers, on seeded random expressions."""

import itertools
import operator
import random

import pytest

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import maximum, minimum, select
from bevel.compiler.ir.expression import FALSE, ONE, TRUE, ZERO, Opcode, constant, symbol, variable
from bevel.compiler.ir.rewrite import substitute

N, M = symbol("n", "n", 9), symbol("m", "m", 9)
I, J, K, LANE = variable("i", N), variable("j", 12), variable("k", N * M), variable("lane", 4)  # noqa: E741
LEAVES = [N, M, I, J, K, LANE]

MEANINGS = {
    Opcode.FLOOR_DIVIDE: operator.floordiv,
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
    Opcode.NONNEGATIVE: lambda value: value >= 0,
    Opcode.EQUAL: operator.eq,
    Opcode.SELECT: lambda condition, chosen, otherwise: chosen if condition else otherwise,
}


def value_of(node, point):
    if node in point:
        return point[node]
    if node.is_constant:
        return node.attribute
    operands = [value_of(operand, point) for operand in node.operands]
    if node.opcode is Opcode.SUM:
        return sum(map(operator.mul, operands, node.attribute))
    if node.opcode is Opcode.PRODUCT:
        return list(itertools.accumulate(operands, operator.mul))[-1]
    return MEANINGS[node.opcode](*operands)


def random_index(generator, depth):
    """A simplified expression, and a function that works out the unsimplified one."""
    if depth == 0:
        if generator.random() < 0.25:
            number = generator.randint(-9, 17)
            return constant(number), lambda _: number
        leaf = generator.choice(LEAVES)
        return leaf, lambda point: point[leaf]
    (a, first), (b, second) = (random_index(generator, generator.randrange(depth)) for _ in "ab")
    factor = generator.choice([-4, -1, 2, 3, 4, 8, 12])
    divisor = generator.choice([*map(constant, (2, 3, 4, 6, 8, 12, 24)), N, N * M, M + 1, N * 4])
    return generator.choice(
        [
            (a + b, lambda p: first(p) + second(p)),
            (a - b, lambda p: first(p) - second(p)),
            (a * factor + b, lambda p: first(p) * factor + second(p)),
            (a * divisor + b, lambda p: first(p) * value_of(divisor, p) + second(p)),
            (a * b, lambda p: first(p) * second(p)),
            (a // divisor, lambda p: first(p) // value_of(divisor, p)),
            (a % divisor, lambda p: first(p) % value_of(divisor, p)),
            (minimum(a, b), lambda p: min(first(p), second(p))),
            (maximum(a, b), lambda p: max(first(p), second(p))),
            (select(a < b, a, factor), lambda p: first(p) if first(p) < second(p) else factor),
            (
                select(a.equals(b), factor, b),
                lambda p: factor if first(p) == second(p) else second(p),
            ),
        ]
    )


def random_point(generator):
    point = {N: generator.randint(1, 9), M: generator.randint(1, 9)}
    for axis in I, J, K, LANE:
        last = value_of(axis.extent, point) - 1
        point[axis] = generator.choice([0, last, generator.randint(0, last)])
    return point


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_the_value_and_bounds_hold(seed):
    generator = random.Random(seed)
    for _ in range(150):
        simplified, unsimplified = random_index(generator, 5)
        (low, high), is_nonnegative = index.bounds(simplified), index.is_nonnegative(simplified)
        for point in (random_point(generator) for _ in range(25)):
            expected = unsimplified(point)
            assert value_of(simplified, point) == expected, (simplified, point)
            assert low <= expected <= high
            assert expected >= 0 or not is_nonnegative
        fixed = {leaf: constant(value) for leaf, value in point.items()}
        assert substitute(simplified, fixed) is constant(expected)


@pytest.mark.parametrize("extents", [(3, 4, 5), (N, 12, M), (N, (M + 1) // 2, M + 3), (1, N, 1, 7)])
def test_cutting_an_index_and_joining_it_cancels(extents):
    extents = [ZERO + extent for extent in extents]
    position = variable("position", index.product(extents))
    assert index.flatten(index.unflatten(position, extents), extents) is position


def test_joining_indices_and_cutting_them_cancels():
    extents = [constant(12), N, constant(4)]
    assert index.unflatten(index.flatten([J, I, LANE], extents), extents) == [J, I, LANE]


def test_what_all_lanes_share_loses_the_lane():
    assert (4 * J + LANE) // 8 is J // 2
    assert (4 * J + LANE < 16) is (J < 4)


def test_open_extents_decide_conditions():
    assert (I < N) is TRUE
    assert (I * M + M > N * M) is FALSE
    assert (384 * N * M) // (32 * N * M) is constant(12)
    assert index.stride_along(I * M + J, J) is ONE
    assert index.stride_along(J // 2, J) is None
