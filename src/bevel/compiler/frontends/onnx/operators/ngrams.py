"""TfIdfVectorizer, on tokens that are integers."""

from __future__ import annotations

import operator as python
from collections.abc import Iterator

import numpy as np

from bevel.compiler.frontends.onnx.call import OnnxCall, operator, refuses
from bevel.compiler.ir.arithmetic import cast, load, minimum, select
from bevel.compiler.ir.expression import ONE, Expression, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import indexing, movement
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.ordered_keys import look_up
from bevel.compiler.ops.sizes import clamp_size
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, INT32, INT64, Array

refuses("Strings.", "TfIdfVectorizer")


@operator("TfIdfVectorizer")
def _count_ngrams(call: OnnxCall) -> Tensor:
    builder, x, columns = call.builder, call[0], np.array(call.attribute("ngram_indexes"), np.int64)
    if x.rank > 2 or not columns.size or columns.min() < 0:
        raise ModelError(
            "it needs an input of rank 1 or 2, and ngram_indexes that are not negative"
        )
    tokens = movement.reshape(builder, x, [ONE, ONE, *x.shape][-2:])
    tokens, count = call.types.converted(tokens, INT64), len(columns)
    strides = clamp_size(call.attribute("max_skip_count")) + 1
    strides = builder.dimension(minimum(strides, tokens.shape[1]))
    # One more count takes the n-grams that are not in the pool.
    counts = builder.compute([tokens.shape[0], count + 1], lambda _: constant(0, INT32))
    for grams, numbers in _pool(call, count):
        own = strides if grams.shape[1] > 1 else ONE
        found = _numbers_of(builder, tokens, own, grams, numbers, count)
        ones = builder.compute(found.shape, lambda _: constant(1, INT32))
        counts = indexing.scatter_elements(builder, counts, found, ones, 1, python.add)
    counts = movement.narrow(builder, counts, 1, 0, constant(count))
    result = _weighted(call, counts, columns)
    return movement.reshape(builder, result, [*x.shape[:-1], result.shape[1]])


def _pool(call: OnnxCall, count: int) -> Iterator[tuple[Array, Array]]:
    """For each length that is asked for: its n-grams as rows, and their numbers in the pool."""
    pool, first = np.array(call.attribute("pool_int64s", []), np.int64), 0
    shortest, longest = (call.attribute(f"{one}_gram_length") for one in ("min", "max"))
    for length, part in enumerate(np.split(pool, call.attribute("ngram_counts"))[1:], 1):
        grams = part.reshape(-1, length)
        if first + len(grams) > count:
            raise ModelError(f"its pool has more n-grams than its {count} ngram_indexes")
        if len(grams) and shortest <= length <= longest:
            yield grams, first + np.arange(len(grams))
        first += len(grams)


def _numbers_of(
    builder: Builder, tokens: Tensor, strides: Expression, grams: Array, numbers: Array, absent: int
) -> Tensor:
    """That of the n-gram at each start and stride. It walks down a trie, a level for each token."""
    (rows, length), vocabulary = tokens.shape, np.unique(grams)
    radix = len(vocabulary) + 1  # Unknown tokens and prefixes are 0, which no key has as a digit.
    digits = look_up(builder, tokens, vocabulary, np.arange(1, radix), 0)

    def extended(prefixes: Tensor, level: int) -> Tensor:
        def key(at: Indices) -> Expression:
            position = at[2] + level * (at[1] + 1)
            return prefixes[at] * radix + load(digits, (at[0], position), position < length)

        return builder.compute(prefixes.shape, key)

    found = builder.compute([rows, strides, length], lambda _: constant(1, INT64))
    nodes = np.ones(len(grams), np.int64)
    for level, column in enumerate(grams.T):
        keys = nodes * radix + np.searchsorted(vocabulary, column) + 1
        nodes = np.unique(keys, return_inverse=True)[1] + 1
        values, otherwise = (numbers, absent) if level == grams.shape[1] - 1 else (nodes, 0)
        found = look_up(builder, extended(found, level), keys, values, otherwise)
    return movement.reshape(builder, found, [rows, strides * length])


def _weighted(call: OnnxCall, counts: Tensor, columns: Array) -> Tensor:
    """Counts and weights are in the order of the pool. Several n-grams may share a column."""
    builder, mode = call.builder, call.choice("mode", {one: one for one in ("TF", "IDF", "TFIDF")})
    given = call.attribute("weights")
    weights = builder.constant(np.array(given if given and mode != "TF" else 1, np.float32))

    def weighted(count: Expression, weight: Expression) -> Expression:
        return select(count > 0, weight if mode == "IDF" else cast(count, FLOAT32) * weight, 0)

    def latest(old: Expression, new: Expression) -> Expression:
        return select(new.equals(0), old, new)

    terms = map_elements(builder, weighted, counts, movement.fitted(builder, weights, counts.shape))
    places = movement.stretch(builder, builder.constant(columns[None]), counts.shape)
    shape = counts.shape[0], int(columns.max()) + 1
    zeros = builder.compute(shape, lambda _: constant(0, FLOAT32))
    combine = latest if mode == "IDF" else python.add
    return indexing.scatter_elements(builder, zeros, places, terms, 1, combine)
