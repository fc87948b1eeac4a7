"""A decoder as an exported library."""

import ctypes

import numpy as np
import psutil

import bevel
from tests.exporting.builds import Instance
from tests.exporting.test_held_outputs import BAD_ARGUMENT, CHECK_FAILED, pointers
from tests.support import assert_close, decoders
from tests.support.decoders import LIMIT, WORDS


def length(instance):
    return instance.call("cache_length", result=ctypes.c_int64)


def feed(instance, tokens):
    """The status and the last logits."""
    ids, logits = np.int64([tokens]), np.empty((1, 1, WORDS), np.float32)
    mask = np.ones((1, length(instance) + len(tokens)), np.int64)
    shapes = np.int64(ids.shape), np.int64(mask.shape)
    status = instance.call("resize_inputs", pointers(*shapes, None, None))
    return status or instance.call("run", ids, mask, None, None, logits, None, None), logits


def test_its_cache_survives_failures_and_can_be_cut_back(tmp_path):
    g = decoders.genai()
    bevel.export(g.model(), tmp_path, last_position="logits")
    assert f"#define MODEL_CONTEXT_LIMIT {LIMIT}\n" in (tmp_path / "model.h").read_text("ascii")

    def step(seen, tokens):
        status, logits = feed(instance, tokens)
        assert (status, length(instance)) == (0, len(seen + tokens))
        assert_close({"": logits}, {"": decoders.logits_of(g, seen + tokens)[:, -1:]}, 1e-4)

    with Instance(tmp_path) as instance:
        assert instance.call("bind_cache") == instance.call("reserve", ctypes.c_int64(LIMIT)) == 0
        step([], [3, 1, 4])
        for tokens, named in ([WORDS], WORDS), ([1] * LIMIT, LIMIT):
            assert feed(instance, tokens)[0] == CHECK_FAILED and str(named) in instance.error()
        for name, reason in ("reserve", f"limit of {LIMIT}"), ("truncate", "holds 3 tokens"):
            assert instance.call(name, ctypes.c_int64(LIMIT + 1)) == BAD_ARGUMENT
            assert reason in instance.error()
        step([3, 1, 4], [1])
        assert instance.call("truncate", ctypes.c_int64(2)) == 0
        step([3, 1], [7])


def test_a_token_copies_nothing(tmp_path):
    def run(count):
        tokens, shape = np.ones((1, count), np.int64), np.int64([1, count])
        assert instance.call("resize_inputs", pointers(shape, None)) == 0
        assert instance.call("run", tokens, None, np.float32([0]), None) == 0
        assert instance.call("output_size", 1, None, result=ctypes.c_int64) > 0

    bevel.export(decoders.wide().model(), tmp_path)
    with Instance(tmp_path) as instance:
        instance.call("bind_cache")
        decoders.assert_one_copy(psutil.Process(), run)
