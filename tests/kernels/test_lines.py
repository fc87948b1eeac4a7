"""Chains of layers with large feature maps share a kernel, and agree with ONNX Runtime."""

import pytest

import bevel
from tests.support import Graph, assert_close, compile_for, kernel_kinds
from tests.support.machines import every_target, run_guarded, runnable

WINDOWS = {
    "depthwise": {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]},
    "strided": {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [0, 0, 1, 1]},
    "dilated": {"kernel_shape": [3, 2], "dilations": [2, 1], "pads": [5, 0, 3, 1]},
    "pool with gaps": {"kernel_shape": [2, 2], "strides": [3, 2]},
    "pool": {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
}


def pointwise(g, x, depth, channels):
    return g.Conv(x, g.normal(channels, depth, 1, 1), g.normal(channels))


def sliding(g, x, name, channels):
    window = WINDOWS[name]
    if "pool" in name:
        return g.MaxPool(x, **window)
    return g.Conv(x, g.normal(channels, 1, *window["kernel_shape"]), group=channels, **window)


def layers(name, shape=(1, 8, 62, 9), channels=20):
    g = Graph()
    wide = g.Relu(pointwise(g, g.input(shape), shape[1], channels))
    return g.output(sliding(g, wide, name, channels))


def with_small_cache(g, target, size=16 * 1024):
    """And with memory so slow that even short lines pay."""
    machine = runnable(target).with_core(level_2_bytes=size, last_cache_bytes_per_cycle=0.01)
    return compile_for(g.model(), machine)


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_on_any_number_of_threads(name):
    g = layers(name)
    artifact = with_small_cache(g, "host")
    assert "lines" in kernel_kinds(artifact)
    assert_close(run_guarded(artifact, g.feed, g.expected()), g.expected())
    assert_close(bevel.load(artifact, threads=3).run(g.feed), g.expected())


@every_target
def test_instruction_sets(target):
    g = layers("depthwise")
    assert_close(run_guarded(with_small_cache(g, target), g.feed, g.expected()), g.expected())


def test_a_long_chain_at_any_size():
    g = Graph()
    x = g.Transpose(g.input((1, 1, 1, 8), ["n", "h", "w", 8], "x"), perm=[0, 3, 1, 2])
    inner = sliding(g, g.Relu(pointwise(g, x, 8, 12)), "depthwise", 12)
    beside = g.Softmax(x, axis=1)  # It stands between two nodes of the chain.
    x = g.Add(pointwise(g, inner, 12, 8), beside)
    x = g.Conv(sliding(g, x, "pool", 8), g.normal(9, 8, 2, 3), pads=[1] * 4)
    g.output(x)
    artifact = with_small_cache(g, "host", 256 * 1024)
    assert [*map(kernel_kinds(artifact).count, ["lines", "contract", "stencil"])] == [1, 0, 0]
    model = bevel.load(artifact, threads=3)
    for size in (1, 1, 1), (3, 2, 5), (2, 37, 19), (2, 300, 40):
        feed = {"x": g.normal(*size, 8)}
        assert_close(guarded := run_guarded(artifact, feed, g.expected(feed)), g.expected(feed))
        assert_close(model.run(feed), guarded, 0)


@pytest.mark.parametrize("batch", [1, 2])
def test_the_wide_tensor_is_never_stored(batch):
    g = layers("strided", (batch, 8, 200, 200), 64)
    artifact = bevel.compile(g.model())
    assert artifact.manifest.typical_arena_bytes < 200 * 200 * 64 * 4 / 3
    assert_close(bevel.load(artifact, threads=5).run(g.feed), g.expected())


def test_weights_that_differ_from_line_to_line_stay_apart():
    g = Graph()
    g.output(g.ReduceMax(g.MatMul(g.input((64, 32, 2)), g.normal(64, 2, 16)), [1]))
    assert_close(run_guarded(with_small_cache(g, "host"), g.feed, g.expected()), g.expected())


def test_a_sequence_is_not_taken_one_step_at_a_time():
    g = Graph()
    wide = g.Conv(g.input((1, 8, 9000)), g.normal(64, 8, 1))
    g.output(g.Conv(wide, g.normal(64, 1, 3), group=64))
    assert "lines" not in kernel_kinds(bevel.compile(g.model()))
