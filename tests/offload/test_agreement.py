"""Programs that change weights or share buffers get the results of the host's own kernels."""

import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest
from onnx import helper

import bevel.cli.offloading
import bevel.onnxruntime
from bevel.datafiles.images import Normalization
from bevel.offload.layout import INDEX
from tests.support import Graph, assert_close, onnxruntime
from tests.support.hosts import PROVIDER, assignment, outputs_of, session_of

Value = onnxruntime.OrtValue.ortvalue_from_numpy
PLAIN = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL


def on_the_cpu(model, weights):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = PLAIN
    settings.add_session_config_entry("session.disable_prepacking", "1")
    for name, value in weights.items():
        settings.add_initializer(name, value)
    return onnxruntime.InferenceSession(model.SerializeToString(), settings)


def product(seed=0):
    g = Graph(seed=seed)
    return g.output(g.MatMul(g.input((2, 20), name="x"), g.normal(20, 20), name="product"))


def test_replaced_weights_wherever_they_are_read_and_whenever_they_change():
    g, branches = Graph(), [Graph(prefix=name) for name in "abcd"]
    direct, folded, captured = (g.weight(g.normal(20, 20)) for _ in range(3))
    x = g.MatMul(g.input((2, 20)), direct, name="direct")
    x = g.MatMul(g.MatMul(x, g.Neg(folded), name="folded"), g.normal(20, 20))
    for name, (taken, other) in ("captured", branches[:2]), ("own", branches[2:]):
        taken.output(taken.MatMul(x, captured if name == "captured" else g.normal(20, 20)))
        bodies = {"then_branch": taken.graph(), "else_branch": other.output(other.Neg(x)).graph()}
        x = g.If(g.input(np.array(True)), name=name, **bodies)
    names = direct, folded, captured, branches[2].weights[0].name
    arrays = {name: g.normal(20, 20) for name in names}
    weights, model = {name: Value(array) for name, array in arrays.items()}, g.output(x).model()
    ours, theirs = session_of(model, level=PLAIN, weights=weights), on_the_cpu(model, weights)
    assert {"direct", "folded", "captured"} <= assignment(ours)[0][0]
    assert "a weight of its inner graph" in bevel.onnxruntime.report().nodes[-1]["reason"]
    for array in arrays.values():
        assert_close(outputs_of(ours, g.feed), outputs_of(theirs, g.feed))
        array *= 2


def test_a_folder_never_gives_weights_that_the_session_does_not_have(folder, tmp_path, capfd):
    g = product()
    path, name = g.save(tmp_path / "model.onnx"), g.weights[0].name
    weights = {name: Value(new := g.normal(20, 20))}
    replaced = {g.outputs[0]: g.feed["x"] @ new}
    assert_close(outputs_of(session_of(path, folder, weights=weights), g.feed), replaced)
    wrong = {name: Value(new.astype(np.float16))}
    with pytest.raises(Exception, match=r"Bevel: .* is of another type than the model declares"):
        session_of(path, folder, weights=wrong).run(None, g.feed)
    assert_close(outputs_of(session_of(path, folder), g.feed), g.expected())

    index = (folder / INDEX).read_bytes()
    assert_close(outputs_of(session_of(path, folder, weights=weights), g.feed), replaced)
    assert "ONNX Runtime runs subgraph 0, since the session replaces" in capfd.readouterr().err
    assert (folder / INDEX).read_bytes() == index


def save_apart(g, folder):
    folder.mkdir(exist_ok=True)
    (folder / "weights.bin").unlink(missing_ok=True)
    onnx.save(g.model(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx"


def test_external_data_that_changes_under_a_folder(folder, tmp_path):
    first, second = product(), product(seed=1)
    for g in first, second:
        session = session_of(path := save_apart(g, tmp_path), folder)
        assert_close(outputs_of(session, g.feed), g.expected())
    settings, (weight,) = onnxruntime.SessionOptions(), first.weights
    value = Value(onnx.numpy_helper.to_array(weight).copy())
    settings.add_external_initializers([weight.name], [value])
    providers = [(PROVIDER, {"artifacts_folder": str(folder)})]
    session = onnxruntime.InferenceSession(path, settings, providers)
    assert_close(outputs_of(session, first.feed), first.expected())


def test_the_command_fetches_the_data_of_a_model_on_the_hub(folder, tmp_path, monkeypatch):
    hub, snapshot = save_apart(product(), tmp_path / "hub").parent, tmp_path / ("5e" * 20)
    snapshot.mkdir()
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda _, name, revision: shutil.copy(hub / name, snapshot),
    )
    options = {"artifacts_folder": str(folder), "tensor_bits": "32"}
    order = bevel.cli.offloading.OffloadOrder(options, None, Normalization(None, None), {}, [], 1)
    record = bevel.cli.offloading.make_folder("hf:owner/repo/model.onnx", order)
    assert record["subgraphs"][0]["runs"] == 10


def test_fed_weights_shared_buffers_and_outputs_that_are_inputs():
    g = Graph()
    x, weight = g.input((20, 20), name="x"), g.weight(g.normal(20, 20))
    y = g.MatMul(g.Sin(x), weight)
    turned = g.Relu(g.Transpose(g.Cos(x)))
    model = g.output(y, g.Identity(y), g.Identity(x), x, turned).model()
    model.graph.input.append(helper.make_tensor_value_info(weight, 1, (20, 20)))
    ours, theirs = session_of(model), on_the_cpu(model, {})
    assert not assignment(ours)[1]
    for feed in g.feed, g.feed | {weight: g.normal(20, 20)}, g.feed:
        assert_close(outputs_of(ours, feed), outputs_of(theirs, feed))

    binding, both = ours.io_binding(), Value(g.feed["x"].copy())
    binding.bind_ortvalue_input("x", both)
    binding.bind_ortvalue_output(turned, both)
    ours.run_with_iobinding(binding)
    assert_close({turned: both.numpy()}, {turned: outputs_of(theirs, g.feed)[turned]})


def test_a_kv_cache_that_shares_one_buffer_with_its_past():
    g = Graph(opset=24)
    past, new = g.input((2, 2, 6, 8), ["batch", 2, "room", 8], "past"), g.input((2, 2, 1, 8))
    present = g.TensorScatter(past, g.Sin(new), g.input(np.int64([4, 1])))
    ours = session_of(g.output(present, g.Concat(past, new, axis=2)).model())
    assert not assignment(ours)[1]
    assert_close(outputs_of(ours, g.feed), g.expected())

    binding = ours.io_binding()
    values = {name: Value(array.copy()) for name, array in g.feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output(present, values["past"])
    binding.bind_output(g.outputs[1])
    ours.run_with_iobinding(binding)
    assert_close(dict(zip(g.outputs, binding.copy_outputs_to_cpu(), strict=True)), g.expected())
