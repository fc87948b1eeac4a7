"""Channels that are constant or never read are not computed, and no result changes."""

import numpy as np
import pytest

import bevel
from tests.support import Graph, assert_close, lowered
from tests.support.static import OnHost

ZERO_POINT = np.uint8(0)


def multiplications(g, target="cortex-m4"):
    return sum(int(call.operations) for call in lowered(g.model(), target).calls) // 2


def check(g):
    g.check(0)
    assert_close(OnHost(g.model()).run(g.feed), g.expected(), 0)


def conv(g, x, shape, live=np.s_[:], read=np.s_[:], bias=64, **attributes):
    """In bytes. Only `live` results have weights, and only for the channels that they `read`."""
    weights = np.zeros(shape, np.int8)
    weights[live, read] = g.random.integers(1, 3, shape)[live, read] * g.random.choice([-1, 1])
    one, scale = np.float32(1), np.float32(16)
    biases = g.random.integers(bias, 2 * bias + 1, shape[0], np.int32) * 16
    operands = x, one, ZERO_POINT, weights, one, np.int8(0), scale, ZERO_POINT, biases
    return g.QLinearConv(*operands, **attributes)


def image(g, channels=4):
    return g.input(g.random.integers(0, 9, (1, channels, 4, 4), np.uint8))


def test_unread_channels_go_through_a_depthwise_layer_and_pooling():
    g = Graph()
    wide = conv(g, conv(g, image(g), (32, 4, 1, 1)), (32, 1, 3, 3), group=32, pads=[1] * 4)
    pooled = g.MaxPool(wide, kernel_shape=[2, 2], strides=[2, 2])
    check(g.output(conv(g, pooled, (4, 32, 1, 1), read=np.s_[3::5])))
    assert multiplications(g) == 16 * 8 * (4 + 9) + 4 * 8 * 4  # Six channels, rounded up.


@pytest.mark.parametrize(("bias", "padding", "kept"), [(64, 0, 4), (64, 1, 16), (0, 1, 4)])
def test_a_constant_goes_into_the_bias_unless_padding_differs_from_it(bias, padding, kept):
    g = Graph()
    x = conv(g, image(g), (16, 4, 1, 1), live=np.s_[1::4], bias=bias)
    x = conv(g, x, (16, 1, 3, 3), bias=bias, group=16, pads=[padding] * 4)
    check(g.output(conv(g, x, (4, 16, 1, 1))))
    assert multiplications(g) == kept * (16 * 4 + (2 + 2 * padding) ** 2 * (9 + 4))


def test_pieces_of_a_concatenation_and_a_flattened_feature_map():
    g = Graph()
    x = image(g)
    pieces = [conv(g, x, (count, 4, 1, 1), live=np.s_[-4:]) for count in (12, 1, 8)]
    weights = g.random.integers(-9, 9, (21 * 16, 5), np.int8)
    check(g.output(g.MatMulInteger(g.Flatten(g.Concat(*pieces, axis=1)), weights)))
    assert multiplications(g) == 16 * 9 * (4 + 5)


def test_both_sides_of_a_residual_keep_what_any_reader_needs():
    g = Graph()
    first = g.Relu(g.Conv(g.input((1, 4, 4, 4)), g.normal(32, 4, 1, 1)))
    inner = g.Conv(g.Slice(first, [24], [32], [1]), g.normal(32, 8, 1, 1))
    g.output(g.Conv(g.Slice(g.Add(first, inner), [8], [16], [1]), g.normal(4, 8, 1, 1))).check()
    assert multiplications(g) == 16 * (16 * 4 + 16 * 8 + 4 * 8)


def test_a_float_weight_of_zero_still_passes_on_an_infinity():
    g = Graph()
    first, second = g.normal(4, 32), g.normal(32, 4)
    first[:, 8:] = second[8:] = 0
    first[0, :8], x = -1, g.normal(3, 4)
    x[1, 0] = np.inf  # The rectifier hides it in the live channels.
    g.output(g.MatMul(g.Relu(g.MatMul(g.input(x), first)), second))
    assert np.isnan(g.run()[0]).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("other", ["Softmax", "Identity", "Transpose"])
def test_another_reader_keeps_every_channel(other):
    g = Graph()
    wide = g.Relu(g.MatMul(g.input((32, 4)), g.normal(4, 32)))
    g.output(g.MatMul(g.Slice(wide, [0], [8], [1]), g.normal(8, 4)))
    g.output(g.Add(wide, getattr(g, other)(wide))).check()


def test_an_open_batch():
    g = Graph()
    wide = g.Tanh(g.Gemm(g.input((5, 4), ["batch", 4]), g.normal(4, 64), g.normal(64)))
    g.output(g.MatMul(g.Slice(wide, [16], [32], [1]), g.normal(16, 4))).check()
    assert bevel.compile(g.model()).manifest.kernels[0].shape == ("batch", 16)
