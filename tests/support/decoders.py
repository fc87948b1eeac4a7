"""A language model of one small layer, as each kind of exporter spells it."""

import numpy as np
import pytest

import bevel
from tests.support import Graph, assert_close

WORDS, LIMIT, HEADS, HEAD = 40, 64, 2, 16
WIDTH = HEADS * HEAD
SIDES = "key", "value"


def _ids(g):
    return g.input(np.int64([[1]]), ["batch", "sequence"], "input_ids")


def _pasts(g, head=HEAD):
    shape = ["batch", HEADS, "past_sequence", head]
    return [g.input((1, HEADS, 0, HEAD), shape, f"past_key_values.0.{one}") for one in SIDES]


def _named(g, logits, presents):
    names = ["logits", *(f"present.0.{one}" for one in SIDES)]
    for value, name in zip([logits, *presents], names, strict=True):
        (node,) = (one for one in g.nodes if value in one.output)
        for one in g.nodes:
            one.input[:] = [name if given == value else given for given in one.input]
        node.output[list(node.output).index(value)] = name
    return g.output(*names)


def _dense(g, x, columns=WIDTH):
    return g.MatMul(x, g.normal(WIDTH, columns) / 6)


def genai():
    """GroupQueryAttention, with lengths from the mask and the size of a head left open."""
    g = Graph()
    x = g.Gather(g.normal(WORDS, WIDTH), _ids(g))
    mask = g.input(np.int64([[1]]), ["batch", "total_sequence"], "attention_mask")
    lasts = g.Cast(g.Sub(g.ReduceSum(mask, [1]), np.int64(1)), to=6)
    total = g.Cast(g.Gather(g.Shape(mask), np.int64(1)), to=6)
    angles = np.outer(np.arange(LIMIT), 0.5 ** np.arange(HEAD // 2)).astype(np.float32)
    mixed, *presents = g.GroupQueryAttention(
        *(_dense(g, x) for _ in "qkv"),
        *(*_pasts(g, "kv_cache_dim"), lasts, total, np.cos(angles), np.sin(angles)),
        **{"num_heads": HEADS, "kv_num_heads": HEADS, "do_rotary": 1},
        **{"domain": "com.microsoft", "outputs": 3},
    )
    return _named(g, _dense(g, g.Add(x, mixed), WORDS), presents)


def _layer(g, x, positions, pasts):
    """Causal attention over a Concat, and a head on rows that a Reshape has flattened."""
    g.random = np.random.default_rng(1)  # Both sides of a merged decoder have the same weights.
    q, *new = (
        g.Transpose(g.Reshape(_dense(g, x), [0, 0, HEADS, HEAD]), perm=[0, 2, 1, 3]) for _ in "qkv"
    )
    pairs = zip(pasts, new, strict=False)
    keys, values = [g.Concat(*pair, axis=2) for pair in pairs] or new
    places = g.Range(np.int64(0), g.Gather(g.Shape(keys), np.int64(2)), np.int64(1))
    is_seen = g.LessOrEqual(places, g.Unsqueeze(positions, [1, 3]))
    scores = g.Where(is_seen, g.MatMul(q, g.Transpose(keys, perm=[0, 1, 3, 2])), -1e9)
    mixed = g.Transpose(g.MatMul(g.Softmax(scores), values), perm=[0, 2, 1, 3])
    rows = g.Reshape(g.Add(x, g.Reshape(mixed, [0, 0, WIDTH])), [-1, WIDTH])
    shape = g.Concat(g.Shape(x, end=2), [WORDS], axis=0)
    return g.Reshape(_dense(g, rows, WORDS), shape), keys, values


def _embedded(g):
    positions = g.input(np.int64([[0]]), ["batch", "sequence"], "position_ids")
    words = g.Gather(g.normal(WORDS, WIDTH), _ids(g))
    return g.Add(words, g.Gather(g.normal(LIMIT, WIDTH), positions)), positions


def optimum():
    g = Graph()
    logits, *presents = _layer(g, *_embedded(g), _pasts(g))
    return _named(g, logits, presents)


def merged():
    """One If, with a side for the first run and a side for those with a cache."""
    g, later, first = Graph(), Graph(prefix="later"), Graph(prefix="first")
    embedded, pasts = _embedded(g), _pasts(g)
    later.output(*_layer(later, *embedded, pasts))
    first.output(*_layer(first, *embedded, []))
    has_cache = g.input(np.array([False]), name="use_cache_branch")
    logits, *presents = g.If(
        has_cache, then_branch=later.graph(), else_branch=first.graph(), outputs=3
    )
    return _named(g, logits, presents)


def feed_for(g, tokens):
    """For all the tokens in one run, made without Bevel."""
    tokens = np.atleast_2d(np.int64(tokens))
    batch, count = tokens.shape
    known = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "position_ids": np.tile(np.arange(count), (batch, 1)),
        "use_cache_branch": np.array([False]),
    }
    empty = np.zeros((batch, HEADS, 0, HEAD), np.float32)
    return {name: known.get(name, empty) for name in g.feed}


def logits_of(g, tokens):
    """By ONNX Runtime, with no cache."""
    return g.expected(feed_for(g, tokens))["logits"]


def step(model, g, seen, tokens):
    """Feeds a bound model, and compares it with a reference that has only ever seen these."""
    results = model.run(model.decoder.inputs(tokens))
    expected = logits_of(g, [*seen, *tokens])[:, len(seen) :]
    assert_close(results, {"logits": expected}, 1e-4)
    assert model.cache_length == len(seen) + len(tokens)
    return [*seen, *tokens]


def converse(model, g):
    """A prompt and tokens, with failures between them, and a change of mind."""
    model.bind()
    model.reserve(LIMIT // 2)
    seen = step(model, g, step(model, g, [], [3, 1, 4, 1, 5]), [9])
    with pytest.raises(bevel.InputError, match=f"the token {WORDS} in .input_ids."):
        model.run(model.decoder.inputs([2, WORDS], past=len(seen)))
    with pytest.raises(bevel.InputError, match=f"context of {LIMIT + 6} tokens.*limit of {LIMIT}"):
        model.run(model.decoder.inputs([2] * LIMIT, past=len(seen)))
    with pytest.raises(bevel.InputError, match="holds 6 tokens, so it cannot be cut back to 7"):
        model.truncate(7)
    seen = step(model, g, seen, [2])
    model.truncate(3)
    step(model, g, step(model, g, seen[:3], [7]), [8])
    for start_again in lambda: model.truncate(0), model.reset:
        start_again()
        step(model, g, [], [6, 6])


WIDE_BYTES = 2**25


def wide():
    """Its cache takes `WIDE_BYTES` after 8 runs of 16 tokens."""
    g = Graph()
    new = g.Gather(g.normal(2, 2**16), g.input(np.int64([[1]]), [1, "new"], "tokens"))
    present = g.Concat(g.input((1, 0, 2**16), [1, "seen", 2**16], "memory"), new, axis=1)
    return g.output(g.ReduceMax(present), present)


def assert_one_copy(process, feed):
    """A cache that each run copied would be in memory twice."""
    feed(1)
    before = process.memory_info().rss
    for count in [16] * 8 + [1] * 3:
        feed(count)
    assert process.memory_info().rss - before < 1.5 * WIDE_BYTES
