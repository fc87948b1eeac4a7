"""Operators whose places, axes or sizes come from data, against LiteRT."""

import itertools

import numpy as np
import pytest

import bevel
from tests.support import assert_close
from tests.support.tflite import Flat


def given(f, values, kind="int32"):
    """An input that takes each of `values` in turn."""
    tensor, cycle = f.input(np.shape(values[0]), kind), itertools.cycle(values)
    f.makers[-1] = lambda: np.array(next(cycle), kind)
    return tensor


def test_axes_strides_and_blocks_from_inputs():
    f = Flat()
    x, axis, pair = f.input((2, 4, 6)), given(f, [0, -1, 1]), given(f, [[0, 2], [-1, 1], [1, 0]])
    f("MEAN", [x, pair], (), "Reducer")
    f("REDUCE_MAX", [x, axis], (), "Reducer", keepDims=True)
    f("ARG_MIN", [x, axis], (), "ArgMin", kind="int32", outputType=2)
    f("CUMSUM", [x, axis], (), "Cumsum", exclusive=True, reverse=True)
    f("EXPAND_DIMS", [x, axis], ())
    f("REVERSE_V2", [x, given(f, [[0], [2], [1]])], ())
    f("TRANSPOSE", [x, given(f, [[2, 0, 1], [0, 1, 2], [1, 0, 2]])], ())
    f.several("SPLIT", [axis, x], [((), None)] * 2, "Split", numSplits=2)
    ends, strides = f.constant([0, 0, 0]), given(f, [[1, 2, -1], [-1, 3, 4], [1, 1, 1]])
    f("STRIDED_SLICE", [x, ends, ends, strides], (), "StridedSlice", beginMask=7, endMask=7)
    block, none = given(f, [[2, 3], [1, 2], [4, 1]]), f.constant([[0, 0], [0, 0]])
    batches = f("SPACE_TO_BATCH_ND", [f.input((1, 4, 6, 2)), block, none], (1, 1, 1, 1))
    f.graph.tensors[batches].shapeSignature = [-1] * 4
    f("BATCH_TO_SPACE_ND", [batches, block, none], ())
    steps = given(f, [0.3, 1.5, 7], "float32")
    f("RANGE", [f.constant(-1, "float32"), f.constant(4, "float32"), steps], ())
    f("RANGE", [f.constant(9), axis, given(f, [-1, -4, -2])], (), kind="int32")
    f.check("litert")


def test_scatters_and_segments():
    f = Flat()
    x, places = f.input((6, 3)), f.input((6, 2), "int32", low=0, high=1)
    f("SCATTER_ND", [places, x, f.constant([2, 4, 3])], (2, 4, 3))
    spots, fill = given(f, [[[0, 1], [2, 0]], [[1, 1], [1, 3]]]), f.input(())
    for values in f.input((2,)), f.input(()):
        f("SPARSE_TO_DENSE", [spots, f.constant([3, 4]), values, fill], (3, 4), "SparseToDense")
    numbers = f.input((6,), "int32", low=-3, high=4)
    for name in "SUM", "PROD", "MAX", "MIN":
        f(f"UNSORTED_SEGMENT_{name}", [x, numbers, f.constant([5])], (5, 3))
    f("SEGMENT_SUM", [x, given(f, [[0, 0, 1, 2, 2, 2], [0, 0, 0, 0, 0, 1]])], ())
    bags = f.constant([[0, 0], [0, 1], [2, 0], [3, 0], [3, 1]])
    inputs = [
        f.input((5,), "int32", low=0, high=5),
        bags,
        f.constant([4, 2]),
        f.input((5,), low=1),
        x,
    ]
    for combiner in range(3):
        f("EMBEDDING_LOOKUP_SPARSE", inputs, (4, 3), "EmbeddingLookupSparse", combiner=combiner)
    f("MATRIX_DIAG", [x], (6, 3, 3))
    f("MATRIX_SET_DIAG", [x, f.input((3,))], (6, 3))
    f.check("litert")


def test_a_segment_that_does_not_exist_ends_the_run():
    f = Flat()
    f("UNSORTED_SEGMENT_SUM", [f.input((2,)), given(f, [[0, 3]]), f.constant([3])], (3,))
    with pytest.raises(bevel.BevelError, match="no segment 3 among 3"):
        bevel.load(bevel.compile(f.contents())).run(f.feed())


def test_searches():
    f = Flat()
    numbers = f.input((20,), "int32", low=-2, high=9)
    f.several("UNIQUE", [numbers], [((), "int32"), ((20,), "int32")], "Unique")
    for x in numbers, f.input((20,)):
        f("BUCKETIZE", [x], (20,), "Bucketize", kind="int32", boundaries=[-1, 0, 0.5, 3, 3, 8])
    inputs = [numbers, f.constant([-1, 2, 3, 5, 8]), f.input((5, 2))]
    f.several("HASHTABLE_LOOKUP", inputs, [((20, 2), None), ((20,), "uint8")])
    inputs = [f.input((4, 2, 3)), f.input((3,), "int32", low=0, high=4)]
    wide = [f.input((2, 9), "int64", low=-3, high=3), f.constant(4)]
    f.several("TOPK_V2", wide, [((2, 4), "int64"), ((2, 4), "int32")])
    f("REVERSE_SEQUENCE", inputs, (4, 2, 3), "ReverseSequence", batchDim=2)
    f.check("litert")


def test_locality_sensitive_hashes():
    f, fields = Flat(), {"options": "LSHProjection", "kind": "int32"}
    seeds = f.weights((5, 7))
    for width, kind in (3, "int8"), (1, "int32"), (3, "float32"), (3, "int64"):
        f("LSH_PROJECTION", [seeds, f.input((6, width), kind)], (35,), type=2, **fields)
    f("LSH_PROJECTION", [seeds, f.input((6,), "int32"), f.input((6,))], (5,), type=1, **fields)
    f.check("litert")


def body(f, name):
    inner = Flat(parent=f)
    inputs = [inner.input(()), inner.input(())]
    if name:
        inner(name, inputs, ())
    else:
        inner.graph.outputs = inputs[1:]
    return inner.number


def test_stablehlo():
    f = Flat()
    x, fill, starts = f.input((3, 4, 2)), f.input(()), f.input((2, 3, 2), "int64", low=0, high=4)
    f(
        "STABLEHLO_GATHER", [x, starts], (2, 3, 2, 2), "StablehloGather", offsetDims=[2, 3],
        collapsedSliceDims=[0], startIndexMap=[1, 0], indexVectorDim=2, sliceSizes=[1, 2, 2],
    )  # fmt: skip
    for name in "STABLEHLO_ADD", "STABLEHLO_MAXIMUM", None:
        f(
            "STABLEHLO_SCATTER", [x, starts, f.input((2, 3, 2, 2))], (3, 4, 2), "StablehloScatter",
            updateWindowDims=[2, 3], insertedWindowDims=[0], scatterDimsToOperandDims=[1, 0],
            indexVectorDim=2, updateComputationSubgraphIndex=body(f, name),
        )  # fmt: skip
    f(
        "STABLEHLO_PAD", [x, fill], (6, 9, 1), "StablehloPad", edgePaddingLow=[1, -1, 0],
        edgePaddingHigh=[0, 0, -1], interiorPadding=[1, 2, 0],
    )  # fmt: skip
    f(
        "STABLEHLO_REDUCE_WINDOW", [x, fill], (3, 2, 2), "StablehloReduceWindow",
        windowDimensions=[2, 2, 1], windowStrides=[2, 1, 1], baseDilations=[2, 1, 1],
        windowDilations=[1, 2, 1], padding=[1, 1, 0, 0, 0, 0],
        bodySubgraphIndex=body(f, "STABLEHLO_ADD"),
    )  # fmt: skip
    window = (f.constant(one, "int64") for one in ([2, 2, 1], [1, 1, 2], [1, 2, 1]))
    f("REDUCE_WINDOW", [x, fill, *window], (2, 2, 1), "ReduceWindow", reduceFunction=4)
    f("DILATE", [x, f.constant([2, 1, 3]), fill], (5, 4, 4))
    reals, bits = (
        [x, f.input((3, 4, 2))],
        [f.input((9,), "int32"), f.input((9,), "int32", low=0, high=9)],
    )
    for name in "ADD", "MULTIPLY", "MAXIMUM", "MINIMUM":
        f(f"STABLEHLO_{name}", reals, (3, 4, 2))
    for name in "STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT", "BITWISE_XOR":
        f(name, bits, (9,), kind="int32")
    f("RIGHT_SHIFT", [bits[0], f.input((9,), "int32", low=-9, high=40)], (9,), kind="int32")
    f.check("without XNNPACK")


def test_angles():
    f, values = Flat(), np.float32([0, -0.0, 1, -1, 0.3, -7, np.inf, -np.inf, np.nan])
    f("ATAN2", [f.input((9, 9)), f.input((9, 9))], (9, 9))
    y, x = np.meshgrid(values, values)
    results = bevel.load(bevel.compile(f.contents())).run({"t0": y, "t1": x})
    assert_close(results, {"t2": np.arctan2(y, x)}, 1e-6)
