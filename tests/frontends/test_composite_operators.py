"""Operators that the specification gives a function body: stability, narrow types, sizes of 1."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import bevel
from tests.support import Graph, assert_close, floats, kernel_kinds

DOUBLE, INT32 = onnx.TensorProto.DOUBLE, onnx.TensorProto.INT32


def check_with_onnx_reference(g, tolerance=1e-5):
    """For opsets that ONNX Runtime does not have yet."""
    expected = ReferenceEvaluator(g.model()).run(None, g.feed)
    assert_close(g.load().run(g.feed), dict(zip(g.outputs, expected, strict=True)), tolerance)


def planned_bytes(g):
    sizes = {name: one.shape for name, one in g.feed.items()}
    return bevel.compile(g.model(), typical_shapes=sizes).manifest.typical_arena_bytes


def test_mean_variance_normalization_far_from_zero_and_in_float16():
    g = Graph(opset=13)
    wide, half = g.normal(2, 3, 16, 16) + 1000, (g.normal(1, 3, 8, 1) * 300).astype(np.float16)
    level = np.full((1, 2, 1, 1), 7, np.float32)
    g.output(*(g.MeanVarianceNormalization(g.input(one)) for one in (wide, half, level)))
    for actual, x, tolerance in zip(g.run(), (wide, half, level), (2e-4, 2e-3, 0), strict=True):
        x, over = x.astype(np.float64), {"axis": (0, 2, 3), "keepdims": True}
        expected = (x - x.mean(**over)) / (x.std(**over) + 1e-9)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_affine_grids_of_one_item_and_of_sizes_from_data():
    g = Graph(opset=20)
    for is_aligned in 0, 1:
        g.output(g.AffineGrid(g.input((1, 2, 3)), [1, 3, 4, 5], align_corners=is_aligned))
        g.output(
            g.AffineGrid(g.input((2, 3, 4)), g.input([2, 1, 2, 3, 4]), align_corners=is_aligned)
        )
    g.output(g.AffineGrid(g.input((1, 2, 3)), [1, 1, 1, 1])).check()


def test_losses_of_one_sample_and_with_ignored_infinities():
    g, weights = Graph(opset=13), floats(0.5, 2, 3)
    for reduction in "none", "sum", "mean":
        scores, labels = g.input((1, 3, 1)), g.input(np.int32([[2]]))
        g.output(g.SoftmaxCrossEntropyLoss(scores, labels, weights, reduction=reduction))
    scores, labels = g.input(np.float32([[-np.inf, 0, 0], [-1, -2, -3]])), g.input([-100, 1])
    half = g.input(np.full((40000, 2), -2, np.float16))
    checked = g.expected()
    g.output(g.NegativeLogLikelihoodLoss(scores, labels, weights, ignore_index=-100))
    g.output(g.NegativeLogLikelihoodLoss(half, g.input(np.ones(40000, np.int64))))
    *actual, ignoring, long = g.run()
    assert_close(dict(zip(checked, actual, strict=True)), checked)
    assert (ignoring, long) == (2, 2)


def test_a_long_running_log_sum_exp_and_one_of_infinities():
    g, special = Graph(opset=29), floats(-np.inf, -np.inf, -1e30, 3, np.inf, np.inf, 1, np.nan, 0)
    long = g.normal(1, 300_000) / 100
    g.output(g.LogCumSumExp(g.input(long, [1, "n"]), axis=1), g.LogCumSumExp(g.input(special)))
    for actual, x in zip(g.run(), (long, special), strict=True):
        with np.errstate(invalid="ignore"):
            expected = np.logaddexp.accumulate(x.astype(np.float64), axis=-1)
        np.testing.assert_allclose(actual, expected, 1e-6, 1e-7)


def test_windows_in_float64_in_integers_and_of_one_element():
    g, references = Graph(opset=17), {"HannWindow": np.hanning, "BlackmanWindow": np.blackman}
    cases = [(name, size) for name in references for size in (0, 1, 400)]
    for name, size in cases:
        g.output(getattr(g, name)(np.int64(size), periodic=0, output_datatype=DOUBLE))
    g.output(
        g.HannWindow(g.input(np.int32(7))), g.BlackmanWindow(np.int64(4), output_datatype=INT32)
    )
    *fixed, from_data, whole = g.run()
    for actual, (name, size) in zip(fixed, cases, strict=True):
        np.testing.assert_allclose(actual, references[name](size), rtol=0, atol=1e-15)
    np.testing.assert_allclose(from_data, np.hanning(8)[:-1], rtol=0, atol=1e-7)
    assert whole.tolist() == [0, 0, 1, 0]


def test_shrinking_integers():
    g = Graph()
    for dtype, low in (np.uint8, 0), (np.int8, -6), (np.int64, -6):
        x = g.input(np.arange(low, 7).astype(dtype))
        g.output(g.Shrink(x, lambd=1.5, bias=1.5), g.Shrink(x, lambd=2.0, bias=-1.0))
    g.check()


def test_cropping_and_padding_to_sizes_of_int32():
    g, x = Graph(), np.arange(12, dtype=np.float32).reshape(4, 3)
    (actual,) = g.output(g.CenterCropPad(g.input(x), g.input(np.int32([1, 6])))).run()
    assert actual.tolist() == [[0, 3, 4, 5, 0, 0]]


def test_grouped_matmul_does_not_copy_weights_for_each_row():
    g = Graph(opset=29)
    groups = g.input(g.random.integers(0, 3, (64, 2)))
    g.output(g.GroupedMatMul(g.input((64, 96)), g.normal(3, 80, 96), groups, transB=1))
    check_with_onnx_reference(g)
    assert planned_bytes(g) < 4 * 80 * 96


@pytest.mark.parametrize("length", [2048, "tokens"])
def test_attention_stores_no_matrix_of_queries_by_keys(length):
    g = Graph(opset=24)
    queries, keys, values = (g.input((1, n, 2048, 8), [1, n, length, 8]) for n in (2, 1, 1))
    mask = g.input(g.normal(1, 2048) > -1, [1, length])
    g.feed[mask][:, :3] = False  # So the first queries see no key.
    g.output(g.Attention(queries, keys, values, mask, is_causal=1))
    q, k, v = (g.feed[one].astype(np.float64) for one in (queries, keys, values))
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / 8**0.5)) * g.feed[mask]
    expected = weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    np.testing.assert_allclose(*g.run(), expected, rtol=0, atol=1e-5)
    assert "attention" in kernel_kinds(bevel.compile(g.model()))
    assert planned_bytes(g) < 2048**2


def test_the_bodies_that_are_expanded_take_float16_and_sizes_of_one():
    def graph_in(dtype):
        g = Graph(opset=29)

        def given(*shape):
            return g.input(g.normal(*shape).astype(np.float16).astype(dtype))

        g.output(g.RotaryEmbedding(given(1, 1, 1, 2), given(1, 1, 1), given(1, 1, 1)))
        g.output(g.CausalConvWithState(given(1, 1, 1), given(1, 1, 3), outputs=2)[0])
        g.output(g.GeGLU(given(1, 9), given(1, 9)), g.SwiGLU(given(1, 9), given(1, 9)))
        heads = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"}
        tokens = (given(1, 1, 1) for _ in range(3))
        return g.output(g.LinearAttention(*tokens, outputs=2, **heads)[0])

    wide = graph_in(np.float32)
    expected = ReferenceEvaluator(wide.model()).run(None, wide.feed)
    for actual, wanted in zip(graph_in(np.float16).run(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 2**-11, 1e-6)
