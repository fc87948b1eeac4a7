"""The commands on a language model."""

import numpy as np
import pytest

from tests.cli.test_commands import bevel, outputs, record
from tests.support import assert_close, decoders


@pytest.fixture(autouse=True)
def decoder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (g := decoders.genai()).save("model.onnx")
    bevel("compile", "model.onnx", "-o", "model.bevel", "--last-position", "logits=1")
    return g


def test_inspect_describes_the_cache_and_the_limit():
    found = record("inspect", "model.bevel")["decoder"]
    assert (found["bytes_per_token"], found["max_context"]) == (256, decoders.LIMIT)
    assert found["cache"]["present.0.key"] == "past_key_values.0.key"
    assert "for a token, in 2 tensors" in bevel("inspect", "model.bevel").stdout


def test_run_needs_only_tokens(decoder):
    np.save("tokens.npy", np.int64([[3, 1, 4]]))
    logits = outputs("model.bevel", "--input", "tokens.npy")["logits"]
    assert_close({"": logits}, {"": decoders.logits_of(decoder, [3, 1, 4])[:, -1:]}, 1e-4)
    assert "made up" in bevel("run", "model.bevel").stderr


def test_bench_and_profile_give_both_phases_unless_a_shape_is_asked_for():
    timed = record("bench", "model.bevel", "--repeat", "1", "--prompt", "5")
    assert (timed["decoding"]["prompt"], timed["decoding"]["context"]) == (5, decoders.LIMIT - 1)
    assert timed["decoding"]["generation_tokens_per_second"] == pytest.approx(
        1e3 / timed["median_ms"]
    )
    text = bevel("profile", "model.bevel", "--repeat", "1", "--context", "9").stdout
    assert text.index("Prompt") < text.index("Generation") and "a context of 9" in text
    plain = record("bench", "model.bevel", "--repeat", "1", "--shape", "past_sequence=7")
    assert "decoding" not in plain and plain["shapes"]["attention_mask"] == [1, 7 + 16]
