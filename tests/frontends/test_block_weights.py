"""Weights of a few bits stay so, in every spelling, and are stored once."""

import ml_dtypes
import numpy as np
import pytest

import bevel
from tests.support import Graph, assert_close, kernel_kinds
from tests.support.boards import emulated
from tests.support.machines import check_guarded, every_target

MICROSOFT = {"domain": "com.microsoft"}


def numbers(graph, kind, *shape):
    limits = ml_dtypes.iinfo(kind)
    return graph.random.integers(int(limits.min), int(limits.max) + 1, shape).astype(kind)


def dequantized(graph, kind, shape, axis=None, block=0, has_zeros=True):
    """Blocked, per channel or, with no axis, per tensor."""
    counts = [-(-size // block) if at == axis and block else size for at, size in enumerate(shape)]
    counts = counts if block else [] if axis is None else [shape[axis]]
    zeros = [numbers(graph, kind, *counts)] * has_zeros
    operands = numbers(graph, kind, *shape), graph.normal(*counts), *zeros
    return graph.DequantizeLinear(*operands, axis=axis or 0, block_size=block)


def tokens(graph, count):
    return graph.input(graph.random.integers(-count, count, (2, 3)))


def size_of(graph):
    return sum(len(one.raw_data) for one in graph.weights)


def check_with_size(graph, most=1.1):
    artifact = bevel.compile(graph.model())
    assert_close(bevel.load(artifact).run(graph.feed), graph.expected())
    assert artifact.weights.size <= most * size_of(graph)


@pytest.mark.parametrize(
    ("kind", "axis", "block"),
    [
        (ml_dtypes.int4, 0, 32),
        (ml_dtypes.uint4, 1, 32),
        (ml_dtypes.int2, 0, 64),
        (np.uint8, 1, 0),
        (np.int8, 0, 0),
        (np.int8, None, 0),
    ],
)
def test_dequantized_weights_stay_narrow(kind, axis, block):
    g = Graph(opset=25 if kind is ml_dtypes.int2 else 21)
    weights = dequantized(g, kind, (192, 128), axis, block)
    g.output(g.MatMul(g.input((5, 192)), weights))
    g.output(g.Gather(g.Transpose(weights), tokens(g, 128)))
    g.output(g.Gemm(g.input((1, 128)), weights, transB=1))
    check_with_size(g)


def ragged_layers(g):
    """No size is a multiple of a block, a word or a panel."""
    for kind, axis, block in (ml_dtypes.int4, 0, 6), (np.uint8, 1, 7), (ml_dtypes.uint4, 1, 0):
        weights = dequantized(g, kind, (45, 23), axis, block, has_zeros=axis)
        g.output(g.MatMul(g.input((3, 45)), weights), g.Gather(weights, tokens(g, 45)))
    return g


@every_target
def test_ragged_blocks(target):
    check_guarded(ragged_layers(Graph(opset=21)), target)


def test_ragged_blocks_on_a_microcontroller():
    g = ragged_layers(Graph(opset=21))
    with emulated() as device:
        model = bevel.load(bevel.compile(g.model(), target="cortex-m4"), device=device)
        assert_close(model.run(g.feed), g.expected())


def test_convolutions():
    g = Graph(opset=21)
    x = g.input((1, 64, 6, 6))
    g.output(g.Conv(x, dequantized(g, ml_dtypes.int4, (32, 64, 1, 1), 1, 16)))
    g.output(g.Conv(x, dequantized(g, np.int8, (48, 64, 2, 2), 0), pads=[1, 0, 0, 1]))
    flat = dequantized(g, ml_dtypes.int4, (32, 64 * 9), 1, 32)
    g.output(g.Conv(x, g.Reshape(flat, [32, 64, 3, 3]), strides=[2, 2]))
    check_with_size(g)


def test_generators_that_widen_weights_when_compiling():
    """Winograd's method, a stencil, and a GEMM in a loop whose blocks do not run along K."""
    g = Graph(opset=21)
    x = g.input((1, 64, 12, 12))
    g.output(g.Conv(x, dequantized(g, np.int8, (32, 64, 3, 3), 0, has_zeros=False)))
    g.output(g.Conv(x, dequantized(g, np.uint8, (64, 1, 5, 5), 0), group=64))
    weights = g.Mul(dequantized(g, np.int8, (1, 72, 24), 1), 2.0**-10)
    scales = g.normal(24) * np.float32(2**-9)
    recurrent = g.DequantizeLinear(numbers(g, np.int8, 1, 72, 24), scales, axis=2)
    g.output(g.GRU(g.input((3, 1, 24)), weights, recurrent, hidden_size=24))
    g.check(1e-4)


def test_gates_and_directions_take_their_columns_as_they_are():
    g = Graph(opset=21)
    weights = (
        g.DequantizeLinear(numbers(g, np.int8, 2, 93, 64 - at), scales, axis=2, block_size=32)
        for at, scales in ((0, g.normal(2, 93, 2) / 512), (33, g.normal(2, 93, 1) / 512))
    )
    g.output(g.GRU(g.input((3, 1, 64)), *weights, hidden_size=31, direction="bidirectional"))
    assert "contract" not in kernel_kinds(bevel.compile(g.model()))
    check_with_size(g)


def test_weights_that_are_cast_to_a_half_type_stay_in_blocks():
    """As in a quantized model that was then converted to float16."""
    g = Graph(opset=21)
    table, scales, ids = numbers(g, np.int8, 320, 256), g.normal(320), tokens(g, 320)
    weights = g.Cast(g.DequantizeLinear(table, scales, axis=0), to=10)
    g.output(g.Cast(g.Gather(weights, ids), to=1))
    np.testing.assert_array_equal(g.run()[0], np.float16(table * scales[:, None])[g.feed[ids]])
    assert bevel.compile(g.model()).weights.size < 1.1 * size_of(g)


def test_weights_in_another_order_leave_activations_as_floats():
    g = Graph()
    sizes = {"K": 64, "N": 20, "block_size": 32, "accuracy_level": 4, **MICROSOFT}
    operands = numbers(g, np.uint8, 20, 2, 16), g.normal(20, 2), None, np.int32([0, 1] * 32)
    g.output(g.MatMulNBits(g.input((3, 64)), *operands, **sizes)).check()


def test_rows_that_are_gathered_before_they_are_dequantized():
    """As `bevel quantize` writes tied embeddings."""
    g = Graph(opset=21)
    table = g.weight(numbers(g, ml_dtypes.int4, 64, 160))
    scales = g.Cast(g.normal(2, 160).astype(np.float16), to=1)
    g.output(g.MatMul(g.input((2, 64)), g.DequantizeLinear(table, scales, axis=0, block_size=32)))
    ids = tokens(g, 160)
    rows = (g.Gather(g.Transpose(one), ids) for one in (g.Cast(table, to=3), scales))
    g.output(g.DequantizeLinear(*rows, axis=-1, block_size=32))
    check_with_size(g)


def test_a_table_in_blocks_that_is_also_the_head():
    g = Graph()
    table, scales = g.weight(numbers(g, np.uint8, 96, 4, 16)), g.weight(g.normal(96, 4))
    sizes = {"bits": 4, "block_size": 32, **MICROSOFT}
    g.output(g.MatMulNBits(g.input((2, 128)), table, scales, K=128, N=96, **sizes))
    g.output(g.GatherBlockQuantized(g.Reshape(table, [96, 64]), tokens(g, 96), scales, **sizes))
    check_with_size(g)


def test_a_result_of_a_half_type_is_rounded():
    g = Graph(opset=21)
    table, scales = numbers(g, np.int8, 40, 64), g.normal(40, 2).astype(np.float16)
    ids = tokens(g, 40)
    g.output(g.Cast(g.Gather(g.DequantizeLinear(table, scales, block_size=32), ids), to=1))
    expected = table.astype(np.float16) * scales.repeat(32, 1)
    np.testing.assert_array_equal(g.run()[0], expected[g.feed[ids]])
