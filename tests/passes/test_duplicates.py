"""Equal nodes are worked out once."""

import bevel
from tests.support import Graph, kernel_kinds


def test_layers_share_what_they_would_each_work_out():
    g = Graph()
    x = g.input((9, 16))
    g.output(*(g.MatMul(g.Softmax(g.Erf(x)), g.normal(16, 8)) for _ in range(3)))
    assert kernel_kinds(bevel.compile(g.model())).count("rows") == 1
    g.check()


def test_equal_outputs_are_both_written():
    g = Graph()
    x = g.input((9, 16))
    g.output(g.Erf(x), g.Erf(x)).check()
