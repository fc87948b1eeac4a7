"""Quantized ONNX against ONNX Runtime with its optimizations off, a layer at a time."""

import numpy as np
import pytest

import bevel
from bevel.compiler.ir.patterns import as_contraction, reductions_in
from bevel.compiler.pipeline import Pipeline
from bevel.options import CompileOptions
from tests.support import Graph, assert_close


def through(g, x, scale, zero_point):
    return g.DequantizeLinear(g.QuantizeLinear(x, scale, zero_point), scale, zero_point)


def weights(g, shape, axis, kind=np.int8, zero=0):
    reach = np.iinfo(kind)
    values = g.random.integers(reach.min, reach.max, shape, kind)
    scales = g.random.uniform(1e-3, 2e-3, () if axis is None else shape[axis]).astype("f")
    return g.DequantizeLinear(
        values, scales, np.full(scales.shape, zero, kind), axis=axis or 0
    ), scales


def assert_within_a_step(g, is_in_integers=None):
    artifact = bevel.compile(g.model())
    for (name, actual), wanted in zip(
        bevel.load(artifact).run(g.feed).items(), g.expected().values(), strict=True
    ):
        gaps = np.abs(actual.astype(int) - wanted)
        assert (actual.dtype, gaps.max() <= 1, gaps.mean() < 0.02) == (wanted.dtype, True, True), (
            name
        )
        assert len(np.unique(wanted)) > 10
    if is_in_integers is not None:
        nodes = Pipeline(CompileOptions.of("host")).optimize(g.model()).all_nodes()
        sums = [one for node in nodes for one in reductions_in(*node.expressions)]
        assert is_in_integers != any(one.dtype.is_float for one in filter(as_contraction, sums))


@pytest.mark.parametrize(
    "zero", [np.uint8(30), np.int8(-7), np.int16(0), np.uint16(30000)], ids=repr
)
@pytest.mark.parametrize("per_channel", [False, True])
def test_layers_between_dequantize_and_quantize(zero, per_channel):
    g, step = Graph(opset=21), 8 / 2 ** (8 * zero.itemsize)
    image, rows = (through(g, g.input(shape), step, zero) for shape in ((2, 10, 9, 9), (3, 7, 700)))

    def finish(result):
        g.output(g.QuantizeLinear(result, 2 * step, zero))

    kernel, scales = weights(g, (12, 10, 3, 3), 0 if per_channel else None)
    bias = g.DequantizeLinear(
        np.arange(-6, 6, dtype=np.int32) * 300, scales * np.float32(step), axis=0
    )
    finish(g.MaxPool(g.Relu(g.Conv(image, kernel, bias, pads=[1] * 4)), kernel_shape=[2, 2]))
    finish(g.Conv(image, weights(g, (10, 1, 3, 3), 0, np.uint8, 120)[0], g.normal(10), group=10))
    finish(g.ConvTranspose(image, weights(g, (10, 4, 2, 2), 1)[0], strides=[2, 2]))
    finish(g.MatMul(rows, weights(g, (700, 20), 1 if per_channel else None)[0]))
    finish(g.Gemm(g.Flatten(rows, axis=2), weights(g, (9, 700), 0)[0], g.normal(9), transB=1))
    finish(g.Add(rows, through(g, g.input((7, 1)), 0.7 * step, zero)))
    finish(g.Add(g.normal(700), rows))
    assert_within_a_step(g, is_in_integers=True)


def test_a_scale_along_the_depth_stays_in_float():
    g = Graph()
    result = g.MatMul(through(g, g.input((9, 30)), 0.03, np.int8(0)), weights(g, (30, 20), 0)[0])
    assert_within_a_step(g.output(g.QuantizeLinear(result, 0.02, np.int8(0))), False)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_linear_operators(shape):
    g = Graph()

    def pair(scale, zero):
        return np.full(shape, scale, "f"), np.full(shape, zero, np.uint8)

    x, kernel = (g.random.integers(0, 256, one, np.uint8) for one in ((1, 9, 8, 8), (7, 9, 3, 3)))
    operands = g.input(x), *pair(0.02, 100), kernel, *pair(0.01, 130), *pair(0.2, 120)
    g.output(g.QLinearConv(*operands, np.arange(7, dtype=np.int32) * 999, pads=[1] * 4))
    g.output(g.QLinearMatMul(*operands[:3], kernel.reshape(-1)[:80].reshape(8, 10), *operands[4:]))
    g.output(g.ConvInteger(operands[0], kernel, g.input(np.uint8(9)), np.uint8(130), pads=[1] * 4))
    assert_within_a_step(g)
    given, *_ = bevel.compile(g.model()).inputs
    assert (given.scale, given.zero_point) == (np.float32(0.02), 100)


def test_dynamic_quantization():
    g = Graph()
    for values in g.normal(5, 40), np.abs(g.normal(5, 40)), np.zeros((5, 40), "f"):
        integers, scale, zero = g.DynamicQuantizeLinear(g.input(values), outputs=3)
        kernel = g.random.integers(-64, 64, (40, 9), np.int8)  # The reference saturates past that.
        g.output(integers, scale, zero, g.MatMulInteger(integers, kernel, zero))
    assert_close(g.load().run(g.feed), g.expected(), 1e-7)


def test_rounding_and_saturation():
    g = Graph()
    values = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 126.5, 1e30, -np.inf, 300])
    g.output(g.QuantizeLinear(g.input(values), 1.0, np.int8(1)))
    assert g.run()[0].tolist() == [1, 3, 3, 1, -1, 127, 127, -128, 127]


def test_check_allows_each_layer_one_step():
    g = Graph()
    x = through(g, g.input((300, 64)), 0.03, np.int8(0))
    for _ in range(12):
        x = through(g, g.MatMul(x, weights(g, (64, 64), 1)[0]), 0.03, np.int8(0))
    comparison = bevel.check(g.output(x).model())
    assert comparison.passed
    assert comparison.outputs[0].error == 0 or "within one step" in comparison.reference


@pytest.mark.parametrize("condition", [False, True])
def test_both_branches_dequantize_one_tensor(condition):
    g = Graph()
    x, sides = g.input(np.arange(40, dtype=np.uint8)), {}
    for name, scale in ("then_branch", 2.0), ("else_branch", 3.0):
        side = Graph(prefix=name)
        sides[name] = side.output(side.DequantizeLinear(x, scale, np.uint8(7))).graph()
    g.output(g.If(g.input(np.array(condition)), **sides)).check()


def test_sums_too_long_for_32_bits():
    def model(declared):
        g, ones = Graph(), np.full((40000, 3), 255, np.uint8)
        operands = g.input(ones.T.copy(), [3, declared]), g.input(ones, [declared, 3])
        return g.output(g.MatMul(*(g.DequantizeLinear(one, 0.01) for one in operands)))

    for depth in 40000, "depth":
        np.testing.assert_allclose(model(depth).run()[0], 40000 * 2.55**2, rtol=1e-6)
