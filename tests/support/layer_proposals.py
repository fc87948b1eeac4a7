"""Proposals for random graphs: whole layers, quantized ones, and the less common operators."""

import numpy as np
from onnx import TensorProto

WIDTHS = [8, 16, 24, 33, 48]


def _bottleneck(g, x, shape):
    """Wide enough for Winograd's method, or for a product and a window in one kernel."""
    width, ones = g.pick(WIDTHS), [1] * (len(shape) - 2)
    wide = g.Relu(g.Conv(x, g.normal(width, shape[1], *ones) / 3))
    groups = g.pick([1, width])
    weights = g.normal(width, width // groups, *[3] * len(ones)) / 8
    strides = [g.pick([1, 1, 2])] * len(ones)
    return g.Conv(wide, weights, g.normal(width), group=groups, pads=ones * 2, strides=strides)


def _weights(g, *shape):
    """Random ones, or ones that count, select or average, whose errors do not cancel."""
    normal = g.normal(*shape)
    options = [normal / 8, normal / 8, np.ones(shape), normal > 1.5, np.abs(normal) / 8]
    return g.pick(options).astype(np.float32)


def three_by_three(g, x, shape):
    """With enough channels for Winograd's method."""
    width = g.pick([16, 24, 32, 33, 64])
    x, bias = g.pick([x, g.Relu(x)]), g.pick([None, g.normal(width)])
    result = g.Conv(x, _weights(g, width, shape[1], 3, 3), bias, pads=[g.pick([0, 1, 1])] * 4)
    return g.pick([result, result, g.Relu(result), g.Sqrt(result), g.Greater(result, 0.0)])


def long_sum(g, x, shape):
    axis, rank = int(np.argmax(shape)), len(shape)
    length, last = shape[axis], g.Transpose(x, perm=[*np.delete(range(rank), axis), axis])
    width = g.pick([1, 2, min(17, 2**21 // length)])
    reductions = ["ReduceSum", "ReduceMean", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp"]
    options = [
        *[lambda: getattr(g, g.pick(reductions))(x, g.pick([[axis], None]), keepdims=0)] * 3,
        lambda: g.MatMul(last, _weights(g, length, width)),
        lambda: g.MatMul(_weights(g, width, length), g.Unsqueeze(last, [-1])),
        lambda: g.MatMul(g.Unsqueeze(last, [-2]), g.Unsqueeze(last, [-1])),
        lambda: g.Conv(g.Reshape(last, [-1, length, 1]), _weights(g, width, length, 1)),
        lambda: g.GlobalAveragePool(g.Unsqueeze(x, [0, 1])),
        lambda: g.CumSum(x, axis, reverse=g.pick([0, 1])),
        lambda: getattr(g, g.pick(["Softmax", "LogSoftmax"]))(x, axis=axis),
        lambda: g.LayerNormalization(last, np.ones(1, np.float32), axis=-1, epsilon=1e-5),
        lambda: _standardize(g, x, shape, axis),
        lambda: _quantized_sum(g, last, length, width),
    ]
    return g.pick(options)()


def _quantized_sum(g, x, length, width):
    """It can pass what 32 bits hold."""
    stored = g.QuantizeLinear(x, 0.25, np.uint8(0))
    weights = g.random.integers(g.pick([-127, 100]), 128, (length, width), np.int8)
    return g.MatMul(g.DequantizeLinear(stored, 0.25), g.DequantizeLinear(weights, 2.0**-6))


def _standardize(g, x, shape, axis=None):
    """MeanVarianceNormalization, or a layer normalization written out."""
    axes = [g.axis(shape) if axis is None else axis]
    if g.pick([0, 1]):
        return g.MeanVarianceNormalization(x, axes=g.pick([axes, sorted({0, *axes})]))
    centred = g.Sub(x, g.ReduceMean(x, axes))
    return g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes), 1e-3)))


def _other_normalization(g, x, shape):
    if g.pick([0, 1]):
        axis = g.axis(shape)
        return g.RMSNormalization(x, g.normal(*shape[axis:]), axis=axis, epsilon=1e-5)
    groups = g.pick([1, 2, shape[1]])
    return g.GroupNormalization(x, *g.normal(2, shape[1]), num_groups=groups, epsilon=1e-5)


def _with_heads(g, x, shape):
    return g.Unsqueeze(x, list(range(4 - len(shape)))) if len(shape) < 4 else x


def _standard_attention(g, x, shape):
    query = _with_heads(g, x, shape)
    key = g.pick([query, g.Slice(query, [0], [1], [1]), g.Concat(query, g.Neg(query), axis=2)])
    return g.Attention(query, key, g.Tanh(key), is_causal=g.pick([0, 1]))


def _rotary_embedding(g, x, shape):
    batch, _, length, width = [1, 1, 1, *shape][-4:]
    angles = g.normal(batch, length, width // 2)
    x = _with_heads(g, x, shape)
    return g.RotaryEmbedding(x, np.cos(angles), np.sin(angles), interleaved=g.pick([0, 1]))


def _affine_grid(g, x, shape):
    batch, rank = g.pick([1, 1, 2]), g.pick([2, 2, 3])
    places = g.random.integers(min(map(np.prod, g.shapes_by_feed[x])), size=(batch, rank, rank + 1))
    size = [batch, 1, *(g.pick([1, 2, 5]) for _ in range(rank))]
    return g.AffineGrid(g.Gather(g.Reshape(x, [-1]), places), size, align_corners=g.pick([0, 1]))


def _loss(g, x, shape):
    kind = g.pick(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
    labels = g.random.integers(shape[1], size=(shape[0], *shape[2:]))
    return getattr(g, kind)(x, labels, reduction=g.pick(["none", "sum", "mean"]))


def _other_function(g, x, shape):
    if g.pick([0, 1]):
        return g.Gelu(x, approximate=g.pick(["none", "tanh"]))
    return g.CenterCropPad(x, [g.pick([1, 2, 7])], axes=[g.axis(shape)])


def _attention(g, x, shape):
    width, rank = g.pick(WIDTHS), len(shape)
    query, key, value = (g.MatMul(x, g.normal(shape[-1], width) / 6) for _ in range(3))
    scores = g.MatMul(query, g.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))
    mask = g.Trilu(g.Expand(-1e4, g.Shape(scores, start=-2)), 1)
    return g.MatMul(g.Softmax(g.pick([g.Mul(scores, 0.25), g.Add(scores, mask)])), value)


def _other_product(g, x, shape):
    size = g.pick(g.sizes)
    options = [
        lambda: g.Gemm(x, g.normal(size, shape[1]), g.normal(size), transB=1, alpha=0.5),
        lambda: g.Gemm(x, x, transA=1),
        lambda: g.MatMul(x, g.normal(shape[-1])),
        lambda: g.Einsum(x, g.normal(shape[-2], size), equation="...ij,ik->...kj"),
        lambda: g.Einsum(x, x, equation="...i,...j->...ij"),
    ]
    return g.pick(options)()


def _quantized_layer(g, x, shape):
    kind, width = g.pick([np.uint8, np.int8]), g.pick([1, 3, *WIDTHS])
    zero = kind(g.pick([0, 3, 120]))
    stored = g.QuantizeLinear(x, 0.25, zero)
    if g.pick([0, 1]):
        names, attributes, sizes = ("MatMul", "MatMulInteger"), {}, (shape[-1], width)
    else:
        names, attributes = ("Conv", "ConvInteger"), g.window(shape)
        sizes = (width, shape[1], *attributes["kernel_shape"])
    # Up to 64, since ONNX Runtime's products of bytes saturate on AVX2.
    weights = g.random.integers(-64, 64, sizes, np.int8)
    if g.pick([0, 1]):
        sums = getattr(g, names[1])(stored, weights, zero, **attributes)
        return g.Mul(g.Cast(sums, to=TensorProto.FLOAT), 2.0**-8)
    operands = g.DequantizeLinear(stored, 0.25, zero), g.DequantizeLinear(weights, 2.0**-6)
    return getattr(g, names[0])(*operands, **attributes)


def _narrow_layer(g, x, shape):
    """Its weights have a few bits, and there are enough of them to stay in blocks."""
    width = -(-g.pick([1024, 1500]) // shape[-1])
    if g.pick([0, 1, 1]):
        return g.MatMul(x, _in_blocks(g, shape[-1], width))
    attributes = g.window(shape)
    weights = _in_blocks(g, g.pick(WIDTHS), shape[1], *attributes["kernel_shape"])
    return g.Conv(x, weights, **attributes)


def _in_blocks(g, *shape):
    """Powers of two as scales keep them exact in a half type, which a GEMM need not round to."""
    limit, axis, size = g.pick([4, 16, 256]), g.pick([0, 0, 1]), g.pick([2, 6, 16, 32])
    counts = [-(-one // size) if at == axis else one for at, one in enumerate(shape)]
    numbers, zeros = (g.random.integers(limit, size=one, dtype=np.uint8) for one in (shape, counts))
    scales = g.random.choice(np.float32([-1, 0, 0.25, 0.5, 1]), counts) / limit
    operands = numbers, scales, g.pick([None, zeros])
    return g.DequantizeLinear(*operands, axis=axis, block_size=size)


def _arithmetic(g, x, shape):
    positive = g.Add(g.Abs(g.pick([x, *g.shapes])), 0.5)
    options = [
        lambda: getattr(g, g.pick(["Sqrt", "Log", "Reciprocal"]))(positive),
        lambda: getattr(g, g.pick(["Div", "Sum", "Mean"]))(x, positive),
        lambda: g.Pow(positive, g.pick([2.0, -0.5, g.Tanh(x)])),
        lambda: g.pick([g.Sqrt(g.Abs(x)), g.Div(g.pick([x, *g.shapes]), x)]),
        lambda: g.PRelu(x, g.normal(*shape[-1:])),
        lambda: getattr(g, g.pick(["LeakyRelu", "HardSigmoid", "Celu", "ThresholdedRelu"]))(x),
    ]
    return g.pick(options)()


def _statistic(g, x, shape):
    kind = g.pick(["ReduceMin", "ReduceProd", "ReduceSumSquare", "ReduceLogSumExp"])
    if kind == "ReduceLogSumExp":  # Of integers, ONNX Runtime truncates each term, and onnx fails.
        x = g.Cast(x, to=TensorProto.FLOAT)
    options = [
        lambda: getattr(g, kind)(x, [g.axis(shape)], keepdims=g.pick([0, 1])),
        lambda: getattr(g, g.pick(["GlobalAveragePool", "GlobalMaxPool"]))(x),
        lambda: g.BatchNormalization(x, *g.normal(3, shape[1]), 1 + g.normal(shape[1]) ** 2),
        lambda: g.LpNormalization(x, axis=g.axis(shape), p=g.pick([1, 2])),
    ]
    return g.pick(options)()


def _index(g, x, shape):
    places = g.random.permutation(max(shape[0], 1))[:2, None]
    length = g.Squeeze(g.Shape(x, start=-1))
    options = [
        lambda: g.ScatterND(x, places, g.Neg(g.GatherND(x, places))),
        lambda: g.Add(x, g.Cast(g.Range(0, length, 1), to=TensorProto.FLOAT)),
        lambda: g.OneHot(g.ArgMax(x, axis=-1), 5, np.float32([-1, 2]), axis=g.axis(shape)),
        lambda: g.SpaceToDepth(x, blocksize=2),
        lambda: g.Squeeze(x, [g.axis(shape)]),
    ]
    return g.pick(options)()


LAYER_PROPOSALS = (
    *[_bottleneck, _attention, _other_product, _quantized_layer, _narrow_layer] * 2,
    *[_arithmetic, _arithmetic, _statistic, _statistic, _index, _index],
)
# Operators that the specification defines by a function body.
FUNCTION_PROPOSALS = (
    *[_standardize, _other_normalization, _other_function] * 2,
    *[_standard_attention, _rotary_embedding, _affine_grid, _loss],
)
