"""Caches grow in place, in each spelling. The reference is ONNX Runtime, with a dense cache."""

import numpy as np
import psutil
import pytest
from onnx import TensorProto

import bevel
from tests.support import Graph, assert_close, decoders, reference_runner

DOMAIN = {"domain": "com.microsoft"}


class Decoder:
    """A bound model beside the reference. `pairs` are from outputs to inputs."""

    def __init__(self, g, pairs, tolerance=1e-5):
        self.artifact, self.pairs, self.tolerance = bevel.compile(g.model()), pairs, tolerance
        self.model, self.expect = bevel.load(self.artifact, threads=2), reference_runner(g.model())
        self.cache = {past: g.feed[past] for past in pairs.values()}
        assert_close(self.model.run(g.feed), g.expected(), tolerance)
        self.model.bind(pairs)

    def step(self, feed, by_hand=False):
        expected = self.expect(self.cache | feed)
        results = self.model.run(self.cache | feed if by_hand else feed)
        self.cache = {past: expected.pop(present) for present, past in self.pairs.items()}
        assert_close(results, expected, self.tolerance)

    @property
    def axes(self):
        return {cache.output: cache.axis for cache in self.artifact.manifest.caches}


def attend(g, x, keys):
    return g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(keys, perm=[0, 1, 3, 2]))), keys)


@pytest.mark.parametrize(("axis", "kind"), [(0, "f"), (1, "b"), (2, "e"), (3, "f")])
def test_a_concat_along_any_axis(axis, kind):
    def shape(length):
        return [length if at == axis else size for at, size in enumerate((2, 3, 4, 16))]

    g = Graph()
    past = g.input(np.zeros(shape(0), kind), shape("past"))
    x = g.input(np.zeros(shape(1), kind), shape("tokens"))
    present = g.Concat(past, x, axis=axis)
    read = [g.Neg(g.Cast(one, to=TensorProto.FLOAT)) for one in (present, past)]
    decoder = Decoder(g.output(g.Identity(present), *read), {g.outputs[0]: past})
    assert decoder.axes == {g.outputs[0]: axis}
    for tokens in 3, 1, 0, 40, 1, 9000, 1:  # It outgrows its room.
        decoder.step({x: (20 * g.normal(*shape(tokens))).astype(kind)}, by_hand=tokens == 40)


@pytest.mark.parametrize("operator", ["Attention", "MultiHeadAttention"])
def test_attention_with_a_past(operator):
    g = Graph(opset=23)
    x = g.input((2, 3, 32), ["batch", "tokens", 32])
    pasts = [g.input((2, 2, 0, 16), ["batch", 2, "past", 16]) for _ in range(2)]
    if operator == "Attention":
        operands, options = [None], {"q_num_heads": 2, "kv_num_heads": 2, "is_causal": 1}
    else:
        operands, options = [None] * 3, {"num_heads": 2, **DOMAIN}
    g.output(*getattr(g, operator)(x, x, g.Neg(x), *operands, *pasts, outputs=3, **options))
    decoder = Decoder(g, dict(zip(g.outputs[1:], pasts, strict=True)))
    assert list(decoder.axes.values()) == [2, 2]
    for tokens in 3, 1, 1, 2:
        decoder.step({x: g.normal(2, tokens, 32)})


def test_keys_and_values_in_one_tensor():
    g = Graph()
    x = g.input((1, 3, 16), [1, "tokens", 16])
    past = g.input((2, 1, 2, 0, 8), [2, 1, 2, "past", 8])
    weights = g.normal(16, 48) / 4, g.normal(48)
    g.output(*g.Attention(x, *weights, None, past, num_heads=2, outputs=2, **DOMAIN))
    decoder = Decoder(g, {g.outputs[1]: past})
    assert list(decoder.axes.values()) == [3]
    for tokens in 3, 1, 1:
        decoder.step({x: g.normal(1, tokens, 16)})


def stacked(g, past, x):
    keys, values = (
        g.Concat(g.Gather(past, np.int64(at)), new, axis=2) for at, new in enumerate((x, g.Neg(x)))
    )
    return g.Concat(g.Unsqueeze(keys, [0]), g.Unsqueeze(values, [0]), axis=0), g.Sub(keys, values)


def transposed(g, past, x):
    keys = g.Concat(*(g.Transpose(one, perm=[1, 0, 3, 2]) for one in (past, x)), axis=3)
    return g.Transpose(keys, perm=[1, 0, 3, 2]), g.Neg(keys)


def halved(g, past, x):
    keys = g.Concat(*(g.Cast(one, to=TensorProto.FLOAT16) for one in (past, x)), axis=2)
    return g.Cast(keys, to=TensorProto.FLOAT), g.Cast(g.Neg(keys), to=TensorProto.FLOAT)


@pytest.mark.parametrize("spell", [stacked, transposed, halved])
def test_a_cache_that_is_extended_through_views(spell):
    g, outer = Graph(), [2] * (spell is stacked)
    ids = g.input(np.int64([[1]] * 3), [3, "tokens"], "input_ids")
    x = g.Transpose(g.Gather(g.normal(9, 2, 16), ids), perm=[0, 2, 1, 3])
    past = g.input((*outer, 3, 2, 0, 16), [*outer, 3, 2, "past", 16], "past")
    decoder = Decoder(g.output(*spell(g, past, x)), {g.outputs[0]: past}, 1e-3)
    assert list(decoder.axes.values()) == [2 + len(outer)]
    for tokens in 3, 1, 2:
        decoder.step({ids: g.random.integers(9, size=(3, tokens))}, by_hand=tokens == 2)


def halved_in_groups(g, past, x):
    rows = g.Reshape(g.Cast(x, to=TensorProto.FLOAT16), [3, -1, 32])
    total = g.Cast(g.Add(g.Shape(past, start=2, end=3), g.Shape(x, start=2, end=3)), to=6)
    others = g.input(g.feed[past], [3, 2, "past", 16])
    pasts = (g.Cast(one, to=TensorProto.FLOAT16) for one in (past, others))
    operands = rows, rows, rows, *pasts, g.Expand(g.Sub(total, np.int32(1)), [3]), g.Squeeze(total)
    _, *presents = g.GroupQueryAttention(
        *operands, num_heads=2, kv_num_heads=2, outputs=3, **DOMAIN
    )
    return [g.Cast(one, to=TensorProto.FLOAT) for one in presents]


@pytest.mark.parametrize("spell", [halved, halved_in_groups])
def test_a_past_that_is_cast_to_float16_is_rounded_whatever_its_name(spell):
    g = Graph()
    x, past = (g.input((3, 2, 1, 16), [3, 2, one, 16]) for one in ("tokens", "past"))
    artifact = bevel.compile(g.output(*spell(g, past, x)).model())
    assert artifact.manifest.caches[0].axis == 2
    present = bevel.load(artifact).run(g.feed)[g.outputs[0]]
    np.testing.assert_array_equal(present[:, :, :1], g.feed[past].astype("e"))
    np.testing.assert_array_equal(present, present.astype("e"))


def test_a_quantized_cache_and_one_that_is_written_in_a_circle():
    g = Graph(opset=24)
    x, total = g.input((1, 2, 128), [1, "tokens", 128]), g.input(np.int32(2))
    pasts = [g.input(np.zeros((1, 2, 0, 8), "B"), [1, 2, "past", 8]) for _ in range(2)]
    last, scale = g.Reshape(g.Sub(total, np.int32(1)), [1]), np.float32([0.3])
    kinds = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 4}
    options = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **kinds, **DOMAIN}
    operands = x, None, None, *pasts, last, total, *[None] * 5, scale, scale
    result, *presents = g.GroupQueryAttention(*operands, **options)
    pasts.append(g.input(np.zeros((1, 3, 64), "f")))
    ring = g.TensorScatter(pasts[2], result, g.Cast(last, to=TensorProto.INT64), mode="circular")
    g.output(g.Neg(ring), *presents, ring)
    decoder = Decoder(g, dict(zip(g.outputs[1:], pasts, strict=True)))
    assert list(decoder.axes.values()) == [2, 2, 1]
    for tokens, length in (2, 2), (1, 3), (2, 5):
        decoder.step({x: g.normal(1, tokens, 128), total: np.array(length, "i")})


def grouped(room, kind="f"):
    """A check of `late` comes after the cache is written. `room` is a fixed length, or None."""
    g = Graph()
    x = g.input(g.normal(2, 4, 128).astype(kind), [2, "tokens", 128], "x")
    zeros = np.zeros((2, 2, room or 0, 16), kind)
    pasts = [g.input(zeros, [2, 2, room or "past", 16]) for _ in range(2)]
    lengths = g.input(np.int32([3, 1]), name="lasts"), g.input(np.int32(4), name="total")
    tables = g.normal(2, 12, 8).astype(kind)
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3, **DOMAIN}
    result, *presents = g.GroupQueryAttention(x, None, None, *pasts, *lengths, *tables, **options)
    chosen = g.Gather(result, g.input(np.int64([0]), name="late"), axis=1)
    pairs = dict(zip(presents, pasts, strict=True))
    return g, Decoder(g.output(chosen, *presents), pairs, 1e-5 if kind == "f" else 4e-3)


@pytest.mark.parametrize(("room", "kind"), [(None, "f"), (10, "f"), (None, "e")])
def test_a_failed_run_leaves_a_padded_batch_as_it_was(room, kind):
    g, decoder = grouped(room, kind)
    assert list(decoder.axes.values()) == [2, 2]

    def token(*lasts, late=0):
        lengths = {"lasts": np.int32(lasts), "total": np.array(max(lasts) + 1, "i")}
        return {"x": g.normal(2, 1, 128).astype(kind), "late": np.int64([late]), **lengths}

    decoder.step({name: g.feed[name] for name in ("x", "lasts", "total", "late")})
    decoder.step(token(4, 2))
    for lasts in (2, 1), (5, 3):  # The first writes over tokens that are in use.
        with pytest.raises(bevel.InputError, match="Gather"):
            decoder.model.run(token(*lasts, late=7))
    for lasts in (5, 3), (3, 2), (4, 3):
        decoder.step(token(*lasts))


def test_a_nan_past_an_item_s_end_reaches_no_result():
    g, decoder = grouped(None)
    g.feed["x"][0, 2] = np.nan
    decoder.step(
        {name: g.feed[name] for name in ("x", "total", "late")} | {"lasts": np.int32([3, 3])}
    )
    # The first item begins another conversation, while the second goes on.
    lengths = {"lasts": np.int32([0, 4]), "total": np.array(5, "i")}
    decoder.step({"x": g.normal(2, 1, 128), "late": np.int64([0]), **lengths})


def merged():
    """As optimum writes it: one side starts the caches, and the other gives a placeholder."""
    g = Graph()
    x, audio = (g.input((1, 2, 3, 16), ["batch", 2, one, 16], one) for one in ("x", "audio"))
    past, cross = (g.input((1, 2, 0, 16), ["batch", 2, one, 16], one) for one in ("past", "cross"))
    first, later = Graph(prefix="first"), Graph(prefix="later")
    keys, heard = first.Neg(x), first.Neg(audio)
    first.output(attend(first, attend(first, x, keys), heard), keys, heard)
    keys, nothing = later.Concat(past, later.Neg(x), axis=2), np.zeros((0, 2, 1, 16), "f")
    later.output(attend(later, attend(later, x, keys), cross), keys, later.Identity(nothing))
    sides = {"then_branch": later.graph(), "else_branch": first.graph()}
    return g.output(*g.If(g.input(np.array([False]), name="has_cache"), outputs=3, **sides))


def test_the_branches_of_a_merged_decoder():
    g = merged()
    decoder = Decoder(g, {g.outputs[1]: "past", g.outputs[2]: "cross"})
    assert decoder.axes == {g.outputs[1]: 2}
    for has_cache in False, True, True, False, True, True:
        cross = decoder.cache["cross"]
        feed = {"x": g.normal(1, 2, 2, 16), "audio": g.normal(1, 2, 5, 16)}
        decoder.step(feed | {"has_cache": np.array([has_cache])})
        decoder.cache |= {"cross": cross} if has_cache else {}
        decoder.model.truncate(length := decoder.model.cache_length - 1)
        decoder.cache["past"] = decoder.cache["past"][:, :, :length].copy()


def test_a_value_that_is_passed_through():
    g = Graph()
    held, x = g.input((2, 5), [2, "length"]), g.input((2, 1))
    decoder = Decoder(g.output(g.Identity(held), g.Mul(held, x)), {g.outputs[0]: held})
    assert decoder.axes == {g.outputs[0]: None}
    for by_hand in True, False, False:
        decoder.step({x: g.normal(2, 1)}, by_hand)


def test_caches_that_are_bound_to_each_other_s_past():
    g = Graph()
    x = g.input((2, 1, 8))
    pasts = [g.input((2, 0, 8), [2, "past", 8]) for _ in range(2)]
    presents = g.Concat(pasts[0], x, axis=1), g.Concat(pasts[1], g.Neg(x), axis=1)
    g.output(*presents, g.Concat(*presents, axis=2))
    decoder = Decoder(g, dict(zip(presents, pasts[::-1], strict=True)))
    for _ in range(4):
        decoder.step({x: g.normal(2, 1, 8)})


def test_what_does_not_begin_with_the_whole_input_is_no_cache():
    g = Graph()
    x, pasts = g.input((2, 1)), [g.input((2, 3), [2, "past"]) for _ in range(3)]
    window = g.Slice(pasts[0], [0], [-1], [1])
    parts = (window, x), (x, pasts[1]), (g.Neg(pasts[2]), x)
    g.output(*(g.Concat(*pair, axis=1) for pair in parts))
    assert not bevel.compile(g.model()).manifest.caches


@pytest.mark.parametrize("build", [decoders.genai, decoders.merged])
def test_bad_input_is_named_and_the_cache_stays_usable(build):
    model, tokens = (g := build()).load(), [1, 2, 3, 4]
    model.bind()

    def step(new, past):
        return model.run(model.decoder.inputs(new, past))["logits"]

    step(tokens[:3], 0)
    assert model.decoder.max_context == decoders.LIMIT
    with pytest.raises(bevel.InputError, match=r"token 40 in 'input_ids' .* vocabulary of 40"):
        step([5, decoders.WORDS], 3)
    with pytest.raises(bevel.InputError, match=r"context of 65 tokens .* limit of 64"):
        step([5] * 62, 3)
    if build is decoders.genai:
        with pytest.raises(bevel.InputError, match="9 earlier tokens, but its KV cache holds 3"):
            step([5], 9)
    np.testing.assert_allclose(step(tokens[3:], 3), decoders.logits_of(g, tokens)[:, 3:], atol=1e-4)


@pytest.mark.parametrize(
    ("spelling", "limit"), [("slice", 12), ("range", 12), ("offset", 10), ("clipped", None)]
)
def test_a_table_that_follows_the_cache_limits_the_context(spelling, limit):
    g = Graph()
    x, past = g.input((1, 8), ["tokens", 8], "x"), g.input((0, 8), ["past", 8], "past")
    start, table = g.Shape(past, end=1), g.normal(12, 8)
    stop = g.Add(start, g.Shape(x, end=1))
    places = g.Range(g.Squeeze(start), g.Squeeze(stop), np.int64(1))
    if spelling == "slice":
        rows = g.Slice(table, start, stop)
    else:
        places = g.Add(places, np.int64(2)) if spelling == "offset" else places
        rows = g.Gather(table, g.Min(places, np.int64(11)) if spelling == "clipped" else places)
    present = g.Concat(past, g.Add(x, rows), axis=0)
    decoder = Decoder(g.output(present, g.Neg(present)), {present: past})
    assert decoder.artifact.manifest.context_limit == limit
    decoder.step({x: g.normal((limit or 20) - 1, 8)})
    if limit:
        with pytest.raises(bevel.InputError, match=f"of {limit + 1} tokens .* limit of {limit}"):
            decoder.model.run({x: g.normal(2, 8)})
    decoder.step({x: g.normal(1, 8)})


@pytest.fixture(scope="module")
def repeating():
    """Each token of `x` adds 1 MB to a cache, and as much to the arena for each one of `wide`."""
    g = Graph()
    x, wide = (g.input((1, 1), [one, 1], one) for one in ("x", "wide"))
    past = g.input((2, 0, 2**17), [2, "past", 2**17], "past")
    present = g.Concat(past, g.Expand(x, [2, 1, 2**17]), axis=1)
    held = g.CumSum(g.Expand(wide, [1, 2**18]), np.int64(1))
    last = g.Slice(present, [-1], [2**30], [1])
    return g.output(present, g.ReduceMax(last), g.ReduceMax(held))


def test_a_context_past_all_memory_is_refused(repeating):
    decoder, one = Decoder(repeating, {repeating.outputs[0]: "past"}), repeating.normal(1, 1)
    tokens = 4 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 2**20
    for length in 0, 1:
        with pytest.raises(bevel.OutOfMemoryError, match=f"a context of {tokens + length} tokens"):
            decoder.model.run({"x": np.ones((tokens, 1), "f"), "wide": one})
        decoder.model.run({"x": one, "wide": one})


def test_what_a_long_prompt_needed_goes_back(repeating):
    model, process, one = repeating.load(), psutil.Process(), repeating.normal(1, 1)
    model.bind({repeating.outputs[0]: "past"})

    def megabytes_after(*widths):
        for width in widths:
            model.run({"x": one[:0], "wide": np.ones((width, 1), "f")})
        return process.memory_info().rss / 2**20

    model.run({"x": one, "wide": one})
    idle = megabytes_after(1)
    assert megabytes_after(80) > idle + 60
    assert megabytes_after(1) < idle + 20
    assert megabytes_after(80, 1, 80, 1) > idle + 60  # Sizes that alternate keep it.
    assert megabytes_after(1) < idle + 20


def test_a_merged_decoder_of_single_tokens_grows_its_values_in_place_too():
    artifact = bevel.compile(decoders.merged().model(), shapes={"sequence": 1})
    assert [cache.axis for cache in artifact.manifest.caches] == [2, 2]
