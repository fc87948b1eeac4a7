"""What ONNX Runtime's own quantizers write, against ONNX Runtime."""

import tempfile

import ml_dtypes
import numpy as np
import onnx
import pytest

import bevel
from bevel.checking import corrections, onnx_reference
from bevel.compiler.backends.cpu.blocks import quantizer
from bevel.compiler.frontends.onnx import OnnxModel
from tests.frontends.test_microsoft import grouped_attention
from tests.frontends.test_more_families import check_at
from tests.support import Graph, assert_close, reference
from tests.support.needs import IS_WINDOWS

DOMAIN = {"domain": "com.microsoft"}


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantized_lstm(per_channel, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    if IS_WINDOWS and not tempfile.gettempdir().isascii():
        pytest.skip("on Windows, ONNX Runtime's quantizer needs a temporary folder in ASCII")
    g, sides = Graph(opset=14), 1 + per_channel
    x = g.input((4, 2, 6), ["steps", 2, 6])
    operands = g.normal(sides, 20, 6), g.normal(sides, 20, 5), g.normal(sides, 40), None
    direction = "bidirectional" if per_channel else "forward"
    g.output(
        *g.LSTM(x, *operands, g.input((sides, 2, 5)), hidden_size=5, direction=direction, outputs=3)
    )
    path, typed = tmp_path / "int8.onnx", onnx.shape_inference.infer_shapes(g.model())
    # With 7 bits, the reference does not saturate on any CPU.
    quantize_dynamic(typed, path, per_channel=per_channel, reduce_range=True)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    assert_close(bevel.load(bevel.compile(path)).run(g.feed), reference(str(path), g.feed))


@pytest.mark.parametrize("kind", [np.uint8, np.int8])
def test_quantized_embeddings(kind):
    g = Graph()
    tokens, segments = (g.input(g.random.integers(0, most, (2, 5), np.int32)) for most in (9, 2))
    shapes = (9, 24), (7, 24), (2, 24), (24,), (24,)
    tables = [g.random.integers(0, 256, shape).astype(kind) for shape in shapes]
    scales, zeros = (0.01, 0.02, 0.03, 0.04, 0.05), map(kind, (3, 100, 0, 9, 70))
    mask = g.input(np.int32([[1] * 5, [1, 1, 0, 0, 0]]))
    operands = tokens, segments, *tables, mask, *scales, *zeros
    g.output(*g.QEmbedLayerNormalization(*operands, outputs=2, **DOMAIN)).check()


def bnb4(g, x, depth, columns, block, **options):
    data = g.random.integers(0, 256, -(-depth * columns // 2), np.uint8)
    scales = g.normal(-(-depth * columns // block))
    return g.MatMulBnb4(x, data, scales, K=depth, N=columns, block_size=block, **options, **DOMAIN)


def test_weights_in_the_formats_of_bitsandbytes():
    g = Graph()
    x = g.input((1, 96), ["tokens", 96])
    g.output(bnb4(g, x, 96, 150, 64, quant_type=0), bnb4(g, x, 96, 150, 32, quant_type=1))
    check_at(g, [g.normal(2, 96)], [g.normal(9, 96)])
    assert bevel.compile(g.model()).weights.size < 2 * 0.75 * 96 * 150
    g = Graph()
    x = g.input((2, 7))
    g.output(bnb4(g, x, 7, 5, 16, quant_type=1))
    g.check()


def test_blocks_whose_rows_are_scattered():
    g = Graph()
    x, data = g.input((3, 64)), g.random.integers(0, 256, (20, 4, 8), np.uint8)
    zero_points, options = data[:, 0, :2].copy(), {"K": 64, "N": 20, "block_size": 16, **DOMAIN}
    for owners in g.random.permutation(64) // 16, g.random.integers(0, 4, 64):
        g.output(g.MatMulNBits(x, data, g.normal(20, 4), zero_points, np.int32(owners), **options))
    assert bevel.check(g.model(), g.feed, tolerance=1e-5).passed


@pytest.mark.parametrize("kind", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn])
def test_gathering_from_small_floats(kind):
    g = Graph(opset=23)
    table, indices = (3 * g.normal(6, 32)).astype(kind), g.input(np.int64([5, -6, 2]))
    for block, shape in (16, (6, 2)), (0, (6, 1)), (0, (1, 1)):
        g.output(
            g.GatherBlockQuantized(table, indices, g.normal(*shape), block_size=block, **DOMAIN)
        )
    g.check(tolerance=0)


def with_int8_activations(block):
    g = Graph()
    x, options = g.input((3, 40)), {"K": 40, "N": 40, "accuracy_level": 4, **DOMAIN}
    for _ in range(2):
        data = g.random.integers(0, 256, (40, -(-40 // block), block // 2), np.uint8)
        x = g.Relu(g.MatMulNBits(x, data, g.normal(*data.shape[:2]), block_size=block, **options))
    return g.output(x).model()


def test_a_check_passes_where_the_model_allows_int8_activations():
    assert bevel.check(with_int8_activations(32), tolerance=1e-5).passed


def test_a_check_fails_where_activations_are_quantized_wrongly(monkeypatch):
    monkeypatch.setattr(quantizer, "_LARGEST", 126)
    comparison = bevel.check(with_int8_activations(16), tolerance=1e-4)
    assert comparison.first_difference.operator == "MatMulNBits"


def test_a_check_passes_where_the_reference_has_a_wider_window(monkeypatch):
    real = onnx_reference._run_session

    def as_in_1_22(model, feed):
        model = model.with_outputs([])
        for attribute in model.proto.graph.node[0].attribute:
            attribute.i += attribute.name == "local_window_size"
        return real(model, feed)

    monkeypatch.setattr(onnx_reference, "_run_session", as_in_1_22)
    g = Graph()
    g.output(*grouped_attention(g, (1, 2, 3, 16), local_window_size=2))
    assert bevel.check(g.model(), g.feed, tolerance=1e-5).passed


def test_weights_are_made_unsigned_for_a_reference_that_saturates(monkeypatch):
    monkeypatch.setattr(corrections, "_saturates", lambda _: True)
    g = Graph()
    weights = g.random.integers(-128, 128, (8, 3), np.int8)
    x = g.input(g.random.integers(0, 256, (2, 8), np.uint8))
    g.output(g.MatMulInteger(x, weights), g.MatMulInteger(x, weights, np.uint8(3), np.int8(-5)))
    g.output(g.DynamicQuantizeMatMul(g.input((2, 8)), weights, 0.1, **DOMAIN))
    model = corrections.corrected(OnnxModel(g.model()), None).proto
    model.graph.output.extend(
        onnx.ValueInfoProto(name=one.input[1]) for one in model.graph.node[-3:]
    )
    for unsigned in list(reference(model, g.feed).values())[3:]:
        np.testing.assert_array_equal(unsigned, weights.astype(int) + 128)
    assert bevel.check(g.model(), g.feed, tolerance=1e-5).passed
