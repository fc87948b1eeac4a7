"""`outputs=` and `--cut` end a model at its inner tensors, and a refusal names those to end at."""

import json
import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

import bevel
from bevel.cli.commands import app
from tests.support import Graph, assert_close


def detector():
    """Two heads, and a last step that no runtime knows."""
    g = Graph()
    x, limit = g.input((2, 8), name="x"), g.input((1,), name="limit")
    features = g.Relu(g.MatMul(x, g.normal(8, 6)))
    boxes, scores = g.Tanh(features), g.Sigmoid(features)
    g.output(boxes, scores)
    expected = g.expected()
    g.outputs = [g.Neg(g.Decode(boxes, scores, limit, g.Abs(g.normal(3)), domain="vendor"))]
    return g, expected


def suggested_cuts(refusal):
    return shlex.split(str(refusal.value).rpartition("outputs=): ")[2])


def test_a_refusal_names_the_tensors_to_end_at_and_those_compile():
    g, expected = detector()
    with pytest.raises(bevel.UnsupportedError, match=r"vendor\.Decode") as refusal:
        bevel.compile(g.model())
    names = suggested_cuts(refusal)[1::2]
    assert names == list(expected)
    model = g.load(outputs=names)
    assert [one.name for one in model.inputs] == ["x"]
    assert_close(model.run(g.feed["x"]), expected)
    assert bevel.check(g.model(), outputs=names[::-1]).passed


def test_a_refusal_of_one_use_of_an_operator_names_them_too():
    g = Graph()
    before = g.Relu(g.input((2, 3)))
    g.output(g.Cast(before, to=8), other := g.Neg(before))  # To strings.
    with pytest.raises(bevel.UnsupportedError) as refusal:
        bevel.compile(g.model())
    assert suggested_cuts(refusal) == ["--cut", before, "--cut", other]


def test_no_cut_is_suggested_where_no_node_is_at_fault():
    g = Graph()
    g.output(g.Relu(g.input((3,)))).inputs[0].type.tensor_type.ClearField("shape")
    with pytest.raises(bevel.UnsupportedError, match="shapes=") as refusal:
        bevel.compile(g.model())
    assert "--cut" not in str(refusal.value)


def test_each_cut_of_a_file_has_its_own_place_in_the_cache(tmp_path):
    g, expected = detector()
    path = g.save(tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", g.feed["x"])
    for name, wanted in expected.items():
        arguments = ["run", str(path), "--cut", name, "-i", str(tmp_path / "x.npy"), "--json"]
        (output,) = json.loads(CliRunner().invoke(app, arguments).stdout)["outputs"]
        assert output["name"] == name
        np.testing.assert_allclose(output["first"], wanted.flat[: len(output["first"])], atol=1e-6)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"outputs": ["Sigmoid"]}, "no node .* gives a tensor 'Sigmoid'.* Did you mean 'Sigmoid"),
        ({"outputs": []}, "one or more"),
        ({"outputs": [3]}, "one or more"),
        ({"signature": "decode"}, "for a TFLite model"),
    ],
)
def test_slips(keywords, message):
    with pytest.raises(bevel.InputError, match=message):
        bevel.compile(detector()[0].model(), **keywords)
