"""Integer kernels give the reference's bytes with every instruction, schedule and thread count."""

import numpy as np
import pytest

import bevel
from bevel import targets
from tests.support import Graph, assert_close, compile_for, kernel_kinds
from tests.support.machines import LINUX_TARGETS, run_guarded, runnable
from tests.support.tflite import Flat

EXTENDED = ["x86-64-v4+vnni", "aarch64-linux+dotprod", "aarch64-linux+i8mm"]
every_instruction = pytest.mark.parametrize("target", [*LINUX_TARGETS, *EXTENDED])


def numbers(g, kind, *shape):
    reach = np.iinfo(kind)
    return g.random.integers(reach.min, reach.max, shape, kind, endpoint=True)


def products():
    """With what NumPy gives in int64."""
    g, expected = Graph(), {}

    def add(left, right, zero_points, is_constant=True, declared=None):
        offsets = [
            np.array(zero, one.dtype) for zero, one in zip(zero_points, (left, right), strict=True)
        ]
        result = g.MatMulInteger(
            g.input(left, declared), right if is_constant else g.input(right), *offsets
        )
        exact = (left.astype(np.int64) - offsets[0]) @ (right.astype(np.int64) - offsets[1])
        expected[result] = exact.astype(np.int32)
        g.output(result)

    add(np.full((3, 64), 255, np.uint8), np.full((64, 5), 127, np.int8), (0, 0))
    add(np.full((14, 64), -128, np.int8), np.full((64, 5), -128, np.int8), (0, 0))
    for rows, depth, columns in (1, 67, 40), (13, 3, 9), (31, 130, 70):
        add(numbers(g, np.uint8, rows, depth), numbers(g, np.int8, depth, columns), (37, 0))
    add(
        numbers(g, np.int8, 2, 15, 21), numbers(g, np.int8, 2, 21, 18), (-128, 0), is_constant=False
    )
    add(numbers(g, np.uint8, 9, 45), numbers(g, np.uint8, 45, 18), (3, 200))
    add(numbers(g, np.int8, 7, 29), numbers(g, np.int8, 29, 12), (5, 0), False, ["rows", "depth"])
    return g, expected


@every_instruction
def test_products_never_saturate(target):
    g, expected = products()
    assert next(iter(expected.values()))[0, 0] == 2_072_640
    artifact = compile_for(g.model(), runnable(target))
    assert kernel_kinds(artifact).count("contract") == len(expected)
    assert_close(run_guarded(artifact, g.feed, expected), expected)


def network(kind="int8", side=12):
    f, unit = Flat(kind), {"strideH": 1, "strideW": 1}

    def layer(name, x, shape, axis, size, **fields):
        weights, options = f.weights(shape, axis), "Conv2D" if axis == 0 else "DepthwiseConv2D"
        inputs = [x, weights, f.bias(x, weights, shape[axis])]
        return f(name, inputs, (1, size, size, shape[axis]), options, inner=True, **(unit | fields))

    first = layer(
        "CONV_2D", f.input((1, side, side, 3)), (22, 3, 3, 3), 0, side, fusedActivationFunction=1
    )
    x = layer("DEPTHWISE_CONV_2D", first, (1, 3, 3, 22), 3, side, depthMultiplier=1)
    x = f(
        "ADD",
        [layer("CONV_2D", x, (22, 3, 3, 22), 0, side), first],
        (1, side, side, 22),
        "Add",
        inner=True,
    )
    x = layer("CONV_2D", x, (40, 1, 1, 22), 0, side, fusedActivationFunction=3)
    x = layer(
        "DEPTHWISE_CONV_2D", x, (1, 3, 3, 40), 3, side // 2, depthMultiplier=1, strideH=2, strideW=2
    )
    f.graph.outputs.append(x)
    x = f("MEAN", [x, f.constant([1, 2])], (1, 40), "Reducer", to=f.quantization(1), inner=True)
    x = f("FULLY_CONNECTED", [x, f.weights((10, 40)), -1], (1, 10), "FullyConnected")
    f(
        "SOFTMAX",
        [x],
        (1, 10),
        "Softmax",
        to=(1 / 256, -128) if kind == "int8" else (2**-15, 0),
        beta=1,
    )
    return f


@every_instruction
@pytest.mark.parametrize("kind", ["int8", "int16"])
def test_a_network_equals_tflite_micro(kind, target):
    f = network(kind)
    feed = f.feed()
    expected = f.reference()(feed)
    artifact = compile_for(f.contents(), runnable(target))
    assert_close(run_guarded(artifact, feed, expected), expected)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("target", ["host", "x86-64-v4+vnni", "aarch64-linux+i8mm"])
def test_any_schedule_gives_the_same_bytes(target, seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(
        "bevel.compiler.pipeline.by_cost",
        lambda one: list(one.offers.values())[random.integers(len(one.offers))],
    )
    f = network(side=20)
    x = f.input((20, 601))
    f("FULLY_CONNECTED", [x, f.weights((30, 601)), -1], (20, 30), "FullyConnected")
    feed = f.feed()
    expected = f.reference()(feed)
    artifact = compile_for(f.contents(), runnable(target).with_core(level_2_bytes=8 * 1024))
    assert_close(run_guarded(artifact, feed, expected), expected)
    if target == "host":
        assert_close(bevel.load(artifact, threads=3).run(feed), expected)


@pytest.mark.parametrize("name", ["x86-64-v4", "x86-64-v4+vnni"])
def test_instructions_that_this_cpu_may_lack_assemble(name):
    artifact = compile_for(network().contents(), targets.resolve(name))
    assert ("avx512_vnni" in artifact.manifest.system.features) == name.endswith("vnni")
