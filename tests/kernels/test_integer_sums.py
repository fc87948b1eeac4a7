"""Sums of quantized integers past 32 bits, against NumPy in 64."""

import numpy as np
import pytest

import bevel
from tests.support import Graph, kernel_kinds
from tests.support.static import OnHost

MICROSOFT = {"domain": "com.microsoft"}
ZERO, SIGNED_ZERO = np.uint8(0), np.int8(0)


def weights(depth):
    return np.tile(np.int8([127, -128, 1]), (depth, 1))


def products(g, depth, declared, right):
    """Each output, with the step of its quantization or else 0. All inputs are 255."""
    x = g.input(np.full((2, depth), 255, np.uint8), [2, declared])
    ones = g.input(np.ones((2, depth), np.float32), [2, declared])
    step = float(2 * depth)
    both = x, 1 / 255, ZERO, right, 1.0, SIGNED_ZERO
    return {
        g.DynamicQuantizeMatMul(ones, right, 1.0, **MICROSOFT): 0,
        g.MatMulIntegerToFloat(x, right, 1 / 255, 1.0, **MICROSOFT): 0,
        g.MatMul(g.DequantizeLinear(x, 1 / 255), g.DequantizeLinear(right, 1.0)): 0,
        g.QGemm(*both, np.zeros(3, np.int32), **MICROSOFT): 0,
        g.DequantizeLinear(g.QLinearMatMul(*both, step, np.uint8(128)), step, np.uint8(128)): step,
    }


def assert_products(results, steps, depth):
    for name, step in steps.items():
        expected = np.tile(weights(depth).sum(0), (2, 1))
        np.testing.assert_allclose(results[name], expected, rtol=1e-6, atol=0.51 * step)


@pytest.mark.parametrize("depth", [70_000, 1_100_000])
def test_long_products_with_weights(depth):
    g = Graph()
    steps = products(g, depth, depth, g.weight(weights(depth)))
    artifact = bevel.compile(g.output(*steps).model())
    assert_products(bevel.load(artifact).run(g.feed), steps, depth)
    assert artifact.weights.nbytes < 2 * 2 * 16 * depth * len(steps)


def test_a_dynamic_depth():
    g = Graph()
    right = g.input(weights(1), ["k", 3])
    steps = products(g, 70_000, "k", right)
    model = g.output(*steps).load()
    for depth in 70_000, 20_000:
        feed = {name: value[:, :depth] for name, value in g.feed.items()} | {right: weights(depth)}
        assert_products(model.run(feed), steps, depth)


def test_a_convolution_and_a_huge_bias():
    g, step = Graph(), 2.0**25
    for channels, bias in (8000, 0), (20, 2**31 - 1000):
        x = g.input(np.full((1, channels, 3, 4), 255, np.uint8))
        kernel, biases = np.full((3, channels, 3, 3), 127, np.int8), np.full(3, bias, np.int32)
        g.output(g.QLinearConv(x, 1.0, ZERO, kernel, 1.0, SIGNED_ZERO, step, ZERO, biases))
    sums = 8000 * 9 * 255 * 127, 20 * 9 * 255 * 127 + 2**31 - 1000
    for results in g.run(), OnHost(g.model()).run(g.feed).values():
        assert [np.unique(one).item() for one in results] == [round(one / step) for one in sums]


def test_small_weights_keep_a_long_product_in_one_kernel():
    g, depth = Graph(), 100_000
    x = g.input(g.random.integers(0, 256, (2, depth), np.uint8))
    right = np.int8(np.clip(g.normal(depth, 3) * 30, -127, 127))
    g.output(g.MatMulIntegerToFloat(x, right, 1.0, 1.0, **MICROSOFT))
    artifact = bevel.compile(g.model())
    assert kernel_kinds(artifact).count("contract") == 1
    (result,) = bevel.load(artifact).run(g.feed).values()
    np.testing.assert_array_equal(result, np.float32(np.int64(g.feed[x]) @ right))


def test_means_and_the_sums_that_the_specification_wraps():
    g = Graph()
    g.output(g.ReduceMean(g.input(np.full(5, 2**31 - 1, np.int32))))
    g.output(g.MatMulInteger(g.input(np.full((1, 70_000), 255, np.uint8)), weights(70_000)))
    image = g.Expand(g.input(np.full((1, 1, 1, 1), 255, np.uint8)), [1, 1, 3000, 3000])
    g.output(g.QLinearGlobalAveragePool(image, 1.0, ZERO, 1.0, ZERO, **MICROSOFT))
    mean, wrapped, pooled = g.run()
    assert (mean.item(), pooled.item()) == (2**31 - 1, 255)
    np.testing.assert_array_equal(wrapped[0], np.int32(255 * weights(70_000).sum(0)))
