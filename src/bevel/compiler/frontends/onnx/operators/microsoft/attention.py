"""Attention with its masks and its KV cache, and rotary positions."""

from __future__ import annotations

from bevel.compiler.frontends.onnx.call import OnnxCall, operator, refuses
from bevel.compiler.frontends.onnx.operators.microsoft.fusions import plus
from bevel.compiler.frontends.onnx.operators.microsoft.quantized import float_matmul
from bevel.compiler.ir.arithmetic import cast, load, select
from bevel.compiler.ir.expression import ONE, Expression, constant
from bevel.compiler.ir.graph import Indices, Shape, Tensor
from bevel.compiler.ops import attention, indexing, linear, movement, reduction
from bevel.compiler.ops.attention import join_heads, split_heads
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements, square_root
from bevel.errors import UnsupportedError
from bevel.support.types import FLOAT32, INDEX

_LOWEST = -3.4028234663852886e38  # What ONNX Runtime gives a key that is not to be seen.

refuses(
    "Rotary positions, and a shared buffer for the cache, as in ONNX Runtime.",
    "com.microsoft.Attention",
    "com.microsoft.QAttention",
)
refuses(
    "Packed operands, as in ONNX Runtime; and the shared buffers of its BeamSearch.",
    "com.microsoft.MultiHeadAttention",
)


def scale_of(call: OnnxCall, queries: Tensor) -> Expression:
    given = call.attribute("scale", 0)
    return constant(given, FLOAT32) if given else 1 / square_root(cast(queries.shape[3], FLOAT32))


def _visible(call: OnnxCall, mask: Tensor, shape: Shape) -> Tensor:
    """From any form of a mask of padding, to flags that broadcast against the scores."""
    builder, (batch, _, tokens, length) = call.builder, shape
    if mask.rank == 1:
        has_starts = mask.size.equals(2 * batch)
        builder.require(
            has_starts | mask.size.equals(batch), "a mask of {} is not supported", mask.size
        )

        def is_between(at: Indices) -> Expression:
            key = cast(at[3], mask.dtype)
            return (key < mask[at[0]]) & (key >= load(mask, [batch + at[0]], has_starts))

        return builder.compute((batch, ONE, ONE, length), is_between)
    builder.require_same_shape(
        mask.shape, (batch, tokens, length) if mask.rank == 3 else (batch, length)
    )
    flags = map_elements(builder, lambda one: one > 0, mask)
    return movement.insert_axes(builder, flags, [1] if mask.rank == 3 else [1, 2])


def _masked_attention(
    call: OnnxCall, parts: list[Tensor], mask: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The result, and the scores."""
    builder, (queries, keys, values) = call.builder, parts
    shape, scale = (*queries.shape[:3], keys.shape[2]), scale_of(call, queries)
    is_causal, penalty = call.attribute("unidirectional"), call.attribute("mask_filter_value", -1e4)
    visible = mask and movement.stretch(builder, _visible(call, mask, shape), shape)
    bias = bias and movement.stretch(builder, bias, shape)

    def adjust(score: Expression, at: Indices) -> Expression:
        score = score * scale + bias[at] if bias else score * scale
        score = select(visible[at], score, score + penalty) if visible else score
        return select(at[3] <= at[2] + shape[3] - shape[2], score, _LOWEST) if is_causal else score

    plain = attention.scores(builder, queries, keys)
    scores = builder.compute(shape, lambda at: adjust(plain[at], at))
    weights = reduction.softmax(builder, scores, [3])
    return join_heads(builder, attention.mix(builder, weights, values, keys)), scores


@operator("com.microsoft.Attention")
def _project_and_attend(call: OnnxCall) -> list[Tensor]:
    call.ignore("rotary_embedding_dim")
    projected = linear.matmul(call.builder, call[0], call[1])
    return _attend_to_itself(call, projected, *map(call.optional, (3, 4, 5)))


@operator("com.microsoft.QAttention")
def _project_integers_and_attend(call: OnnxCall) -> list[Tensor]:
    product = float_matmul(
        call, [call[0], call[3], call.optional(6)], [call[1], call[4], call.optional(7)]
    )
    projected = call.scope.integers.real(product)
    return _attend_to_itself(call, projected, call.optional(5), call.optional(8), None)


def _attend_to_itself(
    call: OnnxCall, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    call.only("do_rotary", 0)
    call.only("past_present_share_buffer", 0)
    builder, weights = call.builder, call[1]
    given = [constant(size) for size in call.attribute("qkv_hidden_sizes", [])]
    projected = plus(call, projected, call.optional(2))
    thirds = movement.split(builder, projected, 2, given or [weights.shape[1] // 3] * 3)
    parts = [split_heads(builder, one, call.attribute("num_heads")) for one in thirds]
    if not past and call.outputs_wanted < 2:
        return [_masked_attention(call, parts, mask, bias)[0]]
    stacked = [movement.insert_axes(builder, one, [0]) for one in parts[1:]]
    present = movement.concatenate(builder, stacked, 0)
    if past:
        present = movement.concatenate(builder, [past, present], 3)
        parts[1:] = (movement.pick(builder, present, 0, side) for side in (0, 1))
    return [_masked_attention(call, parts, mask, bias)[0], present]


@operator("com.microsoft.MultiHeadAttention")
def _attend(call: OnnxCall) -> list[Tensor]:
    builder, given, bias = call.builder, [call[at] for at in range(3)], call.optional(3)
    if [one.rank for one in given] not in ([3, 3, 3], [3, 4, 4]):
        raise UnsupportedError("packed queries, keys and values are not supported")
    widths = [one.shape[2] if one.rank == 3 else one.shape[1] * one.shape[3] for one in given]
    biases = movement.split(builder, bias, 0, widths) if bias else [None] * 3
    parts = [
        split_heads(builder, plus(call, one, own), call.attribute("num_heads"))
        if one.rank == 3
        else one
        for one, own in zip(given, biases, strict=True)
    ]
    if call.optional(6):
        parts[1:] = (movement.concatenate(builder, [call[5 + at], parts[at]], 2) for at in (1, 2))
    result, scores = _masked_attention(call, parts, call.optional(4), call.optional(5))
    return [result, *parts[1:], scores]


def rotated(
    call: OnnxCall, x: Tensor, positions: Tensor, tables: tuple[Tensor, Tensor], interleaved: int
) -> Tensor:
    builder = call.builder
    builder.require_same_shape(positions.shape, (x.shape[0], x.shape[2]))
    builder.require_same_shape(tables[1].shape, tables[0].shape)
    indexing.require_in_range(
        builder, positions, tables[0].shape[0], from_end=False, are_positions=True
    )
    cosines, sines = (builder.once(_rows_at, builder, table, positions) for table in tables)
    return attention.rotated(builder, x, cosines, sines, interleaved=bool(interleaved))


def _rows_at(builder: Builder, table: Tensor, positions: Tensor) -> Tensor:
    shape = (*positions.shape, table.shape[1])
    return builder.compute(shape, lambda at: table[cast(positions[at[:2]], INDEX), at[2]])


@operator("com.microsoft.RotaryEmbedding")
def _rotate(call: OnnxCall) -> Tensor:
    call.only("scale", 1.0)
    call.only("is_packed_batching", 0)
    builder, x, positions, turned = call.builder, call[0], call[1], 2 * call[2].shape[1]
    heads, named = call.attribute("num_heads", 0), call.attribute("rotary_embedding_dim", 0)
    if x.rank == 3:
        x = split_heads(builder, x, heads or x.shape[2] // turned)
    builder.require(
        turned.equals(named or x.shape[3]),
        "its tables turn {} features, which is not what it asks",
        turned,
    )
    if positions.rank < 2:
        first = call.scalar(1)
        positions = builder.compute(
            (x.shape[0], x.shape[2]), lambda at: first + cast(at[1], first.dtype)
        )
    result = rotated(call, x, positions, (call[2], call[3]), call.attribute("interleaved", 0))
    return join_heads(builder, result) if call[0].rank == 3 else result
