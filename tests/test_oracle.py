"""The fuzzer's oracle admits what a good kernel gives, and nothing that is only nearly right."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support import Graph, floats
from tests.support.oracle import fault_in


def admits(g, result):
    return fault_in({g.outputs[0]: result}, g.model(), g.feed) is None


def stock(g):
    """ONNX Runtime's result, which the oracle has to admit."""
    (result,) = g.expected().values()
    assert admits(g, result)
    return result


def changed(result, at, value):
    result = result.copy()
    result[at] = value
    return result


def test_a_small_element_is_judged_by_its_own_magnitude():
    g = Graph()
    result = stock(g.output(g.Exp(g.input(floats(30, -30)))))
    assert not admits(g, changed(result, 1, result[1] * 1.0001))


def test_cancellation_widens_only_the_bounds_that_it_reaches():
    g = Graph()
    g.output(g.ReduceSum(g.input(np.float32([[1e8, 3, -1e8], [1, 3, -1]])), [1], keepdims=0))
    assert admits(g, floats(0, 3))
    assert admits(g, floats(3, 3))
    assert not admits(g, floats(3, 3.0001))


@pytest.mark.parametrize(("function", "is_decided"), [("Erf", False), ("Sign", True)])
def test_a_tie_is_judged_unless_the_last_digit_decides_it(function, is_decided):
    g = Graph()
    g.output(g.ArgMax(getattr(g, function)(g.input(floats(-1, 7, 8)))))
    assert admits(g, np.array([1]))
    assert admits(g, np.array([2])) != is_decided


def test_a_step_is_open_only_for_what_is_on_it():
    g = Graph()
    g.output(g.Floor(g.Exp(g.input(np.log(floats(3, 3.5))))))
    assert admits(g, floats(2, 3))
    assert admits(g, floats(3, 3))
    assert not admits(g, floats(3, 2))


@pytest.mark.parametrize("value", [1e9, np.nan, np.inf])
def test_a_value_reaches_the_windows_that_hold_it_and_no_others(value):
    g = Graph()
    x = changed(g.normal(1, 16, 8, 8), (0, 0, 1, 1), value)
    result = stock(g.output(g.Conv(g.input(x), g.normal(16, 16, 3, 3), pads=[1] * 4)))
    outside, inside = (0, 0, 3, 3), (0, 0, 2, 2)
    for leak in result[outside] + 0.1, np.nan, np.inf:
        assert not admits(g, changed(result, outside, leak))
    assert not admits(g, changed(result, inside, 0))


def test_an_empty_window_gives_exactly_zero():
    g = Graph()
    x = changed(np.zeros((1, 16, 8, 8), np.float32), (0, 0, 1, 1), 1)
    result = stock(g.output(g.Conv(g.input(x), np.ones((16, 16, 3, 3), np.float32))))
    assert not admits(g, changed(result, (0, 0, 3, 3), 1e-20))


def test_a_long_sum_may_not_drift():
    g, terms = Graph(), np.full(2**15, 0.7, np.float32)
    g.output(g.MatMul(g.input(terms), np.ones((len(terms), 1), np.float32)))
    assert admits(g, terms.sum(keepdims=True))  # In pairs.
    assert not admits(g, terms.cumsum()[-1:])  # One by one.


def test_a_variance_may_not_be_a_difference_of_squares():
    g = Graph()
    x = g.normal(4, 64) + 1000
    g.output(g.MeanVarianceNormalization(g.input(x), axes=[1]))
    mean = x.mean(1, keepdims=True)
    assert admits(g, (x - mean) / x.std(1, keepdims=True))
    assert not admits(g, (x - mean) / np.sqrt((x * x).mean(1, keepdims=True) - mean * mean))


def test_float16_is_rounded_at_casts_and_outputs_and_not_between_nodes():
    g, x = Graph(), np.float16([0.3, 400])
    large = np.float16(1000)
    g.output(g.Sub(g.Add(g.input(x), large), large))
    assert admits(g, x)
    assert not admits(g, x + large - large)
    assert not admits(g, x.astype(np.float32))
    g = Graph()
    narrow = g.Cast(g.input(floats(0.3)), to=TensorProto.FLOAT16)
    g.output(g.Cast(narrow, to=TensorProto.FLOAT))
    assert admits(g, x[:1].astype(np.float32))
    assert not admits(g, floats(0.3))


def test_a_shape_must_be_right():
    g = Graph()
    assert not admits(g, stock(g.output(g.Relu(g.input((1, 1)))))[0])
