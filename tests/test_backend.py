import numpy as np
import pytest
from onnx import helper

import bevel
from bevel import backend
from tests.support import Graph


def test_axes_may_change_from_run_to_run():
    g = Graph()
    x = g.normal(3, 4)
    prepared = backend.prepare(g.output(g.ReduceSum(g.input(x), g.input([0]), keepdims=0)).model())
    for axis in 0, 0, 1:
        x = g.normal(3, 4)
        results = prepared.run([x, np.int64([axis])])
        np.testing.assert_allclose(results[g.outputs[0]], x.sum(axis), atol=1e-6)


def test_a_mode_is_compiled_in_and_again_when_it_changes():
    g = Graph()
    prepared = backend.prepare(g.output(g.Dropout(g.input((3,)), 0.5, g.input(False))).model())
    x = g.normal(3)
    np.testing.assert_array_equal(*prepared.run([x, np.array(False)]), x)
    with pytest.raises(bevel.UnsupportedError, match="training mode"):
        prepared.run([x, np.array(True)])


def test_one_node():
    (result,) = backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [np.int32([1, -2])])
    assert result.tolist() == [-1, 2]


def test_what_cannot_run():
    g = Graph()
    model = g.output(g.Relu(g.input((2,)))).model()
    assert backend.is_compatible(model)
    assert not backend.is_compatible(model, "CUDA")
    with pytest.raises(bevel.InputError, match="takes 1 inputs, not 2"):
        backend.run_model(model, [1, 2])
    assert not backend.is_compatible(g.output(g.RandomNormal(shape=[1])).model())
