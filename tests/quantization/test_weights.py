"""Models with narrow weights, judged by ONNX Runtime."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import bevel
from bevel.support import onnx_files
from tests.quantization.test_quantize import float_tflite
from tests.quantization.test_samples import command
from tests.support import Graph, assert_close, decoders, onnxruntime, reference

# Uniform noise of a step's width, where a block's largest weight is about 2.3 deviations.
ERRORS = {4: 0.1, 8: 0.007, "fp16": 0.0003}


def typed(g):
    return onnx.shape_inference.infer_shapes(g.model())


def error_of(actual, expected):
    ours, right = np.float64(actual), np.float64(expected)
    return np.linalg.norm(ours - right) / np.linalg.norm(right)


def judged(result, model, feed):
    """The largest error of an output."""
    proto = result.model_proto
    onnx.checker.check_model(proto, full_check=True)
    assert proto.graph.input == model.graph.input
    ours, right = reference(proto, feed), reference(model, feed)
    assert [(one.dtype, one.shape) for one in ours.values()] == [
        (one.dtype, one.shape) for one in right.values()
    ]
    return max(error_of(ours[name], right[name]) for name in right)


def reasons(result):
    return {one.name: one.reason for one in result.kept}


def every_reader(opset=18):
    g = Graph(opset)
    x, image, ids = g.input((9, 75)), g.input((1, 6, 9, 9)), g.input(np.int64([[3, -1, 0, 7]]))
    return g.output(
        g.MatMul(x, g.normal(75, 33)),
        g.MatMul(g.normal(40, 9), x),
        g.MatMul(x, g.normal(2, 75, 20)),
        g.Gemm(x, g.normal(20, 75), g.normal(20), transB=1, alpha=0.5),
        g.Gemm(g.normal(9, 30), x, g.normal(75), transA=1),
        g.Gather(g.normal(11, 70), ids),
        g.Gather(g.normal(70, 11), ids, axis=1),
        g.Gather(g.normal(11, 32), g.input(np.int64(2))),
        g.Conv(image, g.normal(8, 3, 3, 3), group=2),
        g.ConvTranspose(image, g.normal(6, 5, 3, 3)),
        g.RNN(
            g.input((3, 1, 16)), g.normal(1, 16, 16) / 9, g.normal(1, 16, 16) / 9, hidden_size=16
        ),
    )


@pytest.mark.parametrize(("weights", "opset"), [(4, 21), (8, 9), ("fp16", 13)])
def test_every_kind_of_reader(weights, opset):
    g = every_reader(opset)
    result = bevel.quantize(model := typed(g), weights=weights, int8_activations=False)
    assert len(result.weights) == 12
    assert not result.kept
    assert ERRORS[weights] / 2 < judged(result, model, g.feed) < 1.2 * ERRORS[weights]
    assert all(0.5 < one.error / ERRORS[weights] < 1 for one in result.weights)
    assert result.bytes_after < result.bytes_before * {4: 0.17, 8: 0.3, "fp16": 0.52}[weights]
    ours = bevel.load(bevel.compile(result)).run(g.feed)
    assert_close(ours, reference(result.model_proto, g.feed), 1e-4)


def tied(spelling):
    g = Graph()
    table, ids = g.normal(300, 64), g.input(np.int64([[3, 299, 0, 7]]))
    rows = g.weight(table)
    if spelling == "turned for the lookup":
        rows = g.Transpose(columns := g.weight(table.T))
        del g.weights[0]
    x = g.Tanh(g.Reshape(g.Gather(rows, ids), [4, 64]))
    if spelling == "Gemm":
        return g.output(g.Gemm(x, rows, transB=1))
    if spelling != "turned for the lookup":
        columns = g.Transpose(rows) if spelling == "turned" else g.weight(table.T)
    return g.output(g.MatMul(x, columns))


@pytest.mark.parametrize("spelling", ["turned", "turned for the lookup", "twice", "Gemm"])
def test_a_tied_table_is_stored_once_and_onnx_runtime_fuses_it(spelling, tmp_path):
    g = tied(spelling)
    result = bevel.quantize(model := typed(g), weights=4)
    assert judged(result, model, g.feed) < 0.13
    assert result.model_proto.ByteSize() < 300 * 64 * 4.5 / 8 + 2000
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(result.model_proto.SerializeToString(), options)
    fused = onnx.load(tmp_path / "fused.onnx").graph.node
    assert "MatMulNBits" in {node.op_type for node in fused}
    gathered = {node.output[0] for node in fused if node.op_type == "Gather"}
    assert all(one.input[0] in gathered for one in fused if one.op_type == "DequantizeLinear")


def test_weights_in_functions_constants_and_loops():
    g, body, inner = Graph(), Graph(prefix="body"), Graph(prefix="inner")
    matrix = onnx.numpy_helper.from_array(g.normal(32, 32) / 6)
    result = inner.MatMul("x", inner.Constant(value=matrix))
    function = helper.make_function(
        "local", "Dense", ["x"], [result], inner.nodes, [helper.make_opsetid("", 18)]
    )
    _, going, x = (body.input(one) for one in (np.int64(0), np.array(True), (4, 32)))
    outer = g.weight(g.normal(32, 32) / 6)
    body.output(body.Identity(going), body.MatMul(body.MatMul(x, outer), g.normal(32, 32) / 6))
    start = g.Dense(g.input((4, 32)), domain="local")
    model = g.output(g.Loop(np.int64(2), np.array(True), start, body=body.graph())).model()
    model.functions.append(function)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(g.outputs[0], 1, [4, 32]))
    result = bevel.quantize(model, [g.feed], weights=8)
    assert sorted(one.method for one in result.weights) == ["GPTQ", "rounding", "rounding"]
    assert 1e-3 < judged(result, model, g.feed) < 0.02


def test_old_opsets_keep_their_meaning():
    g = Graph(10)
    x = g.Conv(g.input((2, 8, 5, 5)), np.eye(8, dtype="f").reshape(8, 8, 1, 1))  # Exact at 4 bits.
    scales = np.float32([1, 1, 1.5, 2.5])
    g.output(g.Softmax(x), g.LogSoftmax(x), g.Hardmax(x), *g.Split(x, axis=1, outputs=2))
    g.output(g.Resize(x, scales), g.Resize(x, scales, mode="linear"), g.Resize(x, 1 / scales))
    g.output(g.Clip(x, max=0.5), g.Pad(x, pads=[0, 0, 1, 2] * 2, value=3.0), g.Dropout(x))
    g.output(g.ReduceMean(x, axes=[1]), g.Unsqueeze(x, axes=[0]), g.Slice(x, [1], [2]))
    assert judged(bevel.quantize(model := typed(g), weights=4), model, g.feed) < 1e-6


def test_onnx_runtimes_own_operators_pass_to_the_new_opset():
    g = Graph(14)
    x = g.LayerNormalization(g.input((3, 64)), g.normal(64), g.normal(64))
    x = g.SimplifiedLayerNormalization(g.Gelu(x, domain="com.microsoft"), g.normal(64))
    result = bevel.quantize(g.output(g.MatMul(x, g.normal(64, 9))).model(), weights=8)
    assert_close(reference(result.model_proto, g.feed), g.expected(), 0.02)


@pytest.mark.parametrize("kind", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_float_types_stay_at_the_ends(kind):
    g = Graph(21)
    x, table = g.normal(5, 64).astype(kind), g.normal(64, 48).astype(kind)
    rows = g.Gather(g.Transpose(matrix := g.weight(table)), g.input(np.int64([4]), name="ids"))
    result = bevel.quantize(typed(g.output(g.MatMul(g.input(x), matrix), rows)), weights=8)
    onnx.checker.check_model(result.model_proto, full_check=True)
    ours = bevel.load(bevel.compile(result)).run(g.feed).values()
    for one, right in zip(ours, [np.float64(x) @ np.float64(table), table.T[[4]]], strict=True):
        assert one.dtype == kind
        assert error_of(one, right) < 0.01


@pytest.mark.parametrize("weights", [4, 8, "fp16"])
def test_columns_outside_the_range_of_float16_stay_right(weights):
    g = Graph()
    sizes = np.float32([1e-30, 1e-9, 0, 1, 1e5, 1e30])
    model = typed(g.output(g.MatMul(g.input((200, 256)), g.normal(256, 6) * sizes)))
    result = bevel.quantize(model, weights=weights)
    (ours,), (right,) = (reference(one, g.feed).values() for one in (result.model_proto, model))
    assert not ours[:, 2].any()
    assert max(error_of(ours[:, at], right[:, at]) for at in (0, 1, 3, 4, 5)) < ERRORS[weights]


def test_what_is_left_alone_is_named_with_the_reason():
    g = Graph()
    x, ids = g.input((2, 64)), g.input(np.int64([1, 0]))
    plain, asked, added, infinite, rotary = (g.weight(g.normal(64, 64)) for _ in range(5))
    g.weights[3].raw_data = np.float32(np.inf).tobytes() + g.weights[3].raw_data[4:]
    done, short = g.weight(np.ones((64, 64), np.int8)), g.weight(g.normal(2, 64))
    g.output(*(g.MatMul(x, one) for one in (plain, added, infinite, g.DequantizeLinear(done, 0.5))))
    g.output(g.MatMul(x, asked, name="head"), g.Add(added, 1.0), g.MatMul(g.Transpose(x), short))
    g.output(g.Mul(x, g.Unsqueeze(g.Gather(rotary, ids), [0])))
    result = bevel.quantize(typed(g), weights=4, keep_float="he*")
    assert [one.name for one in result.weights] == [plain]
    assert reasons(result) == {
        asked: "it was asked to stay",
        added: "it is read by Add",
        infinite: "it holds NaN or infinity",
        rotary: "it is a table of factors, as for rotary positions",
        done: "it is quantized already",
        short: "its rows have fewer than 8 weights",
    }
    with pytest.raises(bevel.ModelError, match="quantized already"):
        bevel.quantize(result, weights=4, keep_float=["head"])


def test_an_embedding_that_a_norm_multiplies_is_narrowed_and_only_once():
    g = Graph()
    x = g.Gather(table := g.weight(g.normal(20, 256)), g.input(np.int64([[1, 2]])))
    norm = g.Reciprocal(g.Sqrt(g.ReduceMean(g.Pow(x, 2.0), [-1])))
    result = bevel.quantize(model := typed(g.output(g.Mul(x, norm))), weights=4)
    assert [one.name for one in result.weights] == [table]
    assert judged(result, model, g.feed) < ERRORS[4]
    with pytest.raises(bevel.ModelError, match="quantized already"):  # Its scales are no table.
        bevel.quantize(result, weights=4)


def test_onnx_runtimes_fused_embedding_and_attention():
    g, own = Graph(17), {"domain": "com.microsoft"}
    given = {"input_ids": [1, 5, 7], "token_type_ids": [0, 0, 1], "attention_mask": [1, 1, 0]}
    ids, kinds, mask = (g.input(np.int32([one]), name=name) for name, one in given.items())
    tables = [g.normal(rows, 64) for rows in (50, 16, 2)]
    x, lengths = g.EmbedLayerNormalization(
        ids, kinds, *tables, g.normal(64), g.normal(64), mask, outputs=2, **own
    )
    g.output(g.Attention(x, g.normal(64, 192) / 8, g.normal(192), lengths, num_heads=4, **own))
    result = bevel.quantize(g.model(), [[3, 1, 4]], weights=8)
    assert [one.method for one in result.weights] == ["rounding", "rounding", "GPTQ"]
    expected = reference(result.model_proto, g.feed)
    assert_close(expected, g.expected(), 0.02)
    assert_close(bevel.load(bevel.compile(result)).run(g.feed), expected, 1e-4)


def correlated(random, count, depth):
    mixing = np.random.default_rng(7).standard_normal((depth, depth)) * 0.9 ** np.arange(depth)
    return np.float32(random.standard_normal((count, depth)) @ mixing.T)


def test_data_beats_rounding_on_other_data():
    g = Graph()
    x = g.input(correlated(g.random, 50, 160), ["rows", 160], "x")
    hidden = g.Gemm(x, g.normal(40, 160) / 30, g.normal(40), transB=1)
    g.output(g.MatMul(g.Reshape(g.Add(hidden, hidden), g.Shape(hidden)), g.normal(40, 30)))
    data = [{"x": correlated(g.random, count, 160)[None]} for count in (900, 1100)]
    plain, better = (bevel.quantize(typed(g), one, weights=4) for one in (None, data))
    assert better.bytes_after == plain.bytes_after
    assert judged(better, typed(g), g.feed) < 0.6 * judged(plain, typed(g), g.feed)


def test_data_helps_a_convolution():
    g = Graph()

    def image():
        return correlated(g.random, 400, 24).T.reshape(1, 24, 20, 20).cumsum(3)

    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 2]}
    model = typed(g.output(g.Conv(g.input(image()), g.normal(16, 24, 3, 2), **window)))
    data = [image() for _ in range(8)]
    plain, better = (bevel.quantize(model, one, weights=4) for one in (None, data))
    assert judged(better, model, g.feed) < 0.6 * judged(plain, model, g.feed)


@pytest.mark.parametrize("rows", ["one", "equal", "zero", "huge"])
def test_poor_data_does_little_harm(rows):
    g = Graph()
    model = typed(g.output(g.MatMul(g.input((50, 64), ["rows", 64]), g.normal(64, 40))))
    row = g.normal(1, 1, 64) * (np.arange(64) > 9)
    data = {"one": row, "equal": row.repeat(999, 1), "zero": 0 * row, "huge": 1e30 * row}[rows]
    assert judged(bevel.quantize(model, data, weights=4), model, g.feed) < 0.12


def test_nan_in_the_float_model_names_the_sample():
    g = Graph()
    model = typed(g.output(g.MatMul(g.Sqrt(g.input((1, 8))), g.normal(8, 8))))
    with pytest.raises(bevel.InputError, match=r"sample number 2: .* NaN .*'Sqrt"):
        bevel.quantize(model, [np.ones((1, 8)), -np.ones((1, 8))], weights=4)


@pytest.mark.parametrize("make", [decoders.genai, decoders.merged])
def test_token_ids_alone_calibrate_a_decoder(make):
    g = make()
    texts = [g.random.integers(0, decoders.WORDS, 64) for _ in range(4)]
    plain, better = (bevel.quantize(g.model(), one, weights=4) for one in (None, texts))
    assert all((one.method == "GPTQ") == ("MatMul" in one.operators) for one in better.weights)
    feed = decoders.feed_for(g, g.random.integers(0, decoders.WORDS, (4, 60)))
    errors = [
        error_of(reference(one.model_proto, feed)["logits"], g.expected(feed)["logits"])
        for one in (plain, better)
    ]
    assert errors[1] < errors[0] < 0.3
    fused = onnxruntime.InferenceSession(better.model_proto.SerializeToString())
    assert error_of(fused.run(["logits"], feed)[0], g.expected(feed)["logits"]) < errors[0]
    with pytest.raises(bevel.InputError, match="sample number 2: it has the token 40"):
        bevel.quantize(g.model(), [[1, 2], [3, 40]], weights=4)
    with pytest.raises(bevel.InputError, match="Give its token ids"):
        bevel.quantize(g.model(), "book.txt", weights=4)


def test_a_decoder_of_single_tokens_is_calibrated_as_if_it_took_them_all():
    model, texts = decoders.optimum().model(), np.arange(60).reshape(2, 30) * 7 % decoders.WORDS
    whole = bevel.quantize(model, texts, weights=8)
    for value in model.graph.input[:2]:
        value.type.tensor_type.shape.dim[1].dim_value = 1
    stepwise = bevel.quantize(model, texts, weights=8)
    assert (whole.samples, stepwise.samples) == (2, 60)
    errors = [[one.error for one in result.weights] for result in (whole, stepwise)]
    np.testing.assert_allclose(*errors, rtol=0.01)


def test_a_large_model_has_a_data_file_and_is_written_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "MOST_BYTES_INSIDE", 1000)
    g, source, path = tied("twice"), tmp_path / "float.onnx", tmp_path / "q.onnx"
    g.output(g.Add(g.input((2000,)), g.normal(2000)))
    onnx.save(typed(g), source, save_as_external_data=True, location="other.onnx.data")
    report = json.loads(command("quantize", source, "--weights", 8, "-o", path, "--json").stdout)
    assert report["paths"] == [str(path), f"{path}.data"]
    onnx.checker.check_model(path, full_check=True)
    assert_close(reference(path, g.feed), g.expected(), 0.02)

    def files():
        return {one.name: one.read_bytes() for one in tmp_path.iterdir()}

    def fail(*_):
        raise OSError(28, "No space left on device")

    before, result = files(), bevel.quantize(source, weights=4)
    with pytest.raises(bevel.InputError, match=r"overwrite .*other\.onnx\.data"):
        result.save(tmp_path / "other.onnx")
    monkeypatch.setattr(onnx_files, "_append", fail)
    with pytest.raises(bevel.InputError, match="No space left"):
        result.save(path)
    assert files() == before


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({}, "--data, or .* --weights"),
        ({"weights": 3}, "8, 4 or 'fp16', not 3"),
        ({"weights": 4, "block_size": 48}, "not 48"),
        ({"weights": 4, "max_error": 0.1}, "--max-error is for quantized activations"),
        ({"weights": 4, "bias_correction": False}, "--no-bias-correction is for"),
        ({"weights": 4, "method": "percentile", "percentile": 99}, "--percentile is for"),
        ({"data": [], "bits": 4}, "use --weights 4"),
        ({"weights": 4, "keep_float": "Matmul"}, "Did you mean 'MatMul'"),
        ({"weights": "fp16", "data": []}, "only rounded"),
        ({"weights": 4, "data": []}, "no samples"),
        ({"data": [], "block_size": 32}, "go with --weights"),
    ],
)
def test_choices_that_do_not_fit_are_refused(keywords, words):
    g = Graph()
    with pytest.raises(bevel.InputError, match=words):
        bevel.quantize(g.output(g.MatMul(g.input((1, 8)), g.normal(8, 8))).model(), **keywords)


def test_tflite_is_refused_with_a_remedy():
    with pytest.raises(bevel.UnsupportedError, match="ai-edge-quantizer"):
        bevel.quantize(float_tflite().contents(), weights=4)
