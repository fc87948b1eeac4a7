"""What ends up in one kernel. Each case is also compared with ONNX Runtime."""

import numpy as np

import bevel
from tests.support import Graph, floats, kernel_operators


def kernels(graph):
    graph.check()
    return kernel_operators(bevel.compile(graph.model()))


def test_bias_norm_residual_and_activation_join_the_convolution():
    g = Graph()
    x = g.Transpose(g.input((1, 6, 6, 16)), perm=[0, 3, 1, 2])
    y = g.Conv(x, g.normal(16, 16, 3, 3), g.normal(16), pads=[1] * 4)
    y = g.BatchNormalization(y, *(np.abs(g.normal(16)) for _ in range(4)))
    g.output(g.Transpose(g.Relu(g.Add(y, x)), perm=[0, 2, 3, 1]))
    assert kernels(g) == [["Transpose", "Conv", "BatchNormalization", "Add", "Relu", "Transpose"]]


def test_normalization_in_pieces_is_one_kernel_and_leaves_the_residual_to_the_product():
    g = Graph()
    x = g.input((2, 5, 24), ["batch", "length", 24])
    y = g.Add(g.MatMul(x, g.normal(24, 24)), x)
    centred = g.Sub(y, g.ReduceMean(y, [-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), 1e-5))
    g.output(g.Mul(g.Div(centred, deviation), g.normal(24)))
    assert kernels(g) == [
        ["MatMul", "Add"],
        ["ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul"],
    ]


def test_producers_store_straight_into_a_concatenation():
    g = Graph()
    x = g.input((7, 16))
    joined = g.Concat(*(g.Relu(g.MatMul(x, g.normal(16, n))) for n in (8, 24)), axis=1)
    g.output(g.MatMul(joined, g.normal(32, 8)))
    assert kernels(g) == [["MatMul", "Relu", "Concat"]] * 2 + [["MatMul"]]


def test_shape_arithmetic_leaves_no_kernel():
    g = Graph()
    x = g.input((2, 3, 8), ["batch", "length", 8])
    shape = g.Concat(g.Slice(g.Shape(x), [0], [2]), [2], g.Div(g.Shape(x, start=2), [2]), axis=0)
    g.output(g.Neg(g.Reshape(x, shape)))
    assert kernels(g) == [["Reshape", "Neg"]]
    assert bevel.compile(g.model()).outputs[0].shape == ("batch", "length", 2, 4)


def test_layers_that_are_alike_share_one_kernel():
    g = Graph()
    x = g.input((4, 16))
    for _ in range(5):
        x = g.Tanh(g.MatMul(x, g.normal(16, 16) / 4))
    calls = bevel.compile(g.output(x).model()).manifest.kernels
    assert (len(calls), len({call.function for call in calls})) == (5, 1)


def test_fusing_does_not_rearrange_arithmetic():
    g = Graph()
    x = g.input(floats(3, 1e8))
    assert g.output(g.Sub(x, g.Add(x, 1.0))).run()[0].tolist() == [-1, 0]


def test_an_intermediate_that_is_also_an_output_keeps_its_value():
    g = Graph()
    y = g.Conv(g.input((1, 3, 5, 5)), g.normal(8, 3, 3, 3))
    g.output(y, g.Relu(g.BatchNormalization(y, *(np.abs(g.normal(8)) for _ in range(4))))).check()
    assert g.run()[0].min() < 0


def test_a_term_that_comes_twice_in_a_sum_counts_twice():
    g = Graph()
    padded = g.Pad(g.input(np.float32([[5]])), [0, 1, 1, 1], 1.5)
    assert g.output(g.ReduceL1(g.Sub(padded, g.input(floats(1))))).run()[0].item() == 6.5


def test_shuffles_whose_indices_overflow_on_the_way():
    g = Graph()
    x = g.input((701, 997))
    for _ in range(30):
        x = g.Reshape(g.Transpose(x), [701, 997])
    g.output(x).check(0)


def test_a_dimension_that_many_inputs_decide():
    g = Graph()
    x = g.Sum(*(g.input((5 if number == 40 else 1,), [None]) for number in range(60)))
    g.output(x).check()


def test_a_chain_of_ten_thousand_nodes():
    g = Graph()
    x = g.input(np.arange(5))
    for _ in range(5000):
        x = g.Neg(g.Add(x, 1))
    assert g.output(x).run()[0].tolist() == [0, 1, 2, 3, 4]
