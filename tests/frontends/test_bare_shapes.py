"""A shape that is given without the name of its input."""

import pytest

import bevel
from tests.support import Graph


def test_it_is_for_the_only_input_even_one_of_unknown_rank():
    g = Graph()
    model = g.output(g.Neg(g.input((2, 3), ["n", 3], name="x"))).model()
    assert bevel.compile(model, shapes=(5, 3)).inputs[0].shape == (5, 3)
    with pytest.raises(bevel.InputError, match="two shapes were given for 'x'"):
        bevel.compile(model, shapes={"": (5, 3), "x": (4, 3)})
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert bevel.compile(model, shapes=[5, 3]).inputs[0].shape == (5, 3)


def test_it_is_refused_where_there_are_several():
    g = Graph()
    g.output(g.Add(g.input((2,), ["n"], name="a"), g.input((2,), ["n"], name="b")))
    with pytest.raises(bevel.InputError, match=r"which of the inputs \['a', 'b'\].*NAME=4"):
        bevel.compile(g.model(), shapes=(4,))
