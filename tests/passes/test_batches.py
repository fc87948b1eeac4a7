"""A batch goes through large layers one item at a time."""

import pytest

import bevel
from tests.support import Graph, assert_close


def network(batch, declared=None):
    g = Graph()
    x = g.input((batch, 3, 96, 96), declared)
    first = g.Relu(g.Conv(x, g.normal(16, 3, 3, 3), pads=[1] * 4))
    second = g.Relu(g.Conv(first, g.normal(16, 16, 3, 3) / 9, pads=[1] * 4))
    joined = g.Conv(g.Concat(first, second, axis=1), g.normal(16, 32, 1, 1))
    pooled = g.MaxPool(joined, kernel_shape=[8, 8], strides=[8, 8])
    return g.output(g.MatMul(g.Flatten(pooled), g.normal(16 * 12 * 12, 10))), joined


def arena_bytes(graph):
    return bevel.compile(graph.model()).manifest.typical_arena_bytes


def test_memory_hardly_grows_with_the_batch():
    many, _ = network(32)
    assert arena_bytes(many) < 1.5 * arena_bytes(network(1)[0])
    many.check(2e-5)


def test_an_open_batch():
    g, _ = network(1, ["batch", 3, 96, 96])
    model = g.load()
    for batch in 1, 5:
        feed = dict.fromkeys(g.feed, g.normal(batch, 3, 96, 96))
        assert_close(model.run(feed), g.expected(feed), 2e-5)
    assert next(iter(model.run(g.normal(0, 3, 96, 96)).values())).shape == (0, 10)


@pytest.mark.parametrize("mix", ["exposed", "reversed", "averaged"])
def test_layers_that_read_other_items_see_them_all(mix):
    g, joined = network(3)
    if mix == "reversed":
        joined = g.Add(joined, g.Slice(joined, [-1], [-9], [0], [-1]))
    if mix == "averaged":
        joined = g.Sub(joined, g.ReduceMean(joined, [0]))
    g.output(joined, g.Conv(joined, g.normal(8, 16, 1, 1))).check(2e-5)


def test_operations_count_every_item():
    one, many = (bevel.compile(network(batch)[0].model()).manifest.kernels for batch in (1, 4))
    each = 2 * (96 * 96 * 16 * (3 * 9 + 16 * 9 + 32) + 16 * 12 * 12 * 10)
    assert [sum(call.typical_operations for call in calls) for calls in (one, many)] == [
        each,
        4 * each,
    ]
