"""Quantized models are judged by ONNX Runtime, on other samples than they were calibrated on."""

import numpy as np
import onnx
import pytest

import bevel
from tests.support import Graph, kernel_kinds, kernel_operators, reference
from tests.support.tflite import Flat


def network(opset=18, has_outlier=False):
    g = Graph(opset)

    def conv(x, outputs, inputs, name, **attributes):
        kernel = g.normal(outputs, inputs, 3, 3) / np.float32(3 * inputs**0.5)
        if has_outlier and name == "second":  # One channel is huge, and the next layer ignores it.
            kernel[0] *= 300
        if has_outlier and name == "third":
            kernel[:, 0] = 0
        return g.Conv(x, kernel, g.normal(outputs) / 9, name=name, pads=[1] * 4, **attributes)

    x = conv(g.input((1, 3, 12, 12), name="x"), 8, 3, "first")
    first = g.Relu(
        g.BatchNormalization(x, *(g.random.uniform(0.5, 1, 8).astype("f") for _ in range(4)))
    )
    x = conv(g.Relu(conv(first, 8, 8, "second")), 8, 8, "third")
    x = g.MaxPool(g.Relu(g.Add(x, first)), kernel_shape=[2, 2], strides=[2, 2])
    x = g.Clip(conv(x, 8, 1, "depthwise", group=8), 0.0, 6.0)
    x = g.Relu(g.Gemm(g.Flatten(x), g.normal(20, 288) / 17, g.normal(20), name="dense", transB=1))
    g.output(g.Add(g.MatMul(x, g.normal(20, 10), name="last"), g.normal(10)))
    model = onnx.shape_inference.infer_shapes(g.model())
    assert model.graph.output[0].HasField("type")
    return model


def samples(count=16, seed=1, shape=(1, 3, 12, 12)):
    return list(np.random.default_rng(seed).standard_normal((count, *shape), np.float32))


def error_of(run, original):
    feeds = samples(
        12, 2, [one.dim_value for one in original.graph.input[0].type.tensor_type.shape.dim]
    )
    ours = np.array([next(iter(run({"x": one}).values())) for one in feeds])
    right = np.array([next(iter(reference(original, {"x": one}).values())) for one in feeds])
    return np.linalg.norm(ours - right) / np.linalg.norm(right)


def judged(result, original):
    onnx.checker.check_model(result.model_proto, full_check=True)
    return error_of(lambda feed: reference(result.model_proto, feed), original)


def precisions(result):
    return {layer.node: layer.precision for layer in result.layers}


@pytest.mark.parametrize(
    ("opset", "method"), [(11, "min-max"), (18, "percentile"), (21, "least-error")]
)
def test_other_runtimes_run_it_and_the_report_is_true(opset, method):
    model = network(opset)
    result = bevel.quantize(model, iter(samples()), method=method)
    error = judged(result, model)
    assert error < 0.04
    assert result.error == pytest.approx(error, rel=0.5)
    assert error_of(bevel.load(bevel.compile(result)).run, model) == pytest.approx(error, rel=0.2)
    assert set(precisions(result).values()) == {"int8"}
    assert not {"BatchNormalization", "Relu"} & {
        node.op_type for node in result.model_proto.graph.node
    }


def test_sixteen_bits_and_layers_in_float():
    model = network(has_outlier=True)
    plain, wide, spared = (
        bevel.quantize(model, samples(), **options)
        for options in ({}, {"bits": 16}, {"keep_float": ["thi*", "MatMul"]})
    )
    assert max(judged(wide, model), judged(spared, model)) < judged(plain, model) / 2
    assert {name for name, one in precisions(spared).items() if one == "float32"} == {
        "third",
        "last",
    }
    with pytest.raises(bevel.InputError, match="Did you mean 'third'"):
        bevel.quantize(model, samples(), keep_float="thrid")


def test_a_largest_error_raises_just_the_sensitive_layer():
    model = network(has_outlier=True)
    result = bevel.quantize(model, samples(), max_error=0.05)
    assert (result.samples, result.samples_set_aside) == (12, 4)
    assert max(result.error, judged(result, model)) <= 0.05
    raised = {
        layer.node
        for layer in result.layers
        if layer.precision != "int8" and layer.operator != "Add"
    }
    assert "third" in raised
    assert not raised & {"first", "depthwise", "dense", "last"}


def test_an_error_that_no_integers_meet():
    g = Graph()
    g.output(g.MatMul(g.input((1, 9)), g.normal(9, 9)))
    with pytest.raises(bevel.InputError, match="only with every layer in float"):
        bevel.quantize(g.model(), samples(shape=(1, 9)), max_error=1e-7)


def test_bias_correction_takes_off_the_mean_error():
    g = Graph()
    kernel = np.full((4, 64), 0.0114, "f")  # Each rounds down by nearly half a step.
    kernel[:, 0] = 1
    g.output(g.Gemm(g.input((1, 64), name="x"), kernel, transB=1))
    data = [one / 9 + 1 for one in samples(shape=(1, 64))]
    with_it, without = (
        bevel.quantize(g.model(), data, bias_correction=one) for one in (True, False)
    )
    right = reference(g.model(), {"x": data[0]})[g.outputs[0]]
    gaps = [
        np.abs(reference(one.model_proto, {"x": data[0]})[g.outputs[0]] - right).max()
        for one in (with_it, without)
    ]
    assert gaps[0] < gaps[1] / 5


def float_tflite():
    f, unit = Flat(), {"strideH": 1, "strideW": 1}
    x, weights = f.input((1, 8, 8, 3)), f.weights((8, 3, 3, 3))
    first = f(
        "CONV_2D",
        [x, weights, f.bias(x, weights, 8)],
        (1, 8, 8, 8),
        "Conv2D",
        inner=True,
        fusedActivationFunction=1,
        **unit,
    )
    weights = f("DEQUANTIZE", [f.weights((1, 3, 3, 8), 3, "float16")], (1, 3, 3, 8), inner=True)
    x = f(
        "DEPTHWISE_CONV_2D",
        [first, weights, f.bias(x, x, 8)],
        (1, 8, 8, 8),
        "DepthwiseConv2D",
        inner=True,
        depthMultiplier=1,
        **unit,
    )
    x = f("SIN", [f("ADD", [x, first], (1, 8, 8, 8), "Add", inner=True)], (1, 8, 8, 8), inner=True)
    x = f("MUL", [x, f.constant(np.arange(8), "float32")], (1, 8, 8, 8), "Mul", inner=True)
    x = f(
        "AVERAGE_POOL_2D",
        [x],
        (1, 7, 7, 8),
        "Pool2D",
        inner=True,
        padding=1,
        filterHeight=2,
        filterWidth=2,
        **unit,
    )
    x = f("FULLY_CONNECTED", [x, f.weights((5, 392)), -1], (1, 5), "FullyConnected")
    f("LOGISTIC", [x], (1, 5))
    return f


@pytest.mark.parametrize(
    "options", [{}, {"bits": 16}, {"max_error": 0.02}, {"keep_float": "CONV_2D"}], ids=str
)
def test_a_float_tflite_model_goes_straight_to_an_artifact(options):
    f = float_tflite()
    model = bevel.load(
        bevel.compile(f.contents(), calibrate=(f.feed() for _ in range(40)), **options)
    )
    feeds, expect = [f.feed() for _ in range(20)], f.reference("litert")
    ours, right = (
        np.array([list(run(feed).values()) for feed in feeds]) for run in (model.run, expect)
    )
    assert (
        1e-4
        < np.linalg.norm(ours - right) / np.linalg.norm(right)
        < (0.025 if options.keys() & {"bits", "max_error"} else 0.07)
    )


@pytest.mark.parametrize("is_tflite", [False, True])
def test_integer_inputs_and_outputs(is_tflite):
    source, shape = (
        (float_tflite().contents(), (1, 8, 8, 3)) if is_tflite else (network(), (1, 3, 12, 12))
    )
    data = samples(shape=shape)
    real, integer = (
        bevel.load(bevel.compile(source, calibrate=data, integer_io=one)) for one in (False, True)
    )
    (given,) = integer.inputs
    assert [(one.name, one.type) for one in (given, *integer.outputs)] == [
        (one.name, "int8") for one in (*real.inputs, *real.outputs)
    ]
    steps = np.clip(
        np.rint(data[0] / np.float32(given.scale)) + given.zero_point, -128, 127
    ).astype(np.int8)
    for info, result in zip(integer.outputs, integer.run(steps).values(), strict=True):
        np.testing.assert_allclose(
            (result.astype(int) - info.zero_point) * info.scale, real.run(data[0])[info.name], 1e-6
        )
    with pytest.raises(bevel.InputError, match="Quantize it first"):
        integer.run(data[0])


@pytest.mark.parametrize("fill", [-1e4, -np.inf])
def test_a_mask_is_no_bias(fill):
    g = Graph()
    mask = np.where(np.tri(6, dtype=bool), 0, fill).astype("f")
    g.output(g.Softmax(g.Add(g.MatMul(g.input((6, 9), name="x"), g.normal(9, 6) / 3), mask)))
    model = onnx.shape_inference.infer_shapes(g.model())
    assert judged(bevel.quantize(model, samples(shape=(6, 9))), model) < 0.03


def test_a_tensor_that_two_kinds_of_layer_read_and_an_output_that_is_read_again():
    g = Graph()
    x = g.input((1, 4, 5, 6), name="x")
    first = g.Conv(x, g.normal(3, 4, 1, 1))
    g.output(first, g.MatMul(x, g.normal(6, 7)), g.Conv(first, g.normal(3, 3, 1, 1)))
    model = onnx.shape_inference.infer_shapes(g.model())
    result = bevel.quantize(model, samples(shape=(1, 4, 5, 6)), integer_io=True)
    onnx.checker.check_model(result.model_proto, full_check=True)
    assert [one.type for one in bevel.compile(result).outputs] == ["int8"] * 3
    assert result.error < 0.03


def detector():
    """A residual block with SiLU, and two heads that are joined."""
    g = Graph()

    def conv(x, outputs, inputs, name):
        return g.Conv(x, g.normal(outputs, inputs, 1, 1) / np.float32(inputs**0.5), name=name)

    def silu(x):
        return g.Mul(x, g.Sigmoid(x))

    x = silu(conv(g.input((1, 8, 12, 12), name="x"), 32, 8, "first"))
    first, second = g.Split(x, axis=1, num_outputs=2, outputs=2)
    total = g.Add(second, silu(conv(second, 16, 16, "inner")), name="residual")
    x = g.Concat(first, total, axis=1, name="stages")
    heads = g.Concat(conv(x, 4, 32, "boxes"), conv(x, 6, 32, "scores"), axis=1, name="heads")
    return onnx.shape_inference.infer_shapes(g.output(g.Sigmoid(heads)).model())


def test_activations_become_tables_and_what_is_joined_is_rounded_once():
    original = detector()
    result = bevel.quantize(original, samples(shape=(1, 8, 12, 12)))
    assert list(precisions(result)) == ["first", "inner", "residual", "boxes", "scores", "heads"]
    assert judged(result, original) < 0.01
    graph = result.model_proto.graph
    constants = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    roundings = [node for node in graph.node if node.op_type == "QuantizeLinear"]
    assert len({float(constants[node.input[1]]) for node in roundings[-3:]}) == 1
    for weights in (one for one in constants.values() if one.ndim == 4):
        pairs = np.abs(np.int32(weights[:, ::2]) + weights[:, 1::2])
        assert 126 <= np.maximum(pairs.max(1), np.abs(weights).max(1)).min() <= pairs.max() <= 128
    artifact = bevel.compile(result)
    kinds = zip(kernel_kinds(artifact), kernel_operators(artifact), strict=True)
    assert [kind for kind, operators in kinds if "Mul" in operators] == ["lookup"] * 3
    assert error_of(bevel.load(artifact).run, original) < 0.01
