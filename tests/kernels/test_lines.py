"""A product and the window over its large result share a kernel, and agree with ONNX Runtime."""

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


def layers(name, shape=(1, 8, 62, 9), channels=20):
    g, window = Graph(), WINDOWS[name]
    wide = g.Relu(g.Conv(g.input(shape), g.normal(channels, shape[1], 1, 1), g.normal(channels)))
    if "pool" in name:
        return g.output(g.MaxPool(wide, **window))
    weights = g.normal(channels, 1, *window["kernel_shape"])
    return g.output(g.Conv(wide, weights, group=channels, **window))


def with_small_cache(g, target):
    return compile_for(g.model(), runnable(target).with_core(level_2_bytes=16 * 1024))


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
