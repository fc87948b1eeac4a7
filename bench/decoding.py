"""A language model that decodes greedily, with a KV cache that grows from nothing."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

import bevel
from bench import engines, models
from bench.page import Rows
from bench.ratios import Ratio, steady

_TOKENS = 128


def of_smollm2(rounds: int) -> Rows:
    """On one thread, so that an engine that waits for its turn takes nothing from the other."""
    yield "SmolLM2-135M, 128 tokens", "ms for a token", "ratio", "same tokens", "bytes sent for one"
    path = models.path_of("smollm2_step")
    start, artifact = models.inputs_for(onnx.load(path), past=0), bevel.compile(path)
    peer = engines.onnx_runtime(path, 1)
    with bevel.connect("local?store=0") as agent:
        here, there = (bevel.load(artifact, threads=1, device=one) for one in (None, agent))
        decoders = {
            "ONNX Runtime": lambda: _by_hand(peer, start),
            "Bevel, bound": lambda: _bound(here, start),
            "Bevel, bound in an agent": lambda: _bound(there, start),
        }

        def measure() -> Sequence[Any]:
            times, tokens, before = {name: [] for name in decoders}, {}, agent.bytes_sent
            for _, (name, decode) in itertools.product(range(rounds), decoders.items()):
                began = time.perf_counter()
                tokens[name] = list(decode())
                times[name].append(1e3 * (time.perf_counter() - began) / _TOKENS)
            ratios = (Ratio(each, times["ONNX Runtime"]) for each in times.values())
            return times, tokens, (agent.bytes_sent - before) // (rounds * _TOKENS), *ratios

        times, tokens, sent, *ratios = steady(measure)
    for (name, each), ratio in zip(times.items(), ratios, strict=True):
        is_same = "yes" if tokens[name] == tokens["ONNX Runtime"] else "no"
        yield (
            name,
            f"{statistics.median(each):.1f}",
            ratio,
            is_same,
            f"{sent:,}" * ("agent" in name),
        )


def _by_hand(step: engines.Runner, feed: engines.Feed) -> Iterator[int]:
    for _ in range(_TOKENS):
        logits, *cache = step(feed)
        feed = dict(zip(feed, [logits.argmax(-1), *cache], strict=True))
        yield logits.argmax().item()


def _bound(model: bevel.Model, feed: engines.Feed) -> Iterator[int]:
    pairs = zip(model.outputs[1:], model.inputs[1:], strict=True)
    model.bind({output.name: given.name for output, given in pairs})
    token = feed[model.inputs[0].name]
    for _ in range(_TOKENS):
        (logits,) = model.run(token).values()
        token = logits.argmax(-1)
        yield token.item()
