"""Print the words that are spoken in a WAV file, with Whisper.

pip install ".[examples]"
python examples/transcribe.py speech.wav
"""

import argparse
import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import numpy as np
import tokenizers

import bevel

WHISPER = "Xenova/whisper-tiny"
ENCODER, DECODER = "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"
RATE, SECONDS = 16000, 30  # What Whisper hears at a time.
WINDOW, HOP = 400, 160  # The samples in a frame of its spectrogram, and from one to the next.


class Whisper:
    def __init__(self, folder: Path, threads: int | None = None) -> None:
        self.config = json.loads((folder / "config.json").read_bytes())
        self.config |= json.loads((folder / "generation_config.json").read_bytes())
        self.filters = mel_filters(self.config["num_mel_bins"])
        self.load(folder, threads)

    def load(self, folder: Path, threads: int | None) -> None:
        def compiled(name: str, **options: object) -> bevel.Model:
            artifact = bevel.compile(folder / name, threads=threads, **options)
            return bevel.load(artifact, threads=threads)

        # Without `outputs`, these exports also return every layer's attention weights.
        frames = (1, len(self.filters), RATE * SECONDS // HOP)
        self.encoder = compiled(ENCODER, shapes=frames, outputs=["last_hidden_state"])
        cache = [
            f"present.{layer}.{side}.{part}"
            for layer in range(self.config["decoder_layers"])
            for side in ("decoder", "encoder")
            for part in ("key", "value")
        ]
        shapes = {"input_ids": (1, 1), "encoder_hidden_states": self.encoder.outputs[0].shape}
        self.decoder = compiled(DECODER, shapes=shapes, outputs=["logits", *cache])
        self.decoder.bind()  # The KV cache now stays in the model from one run to the next.

    def listen(self, features: np.ndarray) -> None:
        self.heard = self.encoder.run(features)["last_hidden_state"]
        self.decoder.reset()

    def logits_after(self, token: int) -> np.ndarray:
        inputs = self.decoder.decoder.inputs([token], past=self.decoder.cache_length)
        return self.decoder.run(inputs | {"encoder_hidden_states": self.heard})["logits"][0, 0]

    def tokens_in(self, sound: np.ndarray) -> Iterator[int]:
        """The likeliest one at each step, for at most 30 s of sound."""
        config = self.config
        self.listen(log_mel(sound, self.filters))
        logits = self.logits_after(config["decoder_start_token_id"])
        prompt = [config["no_timestamps_token_id"]]
        if config.get("is_multilingual"):
            language = max(config["lang_to_id"].values(), key=lambda token: logits[token])
            prompt = [language, config["task_to_id"]["transcribe"], *prompt]
        for token in prompt:
            logits = self.logits_after(token)
        logits[config["begin_suppress_tokens"]] = -np.inf
        suppressed = np.array(config["suppress_tokens"], int)
        for _ in range(config["max_length"] - len(prompt) - 1):
            logits[suppressed] = -np.inf
            if (token := int(logits.argmax())) == config["eos_token_id"]:
                return
            yield token
            logits = self.logits_after(token)


def read_wav(path: Path) -> tuple[np.ndarray, int]:
    """The mean of its channels, from -1 to 1, and the samples in a second."""
    data, chunks, at = memoryview(path.read_bytes()), {}, 12
    while data[:4] == b"RIFF" and at + 8 <= len(data) and b"data" not in chunks:
        name, size = struct.unpack_from("<4sI", data, at)
        if not size and int.from_bytes(data[4:8], "little") <= at:  # Its recorder was cut off.
            size = len(data)
        chunks[name], at = data[at + 8 : at + 8 + size], at + 8 + size + size % 2
    advice = f"Convert it with `ffmpeg -i {path} converted.wav`."
    if b"data" not in chunks or len(form := chunks.get(b"fmt ", b"")) < 16:
        raise ValueError(f"{path} is not a WAV file. {advice}")
    kind, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", form)
    kind, width = int.from_bytes(form[24:26], "little") if kind == 0xFFFE else kind, bits // 8
    if bits not in {1: (8, 16, 24, 32), 3: (32, 64)}.get(kind, ()) or not channels or not rate:
        raise ValueError(f"{path} holds neither plain integers nor floats. {advice}")
    raw = np.frombuffer(chunks[b"data"], np.uint8)
    raw = raw[: len(raw) - len(raw) % (width * channels)].reshape(-1, width)
    if kind == 3:
        samples = raw.view(f"<f{width}")
    elif bits == 8:
        samples = raw / np.float32(128) - 1
    else:  # Whisper has no use for more than the 16 highest bits.
        samples = raw[:, -2:].view("<i2") / np.float32(2**15)
    return samples.reshape(-1, channels).mean(axis=1, dtype=np.float32), rate


def pieces_of(sound: np.ndarray, rate: int) -> Iterator[np.ndarray]:
    """At Whisper's rate. A long sound is cut in pauses, so that no word is cut in two."""
    while end := len(sound):
        if end > SECONDS * rate:  # The quietest fifth of a second, of the last ten seconds.
            start, span = (SECONDS - 10) * rate, max(rate // 5, 1)
            energy = np.cumsum(sound[start : SECONDS * rate] ** 2, dtype=float)
            end = start + np.argmin(energy[span:] - energy[:-span]) + span // 2
        piece, sound = sound[:end], sound[end:]
        if np.ptp(piece) > 1e-3:  # Whisper makes up words for silence.
            spectrum = np.fft.rfft(piece, SECONDS * rate, norm="forward")
            yield np.fft.irfft(spectrum, SECONDS * RATE, norm="forward")


def mel_filters(count: int) -> np.ndarray:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, at 15 mels."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, count + 2)[:, None]
    edges = 1000 * np.where(mels < 15, mels / 15, np.exp((mels - 15) * step))
    low, peak, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    return np.float32(triangles * 2 / (high - low))


def log_mel(sound: np.ndarray, filters: np.ndarray) -> np.ndarray:
    padded = np.pad(sound, WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP]
    window = np.float32(np.hanning(WINDOW + 1)[:-1])
    powers = (np.abs(np.fft.rfft(second * window)) ** 2 for second in np.split(frames, SECONDS))
    # After `@`, the threads of NumPy would spin beside those of the encoder.
    levels = np.log10(np.hstack([np.einsum("mf,tf", filters, one) for one in powers]).clip(1e-10))
    return (levels.clip(levels.max() - 8)[None] + 4) / 4


def fetch(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    files = [ENCODER, DECODER, "config.json", "generation_config.json", "tokenizer.json"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=WHISPER, help="a repository on the Hub, or a folder")
    options = parser.parse_args()
    sound, rate = read_wav(options.file)
    if not (pieces := list(pieces_of(sound, rate))):
        print(f"{options.file} has only silence.", file=sys.stderr)
        return
    whisper = Whisper(folder := fetch(options.model))
    tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # As of 1.0.
    for piece in pieces:
        print(tokenizer.decode(list(whisper.tokens_in(piece))).strip(), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (bevel.BevelError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
