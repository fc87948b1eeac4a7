"""GroupQueryAttention, which keeps a decoder's KV cache."""

from __future__ import annotations

import math
from collections.abc import Callable

from bevel.compiler.frontends.onnx.call import OnnxCall, operator, refuses
from bevel.compiler.frontends.onnx.operators.microsoft.attention import rotated, scale_of
from bevel.compiler.ir.arithmetic import cast, clamp, load, maximum, minimum, select
from bevel.compiler.ir.caches import PAST_THE_LIMIT
from bevel.compiler.ir.expression import TRUE, ZERO, Expression, constant
from bevel.compiler.ir.graph import Compute, Indices, Scatter, Tensor, axes_for
from bevel.compiler.ops import attention, blocks, indexing, movement, reduction
from bevel.compiler.ops.attention import join_heads, split_heads
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import tanh
from bevel.compiler.ops.quantized import round_within
from bevel.compiler.ops.sizes import as_index, clamp_size, replaced
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, INDEX, INT8, INT32, INT64, UINT8

ForItem = Callable[[Expression], Expression]

_QUANTIZED = {"NONE": False, "PER_TENSOR": True, "PER_CHANNEL": True}
_NOT_CACHED = "the mask or the lengths give an item {} earlier tokens, but its KV cache holds {}"

refuses(
    "Norms of queries and keys, as in ONNX Runtime; and `sliding_window_cache`.",
    "com.microsoft.GroupQueryAttention",
)


@operator("com.microsoft.GroupQueryAttention")
def _attend_in_groups(call: OnnxCall) -> list[Tensor]:
    call.only("sliding_window_cache", 0)
    call.ignore("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    builder, (queries, keys, values) = call.builder, _grouped_heads(call)
    total = builder.once(builder.dimension, clamp_size(as_index(call.scalar(6))))
    lasts = builder.once(movement.reshape, builder, call[5], queries.shape[:1])
    indexing.require_in_range(builder, lasts, total, from_end=False)
    starts = _starts(call, lasts, queries.shape[2], total)
    if call.attribute("do_rotary"):
        queries, keys = (_at_positions(call, one, starts, total) for one in (queries, keys))
    else:
        call.ignore(7, 8, 9)
    (stored_keys, keys), (stored_values, values) = (
        _cached(call, side, new, starts, total) for side, new in enumerate((keys, values))
    )
    values = _up_to_ends(builder, values, starts, queries.shape[2])
    first, count = _reach(call, starts, queries.shape[2], total)
    keys, values = (_from(builder, one, first, count) for one in (keys, values))
    plain, is_seen = attention.scores(builder, queries, keys), _mask(call, starts, lasts, first)
    adjust = _scaling(call, queries, plain)

    def masked(fill: float) -> Tensor:
        return builder.compute(
            plain.shape, lambda at: select(is_seen(at), adjust(plain[at], at), fill)
        )

    weights = _softmax(call, masked(-math.inf))
    result = join_heads(builder, attention.mix(builder, weights, values, keys))
    stage = call.choice("qk_output", {0: "none", 1: "scores", 2: "weights"}, 0)
    shown = [] if stage == "none" else [masked(0) if stage == "scores" else weights]
    return [result, stored_keys, stored_values, *shown]


def _grouped_heads(call: OnnxCall) -> list[Tensor]:
    builder, counts = (
        call.builder,
        [call.attribute("num_heads"), *[call.attribute("kv_num_heads")] * 2],
    )
    if call.optional(1):
        parts = [call[at] for at in range(3)]
    else:
        parts = movement.split(
            builder, call[0], 2, [call[0].shape[2] // sum(counts) * one for one in counts]
        )
    for part in parts[1:]:
        builder.require_same_shape(part.shape[:2], parts[0].shape[:2])
    return [split_heads(builder, *pair) for pair in zip(parts, counts, strict=True)]


def _starts(call: OnnxCall, lasts: Tensor, tokens: Expression, total: Expression) -> Tensor:
    """How many tokens each item has in the KV cache already."""
    builder, counts = call.builder, call.optional(16)
    if counts:
        builder.require_same_shape(counts.shape, lasts.shape)
    starts = builder.once(_earlier_tokens, builder, lasts, counts, tokens, total)
    kept = call[3].shape[2] if call.optional(3) else ZERO
    indexing.require_lengths(builder, starts, kept, _NOT_CACHED)
    return starts


def _earlier_tokens(
    builder: Builder, lasts: Tensor, counts: Tensor | None, tokens: Expression, total: Expression
) -> Tensor:
    """Without counts, only a first prompt may be padded at its end."""

    def earlier(at: Indices) -> Expression:
        start = cast(lasts[at], INT64) + 1 - cast(counts[at] if counts else tokens, INT64)
        return start if counts else select(total.equals(tokens), 0, start)

    return builder.compute(lasts.shape, earlier)


def _at_positions(call: OnnxCall, x: Tensor, starts: Tensor, total: Expression) -> Tensor:
    builder, tokens, limit = call.builder, x.shape[2], call[7].shape[0]
    if not (positions := call.optional(9)):
        # Known before the run, so a prompt that is far too long is not refused for its memory.
        builder.once(builder.require, tokens <= limit, PAST_THE_LIMIT, total, limit)
        positions = builder.once(_counted_from, builder, starts, tokens)
    return rotated(call, x, positions, (call[7], call[8]), call.attribute("rotary_interleaved", 0))


def _counted_from(builder: Builder, starts: Tensor, tokens: Expression) -> Tensor:
    return builder.compute((*starts.shape, tokens), lambda at: starts[at[0]] + cast(at[1], INT64))


def _cached(
    call: OnnxCall, side: int, new: Tensor, starts: Tensor, total: Expression
) -> tuple[Tensor, Tensor]:
    """The cache of keys (side 0) or values with the new ones, as it is stored and as reals."""
    builder, past = call.builder, call.optional(3 + side)
    if not call.choice(f"{'kv'[side]}_quant_type", _QUANTIZED, "NONE"):
        call.ignore("kv_cache_bit_width", 12 + side)
        cache = _appended(call, past, new, starts, total)
        return cache, cache
    bits, (_, heads, _, width) = call.choice("kv_cache_bit_width", {4: 4, 8: 8}), new.shape
    is_shared = call[12 + side].size.known == 1
    scales = movement.reshape(builder, call[12 + side], [] if is_shared else [heads, width])
    builder.require((width * bits % 8).equals(0), "{} features do not fill their bytes", width)

    def scale(at: Indices) -> Expression:
        return scales[() if is_shared else (at[1], at[3])]

    def steps(at: Indices) -> Expression:
        return round_within(new[at] * (1 / scale(at)), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    def byte(at: Indices) -> Expression:
        if bits == 8:
            return cast(steps(at), INT8)
        low, high = (steps((*at[:3], 2 * at[3] + half)) + 8 for half in (0, 1))
        return cast(low | high << 4, UINT8)

    stored = builder.compute(replaced(new.shape, 3, width * bits // 8), byte)
    cache = _appended(call, past, stored, starts, total)

    def real(at: Indices) -> Expression:
        number = cast(cache[(*at[:3], at[3] * bits // 8)], INT32)
        number = number if bits == 8 else blocks.field(number, at[3] % 2, 4) - 8
        return cast(number, FLOAT32) * scale(at)

    return cache, builder.compute(replaced(cache.shape, 3, width), real)


def _appended(
    call: OnnxCall, past: Tensor | None, new: Tensor, starts: Tensor, total: Expression
) -> Tensor:
    """A KV cache that is longer than `total` keeps its length. What is not yet in use is 0."""
    builder = call.builder
    if past:
        if past.dtype is not new.dtype:
            raise ModelError(f"its cache must be of {new.dtype}, not of {past.dtype}")
        builder.require_same_shape(replaced(past.shape, 2), replaced(new.shape, 2))

    kept = past.shape[2] if past else ZERO
    length = builder.dimension(maximum(total, kept))
    cache = builder.result(new.dtype, replaced(new.shape, 2, length))

    def start(at: Indices) -> Expression:
        return cast(builder.resolve(starts[at[0]]), INDEX)

    if past:
        at = axes_for(replaced(new.shape, 2, kept))
        builder.add(Compute(cache, at, load(past, at, at[2] < start(at)), clears_unused=True))
    at, corner = axes_for(replaced(new.shape, 2, length - kept)), (ZERO, ZERO, kept, ZERO)
    builder.add(Compute(cache, at, constant(0, new.dtype), corner))
    # With counts, an item's padding may reach past the end. It then repeats the last that fits.
    at = axes_for(new.shape)
    step = minimum(at[2], length - 1 - start(at)) if call.optional(16) else at[2]
    value = builder.resolve(new[replaced(at, 2, step)])
    builder.add(Scatter(cache, at, value, replaced(at, 2, start(at) + step)))
    return cache


def _up_to_ends(builder: Builder, values: Tensor, starts: Tensor, tokens: Expression) -> Tensor:
    """Past an item's end, a bound cache may hold a NaN, which a weight of 0 would not hide. So
    the item's last value stands for those, which costs less than a guard."""

    def value(at: Indices) -> Expression:
        last = maximum(cast(starts[at[0]], INDEX) + tokens - 1, 0)
        return values[replaced(at, 2, minimum(at[2], last))]

    return builder.compute(values.shape, value)


def _reach(
    call: OnnxCall, starts: Tensor, tokens: Expression, total: Expression
) -> tuple[ForItem, Expression]:
    """The first key that any token's window has, and how many follow. No other is read."""
    window = call.attribute("local_window_size", -1)
    if window <= 0 or call.optional(10) or call.attribute("qk_output", 0):
        return lambda _: ZERO, total
    count = call.builder.dimension(minimum(total, tokens + window - 1))
    return lambda item: clamp(cast(starts[item], INDEX) - window + 1, 0, total - count), count


def _from(builder: Builder, cache: Tensor, first: ForItem, count: Expression) -> Tensor:
    return builder.compute(
        replaced(cache.shape, 2, count), lambda at: cache[replaced(at, 2, first(at[0]) + at[2])]
    )


def _mask(
    call: OnnxCall, starts: Tensor, lasts: Tensor, first: ForItem
) -> Callable[[Indices], Expression]:
    window, is_causal = call.attribute("local_window_size", -1), call.attribute("causal", 1)
    if window == 0 or (window > 0 and not is_causal):
        raise ModelError("its window must be causal, and not empty")

    def is_seen(at: Indices) -> Expression:
        if not is_causal:
            return at[3] <= cast(lasts[at[0]], INDEX)
        age = cast(starts[at[0]], INDEX) + at[2] - first(at[0]) - at[3]
        return (age >= 0) & (age < window if window > 0 else TRUE)

    return is_seen


def _scaling(call: OnnxCall, queries: Tensor, scores: Tensor) -> attention.Adjust:
    scale, cap, bias = scale_of(call, queries), call.attribute("softcap", 0), call.optional(10)
    bias = bias and movement.stretch(call.builder, bias, scores.shape)

    def adjust(score: Expression, at: Indices) -> Expression:
        score = tanh(score * scale / cap) * cap if cap else score * scale
        return score + bias[at] if bias else score

    return adjust


def _softmax(call: OnnxCall, scores: Tensor) -> Tensor:
    """A smooth softmax has sinks of 0."""
    builder, sinks = call.builder, call.optional(11)
    if call.attribute("smooth_softmax") == 1 and not sinks:
        sinks = builder.compute(scores.shape[1:2], lambda _: constant(0, scores.dtype))
    if sinks:
        return attention.softmax_with_sinks(builder, scores, sinks)
    return reduction.softmax(builder, scores, [3])
