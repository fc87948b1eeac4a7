"""Weights that are sparse, packed or in blocks; half types; and composites."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import bevel
from tests.support.tflite import Flat


def sparse(f, dense, block, kind):
    """In blocks of that many columns, each row's as in the CSR format."""
    blocks = dense.reshape(len(dense), -1, block)
    rows, columns = np.nonzero(blocks.any(2))
    tensor = f.tensor(dense.shape, kind, data=blocks[rows, columns].astype(kind))
    compressed = schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR)
    compressed.arraySegmentsType, compressed.arrayIndicesType = 1, 3
    segments = np.searchsorted(rows, range(len(dense) + 1))
    compressed.arraySegments = schema.Int32VectorT(segments.tolist())
    compressed.arrayIndices = schema.Uint8VectorT(columns.tolist())
    outer, inner = (schema.DimensionMetadataT(denseSize=size) for size in (len(dense), block))
    f.graph.tensors[tensor].sparsity = (
        schema.SparsityParametersT([0, 1, 2], [1], [outer, compressed, inner])
        if block > 1
        else schema.SparsityParametersT([0, 1], None, [outer, compressed])
    )
    return tensor


def test_sparse_weights():
    f = Flat()
    dense = f.values((6, 16), "float32") * (f.random.random((6, 16)) < 0.2)
    x = f.input((2, 16))
    for block in 1, 4:
        f("FULLY_CONNECTED", [x, sparse(f, dense, block, "float32"), -1], (2, 6), "FullyConnected")
    filled = f("DENSIFY", [sparse(f, dense, 4, "float16")], (6, 16), kind="float16", inner=True)
    f("DEQUANTIZE", [filled], (6, 16))
    f.check("litert")
    f.graph.tensors[1].sparsity.dimMetadata[1].arrayIndices.values[0] = 16
    with pytest.raises(bevel.ModelError, match="indices of a sparse tensor"):
        bevel.compile(f.contents())


def packed(f, shape, bits, quantization=None):
    return f.tensor(
        shape, f"int{bits}", quantization, f.values(np.prod(shape) * bits // 8, "uint8")
    )


def in_blocks(f, shape, bits=4):
    scales = f.constant(f.random.integers(1, 99, (shape[0], shape[1] // 32)) / 512, "float16")
    weights, details = packed(f, shape, bits), schema.BlockwiseQuantizationT(scales, -1, 32)
    f.graph.tensors[weights].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization, details=details
    )
    return weights


def test_weights_in_blocks():
    f = Flat()
    for rows in 1, 9:
        x, weights = f.input((1, rows, 64)), in_blocks(f, (20, 64))
        inputs = [x, weights, f.bias(x, weights, 20)]
        f("FULLY_CONNECTED", inputs, (1, rows, 20), "FullyConnected", keepNumDims=True)
    for bits in 2, 4:
        tokens = f.input((5,), "int32", low=0, high=6)
        f("EMBEDDING_LOOKUP", [tokens, in_blocks(f, (7, 96), bits)], (5, 96))
    f.check("without XNNPACK")
    assert bevel.check(f.contents()).passed


def test_dynamic_range_in_fewer_bits_and_in_uint8():
    """Early converters wrote signed weights as uint8."""
    f = Flat()
    x, tokens = f.input((3, 16)), f.input((5,), "int32", low=0, high=7)
    old = f.constant(f.values((8, 16), "int8", -127).view(np.uint8), "uint8", (0.01, 0))
    for weights in old, *(packed(f, (8, 16), bits, (np.arange(1, 9) / 9, 0)) for bits in (2, 4)):
        f("FULLY_CONNECTED", [x, weights, -1], (3, 8), "FullyConnected")
        f("EMBEDDING_LOOKUP", [tokens, weights], (5, 16))
        f("DEQUANTIZE", [weights], (8, 16))
    f.check("litert")


def test_float16_inputs_and_outputs():
    f = Flat("float16")
    x, y = f.input((3, 50)), f.input((50,))
    f("ADD", [x, y], (3, 50), "Add")
    f("TRANSPOSE", [x, f.constant([1, 0])], (50, 3))
    wide = f("EXP", [f("CAST", [x], (3, 50), kind="float32")], (3, 50), kind="float32", inner=True)
    f("CAST", [f("CAST", [wide], (3, 50))], (3, 50), kind="float32")
    f("DEQUANTIZE", [y], (50,), kind="float32")
    f.check("litert", tolerance=0)


def test_float16_weights_stay_narrow():
    f = Flat()
    narrow = f.constant(np.random.default_rng(0).standard_normal((96, 64)), "float16")
    weights = f("DEQUANTIZE", [narrow], (96, 64), inner=True)
    f("FULLY_CONNECTED", [f.input((5, 64)), weights], (5, 96), "FullyConnected")
    f.check("litert")
    assert bevel.compile(f.contents()).weights.nbytes == 96 * 64 * 2


def test_composites_and_cases():
    f = Flat()
    norm, inner, other = (Flat(parent=f) for _ in range(3))
    inner("TANH", [inner.input((2, 32))], (2, 32))
    other("NEG", [other.input((2, 32))], (2, 32))
    x, weights = norm.input((2, 32)), norm.weights((32,))

    def composite(graph, inputs, body):
        result = graph.tensor((2, 32))
        graph.add("STABLEHLO_COMPOSITE", inputs, [result], "StableHLOComposite")
        table = graph.graph.operators[-1].builtinOptions2
        table.compositeAttributes = [0]
        table.name, table.decompositionSubgraphIndex = "odml.example", body.number
        return result

    norm("MUL", [composite(norm, [x], inner), weights], (2, 32), "Mul")
    result = composite(f, [f.input((2, 32))], norm)
    inputs = [f.input((), "int32", low=-1, high=3), result]
    f("STABLEHLO_CASE", inputs, (2, 32), "StablehloCase", branchSubgraphIndices=[3, 2, 3])
    f.check("without XNNPACK", runs=9)


def test_an_option_of_a_later_schema_is_refused():
    f = Flat()
    inputs = [f.input((1, 4)), f.weights((4, 4)), -1]
    f("FULLY_CONNECTED", inputs, (1, 4), "FullyConnected", quantSpec=[1, 2, 3])
    with pytest.raises(bevel.UnsupportedError, match="option number 6 of FullyConnectedOptions"):
        bevel.compile(f.contents())
