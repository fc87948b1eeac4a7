"""Each operator against TFLite Micro or, where that lacks it, LiteRT's reference kernels."""

import itertools

import numpy as np
import pytest

import bevel
from tests.support.tflite import Flat

SAME, VALID = 0, 1
RELU, RELU6 = 1, 3


def for_kinds(*kinds):
    return pytest.mark.parametrize("kind", kinds)


every_kind = for_kinds("float32", "int8", "int16", "uint8")


def check(f, **options):
    f.check("litert" if f.kind == "uint8" else "micro", **options)


def strides(height, width):
    return {"strideH": height, "strideW": width}


def convolutions(f, weights_kind=None):
    x = f.input((2, 9, 10, 6))
    for shape, result, fields in (
        ((19, 3, 3, 6), (2, 9, 10, 19), strides(1, 1) | {"fusedActivationFunction": RELU}),
        ((8, 4, 2, 6), (2, 5, 4, 8), strides(2, 3) | {"fusedActivationFunction": RELU6}),
        ((5, 3, 3, 6), (2, 5, 8, 5), strides(1, 1) | {"padding": VALID, "dilationHFactor": 2}),
        ((2, 1, 1, 6), (2, 9, 10, 2), strides(1, 1)),
    ):
        weights = f.weights(shape, 0, weights_kind)
        f("CONV_2D", [x, weights, f.bias(x, weights, shape[0])], result, "Conv2D", **fields)
    for multiplier, step, result in (1, 1, (2, 9, 10, 6)), (3, 2, (2, 5, 5, 18)):
        weights = f.weights((1, 3, 3, 6 * multiplier), 3, weights_kind)
        inputs = [x, weights, f.bias(x, weights, 6 * multiplier)]
        fields = strides(step, step) | {"depthMultiplier": multiplier}
        f("DEPTHWISE_CONV_2D", inputs, result, "DepthwiseConv2D", **fields)
    return f


@every_kind
def test_convolutions(kind):
    check(convolutions(Flat(kind)))


@for_kinds("float32", "int8", "int16")
def test_transposed_convolution(kind):
    f = Flat(kind)
    x = f.input((1, 4, 5, 9))
    for padding, step, result in (
        (SAME, 2, (1, 8, 10, 7)),
        (VALID, 2, (1, 9, 11, 7)),
        (SAME, 2, (1, 7, 9, 7)),
    ):
        weights = f.weights((7, 3, 3, 9), 0)
        inputs = [f.constant(result), weights, x, f.bias(x, weights, 7)]
        if kind == "int16" and padding == VALID:
            inputs[3] = f.constant(np.arange(7) * 999, "int16", (f.scale(x) * f.scale(weights), 0))
        f("TRANSPOSE_CONV", inputs, result, "TransposeConv", padding=padding, **strides(step, step))
    check(f)


def dense_layers(f, weights_kind=None, **fields):
    for depth, axis in (4, None), (37, 0), (700, None):
        x, weights = f.input((2, 3, depth)), f.weights((21, depth), axis, weights_kind)
        inputs = [x, weights, f.bias(x, weights, 21)]
        f("FULLY_CONNECTED", inputs, (2, 3, 21), "FullyConnected", keepNumDims=True, **fields)
        f(
            "FULLY_CONNECTED",
            [x, weights, -1],
            (6, 21),
            "FullyConnected",
            fusedActivationFunction=RELU,
            **fields,
        )
    return f


@every_kind
def test_fully_connected_keeps_all_rows(kind):
    check(dense_layers(Flat(kind)))


@for_kinds("int16")
def test_sums_past_32_bits(kind):
    f = Flat(kind)
    x = f.input((1, 3000), low=32000)
    weights = f.constant(np.full((4, 3000), 127), "int8", (1e-6, 0))
    f("FULLY_CONNECTED", [x, weights, f.bias(x, weights, 4)], (1, 4), "FullyConnected")
    check(f)


@for_kinds("float32", "int8", "int16")
def test_batch_matmul(kind):
    f = Flat(kind)
    to = f.quantization(60)
    f(
        "BATCH_MATMUL",
        [f.input((2, 1, 5, 11)), f.input((3, 11, 9))],
        (2, 3, 5, 9),
        "BatchMatMul",
        to=to,
    )
    inputs = [f.input((2, 7, 5)), f.input((2, 9, 7))]
    f("BATCH_MATMUL", inputs, (2, 5, 9), "BatchMatMul", to=to, adjX=True, adjY=True)
    check(f)


@pytest.mark.parametrize("is_asymmetric", [False, True])
def test_dynamic_range(is_asymmetric):
    f = dense_layers(convolutions(Flat(), "int8"), "int8", asymmetricQuantizeInputs=is_asymmetric)
    x, weights = f.input((2, 5, 5, 8)), f.weights((6, 3, 3, 8), None, "int8")
    f("CONV_2D", [x, weights, f.bias(x, weights, 6)], (2, 5, 5, 6), "Conv2D", **strides(1, 1))
    f.check("litert", tolerance=1e-4)


def test_weights_of_float16_and_int4():
    f = Flat()
    weights = f("DEQUANTIZE", [f.weights((5, 8), kind="float16")], (5, 8), inner=True)
    f("FULLY_CONNECTED", [f.input((3, 8)), weights, -1], (3, 5), "FullyConnected")
    f.check("litert")
    f = Flat("int8")
    weights = f.tensor((5, 9), "int4", (0.05, 0), f.values(23, "uint8"))
    f("FULLY_CONNECTED", [f.input((3, 9)), weights, -1], (3, 5), "FullyConnected")
    f.check()


@every_kind
def test_pooling(kind):
    f = Flat(kind)
    x = f.input((2, 9, 8, 11))
    for name in "MAX_POOL_2D", "AVERAGE_POOL_2D", *["L2_POOL_2D"] * (kind == "float32"):
        window = {"filterHeight": 3, "filterWidth": 4}
        f.move(name, [x], (2, 5, 8, 11), "Pool2D", **window, **strides(2, 1))
        fields = strides(3, 3) | {"padding": VALID, "fusedActivationFunction": RELU}
        f.move(name, [x], (2, 3, 2, 11), "Pool2D", **window, **fields)
    check(f)


@every_kind
def test_arithmetic(kind):
    f = Flat(kind)
    x, y, row = f.input((40, 50)), f.input((40, 50)), f.input((50,))
    for other, activation in (y, 0), (row, RELU):
        for name, reach in ("Add", 8), ("Sub", 8), ("Mul", 16):
            to = f.quantization(reach)
            f(name.upper(), [x, other], (40, 50), name, to=to, fusedActivationFunction=activation)
    f.move("MAXIMUM", [x, f.input((50,), quantization=f.like(x))], (40, 50))
    f.move("MINIMUM", [x, f.input((40, 1), quantization=f.like(x))], (40, 50))
    if kind != "uint8":
        f("SQUARED_DIFFERENCE", [x, y], (40, 50), to=f.quantization(60))
        f("PRELU", [x, f.weights((50,))], (40, 50))
    if kind in ("float32", "int8"):
        # TFLite Micro's shift overflows for the smallest quotients, so both sides keep clear of 0.
        sides = [f.input((40, 50), low=low, high=high) for low, high in ((60, 127), (-128, -60))]
        for pair in itertools.product(sides, sides):
            f("DIV", list(pair), (40, 50), "Div")
        f(
            "ADD_N",
            [x, *(f.input((40, 50), quantization=f.like(x)) for _ in "ab")],
            (40, 50),
            to=f.quantization(12),
        )
        for name in "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL":
            f(name, [x, y], (40, 50), kind="bool")
    check(f)


def test_plain_numbers():
    f = Flat()
    x, y, flags = f.input((30, 9)), f.input((30, 9), low=0.1), f.input((30, 9), "bool")
    for name in "FLOOR_DIV", "FLOOR_MOD", "POW":
        f(name, [y, x] if name == "POW" else [x, y], (30, 9))
    f("FLOOR_MOD", [f.input((99,), low=-3e38, high=3e38), f.input((99,))], (99,))
    whole, divisors = f.input((30, 9), "int32"), f.constant([1, -1, 2, -2, 3, -3, 7, -50, 200])
    for name in "FLOOR_DIV", "FLOOR_MOD", "ADD", "MUL", "DIV":
        f(name, [whole, divisors], (30, 9), kind="int32")
    for name in "LOGICAL_AND", "LOGICAL_OR":
        f(name, [flags, f.input((9,), "bool")], (30, 9), kind="bool")
    f("LOGICAL_NOT", [flags], (30, 9), kind="bool")
    f("SELECT_V2", [flags, x, f.input((9,))], (30, 9))
    f("SELECT", [f.input((30,), "bool"), x, y], (30, 9))
    f("CAST", [x], (30, 9), kind="int32")
    f("CAST", [whole], (30, 9), kind="float32")
    f.check("litert")


def test_local_response_normalization():
    """LiteRT's reference kernel leaves out the last neighbour, which its usual kernel counts."""
    f, fields = Flat(), {"radius": 2, "bias": 1.5, "alpha": 0.3, "beta": 0.75}
    inputs = [f.input((1, 3, 4, 9))]
    f("LOCAL_RESPONSE_NORMALIZATION", inputs, (1, 3, 4, 9), "LocalResponseNormalization", **fields)
    f.check("optimized")


def test_float_functions():
    f = Flat()
    x, positive = f.input((500,), low=-9, high=9), f.input((500,), low=0.01)
    names = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC NEG ROUND SIGN SIN SQUARE TANH"
    for name in *names.split(), "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1":
        f(name, [x], (500,))
    for name in "LOG", "SQRT", "RSQRT":
        f(name, [positive], (500,))
    f("LEAKY_RELU", [x], (500,), "LeakyRelu", alpha=0.2)
    for is_approximate in False, True:
        f("GELU", [x], (500,), "Gelu", approximate=is_approximate)
    f.check("litert")


@pytest.mark.parametrize("reach", [0.7, 4, 8, 30])
@for_kinds("int8", "int16", "uint8")
def test_integer_functions(kind, reach):
    f = Flat(kind, seed=int(reach))
    scale = (2**-12, 0) if (kind, reach) == ("int16", 8) else f.quantization(reach)
    x, shape = f.input((3000,), quantization=scale), (3000,)
    sigmoid = {"int8": (1 / 256, -128), "uint8": (1 / 256, 0), "int16": (2**-15, 0)}[kind]
    f("LOGISTIC", [x], shape, to=sigmoid)
    f("TANH", [x], shape, to=(2**-15, 0) if kind == "int16" else (1 / 128, sigmoid[1] + 128))
    f("RELU", [x], shape, to=f.quantization(reach))
    f.move("RELU6", [x], shape)
    f("LEAKY_RELU", [x], shape, "LeakyRelu", to=f.quantization(reach), alpha=0.15)
    for name in (
        ["HARD_SWISH"] * (kind != "int16")
        + ["ELU"] * (kind == "int8")
        + ["ABS"] * (kind != "uint8")
    ):
        f(name, [x], shape, to=f.quantization(reach))
    if kind != "uint8":
        f("RSQRT", [f.input(shape, quantization=scale, low=scale[1])], shape, to=f.quantization(9))
    check(f)


@for_kinds("int8", "int16")
def test_functions_that_only_litert_has_in_integers(kind):
    f = Flat(kind)
    x, scale = f.input((3000,)), f.quantization()
    f("EXP", [x], (3000,), to=f.quantization(30))
    f("GELU", [x], (3000,), "Gelu")
    f("LOG", [f.input((3000,), quantization=scale, low=scale[1] + 1)], (3000,))
    f("RELU_N1_TO_1", [f.input((300,), "int8")], (300,), kind="int8")
    f.check("litert", steps=kind == "int16")


@every_kind
def test_softmax_and_normalization(kind):
    f = Flat(kind)
    to = {"int8": (1 / 256, -128), "uint8": (1 / 256, 0), "int16": (2**-15, 0)}.get(kind)
    for reach, length, beta in (1, 7, 1), (6, 100, 1), (40, 3, 0.6), (9, 1000, 1):
        x = f.input((60, length), quantization=f.quantization(reach))
        f("SOFTMAX", [x], (60, length), "Softmax", to=to, beta=beta)
        if kind == "int8":
            f(
                "SOFTMAX",
                [x],
                (60, length),
                "Softmax",
                to=(2**-16, -(2**15)),
                kind="int16",
                beta=beta,
            )
        if kind in ("int8", "float32"):
            f("LOG_SOFTMAX", [x], (60, length), to=to and (1 / 16, 127))
        if kind != "int16":
            f("L2_NORMALIZATION", [x], (60, length), "L2Norm", to=to and (1 / 128, to[1] + 128))
    check(f)


@every_kind
def test_reductions(kind):
    f = Flat(kind)
    x = f.input((2, 7, 5, 12))
    for axes, kept, dropped in ([1, 2], (2, 1, 1, 12), (2, 12)), ([-1], (2, 7, 5, 1), (2, 7, 5)):
        f("MEAN", [x, f.constant(axes)], kept, "Reducer", to=f.quantization(2), keepDims=True)
        f("SUM", [x, f.constant(axes)], dropped, "Reducer", to=f.quantization(40))
        for name in ("REDUCE_MAX", "REDUCE_MIN") if kind != "int16" else ():
            f.move(name, [x, f.constant(axes)], dropped, "Reducer")
    for name in ("ArgMax", "ArgMin") if kind != "int16" else ():
        f(
            f"ARG_{name[3:].upper()}",
            [x, f.constant([1])],
            (2, 5, 12),
            name,
            kind="int32",
            outputType=2,
        )
    for flags in ((0, 0), (1, 0), (0, 1), (1, 1)) if kind in ("float32", "int8") else ():
        fields = dict(zip(("exclusive", "reverse"), flags, strict=True))
        f("CUMSUM", [x, f.constant(1)], (2, 7, 5, 12), "Cumsum", to=f.quantization(20), **fields)
    check(f)


def test_changes_of_type():
    f = Flat("int8")
    real = f.input((999,), "float32")
    halves = f(
        "ROUND", [f.input((99,), "float32", low=-99, high=99)], (99,), kind="float32", inner=True
    )
    f("QUANTIZE", [halves], (99,), to=(2, 3))
    for kind in "int8", "int16":
        x = f("QUANTIZE", [real], (999,), kind=kind)
        f("DEQUANTIZE", [x], (999,), kind="float32")
        for other in "int8", "int16", *["uint8"] * (kind == "int8"):
            f("QUANTIZE", [x], (999,), kind=other)
        f("QUANTIZE", [x], (999,), kind="int32", to=(1e-4, 0))
    f("QUANTIZE", [f.input((999,), "uint8")], (999,))
    f.check(tolerance=0)


@for_kinds("float32", "int8")
def test_movement(kind):
    f = Flat(kind)
    x, c = f.input((2, 4, 6, 8)), f.constant
    same = f.like(x)
    y = f.input((2, 4, 6, 8), quantization=same)
    f.move("RESHAPE", [x, c([8, -1])], (8, 48))
    f.move("RESHAPE", [x], (16, 24), "Reshape", newShape=[-1, 24])
    grown = f.move("EXPAND_DIMS", [x, c(-2)], (2, 4, 6, 1, 8))
    f.move("SQUEEZE", [grown], (2, 4, 6, 8), "Squeeze", squeezeDims=[3])
    f.move("TRANSPOSE", [x, c([3, 0, 2, 1])], (8, 2, 6, 4))
    f.move("SLICE", [x, c([1, 0, 2, 3]), c([1, -1, 3, 4])], (1, 4, 3, 4))
    bounds = c([1, 3, -5, 0]), c([2, 0, 99, 0]), c([1, -2, 2, 3])
    f.move("STRIDED_SLICE", [x, *bounds], (2, 3, 3), "StridedSlice", shrinkAxisMask=1, endMask=8)
    f.move("CONCATENATION", [x, y, x], (2, 4, 18, 8), "Concatenation", axis=-2)
    f.move("PACK", [x, y], (2, 2, 4, 6, 8), "Pack", axis=1, valuesCount=2)
    amounts = c([[0, 0], [1, 2], [3, 0], [0, 1]])
    f.move("PAD", [x, amounts], (2, 7, 9, 9))
    f.move("PADV2", [x, amounts, c([7], kind, same)], (2, 7, 9, 9))
    for mode in 0, 1:
        f.move("MIRROR_PAD", [x, amounts], (2, 7, 9, 9), "MirrorPad", mode=mode)
    f.move("SPACE_TO_DEPTH", [x], (2, 2, 3, 32), "SpaceToDepth", blockSize=2)
    f.move("DEPTH_TO_SPACE", [x], (2, 8, 12, 2), "DepthToSpace", blockSize=2)
    blocks = f.move("SPACE_TO_BATCH_ND", [x, c([2, 3]), c([[0, 0], [0, 0]])], (12, 2, 2, 8))
    f.move("BATCH_TO_SPACE_ND", [blocks, c([3, 2]), c([[0, 2], [1, 0]])], (2, 4, 3, 8))
    f.move("REVERSE_V2", [x, c([1, 2])], (2, 4, 6, 8))
    f.move("BROADCAST_TO", [f.input((4, 1), quantization=same), c([3, 4, 5])], (3, 4, 5))
    f.move("ZEROS_LIKE", [x], (2, 4, 6, 8))
    for name, inputs, shapes, options, fields in (
        ("SPLIT", [c(2), x], [(2, 4, 2, 8)] * 3, "Split", {"numSplits": 3}),
        ("SPLIT_V", [x, c([3, 5]), c(3)], [(2, 4, 6, 3), (2, 4, 6, 5)], "SplitV", {"numSplits": 2}),
        ("UNPACK", [x], [(2, 6, 8)] * 4, "Unpack", {"num": 4, "axis": 1}),
    ):
        parts = [f.tensor(shape, quantization=same) for shape in shapes]
        f.add(name, inputs, parts, options, **fields)
        f.graph.outputs += parts
    f.check(tolerance=0)


@for_kinds("float32", "int8")
def test_indexing(kind):
    f = Flat(kind)
    x, c = f.input((3, 7, 5)), f.constant
    positions = f.input((3, 2), "int32", low=0, high=2)
    f.move("GATHER", [x, positions], (3, 3, 2, 5), "Gather", axis=1)
    f.move("GATHER", [x, positions], (3, 7, 2), "Gather", axis=2, batchDims=1)
    f.move("GATHER_ND", [x, positions], (3, 5))
    update, start = (
        f.input((2, 3, 5), quantization=f.like(x)),
        f.input((3,), "int32", low=-1, high=6),
    )
    f.move("DYNAMIC_UPDATE_SLICE", [x, update, start], (3, 7, 5))
    f(
        "EMBEDDING_LOOKUP",
        [f.input((4,), "int32", low=0, high=5), f.weights((6, 9), kind="int8")],
        (4, 9),
        kind="float32",
    )
    f("SHAPE", [x], (3,), "Shape", kind="int32", outType=2)
    f("BROADCAST_ARGS", [c([3, 1, 2]), c([5, 1])], (3,), kind="int32")
    f("FILL", [c([2, 3]), f.input((), "float32")], (2, 3), kind="float32")
    f("REDUCE_ALL", [f.input((9, 2), "bool"), c([1])], (9,), "Reducer", kind="bool")
    f.check(tolerance=0)


def test_what_vision_and_audio_models_add():
    f = Flat()
    x, c = f.input((3, 7, 20)), f.constant
    f("TILE", [x, c([2, 1, 2])], (6, 7, 40))
    f("RANGE", [c(9), c(-3), c(-2)], (6,), kind="int32")
    f("RANK", [x], (), kind="int32")
    f("REDUCE_PROD", [x, c([0])], (7, 20), "Reducer")
    f("REDUCE_ANY", [f.input((9, 2), "bool"), c([1])], (9,), "Reducer", kind="bool")
    hot = [f.input((4, 2), "int32", low=-1, high=5), c(5), c(2, "float32"), c(-1, "float32")]
    f("ONE_HOT", hot, (4, 5, 2), "OneHot", axis=1)
    bounds = c([0, 0, 2]), c([0, 0, 9]), c([1, 1, 3])
    f("STRIDED_SLICE", [x, *bounds], (3, 7, 1, 3), "StridedSlice", ellipsisMask=1, newAxisMask=2)
    ranked = [f.tensor((3, 7, 4)), f.tensor((3, 7, 4), "int32")]
    f.add("TOPK_V2", [f("ROUND", [x], (3, 7, 20), inner=True), c(4)], ranked)
    f.graph.outputs += ranked
    volume = [f.input((1, 4, 5, 6, 3)), f.weights((2, 3, 3, 3, 5)), -1]
    f("CONV_3D", volume, (1, 2, 5, 6, 5), "Conv3D", strideD=2, **strides(1, 1))
    spectrum = f(
        "RFFT2D", [f.input((5, 1, 50)), c([1, 64])], (5, 1, 33), kind="complex64", inner=True
    )
    rows = f("RESHAPE", [spectrum, c([5, 33])], (5, 33), kind="complex64", inner=True)
    for name in "COMPLEX_ABS", "REAL", "IMAG":
        f(name, [rows], (5, 33))
    f.check("litert")


@for_kinds("float32", "int8", "uint8")
def test_resizing(kind):
    f = Flat(kind)
    x = f.input((2, 5, 7, 3))
    for size in (13, 14), (3, 1), (2, 57):
        for fields in {}, {"alignCorners": True}, {"halfPixelCenters": True}:
            inputs, shape = [x, f.constant(size)], (2, *size, 3)
            f.move("RESIZE_BILINEAR", inputs, shape, "ResizeBilinear", **fields)
            if kind == "uint8" or not fields.get("halfPixelCenters"):  # TFLite Micro refuses that.
                f.move("RESIZE_NEAREST_NEIGHBOR", inputs, shape, "ResizeNearestNeighbor", **fields)
    check(f)


def test_joining_tensors_of_different_scales():
    f = Flat("uint8")
    f("CONCATENATION", [f.input((9, 50)), f.input((9, 30))], (9, 80), "Concatenation", axis=1)
    check(f)


def test_padding_of_a_dilated_convolution_counts_as_real_zero():
    """TFLite Micro pads with a stored 0 here, which is its fault."""
    f = Flat("int8")
    x, c = f.input((1, 7, 7, 8), quantization=(0.03, -128)), f.constant
    blocks = f.move(
        "SPACE_TO_BATCH_ND", [x, c([2, 2]), c([[2, 3], [2, 3]])], (4, 6, 6, 8), inner=True
    )
    weights = f.weights((8, 3, 3, 8), 0)
    inputs, fields = [blocks, weights, f.bias(x, weights, 8)], strides(1, 1) | {"padding": VALID}
    result = f("CONV_2D", inputs, (4, 4, 4, 8), "Conv2D", inner=True, **fields)
    f.move("BATCH_TO_SPACE_ND", [result, c([2, 2]), c([[0, 1], [0, 1]])], (1, 7, 7, 8))
    f.check("litert")


@pytest.mark.parametrize("seed", range(3))
def test_factors_are_right_to_their_last_bit(seed):
    """Only many results of 16 bits show whether two scales were combined in float32 or float64."""
    f, count = Flat("int16", seed), 2**16
    x, y = f.input((count,)), f.input((count,))
    for name in "ADD", "SUB", "MUL", "RELU", "ABS":
        f(name, [x, y][: 1 + (name in ("ADD", "SUB", "MUL"))], (count,))
    f("LEAKY_RELU", [x], (count,), "LeakyRelu", alpha=0.7)
    f("RSQRT", [f.input((count,), low=1)], (count,), to=f.quantization(1))
    f("SQUARED_DIFFERENCE", [x, y], (count,), to=f.quantization(20))
    rows, weights = f.input((count // 8, 4)), f.weights((8, 4))
    f("FULLY_CONNECTED", [rows, weights, f.bias(rows, weights, 8, "int32")], (count // 8, 8))
    f.check()


@for_kinds("int8", "uint8")
def test_sums_of_every_pair_of_bytes(kind):
    """With random scales, which have a short form, and with ties and far ones, which have none."""
    f, every = Flat(kind), np.arange(256).astype(kind)
    x, y = f.input((256, 1), quantization=(0.25, 3)), f.input((1, 256))
    twin, sums = f.input((1, 256), quantization=(0.25, 100)), (256, 256)
    for name, activation in itertools.product(("ADD", "SUB"), (0, RELU, RELU6)):
        f(name, [x, y], sums, name.title(), fusedActivationFunction=activation)
    for scale in 0.5, 1e-3, 300:
        f("ADD", [x, twin], sums, to=(scale, 120))
    f.makers = [lambda: every[:, None], lambda: every[None], lambda: every[None]]
    check(f, runs=1)


def test_a_scale_so_fine_that_no_input_saturates():
    f = Flat("int8")
    f("TANH", [f.input((99,), quantization=(1e-9, 3))], (99,), to=(1 / 128, 0))
    assert not bevel.load(bevel.compile(f.contents())).run(f.feed())["t1"].any()
