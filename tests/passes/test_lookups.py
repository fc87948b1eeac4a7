"""Functions of 8-bit values become tables, which give ONNX Runtime's bytes on every target."""

import numpy as np
import pytest
from onnx import TensorProto

import bevel
from tests.support import Graph, assert_close, compile_for, kernel_kinds, kernel_operators
from tests.support.machines import every_target, run_guarded, runnable


def through(g, x, scale, zero_point):
    return g.DequantizeLinear(g.QuantizeLinear(x, scale, zero_point), scale, zero_point)


def every_byte(g, kind, shape, declared=None):
    values = g.random.permutation(np.prod(shape)).astype(kind).reshape(shape)
    return g.DequantizeLinear(g.input(values, declared), 0.047, kind(9))


def silu(g, x):
    return g.Mul(x, g.Sigmoid(x))


def pointwise(g, x, inputs, outputs):
    kernel = g.random.integers(-127, 128, (outputs, inputs, 1, 1), np.int8)
    return g.Conv(x, g.DequantizeLinear(kernel, 2.0**-8))


@every_target
def test_every_entry_at_any_length(target):
    g = Graph(opset=21)
    for kind, shape, declared, function in (
        (np.int8, (4096 + 127,), None, silu),
        (np.uint8, (3, 373), ["rows", "columns"], lambda g, x: g.Tanh(x)),
        (np.uint8, (1111,), None, lambda g, x: g.Mul(x, through(g, g.Sigmoid(x), 0.004, None))),
    ):
        result = function(g, every_byte(g, kind, shape, declared))
        g.output(g.QuantizeLinear(result, 0.0231, kind(40)))
    artifact, expected = compile_for(g.model(), runnable(target)), g.expected()
    assert kernel_kinds(artifact) == ["lookup"] * 3
    assert_close(run_guarded(artifact, g.feed, expected), expected)


@pytest.mark.parametrize("half", [5, 16, 56])
def test_a_split_and_a_concat_leave_no_copies(half):
    """The scales that multiply are powers of two, so ONNX Runtime's floats are exact too."""
    g, zero = Graph(opset=21), np.int8(-100)
    x = g.DequantizeLinear(g.input(g.random.integers(-128, 128, (1, 8, 15, 15), np.int8)), 2.0**-5)
    x = silu(g, through(g, pointwise(g, x, 8, 2 * half), 2.0**-4, np.int8(3)))
    first, second = g.Split(x, axis=1, num_outputs=2, outputs=2)
    inner = pointwise(g, through(g, second, 2.0**-5, zero), half, half)
    joined = g.Concat(first, second, silu(g, through(g, inner, 2.0**-4, np.int8(0))), axis=1)
    last = pointwise(g, through(g, joined, 2.0**-4, zero), 3 * half, 8)
    g.output(g.QuantizeLinear(last, 0.25, np.int8(0)))
    artifact = bevel.compile(g.model())
    kinds = zip(kernel_kinds(artifact), kernel_operators(artifact), strict=True)
    assert [kind for kind, operators in kinds if "Sigmoid" in operators] == ["lookup"] * 4
    assert not any("Concat" in operators for operators in kernel_operators(artifact))
    assert_close(bevel.load(artifact, threads=3).run(g.feed), g.expected())


@pytest.mark.parametrize(
    "function",
    [
        lambda g, x: g.Tanh(g.Add(x, g.normal(40))),
        lambda g, x: g.Tanh(g.Add(x, g.Transpose(x))),
        lambda g, x: g.Tanh(g.Mul(x, g.input(np.float32(0.5)))),
        lambda g, x: g.Sigmoid(g.Pad(x, np.array([1, 0, 0, 2]), 1.0)),
        lambda g, x: g.Softmax(x),
    ],
)
def test_what_depends_on_more_than_one_byte_is_worked_out(function):
    g = Graph()
    g.output(g.QuantizeLinear(function(g, every_byte(g, np.int8, (40, 40))), 0.01, np.int8(0)))
    artifact = bevel.compile(g.model())
    assert "lookup" not in kernel_kinds(artifact)
    assert_close(bevel.load(artifact).run(g.feed), g.expected())


def test_a_gather_from_fewer_entries_than_its_indices_could_number():
    g = Graph()
    indices = g.Cast(g.input(g.random.integers(0, 100, (40, 40), np.uint8)), to=TensorProto.INT64)
    g.output(g.Neg(g.Gather(g.random.integers(-99, 99, 100, np.int8), indices))).check()
