"""Single operators and small patterns, at sizes that published models have.

An operand is a shape, for a random float32 input; a function that adds it to the graph; or a
constant. A case is such a function too, so cases nest.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from tests.support import Graph

Operand = Callable[[Graph], Any]


def node(operator: str, *operands: Any, **attributes: Any) -> Operand:
    def resolved(graph: Graph, operand: Any) -> Any:
        if isinstance(operand, tuple):
            return graph.input(operand)
        return operand(graph) if callable(operand) else operand

    return lambda g: getattr(g, operator)(*(resolved(g, one) for one in operands), **attributes)


def weights(*shape: int, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Operand:
    return lambda g: change(g.normal(*shape))


def whole_weights(limit: int, *shape: int, dtype: type = np.int64) -> Operand:
    return lambda g: g.random.integers(0, limit, shape).astype(dtype)


def given(values: Operand) -> Operand:
    return lambda g: g.input(values(g))


def floats(change: Callable[[np.ndarray], np.ndarray], *shape: int) -> Operand:
    return given(weights(*shape, change=change))


def integers(limit: int, *shape: int, dtype: type = np.int64) -> Operand:
    return given(whole_weights(limit, *shape, dtype=dtype))


def _half(x: np.ndarray) -> np.ndarray:
    return np.float16(x / 10)


def _convolution(x: tuple[int, ...], *shape: int, **attributes: Any) -> Operand:
    """Padded to keep its size, unless it has strides."""
    reach = attributes.get("dilations", [1])[0]
    pads = [] if "strides" in attributes else [size // 2 * reach for size in shape[2:]] * 2
    return node("Conv", x, weights(*shape), pads=pads or None, **attributes)


def _transposed(x: tuple[int, ...], *shape: int, stride: int, pad: int = 0, **rest: Any) -> Operand:
    rank = len(x) - 2
    rest |= {"strides": [stride] * rank, "pads": [pad] * 2 * rank}
    return node("ConvTranspose", x, weights(*shape), **rest)


def _enlarged(x: tuple[int, ...], factor: int, mode: str) -> Operand:
    return node("Resize", x, None, np.float32([1, 1, factor, factor]), mode=mode)


def _shrunk_frame(side: int, **attributes: Any) -> Operand:
    sizes = [1, 3, side, side]
    return node("Resize", (1, 3, 1080, 1920), None, None, sizes, mode="linear", **attributes)


def _top(k: int, *shape: int) -> Operand:
    return node("TopK", shape, [k], outputs=2)


def _boxes(g: Graph, count: int) -> np.ndarray:
    corners, sides = g.random.uniform(0, 600, (count, 2)), g.random.uniform(10, 90, (count, 2))
    return np.float32(np.hstack([corners, corners + sides]))


def _suppression(boxes: int, classes: int, most: int, least_score: float) -> Operand:
    scores = given(lambda g: g.random.random((1, classes, boxes), np.float32) ** 8)
    limits = [most], np.float32([0.5]), np.float32([least_score])
    return node("NonMaxSuppression", given(lambda g: _boxes(g, boxes)[None]), scores, *limits)


def _regions(**attributes: Any) -> Operand:
    regions = given(lambda g: _boxes(g, 100) / 14), integers(1, 100)
    return node(
        "RoiAlign", (1, 256, 50, 50), *regions, output_height=7, output_width=7, **attributes
    )


def _recurrent(operator: str, steps: int, batch: int, width: int, ways: int = 1) -> Operand:
    rows = {"LSTM": 4, "GRU": 3}[operator] * width
    shapes = (ways, rows, width), (ways, rows, width), (ways, 2 * rows)
    constants = (weights(*shape, change=lambda x: x / 20) for shape in shapes)
    direction = "forward" if ways == 1 else "bidirectional"
    return node(operator, (steps, batch, width), *constants, hidden_size=width, direction=direction)


def _spectrogram(length: int, hop: int) -> Operand:
    return node("STFT", (1, 160_000, 1), hop, np.float32(np.hanning(length)), length)


def _normalization(operator: str, x: tuple[int, ...], **attributes: Any) -> Operand:
    return node(operator, x, weights(x[1]), weights(x[1]), **attributes)


def _padded(amount: int, mode: str) -> Operand:
    return node("Pad", (1, 64, 128, 128), [0, 0, amount, amount] * 2, mode=mode)


def _four_bits(rows: int, side: int = 2048) -> Operand:
    blocks = whole_weights(256, side, side // 32, 16, dtype=np.uint8)
    scales = weights(side * side // 32, change=lambda x: np.abs(x) / 100)
    form = {"K": side, "N": side, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    return node("MatMulNBits", (1, rows, side), blocks, scales, **form)


def _attention(heads: int, queries: int, keys: int, width: int = 64) -> Operand:
    turned = node("Transpose", (1, heads, keys, width), perm=[0, 1, 3, 2])
    scores = node("Mul", node("MatMul", (1, heads, queries, width), turned), width**-0.5)
    return node("MatMul", node("Softmax", scores), (1, heads, keys, width))


_SAME = [1] * 4
_CONVOLUTIONS = {
    "ConvTranspose 4x4, stride 2": _transposed((1, 128, 32, 32), 128, 64, 4, 4, stride=2, pad=1),
    "ConvTranspose 2x2, stride 2": _transposed((1, 128, 64, 64), 128, 64, 2, 2, stride=2),
    "ConvTranspose 16, stride 8": _transposed((1, 256, 200), 256, 128, 16, stride=8, pad=4),
    "ConvTranspose as inverse STFT": _transposed((1, 1026, 100), 1026, 1, 1024, stride=256),
    "ConvTranspose, depthwise": _transposed(
        (1, 64, 64, 64), 64, 1, 4, 4, stride=2, pad=1, group=64
    ),
    "ConvTranspose 2x2x2": _transposed((1, 32, 16, 16, 16), 32, 16, 2, 2, 2, stride=2),
    "Conv 7, dilated": _convolution((1, 64, 8000), 64, 64, 7, dilations=[5]),
    "Conv 10, from one channel": _convolution((1, 1, 48000), 512, 1, 10, strides=[5]),
    "Conv 7, to one channel": _convolution((1, 32, 48000), 1, 32, 7),
    "Conv 31, depthwise": _convolution((1, 256, 1000), 256, 1, 31, group=256),
    "Conv 128, 16 groups": _convolution((1, 768, 150), 768, 48, 128, group=16),
    "Conv 3x3, groups of 4": _convolution((1, 128, 56, 56), 128, 4, 3, 3, group=32),
    "Conv 7x7, depthwise": _convolution((1, 96, 56, 56), 96, 1, 7, 7, group=96),
    "Conv 31x31, depthwise": _convolution((1, 64, 56, 56), 64, 1, 31, 31, group=64),
    "Conv 11x11, blurring": _convolution((1, 3, 512, 512), 3, 1, 11, 11, group=3),
    "Conv 3x3, to three channels": _convolution((1, 64, 256, 256), 3, 64, 3, 3),
    "Conv 3x3x3": _convolution((1, 32, 16, 32, 32), 32, 32, 3, 3, 3),
    "Conv, weights as an input": node("Conv", (1, 128, 32, 32), (128, 128, 3, 3), pads=_SAME),
    "ConvInteger": node(
        "ConvInteger",
        integers(256, 1, 64, 56, 56, dtype=np.uint8),
        whole_weights(60, 64, 64, 3, 3, dtype=np.uint8),
        pads=_SAME,
    ),
    "DeformConv": node(
        "DeformConv", (1, 64, 40, 40), weights(64, 64, 3, 3), (1, 18, 40, 40), pads=_SAME
    ),
    "Col2Im 3x3": node("Col2Im", (1, 288, 4096), [64, 64], [3, 3], pads=_SAME),
    "Col2Im as overlap-add": node(
        "Col2Im", (1, 1024, 200), [1, 51968], [1, 1024], strides=[1, 256]
    ),
}
_POOLING_AND_SAMPLING = {
    "MaxPool 13x13": node("MaxPool", (1, 256, 20, 20), kernel_shape=[13, 13], pads=[6] * 4),
    "MaxPool with indices": node(
        "MaxPool", (1, 64, 128, 128), kernel_shape=[2, 2], strides=[2, 2], outputs=2
    ),
    "AveragePool 3x3": node("AveragePool", (1, 192, 35, 35), kernel_shape=[3, 3], pads=_SAME),
    "Resize, nearest": _enlarged((1, 128, 80, 80), 2, "nearest"),
    "Resize, linear": _enlarged((1, 21, 128, 128), 4, "linear"),
    "Resize, cubic": _enlarged((1, 3, 256, 256), 2, "cubic"),
    "Resize, shrinking a frame": _shrunk_frame(640),
    "Resize, antialiased": _shrunk_frame(224, antialias=1),
    "GridSample": node("GridSample", (1, 32, 128, 128), floats(np.tanh, 1, 128, 128, 2)),
    "RoiAlign": _regions(sampling_ratio=2),
    "RoiAlign, adaptive": _regions(),
}
_MOVEMENT = {
    "Gather rows": node("Gather", weights(30000, 384), integers(30000, 8, 512)),
    "Gather columns": node("Gather", (512, 4096), integers(4096, 2048), axis=1),
    "GatherElements": node("GatherElements", (12, 256, 512), integers(512, 12, 256, 256), axis=2),
    "GatherND": node("GatherND", (200, 200, 64), integers(200, 20000, 2)),
    "ScatterND rows": node(
        "ScatterND",
        (40000, 64),
        given(lambda g: g.random.permutation(40000)[:12000, None]),
        (12000, 64),
    ),
    "ScatterElements, adding": node(
        "ScatterElements",
        (5000, 64),
        given(lambda g: g.random.integers(0, 5000, (30000, 1)).repeat(64, 1)),
        (30000, 64),
        reduction="add",
    ),
    "Transpose a matrix": node("Transpose", (2048, 2048)),
    "Transpose a frame of bytes": node(
        "Transpose", integers(256, 1, 1080, 1920, 3, dtype=np.uint8), perm=[0, 3, 1, 2]
    ),
    "Transpose to channels last": node("Transpose", (1, 64, 128, 128), perm=[0, 2, 3, 1]),
    "DepthToSpace": node("DepthToSpace", (1, 48, 256, 256), blocksize=4, mode="CRD"),
    "Pad, reflecting": _padded(3, "reflect"),
    "Pad with edges": _padded(1, "edge"),
    "Tile": node("Tile", (1, 64, 100), [8, 4, 5]),
    "Slice in steps of 2": node("Slice", (1, 3, 640, 640), [0, 1], [640, 640], [2, 3], [2, 2]),
    "OneHot": node("OneHot", integers(1000, 2000), 1000, np.float32([0, 1])),
}
_SELECTION = {
    "TopK 5 of 1,000": _top(5, 64, 1000),
    "TopK 20 of 1,024": _top(20, 1024, 1024),
    "TopK 1 of 50,000": _top(1, 8, 50_000),
    "TopK 50 of 150,000": _top(50, 1, 150_000),
    "TopK 300 of 672,000": _top(300, 1, 672_000),
    "TopK as a sort of 50,000": _top(50_000, 1, 50_000),
    "Unique": node("Unique", integers(5000, 100_000), outputs=4),
    "NonMaxSuppression, 8,400 boxes": _suppression(8400, 80, 100, 0.9),
    "NonMaxSuppression, few scores": _suppression(25200, 80, 300, 0.999),
    "NonMaxSuppression, no limits": _suppression(5000, 1, 2**62, 0),
    "NonZero": node("NonZero", floats(lambda x: x > 1.5, 1000, 1000)),
    "Compress": node("Compress", (25200, 85), floats(lambda x: x > 2, 25200), axis=0),
    "ArgMax of rows": node("ArgMax", (32, 50257), axis=1),
    "ArgMax of channels": node("ArgMax", (1, 21, 512, 512), axis=1),
}
_REDUCTIONS = {
    "CumSum along rows": node("CumSum", (64, 32000), 1),
    "CumSum down columns": node("CumSum", (2000, 1000), 0),
    "ReduceSum of all": node("ReduceSum", (4_000_000,)),
    "ReduceMax of columns": node("ReduceMax", (2048, 1024), [0]),
    "InstanceNormalization": _normalization("InstanceNormalization", (1, 64, 128, 128)),
    "GroupNormalization": _normalization("GroupNormalization", (1, 320, 64, 64), num_groups=32),
    "LayerNormalization": _normalization("LayerNormalization", (512, 768)),
    "LRN": node("LRN", (1, 96, 55, 55), size=5),
    "Softmax of channels": node("Softmax", (1, 21, 256, 256), axis=1),
    "LogSoftmax": node("LogSoftmax", (32, 50257)),
}
_SEQUENCES = {
    "LSTM": _recurrent("LSTM", 200, 1, 256),
    "LSTM, both ways, batch 16": _recurrent("LSTM", 50, 16, 128, ways=2),
    "GRU": _recurrent("GRU", 200, 1, 256),
    "STFT 400": _spectrogram(400, 160),
    "STFT 1,024": _spectrogram(1024, 256),
    "DFT 65,536": node("DFT", (1, 65536, 2)),
}
_ELEMENTWISE = {
    "Where": node("Where", floats(lambda x: x > 0, 1, 1, 512, 512), (1, 8, 512, 512), -1e4),
    "Cast to float16": node("Cast", (2_000_000,), to=TensorProto.FLOAT16),
    "Cast from float16": node("Cast", floats(_half, 2_000_000), to=TensorProto.FLOAT),
    "Cast to int64": node("Cast", (2_000_000,), to=TensorProto.INT64),
    "Cast to uint8": node("Cast", floats(np.abs, 2_000_000), to=TensorProto.UINT8),
    "Pow": node("Pow", floats(np.abs, 1_000_000), 2.2),
    "Sin": node("Sin", floats(lambda x: 50 * x, 1_000_000)),
    "Mod": node("Mod", floats(lambda x: 50 * x, 1_000_000), 6.28, fmod=1),
    "Div of int64": node(
        "Div", integers(10**6, 10**6), given(lambda g: g.random.integers(1, 101, 10**6))
    ),
}
_PRODUCTS = {
    "MatMul, one row": node("MatMul", (1, 2048), weights(2048, 2048)),
    "MatMul, one row by an input": node("MatMul", (1, 2048), (2048, 2048)),
    "Gemm, one row by a transposed input": node("Gemm", (1, 384), (20000, 384), transB=1),
    "MatMul, one column": node("MatMul", (20000, 384), (384, 1)),
    "MatMul of two inputs": node("MatMul", (512, 512), (512, 512)),
    "MatMul, a batch of 4x4": node("MatMul", (50000, 4, 4), (50000, 4, 4)),
    "MatMul in float64": node(
        "MatMul", floats(np.float64, 256, 512), weights(512, 512, change=np.float64)
    ),
    "MatMul in float16": node("MatMul", floats(_half, 128, 768), weights(768, 768, change=_half)),
    "MatMulInteger of two inputs": node(
        "MatMulInteger",
        integers(256, 256, 512, dtype=np.uint8),
        integers(60, 512, 512, dtype=np.int8),
    ),
    "MatMulNBits, one row": _four_bits(1),
    "MatMulNBits, 8 rows": _four_bits(8),
    "MatMulNBits, 128 rows": _four_bits(128),
    "Einsum of heads": node("Einsum", (1, 256, 8, 64), (1, 256, 8, 64), equation="bihd,bjhd->bhij"),
    "Einsum of three": node("Einsum", (128, 256), (256, 256), (256, 128), equation="ij,jk,kl->il"),
    "Einsum, bilinear": node(
        "Einsum", (1, 64, 128), weights(16, 128, 128), (1, 64, 128), equation="bxi,oij,byj->boxy"
    ),
    "Attention, one query": _attention(12, 1, 2048),
    "Attention, 1,024 queries": _attention(4, 1024, 1024),
}
CASES = {
    **_CONVOLUTIONS,
    **_POOLING_AND_SAMPLING,
    **_MOVEMENT,
    **_SELECTION,
    **_REDUCTIONS,
    **_SEQUENCES,
    **_ELEMENTWISE,
    **_PRODUCTS,
}


def graph_of(name: str) -> Graph:
    results = CASES[name](graph := Graph(opset=21))
    return graph.output(*([results] if isinstance(results, str) else results))
