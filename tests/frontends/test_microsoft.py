"""The `com.microsoft` operators, against ONNX Runtime, which defines them."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest

import bevel
from tests.frontends.test_more_families import check_at
from tests.frontends.test_quantized import assert_within_a_step
from tests.support import Graph, assert_close, onnxruntime, reference

DOMAIN = {"domain": "com.microsoft"}


def test_fusions():
    g = Graph()
    x, skip, (scale, shift, bias) = g.input((2, 5, 24)), g.input((2, 5, 24)), g.normal(3, 24)
    g.output(g.Gelu(x, **DOMAIN), g.QuickGelu(x, alpha=1.1, **DOMAIN), g.FastGelu(x, **DOMAIN))
    g.output(g.BiasGelu(x, bias, **DOMAIN), g.SimplifiedLayerNormalization(x, scale, epsilon=0.1))
    g.output(*g.SkipLayerNormalization(x, skip, scale, shift, bias, outputs=4, **DOMAIN)[::3])
    g.output(
        *g.SkipSimplifiedLayerNormalization(x, skip, scale, outputs=4, epsilon=0.1, **DOMAIN)[::3]
    )
    g.output(g.FusedMatMul(x, skip, transB=1, alpha=0.5, **DOMAIN))
    g.output(g.FusedMatMul(x, g.input((5, 2, 3)), transA=1, transBatchA=1, **DOMAIN))
    tokens, segments = (g.input(g.random.integers(0, most, (2, 5), np.int32)) for most in (9, 2))
    tables, mask = [g.normal(rows, 24) for rows in (9, 7, 2)], np.int32([[1] * 5, [1, 1, 0, 0, 0]])
    g.output(
        *g.EmbedLayerNormalization(
            tokens, segments, *tables, scale, shift, mask, outputs=3, **DOMAIN
        )
    )
    g.check()


@pytest.mark.parametrize(
    "mask",
    [None, [8, 5], [8, 6, 1, 2], [[1] * 8, [0, 1] * 4], np.tri(5, 8, 3)[None].repeat(2, 0)],
    ids=np.shape,
)
def test_attention_with_each_form_of_mask(mask):
    g = Graph()
    x, mask = g.input((2, 5, 12)), None if mask is None else g.input(np.int32(mask))
    operands = x, g.normal(12, 48) / 3, g.normal(48), mask, g.input((2, 2, 2, 3, 8))
    g.output(*g.Attention(*operands, num_heads=2, unidirectional=1, outputs=2, **DOMAIN)).check()


def test_attention_between_two_sequences():
    g = Graph()
    x, other, heads = g.input((2, 5, 16)), g.input((2, 7, 16)), g.input((2, 2, 7, 8))
    options = {"num_heads": 2, **DOMAIN}
    mask, bias = g.input(np.int32([[1] * 7, [1] * 4 + [0] * 3])), g.input((1, 2, 5, 7))
    g.output(
        g.MultiHeadAttention(x, other, g.Neg(other), g.normal(48), mask, bias, scale=0.2, **options)
    )
    g.output(g.MultiHeadAttention(x, heads, heads, **options))
    g.output(
        *g.MultiHeadAttention(
            x, x, x, None, None, None, heads, heads, unidirectional=1, outputs=3, **options
        )
    )
    weights = g.normal(16, 28) / 3, g.normal(28)
    g.output(
        g.Attention(
            x, *weights, None, None, g.input((2, 2, 5, 5)), qkv_hidden_sizes=[8, 8, 12], **options
        )
    )
    g.check()


def test_rotary_positions():
    g = Graph()
    positions, tables = g.input(g.random.integers(0, 11, (2, 5))), g.normal(2, 11, 4)
    g.output(g.RotaryEmbedding(g.input((2, 5, 24)), positions, *tables, **DOMAIN))
    partly = {"rotary_embedding_dim": 8, "num_heads": 3, "interleaved": 1}
    g.output(
        g.RotaryEmbedding(
            g.input((2, 3, 5, 12)), g.input(np.int64([4])), *tables, **partly, **DOMAIN
        )
    )
    g.check()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_rotary": 1, "softcap": 2.0},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3},
    ],
    ids=str,
)
def test_decoding_with_a_cache_that_grows_from_nothing(options):
    g = Graph()
    x = g.input((1, 4, 128), [1, "tokens", 128])
    cache = [g.input((1, 2, 0, 16), [1, 2, "past", 16]) for _ in range(2)]
    last, total = g.input(np.int32([3])), g.input(np.int32(4))
    tables = g.normal(2, 20, 8) if options else ()
    operands = x, None, None, *cache, last, total, *tables
    g.output(
        *g.GroupQueryAttention(
            *operands, num_heads=4, kv_num_heads=2, outputs=3, **options, **DOMAIN
        )
    )
    model, feed = g.load(), g.feed
    for length in range(5, 8):
        results = model.run(feed)
        assert_close(results, g.expected(feed))
        following = (
            g.normal(1, 1, 128),
            *list(results.values())[1:],
            np.int32([length - 1]),
            np.array(length, "i"),
        )
        feed = dict(zip(feed, following, strict=True))
    with pytest.raises(bevel.InputError, match="GroupQueryAttention"):
        model.run(feed | {last: np.int32([30]), total: np.array(31, "i")})


@pytest.mark.parametrize("kind", [np.uint8, np.int8])
def test_linear_add_and_its_kin(kind):
    g, reach = Graph(), np.iinfo(kind)

    def numbers(*shape):
        return g.random.integers(reach.min, reach.max, shape, kind)

    def pair(scale):
        return scale, kind(reach.min + g.random.integers(100, 150))

    x, y = ((g.input(numbers(2, 6, 7, 20)), *pair(scale)) for scale in (0.021, 0.033))
    for name, operands, scale, options in [
        ("Add", (*x, *y), 0.047, {}),
        ("Mul", (*x, *y), 0.09, {}),
        ("Sigmoid", x, 0.009, {}),
        ("LeakyRelu", x, 0.019, {"alpha": 0.3}),
        ("AveragePool", x, 0.013, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0]}),
        ("GlobalAveragePool", x, 0.00317, {"channels_last": 1}),
        ("Where", (g.input(g.normal(7, 1) > 0), *x, *y), 0.029, {}),
    ]:
        g.output(getattr(g, f"QLinear{name}")(*operands, *pair(scale), **options, **DOMAIN))
    g.output(g.QLinearSoftmax(*x, 1 / 256, kind(reach.min), axis=1, opset=13, **DOMAIN))
    g.output(g.QLinearConcat(*pair(0.029), *x, *y, axis=1, **DOMAIN))
    assert_within_a_step(g)


def test_integer_products_with_float_results():
    g = Graph()
    # The reference saturates with larger weights.
    weights, scales = g.random.integers(-64, 64, (40, 9), np.int8), g.random.random(9, "f") / 50
    x, zeros = g.input(g.random.integers(0, 256, (5, 40), np.uint8)), np.zeros(9, np.int8)
    g.output(
        g.DynamicQuantizeMatMul(g.input((2, 3, 40)), weights, scales, zeros, g.normal(9), **DOMAIN)
    )
    g.output(
        g.MatMulIntegerToFloat(x, weights, 0.1, scales, np.uint8(9), zeros, g.normal(9), **DOMAIN)
    )
    bias = np.arange(9, dtype=np.int32) * 99
    g.output(
        g.QGemm(
            x,
            0.1,
            np.uint8(9),
            weights.T.copy(),
            scales,
            zeros,
            bias,
            transB=1,
            alpha=0.5,
            **DOMAIN,
        )
    )
    g.check()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_weights_stay_in_their_few_bits(has_zero_points, bits):
    g, depth, columns, blocks = Graph(), 400, 250, 13
    data = g.random.integers(0, 256, (columns, blocks, 4 * bits), np.uint8)
    zero_points = g.random.integers(0, 256, (columns, math.ceil(blocks * bits / 8)), np.uint8)
    operands = (
        g.input((1, 1, depth), [1, "tokens", depth]),
        data,
        g.normal(columns * blocks),
        zero_points if has_zero_points else None,
    )
    g.output(
        g.MatMulNBits(
            *operands,
            None,
            g.normal(columns),
            K=depth,
            N=columns,
            bits=bits,
            block_size=32,
            **DOMAIN,
        )
    )
    check_at(g, [g.normal(1, 3, depth)], [g.normal(1, 30, depth)])
    assert bevel.compile(g.model()).weights.size < (bits / 8 + 0.3) * depth * columns


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gathering_from_packed_bytes(bits):
    g = Graph()
    table = g.random.integers(0, 256, (70, 20 * bits), np.uint8)
    zero_points = g.random.integers(0, 256, (70, math.ceil(5 * bits / 8)), np.uint8)
    operands = table, g.input(np.int64([[0, 69, 3], [-1, -70, 3]])), g.normal(70, 5)
    for more in (), (zero_points,):
        g.output(g.GatherBlockQuantized(*operands, *more, bits=bits, block_size=32, **DOMAIN))
    g.check(tolerance=0)
    assert bevel.compile(g.model()).weights.size < 2 * (table.size + 70 * 5 * 6)


@pytest.mark.parametrize("kind", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gathering_from_four_bit_types(kind):
    g, reach = Graph(opset=21), ml_dtypes.iinfo(kind)

    def numbers(*shape):
        return g.random.integers(reach.min, reach.max + 1, shape).astype(kind)

    table, indices = numbers(5, 37, 3), g.input(np.int32([2, -3, 0]))
    for axis in range(3):
        options = {"gather_axis": axis, "quantize_axis": -2, "block_size": 16, **DOMAIN}
        scales = g.normal(5, 3, 3)
        g.output(g.GatherBlockQuantized(table, indices, scales, numbers(5, 3, 3), **options))
        g.output(g.GatherBlockQuantized(table, indices, scales.astype(np.float16), **options))
    g.check(tolerance=0)


def test_gathering_past_a_table_is_refused():
    g = Graph()
    indices = g.input(np.int64([3, 1, -4]))
    table = g.random.integers(0, 256, (4, 16), np.uint8)
    g.output(g.GatherBlockQuantized(table, indices, g.normal(4, 2), block_size=16, **DOMAIN))
    model = g.load()
    assert_close(model.run(g.feed), g.expected(), 0)
    for wrong in 4, -5, 2**62, -(2**63):
        with pytest.raises(bevel.InputError, match=f"index {wrong} is out of range"):
            model.run(np.int64([3, wrong, -4]))


def test_convolutions_with_activations():
    g = Graph()
    x, weights, bias = g.input((2, 4, 7, 6)), g.normal(6, 4, 3, 3) / 4, g.normal(6)
    for name in "Relu", "Sigmoid", "Tanh":
        g.output(g.FusedConv(x, weights, bias, activation=name, strides=[2, 1], **DOMAIN))
    for name, values in {"Clip": [-0.5, 1], "HardSigmoid": [0.3, 0.4], "LeakyRelu": [0.2]}.items():
        options = {"activation": name, "activation_params": list(map(float, values)), **DOMAIN}
        g.output(g.FusedConv(x, weights[:, :2], group=2, pads=[1, 0, 1, 2], **options))
    for options in {}, {"activation": "Relu"}:
        g.output(g.FusedConv(x, weights, bias, g.input((2, 6, 5, 4)), **options, **DOMAIN))
    g.check()


def test_products_with_activations():
    g = Graph()
    x, weights, bias = g.input((5, 12)), g.normal(12, 7) / 3, g.normal(7)
    for name in "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh":
        g.output(g.FusedGemm(x, weights, bias, activation=name, **DOMAIN))
    options = {"alpha": 0.5, "beta": 2.0, "transB": 1, "activation_alpha": 0.3, **DOMAIN}
    for name, more in [
        *((name, {}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        ("HardSigmoid", {"activation_beta": 0.4}),
        ("Selu", {"activation_gamma": 1.5}),
    ]:
        g.output(g.FusedGemm(x, weights.T.copy(), bias, activation=name, **options, **more))
    g.check()


def test_attention_with_integer_projections():
    g = Graph()
    x = g.input(g.random.integers(0, 256, (2, 5, 16), np.uint8))
    # The reference saturates with larger weights.
    operands = x, g.random.integers(-64, 64, (16, 48), np.int8), g.normal(48), 0.01
    mask, options = g.input(np.int32([5, 3])), {"num_heads": 2, **DOMAIN}
    g.output(g.QAttention(*operands, 0.005, mask, g.input(np.uint8(120)), np.int8(3), **options))
    by_column = g.random.random(48, "f") / 200, None, np.uint8(99), np.zeros(48, np.int8)
    past = g.input((2, 2, 2, 3, 8))
    g.output(*g.QAttention(*operands, *by_column, past, unidirectional=1, outputs=2, **options))
    g.check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "Swirl"}, "activation='Swirl' is not supported"),
        ({"activation": "Clip"}, "Clip takes 2 activation_params, not 0"),
    ],
)
def test_a_wrong_activation_is_named(options, message):
    g = Graph()
    g.output(g.FusedConv(g.input((1, 1, 3)), g.normal(1, 1, 1), **options, **DOMAIN))
    with pytest.raises(bevel.ModelError, match=message):
        g.load()


def test_what_is_not_handled_is_named():
    g = Graph()
    x = g.input((1, 2, 8))
    with pytest.raises(bevel.UnsupportedError, match=r"'fused'.*do_rotary=1"):
        g.output(
            g.Attention(x, g.normal(8, 24), num_heads=2, do_rotary=1, name="fused", **DOMAIN)
        ).load()
    g = Graph()
    with pytest.raises(bevel.ModelError, match="'headless'"):
        g.output(g.Attention(g.input((1, 2, 8)), g.normal(8, 24), name="headless", **DOMAIN)).load()


def test_what_onnx_runtime_s_optimizer_writes(tmp_path):
    g = Graph()
    x = g.Conv(g.input((1, 3, 8, 8)), g.normal(4, 3, 3, 3), g.normal(4))
    x = g.HardSigmoid(g.Conv(g.Clip(x, 0.0, 6.0), g.normal(4, 4, 1, 1) / 4))
    g.output(g.LeakyRelu(g.Gemm(g.Flatten(x), g.normal(144, 9), g.normal(9))))
    g.output(
        *(getattr(g, name)(g.Gemm(g.input((2, 5)), g.normal(5, 3))) for name in ("Elu", "Selu"))
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(g.model().SerializeToString(), options)
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in onnx.load(path).graph.node}
    assert_close(bevel.load(bevel.compile(path)).run(g.feed), g.expected())


def grouped_attention(g, past, more=None, *, total=5, **options):
    """Two tokens, after those in the cache."""
    new = g.input((1, 2, 64)), g.input((1, 2, 32)), g.input((1, 2, 32))
    lengths = g.input(np.int32([total - 1])), g.input(np.int32(total))
    rest = [(more or {}).get(position) for position in range(7, max(more or [6]) + 1)]
    options = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **options, **DOMAIN}
    return g.GroupQueryAttention(*new, g.input(past), g.input(past), *lengths, *rest, **options)


def test_a_window_is_all_that_is_read_of_each_item_s_cache():
    g = Graph()
    new = g.input((2, 1, 64)), g.input((2, 1, 32)), g.input((2, 1, 32))
    cache = [g.input((2, 2, 700, 16), [2, 2, "past", 16]) for _ in "kv"]
    lengths = g.input(np.int32([700, 650])), g.input(np.int32(701))
    options = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 40, "outputs": 3}
    result, *_ = g.GroupQueryAttention(*new, *cache, *lengths, **options, **DOMAIN)
    expected = g.output(result).expected()
    for name in cache:
        g.feed[name][0, :, :661] = g.feed[name][1, :, :611] = np.nan
    assert_close(g.load().run(g.feed), expected)


def test_variants_of_grouped_attention():
    g, past = Graph(), (1, 2, 3, 16)
    g.output(*grouped_attention(g, past, {11: 3 * g.normal(4)}, qk_output=2, outputs=4))
    g.output(*grouped_attention(g, past, smooth_softmax=1, local_window_size=2))
    g.output(*grouped_attention(g, past, {10: g.input((1, 4, 2, 5))}, causal=0))
    g.output(
        *grouped_attention(
            g, past, {10: g.input((1, 1, 2, 5))}, softcap=1.5, qk_output=1, outputs=4
        )
    )
    g.output(*grouped_attention(g, past, {16: g.input(np.int32([2]))}))
    g.check()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("cached", [0, 3])
def test_a_quantized_cache(cached, bits):
    g = Graph()
    past = g.random.integers(0, 256, (1, 2, cached, 2 * bits)).astype("b" if bits == 8 else "B")
    for kind, shape in ("PER_TENSOR", (2, 1)), ("PER_CHANNEL", (2, 1, 2, 1, 16)):
        scales = dict(enumerate((2 + 4 * g.random.random(shape, "f")) / 2**bits, 12))
        types = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
        g.output(*grouped_attention(g, past, scales, total=cached + 2, **types))
    g.check()


def test_the_scores_of_attention_as_an_output():
    g = Graph()
    x, other, bias = g.input((1, 3, 16)), g.input((1, 2, 4, 8)), g.input((1, 2, 3, 4))
    results = g.MultiHeadAttention(
        x, other, other, None, None, bias, num_heads=2, outputs=4, **DOMAIN
    )
    g.nodes[-1].output[1:3] = "", ""
    model = g.output(*results[::3]).model()
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_close(g.load().run(g.feed), reference(model, g.feed))
