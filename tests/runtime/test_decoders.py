"""Language models: their recognition, a bound cache wherever it runs, and tokens a second."""

import csv
import functools
import json
from unittest import mock

import numpy as np
import psutil
import pytest

import bevel
from bevel.compiler.pipeline import Pipeline
from bevel.devices.link import Link
from bevel.devices.protocol import Kind
from bevel.options import CompileOptions
from bevel.tuning.builds import TrialBuilder
from tests.support import Graph, assert_close, decoders
from tests.support.decoders import LIMIT, WIDTH, step

TOKEN_BYTES = 2 * WIDTH * 4
SPELLINGS = [decoders.genai, decoders.optimum, decoders.merged]


@functools.cache
def compiled(spelling):
    return (g := spelling()), bevel.compile(g.model())


@pytest.fixture(scope="module")
def agent():
    with bevel.connect() as device:
        yield device


@pytest.fixture(params=["in process", "in an agent"])
def load(request, agent):
    return functools.partial(bevel.load, device=agent if "agent" in request.param else None)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_conversation_survives_failures_and_can_be_cut_back(spelling, load):
    g, artifact = compiled(spelling)
    with load(artifact) as model:
        decoder = model.decoder
        assert (decoder.tokens, decoder.logits) == ("input_ids", "logits")
        assert (decoder.bytes_per_token, decoder.max_context) == (TOKEN_BYTES, LIMIT)
        decoders.converse(model, g)


def test_a_token_copies_nothing(load):
    with load(compiled(decoders.wide)[1]) as model:
        model.bind()  # By what the compiler saw, since no name says that it is a cache.
        pid = model.device._agent.link.pipe.process.pid if model.device else None
        process = psutil.Process(pid).children()[-1] if pid else psutil.Process()
        decoders.assert_one_copy(process, lambda count: model.run(np.ones((1, count), np.int64)))
        with pytest.raises(bevel.OutOfMemoryError, match="a context of 2000000000 tokens"):
            model.reserve(2 * 10**9)
        model.run(np.int64([[0]]))
        assert model.cache_length == 133


def test_what_cannot_be_reserved_or_cut_back_says_why(load):
    g, artifact = compiled(decoders.optimum)
    with load(artifact) as model:
        with pytest.raises(bevel.InputError, match="Call bind first"):
            model.truncate(0)
        model.bind()
        model.truncate(0)
        seen = step(model, g, [], [1, 2])
        with pytest.raises(
            bevel.InputError, match=f"65 tokens is past the model's limit of {LIMIT}"
        ):
            model.reserve(LIMIT + 1)
        for wrong in -1, 1.5, "2":
            with pytest.raises(bevel.InputError, match="must be a whole number"):
                model.truncate(wrong)
        step(model, g, seen, [3])


def test_a_recurrent_value_beside_the_cache_cannot_be_cut_back(load):
    g = Graph()
    new, level = g.input((1, 4), name="new"), g.input((1, 4), name="level")
    rows, total = g.Concat(g.input((0, 4), ["n", 4], "rows"), new, axis=0), g.Add(level, new)
    with load(bevel.compile(g.output(rows, total, g.ReduceSum(rows)).model())) as model:
        with pytest.raises(bevel.InputError, match="Give bind a dict"):
            model.bind()
        model.bind({rows: "rows", total: "level"})
        model.run(g.feed["new"])
        with pytest.raises(bevel.InputError, match=f"'{total}'.* cannot be cut back"):
            model.truncate(0)
        assert model.cache_length == 1


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_made_up_inputs_are_valid(spelling):
    g, artifact = compiled(spelling)
    with bevel.load(artifact) as model:
        for given in {}, {"input_ids": np.ones((1, 3), np.int64)}:
            feed = model._feed(given)
            assert_close(model.run(feed), g.expected(feed), 1e-4)


def test_made_up_inputs_suit_a_decoder_that_takes_a_prompt_only_at_the_start():
    """As GenAI's exports with MultiHeadAttention, which spread the new tokens over the mask."""
    g = Graph()
    ids = g.input(np.int64([[1]]), [1, "new"], "input_ids")
    spread = g.Mul(ids, g.input(np.int64([[1]]), [1, "total"], "attention_mask"))
    past = g.input((1, 0, 2, 4), [1, "seen", 2, 4], "past")
    model = g.output(spread, g.Concat(past, g.Gather(g.normal(5, 2, 4), ids), axis=1)).load()
    for given, total in ({}, 241), ({ids: np.int64([[1, 2, 3]])}, 3):
        assert_close(model.run(feed := model._feed(given)), g.expected(feed))
        assert feed["attention_mask"].shape == (1, total)


def test_tokens_that_make_no_step_are_refused():
    decoder = bevel.load(compiled(decoders.genai)[1]).decoder
    for tokens, message in ([], "no new tokens"), ([[1], [1, 2]], "of one length"):
        with pytest.raises(bevel.InputError, match=message):
            decoder.inputs(tokens)


def test_models_that_only_resemble_a_decoder_are_timed_as_any_other(agent):
    def masked_words(g):
        words = g.Gather(g.normal(5, 4), g.input(np.int64([[1]]), [1, "words"], "tokens"))
        return g.Mul(words, g.Unsqueeze(g.input((1, 1), [1, "words"], "mask"), [2]))

    series, recurrent = Graph(), Graph()
    history = series.ReduceMean(series.input((1, 3, 4), [1, "days", 4], "past_values"), [1])
    series.output(series.Add(masked_words(series), history))
    total = recurrent.ReduceSum(masked_words(recurrent), [1])
    recurrent.Add(recurrent.input((2, 1, 1, 4), [2, "batch", 1, 4], "cache"), total)
    recurrent.nodes[-1].output[0] = "new_cache"
    for g in series, recurrent.output("new_cache"):
        with bevel.load(bevel.compile(g.model()), device=agent) as model:
            assert model.decoder is None
            assert model.benchmark(repeat=1).shapes["mask"] == (1, 128)


def test_other_inputs_of_each_token_follow_their_number(agent):
    g, shape = Graph(), ["batch", "sequence"]
    ids, kinds, mask = (g.input(np.int64([[1]]), shape, one) for one in ("ids", "kinds", "mask"))
    words = g.Gather(
        g.normal(5, 4), g.Concat(*(g.Unsqueeze(one, [2]) for one in (ids, mask)), axis=2)
    )
    new = g.Add(g.ReduceSum(words, [2], keepdims=0), g.Gather(g.normal(2, 4), kinds))
    present = g.Concat(g.input((1, 0, 4), ["batch", "past", 4], "past"), new, axis=1)
    with bevel.load(bevel.compile(g.output(new, present).model()), device=agent) as model:
        assert_close(model.run(feed := model._feed(None)), g.expected(feed))
        timing = model.benchmark(prompt=5, repeat=1).decoding.prompt_timing
    assert [timing.shapes[one] for one in (ids, kinds, mask)] == [(1, 5)] * 3


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_both_phases_are_timed_and_the_callers_cache_stays(spelling, agent):
    g, artifact = compiled(spelling)
    with bevel.load(artifact, device=agent) as model:
        model.bind()
        seen = step(model, g, [], [1, 2])
        token = model.benchmark(prompt=12, context=LIMIT - 1, repeat=2, number=2)
        step(model, g, seen, [3])
        assert model.benchmark(g.feed, repeat=1).decoding is None
    decoding, prompt = token.decoding, token.decoding.prompt_timing
    assert (decoding.prompt, decoding.context) == (12, LIMIT - 1)
    assert (token.shapes["input_ids"], prompt.shapes["input_ids"]) == ((1, 1), (1, 12))
    assert [one.shapes["past_key_values.0.key"][2] for one in (token, prompt)] == [LIMIT - 1, 0]
    assert decoding.generation_tokens_per_second == 1 / token.median
    assert decoding.prompt_tokens_per_second == 12 / prompt.median


def test_a_timed_token_does_not_copy_its_cache(agent):
    with bevel.load(compiled(decoders.wide)[1], device=agent) as model:
        before = agent.bytes_sent
        profile = model.profile(prompt=2, context=32, repeat=2)
        assert agent.bytes_sent - before < decoders.WIDE_BYTES / 128
    # The reduction reads it once. A copy would read and write it too.
    assert 1 < sum(row.bytes for row in profile.rows) / (decoders.WIDE_BYTES / 4) < 1.2
    fields = json.loads(profile.render("json"))
    assert fields["decoding"]["context"] == 32 and fields["prompt"]["shapes"]["tokens"] == [1, 2]
    phases = [row["phase"] for row in csv.DictReader(profile.render("csv").splitlines())]
    assert phases == ["prompt"] * len(profile.prompt.rows) + ["generation"] * len(profile.rows)


def test_lengths_that_cannot_be_timed_are_refused(agent):
    g, artifact = compiled(decoders.genai)
    with bevel.load(artifact, device=agent) as model:
        for arguments, message in [
            ({"context": LIMIT}, f"65 tokens is past the model's limit of {LIMIT}"),
            ({"prompt": 0}, "prompt must be a whole number from 1"),
            ({"inputs": g.feed, "context": 5}, "settle the number of tokens"),
        ]:
            with pytest.raises(bevel.InputError, match=message):
                model.benchmark(**arguments)
    with (
        bevel.load(compiled(decoders.wide)[1], device=agent) as model,
        pytest.raises(bevel.OutOfMemoryError, match="a context of 10000000 tokens"),
    ):
        model.benchmark(context=10**7)


def test_an_agent_that_knows_no_caches_still_runs_and_times_a_decoder(agent):
    """As a farm's worker of an earlier release starts. It refuses what it does not know."""
    (g, artifact), link = compiled(decoders.optimum), agent._agent.link

    def send(kind, *parts, **options):
        Link.send(link, 31 if kind > Kind.CLEAR_STORE else kind, *parts, **options)

    with mock.patch.object(link, "send", send), bevel.load(artifact, device=agent) as model:
        model.bind()
        model.reserve(LIMIT)
        seen = step(model, g, [], [1, 2])
        with pytest.raises(bevel.DeviceError, match="too old to cut a cache back"):
            model.truncate(1)
        assert model.benchmark(prompt=3, context=5, repeat=1).decoding.context == 5
        step(model, g, seen, [3])


def test_the_tuner_compares_only_results_that_a_run_writes():
    """A cache's pieces lie in its output, so their own tensors hold nothing to compare."""
    pipeline = Pipeline(CompileOptions.of())
    checked = TrialBuilder(pipeline, pipeline.optimize(decoders.genai().model())).default.checked
    with bevel.load(checked) as model:
        expected = model.run(feed := model._feed(None))
        stale = {name: np.full_like(one, 77) for name, one in expected.items()}
        assert_close(model.run(feed, out=stale), expected, 0)
