"""Attention, as three steps that fusion joins. Tensors are (batch, head, token, feature)."""

from __future__ import annotations

from collections.abc import Callable

from bevel.compiler.ir.arithmetic import apply, maximum, minimum, reduce, select
from bevel.compiler.ir.expression import Expression, Index, Opcode, Reduction, coerce
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import movement, reduction
from bevel.compiler.ops.builder import Builder

# A scaled and masked score, from the plain one at (batch, head, query, key).
Adjust = Callable[[Expression, Indices], Expression]


def split_heads(builder: Builder, x: Tensor, heads: Index) -> Tensor:
    """From (batch, token, all features)."""
    batch, tokens, features = x.shape
    builder.require(coerce(heads) > 0, "there cannot be {} heads", heads)
    each = movement.reshape(builder, x, [batch, tokens, heads, features // heads])
    return movement.transpose(builder, each, [0, 2, 1, 3])


def join_heads(builder: Builder, x: Tensor) -> Tensor:
    batch, heads, tokens, features = x.shape
    by_token = movement.transpose(builder, x, [0, 2, 1, 3])
    return movement.reshape(builder, by_token, [batch, tokens, heads * features])


def softmax_with_sinks(builder: Builder, x: Tensor, sinks: Tensor) -> Tensor:
    """Each head has one more score, which takes its share and stands for no key."""
    builder.require_same_shape(sinks.shape, x.shape[1:2])
    peaks = reduction.reduce_axes(builder, x, [3], Reduction.PEAK)

    def weight(score: Expression, at: Indices) -> Expression:
        top = maximum(peaks[(*at[:3], 0)], sinks[at[1]])
        return apply(Opcode.EXP_OF_NONPOSITIVE, score - top)

    weights = builder.compute(x.shape, lambda at: weight(x[at], at))
    sums = reduction.reduce_axes(builder, weights, [3], Reduction.SUM)
    return builder.compute(
        x.shape, lambda at: weights[at] * (1 / (sums[(*at[:3], 0)] + weight(sinks[at[1]], at)))
    )


def scores(builder: Builder, queries: Tensor, keys: Tensor) -> Tensor:
    """Neighbouring heads of queries share one of keys and values, if there are fewer of those."""
    (batch, heads, tokens, features), (_, shared, length, _) = queries.shape, keys.shape
    builder.require_same_shape(keys.shape, (batch, shared, length, features))
    builder.require((heads % shared).equals(0), "{} heads cannot share {}", heads, shared)
    group, feature = heads // shared, builder.axis(features)

    def score(at: Indices) -> Expression:
        term = queries[(*at[:3], feature)] * keys[at[0], at[1] // group, at[3], feature]
        return reduce(Reduction.SUM, term, [feature])

    return builder.compute((batch, heads, tokens, length), score)


def mix(builder: Builder, weights: Tensor, values: Tensor, keys: Tensor) -> Tensor:
    """The weighted sums of the values that go with `keys`."""
    builder.require_same_shape(values.shape[:3], keys.shape[:3])
    group, key = weights.shape[1] // keys.shape[1], builder.axis(weights.shape[3])

    def mixed(at: Indices) -> Expression:
        term = weights[(*at[:3], key)] * values[at[0], at[1] // group, key, at[3]]
        return reduce(Reduction.SUM, term, [key])

    return builder.compute((*weights.shape[:3], values.shape[3]), mixed)


def rotated(
    builder: Builder, x: Tensor, cosines: Tensor, sines: Tensor, *, interleaved: bool
) -> Tensor:
    """Turns pairs of the first features, by angles of (batch, token, pair)."""
    pairs = cosines.shape[2]
    builder.require(2 * pairs <= x.shape[3], "{} pairs do not fit {} features", pairs, x.shape[3])

    def element(at: Indices) -> Expression:
        feature = minimum(at[3], 2 * pairs - 1)
        pair, half = (
            (feature // 2, feature % 2) if interleaved else (feature % pairs, feature // pairs)
        )
        other = x[(*at[:3], feature + (1 - 2 * half) * (1 if interleaved else pairs))]
        angle = (at[0], at[2], pair)
        turned = x[at] * cosines[angle] + select(half > 0, other, -other) * sines[angle]
        return select(at[3] < 2 * pairs, turned, x[at])

    return builder.compute(x.shape, element)
