"""Weights of a few bits, with a scale and a zero point for each block."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from bevel.compiler.frontends.onnx.blocks import allows_int8
from bevel.compiler.frontends.onnx.call import OnnxCall, operator, refuses
from bevel.compiler.frontends.onnx.operators.microsoft.fusions import plus
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, load
from bevel.compiler.ir.blocks import BlockMatrix, bytes_of, unpacked
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Indices, Shape, Tensor
from bevel.compiler.ops import blocks, indexing, movement
from bevel.compiler.ops.sizes import normal_axis, replaced
from bevel.errors import ModelError, UnsupportedError
from bevel.support.machine import require_memory
from bevel.support.types import FLOAT32, INDEX, INT32, UINT8, Array

_WIDTHS = {2: 2, 4: 4, 8: 8}
# What the 16 numbers stand for in the two formats of bitsandbytes, FP4 and NF4.
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)

refuses("Other widths than 2, 4 and 8 bits, as in ONNX Runtime.", "com.microsoft.MatMulNBits")
refuses("`transB=0`, which is for training.", "com.microsoft.MatMulBnb4")


@operator("com.microsoft.MatMulNBits")
def _matmul(call: OnnxCall) -> Tensor:
    x, (depth, columns, block) = call[0], (call.attribute(one) for one in ("K", "N", "block_size"))
    bits = call.choice("bits", _WIDTHS, 4)
    if min(depth, columns, block) < 1 or block * bits % 8 or x.dtype is not FLOAT32:
        raise ModelError(f"blocks of {block} do not fit a matrix of {depth} by {columns}")
    call.builder.require_same_shape(x.shape[-1:], (constant(depth),))
    shape = columns, math.ceil(depth / block)
    data = call.setting(1).reshape(*shape, block * bits // 8)
    scales = (call.setting(2) if call[2].data is None else call[2].data).reshape(shape)
    if data.dtype != np.uint8 or call[2].dtype is not FLOAT32:
        raise UnsupportedError("its weights are supported as uint8, with scales of at most 32 bits")
    matrix = BlockMatrix(bits, block, depth, data, scales, _zero_points(call, shape, bits))
    if call.optional(4):
        x, matrix = _in_order_of_blocks(call, matrix)
    # As in ONNX Runtime, activations are not quantized in blocks other than their own.
    in_int8 = allows_int8(call) and x is call[0]
    product = blocks.multiply(call.builder, x, matrix, allows_int8=in_int8)
    return plus(call, product, call.optional(5))


def _zero_points(call: OnnxCall, shape: tuple[int, int], bits: int) -> Array:
    if not call.optional(3):
        return np.broadcast_to(np.uint8(2 ** (bits - 1)), shape)
    given = call.setting(3).reshape(shape[0], -1)
    if given.dtype != np.uint8:
        return given.reshape(shape)
    return unpacked(given, bits)[:, : shape[1]].reshape(shape)


def _in_order_of_blocks(call: OnnxCall, matrix: BlockMatrix) -> tuple[Tensor, BlockMatrix]:
    """`g_idx` names the block of each step along K. Both operands are sorted by it, and padded."""
    x, owners, (columns, count) = call[0], call.setting(4).ravel(), matrix.scales.shape
    depth, bits = matrix.depth, matrix.bits
    if len(owners) < depth or owners.min() < 0 or owners.max() >= count:
        raise ModelError(f"its g_idx must name one of {count} blocks for each of {depth} rows")
    if np.array_equal(owners[:depth], np.arange(depth) // matrix.size):
        return x, matrix
    sizes = np.bincount(owners[:depth], minlength=count)
    steps = np.full((count, sizes.max()), -1, np.int32)
    steps[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(owners[:depth], kind="stable")
    require_memory(columns * steps.size, "sorting the weights by g_idx")
    numbers = bytes_of(unpacked(matrix.numbers.reshape(columns, -1), bits)[:, steps], bits)
    table = call.builder.constant(steps.ravel())

    def element(at: Indices) -> Expression:
        step = table[at[-1]]
        return load(x, (*at[:-1], cast(step, INDEX)), step >= 0)

    in_order = replace(matrix, size=steps.shape[1], depth=steps.size, numbers=numbers)
    return call.builder.compute((*x.shape[:-1], steps.size), element), in_order


@operator("com.microsoft.MatMulBnb4")
def _matmul_by_levels(call: OnnxCall) -> Tensor:
    """Its blocks run on from one column to the next, and a byte's first number is the high one."""
    call.ignore("training_mode")
    call.only("transB", 1)
    builder, x, levels = call.builder, call[0], call.choice("quant_type", {0: _FP4, 1: _NF4})
    depth, columns, block = (call.attribute(one) for one in ("K", "N", "block_size"))
    given, scales, count = call.setting(1).ravel(), call.setting(2).ravel(), depth * columns
    if given.dtype != np.uint8 or scales.dtype != np.float32 or x.dtype is not FLOAT32:
        raise UnsupportedError("its weights are supported as uint8, with floats of at most 32 bits")
    if min(depth, columns, block) < 1 or 2 * len(given) < count or len(scales) * block < count:
        raise ModelError(f"its weights and scales do not fill a matrix of {depth} by {columns}")
    data, part = (given << 4 | given >> 4)[: -(-count // 2)], math.gcd(depth, block)
    scales = scales[np.arange(0, count, part) // block].reshape(columns, -1)
    if part % 2:
        data = bytes_of(unpacked(data, 4)[:count].reshape(-1, part), 4)
    numbers, zeros = data.reshape(*scales.shape, -1), np.broadcast_to(0, scales.shape)
    return blocks.multiply(builder, x, BlockMatrix(4, part, depth, numbers, scales, zeros, levels))


@operator("com.microsoft.GatherBlockQuantized")
def _gather(call: OnnxCall) -> Tensor:
    """Only what is gathered is widened."""
    builder, table, indices, scales = call.builder, call[0], call[1], call[2]
    zeros, bits = call.optional(3), _bits_in_table(call)
    shape = (*table.shape[:-1], table.shape[-1] * (8 // bits))
    axis = normal_axis(call.attribute("gather_axis", 0), table.rank)
    along = normal_axis(call.attribute("quantize_axis", 1), table.rank)
    block, end = call.attribute("block_size", 128), axis + indices.rank
    if table.dtype.is_float:  # Then 0 stands for the whole axis, and scales may be shared.
        block = block or max(shape[along].known or 0, 1)
        counts = replaced(shape, along, index.ceiling_divide(shape[along], block))
        scales = movement.stretch(builder, scales, counts)
    _require_blocks(call, shape, scales, along, block, bits)
    middle = 2 ** (call.attribute("bits", 4) - 1) if call.types.of(table) is UINT8 else 0
    weights = _constant_table(call, along, block, middle)
    indexing.require_in_range(builder, indices, shape[axis])

    def element(at: Indices) -> Expression:
        row = indexing.position_of(builder, indices[at[axis:end]], shape[axis])
        place = (*at[:axis], row, *at[end:])
        if weights:
            return weights[place]
        shared = replaced(place, along, place[along] // block)
        if table.dtype.is_float:
            return table[place] * scales[shared]
        zero = _field(zeros, shared, bits) if zeros else middle
        return cast(_field(table, place, bits) - zero, FLOAT32) * scales[shared]

    return builder.compute(replaced(shape, axis, *indices.shape), element)


def _constant_table(call: OnnxCall, along: int, block: int, middle: int) -> Tensor | None:
    """In blocks, so that a GEMM with the same weights shares them."""
    table, scales, given, bits = call[0].data, call[2].data, call.optional(3), _bits_in_table(call)
    zeros = given.data if given else np.array(middle, np.uint8)
    if table is None or scales is None or zeros is None or call[0].dtype.is_float or not table.size:
        return None
    if call.types.of(call[0]) is not UINT8:
        return blocks.Quantized(table, scales, zeros).by_block(call.builder, along, block)
    zeros = unpacked(zeros, bits)[..., : scales.shape[-1]] if given else zeros
    if along != table.ndim - 1 or block * bits % 8:
        numbers = unpacked(table, bits)
        return blocks.Quantized(numbers, scales, zeros).by_block(call.builder, along, block)
    depth, rows = table.shape[-1] * 8 // bits, table.reshape(-1, table.shape[-1])
    block, scales = min(block, depth), scales.reshape(len(rows), -1)
    zeros = zeros.reshape(scales.shape) if given else np.broadcast_to(zeros, scales.shape)
    numbers = blocks.in_blocks(rows, block * bits // 8)
    matrix = BlockMatrix(bits, block, depth, numbers, scales, zeros)
    return blocks.shaped(call.builder, matrix, (*table.shape[:-1], depth), [along])


def _bits_in_table(call: OnnxCall) -> int:
    """That an element has in the graph, where ONNX's own 4-bit types take a byte each."""
    kind, bits = call.types.of(call[0]), call.choice("bits", _WIDTHS, 4)
    if str(kind).startswith(("float8", "float4")):
        if call.optional(3):
            raise ModelError(f"a table of {kind} has no zero points")
    elif str(kind) not in ("int4", "uint4", "uint8"):
        raise ModelError(f"its table must be of int4, uint4, uint8 or small floats, not of {kind}")
    if call.optional(3) and call.types.of(call[3]) is not kind:
        raise ModelError(f"its table is of {kind}, and its zero points are not")
    if not call[1].dtype.is_integer or call[2].dtype is not FLOAT32:
        raise ModelError("its indices must be integers, and its scales floats of at most 32 bits")
    return bits if kind is UINT8 else 8


def _require_blocks(
    call: OnnxCall, shape: Shape, scales: Tensor, along: int, block: int, bits: int
) -> None:
    if block < 1:
        raise ModelError(f"its blocks cannot have {block} elements")
    *outer, last = counts = replaced(shape, along, index.ceiling_divide(shape[along], block))
    call.builder.require_same_shape(scales.shape, counts)
    if call.optional(3):
        in_bytes = (*outer, index.ceiling_divide(last, 8 // bits))
        call.builder.require_same_shape(call[3].shape, in_bytes)


def _field(x: Tensor, at: Indices, bits: int) -> Expression:
    """Of a tensor that is packed along its last axis."""
    count = 8 // bits
    byte = cast(x[(*at[:-1], at[-1] // count)], INT32)
    return blocks.field(byte, at[-1] % count, bits)
