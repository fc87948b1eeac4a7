"""Nodes that repeat earlier ones are dropped, unless what they read may have changed."""

import numpy as np
import pytest

import bevel
from tests.frontends.test_control import FLOAT, loop
from tests.support import Graph, kernel_operators


def count_of(operator, g):
    g.check()
    return sum(operator in kernel for kernel in kernel_operators(bevel.compile(g.model())))


def test_layers_share_a_lookup_and_its_check():
    g = Graph()
    x, places = g.input((5, 8), ["n", 8]), g.input(np.arange(8))
    table = g.weight(g.normal(20, 8))
    for _ in range(3):
        x = g.MatMul(x, g.Softmax(g.Gather(table, places)))
    assert count_of("Softmax", g.output(x)) == 1
    with pytest.raises(bevel.InputError, match="index 20 is out of range"):
        g.load().run(g.feed | {places: np.arange(13, 21)})


def test_outputs_and_nodes_that_differ_are_kept():
    g = Graph()
    x, y = g.input((8, 8)), g.input((8, 8))
    g.output(g.MatMul(g.Softmax(x, axis=0), y), g.MatMul(g.Softmax(x, axis=1), y))
    g.output(g.Softmax(y), g.Softmax(y))
    assert count_of("Softmax", g) >= 4


def test_what_loops_carry_is_read_anew():
    g = Graph()
    x, weights = g.input((4, 4)), g.weight(g.normal(4, 4))

    def body(b, _, carried):
        first = b.MatMul(b.Softmax(carried), weights)
        (inner,) = loop(b, 2, [carried], [FLOAT], lambda c, _, own: [c.Add(own, first)])
        return [b.MatMul(b.Softmax(inner), weights)]

    assert count_of("Softmax", g.output(*loop(g, 3, [x], [FLOAT], body))) == 2
