"""Chat and transcription, from the command line and with real weights."""

import io
import json
import re
import shutil
import struct
import sys

import numpy as np
import onnx
import pytest

from tests.support import decoders, reference_runner, smollm2
from tests.support.needs import require, require_hub
from tests.support.speech import PASSAGE, speak

pytest.importorskip("tokenizers")

from examples import chat, transcribe

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
END_OF_TURN = 2
INTEGERS, FLOATS, EXTENSIBLE = 1, 3, 0xFFFE


def printed_by(example, *arguments, typed=""):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [example.__file__, *map(str, arguments)])
        patch.setattr(sys, "stdin", io.StringIO(typed))
        patch.setattr(sys, "stdout", output := io.StringIO())
        example.main()
    return output.getvalue()


def answers_of_onnx_runtime(folder, questions, most_tokens):
    """Each turn starts afresh, from the whole talk in SmolLM2's format."""
    run, tokenizer = reference_runner(folder / "model.onnx"), chat.tokenizer_in(folder)
    text = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n"
    names = [f"{layer}.{part}" for layer in range(30) for part in ("key", "value")]
    for question in questions:
        text += f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        prompt, tokens = list(tokenizer.encode(text).ids), []
        outputs = {f"present.{one}": np.zeros((1, 3, 0, 64), np.float32) for one in names}
        while len(tokens) < most_tokens:
            feed = {f"past_key_values.{one}": outputs[f"present.{one}"] for one in names}
            feed["input_ids"] = np.int64([tokens[-1:] or prompt])
            feed["attention_mask"] = np.ones((1, len(prompt + tokens)), np.int64)
            outputs = run(feed)
            if (token := int(outputs["logits"][0, -1].argmax())) == END_OF_TURN:
                break
            tokens.append(token)
        yield (answer := tokenizer.decode(tokens))
        text += f"{answer}<|im_end|>\n"


def test_chat_answers_as_onnx_runtime_does_and_remembers_earlier_turns(tmp_path):
    questions = ["What is the capital of France?", "Which river flows through that city?"]
    folder = smollm2.export(tmp_path)
    text = printed_by(chat, folder, "--most-tokens", 16, typed="\n".join(questions))
    assert text == "".join(f"{one}\n" for one in answers_of_onnx_runtime(folder, questions, 16))
    assert "Paris" in text
    assert "Seine" in text


def test_chat_takes_any_names_of_dimensions_and_ends_at_the_models_limit(tmp_path):
    source = require_hub("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    shutil.copyfile(source / "tokenizer.json", tmp_path / "tokenizer.json")
    template = "{% for one in messages %}{{ one.content * 20 }}{% endfor %}"
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template}), "ascii"
    )
    onnx.save(decoders.optimum().model(), tmp_path / "model.onnx")
    with pytest.raises(SystemExit, match=f"filled the model's context of {decoders.LIMIT} tokens"):
        printed_by(chat, tmp_path, typed="1\n" * 4)  # Each digit is a token.


def write_wav(path, sound, rate, kind=INTEGERS, bits=16, is_extensible=False):
    """`sound` has a column for each channel."""
    if kind == FLOATS:
        data = sound.astype(f"<f{bits // 8}").tobytes()
    else:
        numbers = np.rint(sound * 2 ** (bits - 1)).astype("<i8") + 128 * (bits == 8)
        data = numbers.reshape(-1, 1).view(np.uint8)[:, : bits // 8].tobytes()
    frame, tag = sound.shape[1] * bits // 8, EXTENSIBLE if is_extensible else kind
    form = struct.pack("<HHIIHH", tag, sound.shape[1], rate, rate * frame, frame, bits)
    form += struct.pack("<HHIH14x", 22, bits, 0, kind) * is_extensible
    chunks = (b"fmt ", form), (b"LIST", b"odd"), (b"data", data), (b"id3 ", b"after")
    body = b"".join(
        struct.pack("<4sI", name, len(one)) + one + bytes(len(one) % 2) for name, one in chunks
    )
    path.write_bytes(struct.pack("<4sI4s", b"RIFF", len(body) + 4, b"WAVE") + body)
    return path


def words_in(text):
    return re.findall(r"[a-z]+", text.lower())


def test_a_long_recording_in_stereo_at_another_rate_is_transcribed_word_for_word(tmp_path):
    require(shutil.which("flite"), "flite")
    require_hub(transcribe.WHISPER, transcribe.ENCODER, transcribe.DECODER)
    text = f"{PASSAGE} Nobody wanted the journey to end, but at noon they came to the city."
    sound, rate = transcribe.read_wav(speak(text, tmp_path / "plain.wav"))
    sound = np.interp(np.arange(0, len(sound), rate / 44100), range(len(sound)), sound)
    file = write_wav(tmp_path / "speech.wav", np.outer(sound, [0.2, 0.9]), 44100, bits=24)
    lines = printed_by(transcribe, file).splitlines()
    assert len(lines) == 2
    assert words_in(" ".join(lines)) == words_in(text)


@pytest.mark.parametrize("is_extensible", [False, True])
@pytest.mark.parametrize(
    ("kind", "bits"), [*((INTEGERS, n) for n in (8, 16, 24, 32)), (FLOATS, 32), (FLOATS, 64)]
)
def test_each_kind_of_sample_is_read(tmp_path, kind, bits, is_extensible):
    sound = np.random.default_rng(0).uniform(-0.99, 0.99, (101, 3))
    file = write_wav(tmp_path / "sound.wav", sound, 8000, kind, bits, is_extensible)
    samples, rate = transcribe.read_wav(file)
    np.testing.assert_allclose(samples, sound.mean(axis=1), atol=2.0 ** -min(bits - 1, 15))
    assert rate == 8000


def test_other_files_are_refused_with_a_way_to_convert_them(tmp_path):
    mu_law = write_wav(tmp_path / "phone.wav", np.zeros((9, 1)), 8000, kind=7, bits=8)
    with pytest.raises(ValueError, match=r"phone\.wav holds neither.*ffmpeg"):
        transcribe.read_wav(mu_law)
    for contents in b"", b"ID3" + bytes(99), mu_law.read_bytes()[:30]:
        (tmp_path / "song.mp3").write_bytes(contents)
        with pytest.raises(ValueError, match=r"song\.mp3 is not a WAV file.*ffmpeg"):
            transcribe.read_wav(tmp_path / "song.mp3")


@pytest.mark.parametrize("length", [0, 2**32 - 1])
def test_a_stream_whose_length_was_never_written_is_read_to_its_end(tmp_path, length):
    file = write_wav(tmp_path / "stream.wav", np.zeros((0, 1)), 8000)
    chunks, size = file.read_bytes()[8:].partition(b"data")[0], struct.pack("<I", length)
    file.write_bytes(b"RIFF" + size + chunks + b"data" + size + struct.pack("<2h", 2**14, -(2**13)))
    assert list(transcribe.read_wav(file)[0]) == [0.5, -0.25]


@pytest.mark.parametrize("seconds", [0, 70])
def test_silence_gives_no_words_and_says_so(tmp_path, capsys, seconds):
    file = write_wav(tmp_path / "quiet.wav", np.zeros((seconds * 8000, 1)), 8000)
    assert printed_by(transcribe, file) == ""
    assert "quiet.wav has only silence" in capsys.readouterr().err
