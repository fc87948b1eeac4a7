"""The standard Attention, with its masks and its KV cache."""

from __future__ import annotations

import math
from collections.abc import Callable

from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.ir.arithmetic import all_of, cast, select
from bevel.compiler.ir.expression import ZERO, Expression, constant
from bevel.compiler.ir.graph import Indices, Shape, Tensor
from bevel.compiler.ops import attention, movement, reduction
from bevel.compiler.ops.elementwise import map_elements, square_root, tanh
from bevel.compiler.ops.sizes import clamp_size, replaced
from bevel.errors import ModelError
from bevel.support.types import BOOL, INDEX


@operator("Attention")
def _attention(call: OnnxCall) -> list[Tensor]:
    """Its function body stores a mask of queries by keys. Here each score works out its own."""
    call.ignore("softmax_precision")  # It is never narrower than float32.
    builder, cap = call.builder, call.attribute("softcap")
    queries, keys, values = _by_head(call)
    past = _past_length(call)
    if call.optional(4):
        keys = movement.concatenate(builder, [call[4], keys], 2)
        values = movement.concatenate(builder, [call[5], values], 2)
    scale = _scale(call, queries)
    scaled = map_elements(builder, lambda x: x * scale, attention.scores(builder, queries, keys))
    capped = map_elements(builder, lambda x: tanh(x / cap) * cap, scaled) if cap > 0 else scaled
    masked = _masked(call, capped, _visibility(call, capped.shape, past))
    weights = reduction.softmax(builder, masked, [3], zeroes_masked_rows=True)
    result = attention.mix(builder, weights, _as_type_of(call, values, weights), keys)
    stages = dict(enumerate([scaled, capped, masked, weights]))
    return [
        attention.join_heads(builder, result) if call[0].rank == 3 else result,
        keys,
        values,
        call.choice("qk_matmul_output_mode", stages),
    ]


def _by_head(call: OnnxCall) -> list[Tensor]:
    given = [call[at] for at in range(3)]
    heads = [call.attribute(f"{one}_num_heads") for one in ("q", "kv", "kv")]
    ranks = [one.rank for one in given]
    if ranks == [4, 4, 4]:
        return given
    if ranks != [3, 3, 3] or None in heads:
        raise ModelError("its inputs must have rank 4, or rank 3 with q_num_heads and kv_num_heads")
    return [attention.split_heads(call.builder, *pair) for pair in zip(given, heads, strict=True)]


def _past_length(call: OnnxCall) -> Expression:
    if not (call.optional(4) or call.optional(5)):
        return ZERO
    if not (call.optional(4) and call.optional(5)) or call.optional(6):
        raise ModelError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    return call[4].shape[2]


def _scale(call: OnnxCall, queries: Tensor) -> Expression:
    if (given := call.attribute("scale")) is not None:
        return constant(given, queries.dtype)
    return 1 / square_root(cast(queries.shape[3], queries.dtype))


def _as_type_of(call: OnnxCall, x: Tensor, like: Tensor) -> Tensor:
    is_alike = x.dtype is like.dtype
    return x if is_alike else map_elements(call.builder, lambda one: cast(one, like.dtype), x)


def _visibility(call: OnnxCall, shape: Shape, past: Expression) -> Callable[[Indices], Expression]:
    """Whether a query may see a key, by their positions alone."""
    left, right = (call.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(left, right) < -1:
        raise ModelError(f"a window cannot reach {min(left, right)} keys")
    right = 0 if call.attribute("is_causal") else right
    if lengths := call.optional(6):
        call.builder.require_same_shape(lengths.shape, shape[:1])

    def is_visible(at: Indices) -> Expression:
        key, position, conditions = at[3], at[2] + past, []
        if lengths:
            length = clamp_size(cast(lengths[at[0]], INDEX))
            position, conditions = at[2] + length - shape[2], [key < length]
        conditions += [key >= position - clamp_size(left)] * (left >= 0)
        conditions += [key <= position + clamp_size(right)] * (right >= 0)
        return all_of(conditions)

    return is_visible


def _masked(call: OnnxCall, scores: Tensor, is_visible: Callable[[Indices], Expression]) -> Tensor:
    mask = call.optional(3) and _whole_mask(call, call[3], scores)

    def element(at: Indices) -> Expression:
        if mask and mask.dtype is BOOL:
            return select(is_visible(at) & mask[at], scores[at], -math.inf)
        return select(is_visible(at), scores[at] + mask[at] if mask else scores[at], -math.inf)

    return call.builder.compute(scores.shape, element)


def _whole_mask(call: OnnxCall, mask: Tensor, scores: Tensor) -> Tensor:
    """From opset 24 on, the keys past a short mask's end are hidden."""
    builder = call.builder
    mask = mask if mask.dtype is BOOL else _as_type_of(call, mask, scores)
    if call.opset >= 24 and mask.rank:
        none, missing = (ZERO,) * mask.rank, scores.shape[3] - mask.shape[-1]
        builder.require(missing >= 0, "a mask of {} is longer than the keys", mask.shape[-1])
        hidden = False if mask.dtype is BOOL else -math.inf
        mask = movement.pad(builder, mask, none, replaced(none, mask.rank - 1, missing), hidden)
    return movement.stretch(builder, mask, scores.shape)
