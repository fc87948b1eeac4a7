"""A dimension's name is a label: axes of one name need be equal only where a node needs that."""

import numpy as np
import pytest

import bevel
from bevel.runtime.arrays import made_up_inputs
from tests.frontends.test_control import agrees_at, branch
from tests.support import Graph, assert_close, kernel_kinds


def attention_graph():
    g = Graph()
    query, keys, values = (
        g.input((1, 13, 16), ["batch", "sequence", 16], name) for name in ("q", "k", "v")
    )
    scores = g.MatMul(query, g.Transpose(keys, perm=[0, 2, 1]))
    return g.output(g.MatMul(g.Softmax(scores), values, name="weigh"))


def test_queries_and_keys_of_one_name_may_differ():
    g = attention_graph()
    one, many, empty = (2, 1, 16), (2, 13, 16), (2, 0, 16)
    single = (1, 13, 16)
    feeds = [one, many, many], [many, many, many], [empty, many, many], [single, single, many]
    model = agrees_at(g, *feeds, [many, single, single], [single, many, single])
    assert model.inputs[0].shape == model.outputs[0].shape == ("batch", "sequence", 16)
    assert "attention" in kernel_kinds(bevel.compile(g.model()))


def test_sizes_that_a_node_needs_equal_are_refused_if_they_differ():
    g = attention_graph()
    with pytest.raises(bevel.InputError, match="'sequence' is 13 in the input 'k' but 12 in 'v'"):
        g.load().run(g.feed | {"v": g.normal(1, 12, 16)})


def test_each_input_can_be_fixed_to_its_own_size():
    g = attention_graph()
    feed = g.feed | {"q": g.normal(1, 1, 16)}
    model = g.load(shapes={name: value.shape for name, value in feed.items()})
    assert model.outputs[0].shape == (1, 1, 16)
    assert_close(model.run(feed), g.expected(feed))


def test_axes_of_one_name_broadcast_and_concatenate():
    g = Graph()
    x, y = g.input((3, 20), ["n", "width"]), g.input((3, 20), ["n", "width"])
    total = g.Add(x, y)
    flat = g.Reshape(g.Mul(total, x), [-1])
    g.output(total, flat, g.Softmax(total), g.Concat(total, total, axis=1))
    g.output(g.Concat(g.ReduceSum(x, [1]), g.ReduceSum(y, [1]), axis=0))
    pairs = [(3, 20), (3, 20)], [(1, 20), (5, 1)], [(4, 1), (1, 37)], [(0, 9), (1, 9)]
    model = agrees_at(g, *pairs)
    with pytest.raises(bevel.InputError, match=r"Add node.*3.*2"):
        model.run(dict(zip(g.feed, [g.normal(3, 4), g.normal(2, 4)], strict=True)))


def test_two_axes_of_one_input_may_differ():
    g = Graph()
    x = g.input((1, 4, 9, 9), [1, 4, "size", "size"])
    g.output(g.MaxPool(g.Conv(x, g.normal(8, 4, 3, 3)), kernel_shape=[2, 2]))
    agrees_at(g, [(1, 4, 9, 9)], [(1, 4, 5, 12)])


def test_sizes_are_tied_only_on_the_side_that_needs_it():
    g = Graph()
    x, y, flag = g.input((3, 3), [3, "n"]), g.input((3, 3), ["n", 3]), g.input(np.array(True))
    g.output(branch(g, flag, lambda b: b.MatMul(x, y), lambda b: b.MatMul(y, x)))
    model = agrees_at(g, [(3, 5), (5, 3), True], [(3, 5), (7, 3), False])
    with pytest.raises(bevel.InputError, match="MatMul"):
        model.run(dict(zip(g.feed, [g.normal(3, 5), g.normal(7, 3), np.array(True)], strict=True)))


def test_equal_layers_on_axes_of_one_name_share_a_kernel():
    g = Graph()
    for _ in range(3):
        g.output(g.Softmax(g.input((4, 8), ["n", 8])))
    artifact = bevel.compile(g.model())
    assert len({call.function for call in artifact.manifest.kernels}) == 1
    agrees_at(g, [(1, 8), (5, 8), (2, 8)])


def test_a_dimension_that_can_have_only_one_size_takes_it():
    g = Graph()
    x, past = g.input((2, 6), ["rows", "features"], "x"), g.input((3, 4), ["past", "width"], "past")
    g.output(g.Concat(past, g.MatMul(x, g.normal(6, 4)), axis=0))
    model = g.load()
    assert [one.shape for one in model.inputs] == [("rows", 6), ("past", 4)]
    assert_close(model.run(g.feed), g.expected())
    with pytest.raises(bevel.InputError, match=r"MatMul node .* 'features' only .* of 6, not 5"):
        model.run(g.feed | {"x": g.normal(2, 5)})
    feed = made_up_inputs(model.manifest, shapes={"features": 6, "past": (7, 4), "rows": 3})
    assert [one.shape for one in feed.values()] == [(3, 6), (7, 4)]
    with pytest.raises(bevel.InputError, match="'width' only at a size of 4, not 5"):
        made_up_inputs(model.manifest, shapes={"width": 5})


def test_a_size_that_only_a_branch_needs_stays_dynamic():
    g, wide, narrow = Graph(), Graph(prefix="a"), Graph(prefix="b")
    x = g.input((2, 6), [2, "features"], "x")
    sides = (
        one.output(one.MatMul(x, g.normal(n, 4))).graph() for one, n in [(wide, 6), (narrow, 3)]
    )
    is_wide = g.input(np.array(True), name="is_wide")
    g.output(g.If(is_wide, then_branch=next(sides), else_branch=next(sides)))
    model = g.load()
    for feed in g.feed, {"x": g.normal(2, 3), "is_wide": np.array(False)}:
        assert_close(model.run(feed), g.expected(feed))


def test_the_reference_of_a_check_takes_names_as_labels_too():
    g = Graph()
    x, y = g.input((2, 3), ["n", 3]), g.input((5, 3), ["n", 3])
    first = g.ReduceSum(g.Exp(g.Neg(x)), [0])
    g.output(g.ReduceSum(g.Exp(g.Neg(y)), [0]), first)
    result = bevel.check(g.model(), g.feed)
    assert result.passed and result.reference.startswith("ONNX Runtime")
