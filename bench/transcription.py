"""A whole transcription by Whisper-tiny: the features, the encoder and greedy decoding."""

import functools
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from bench import engines
from bench.page import Rows, Unmeasurable
from bench.race import compare
from examples import transcribe
from tests.support.speech import PASSAGE, speak


def of_whisper(threads: Sequence[int], rounds: int) -> Rows:
    """Every engine runs the example's code, with its own two models."""
    if not shutil.which("flite"):
        raise Unmeasurable("flite, which makes the speech, is not installed")
    peers = "ONNX Runtime, ms", "ONNX Runtime with the decoder split, ms"
    yield "Whisper-tiny, threads", "Bevel, ms", *peers, "ratio", "tokens", "same tokens"
    with tempfile.TemporaryDirectory() as folder:
        sound, rate = transcribe.read_wav(speak(PASSAGE, Path(folder, "speech.wav")))
    (piece,) = transcribe.pieces_of(sound, rate)
    kinds = transcribe.Whisper, OnnxRuntimeWhisper, SplitWhisper
    contest = [functools.partial(engine, kind) for kind in kinds]
    model = transcribe.fetch(transcribe.WHISPER)
    for count in threads:
        ratio, *results = compare(contest, model, {"sound": piece}, count, rounds)
        ours, *theirs = (result.outputs[0].tolist() for result in results)
        is_same = "yes" if all(tokens == ours for tokens in theirs) else "no"
        yield count, *(f"{one.milliseconds:.0f}" for one in results), ratio, len(ours), is_same


def engine(kind: type[transcribe.Whisper], folder: Path, threads: int) -> engines.Runner:
    whisper = kind(folder, threads)
    return lambda feed: [np.array(list(whisper.tokens_in(feed["sound"])))]


class OnnxRuntimeWhisper(transcribe.Whisper):
    """Like Bevel, it is spared the attention weights that the exports also return."""

    def load(self, folder: Path, threads: int) -> None:
        encoder, decoder = (
            onnx.load(folder / name) for name in (transcribe.ENCODER, transcribe.DECODER)
        )
        del encoder.graph.output[1:]
        for branch in decoder.graph.node[0].attribute:
            del branch.g.output[1 + 4 * self.config["decoder_layers"] :]
        for outputs in decoder.graph.output, decoder.graph.node[0].output:
            del outputs[1 + 4 * self.config["decoder_layers"] :]
        self.cache = [one.name for one in decoder.graph.input if one.name.startswith("past")]
        self.encoder = engines.onnx_runtime(encoder.SerializeToString(), threads)
        self.first, self.next = self.decoders(decoder, threads)

    def decoders(self, model: onnx.ModelProto, threads: int) -> Sequence[engines.Runner]:
        """For the first token, and for the others."""
        return [engines.onnx_runtime(model.SerializeToString(), threads)] * 2

    def listen(self, features: np.ndarray) -> None:
        (heard,) = self.encoder({"input_features": features})
        heads = self.config["decoder_attention_heads"]
        empty = np.zeros((1, heads, 0, self.config["d_model"] // heads), np.float32)
        self.feed = dict.fromkeys(self.cache, empty)
        self.feed |= {"encoder_hidden_states": heard, "use_cache_branch": np.array([False])}

    def logits_after(self, token: int) -> np.ndarray:
        decoder = self.next if self.feed["use_cache_branch"][0] else self.first
        logits, *cache = decoder(self.feed | {"input_ids": np.int64([[token]])})
        self.feed |= {name: one for name, one in zip(self.cache, cache, strict=True) if one.size}
        self.feed["use_cache_branch"] = np.array([True])
        return logits[0, 0]


class SplitWhisper(OnnxRuntimeWhisper):
    """Each branch of the decoder's If is a model of its own, which is optimized as a whole."""

    def decoders(self, model: onnx.ModelProto, threads: int) -> Sequence[engines.Runner]:
        graph, runners = model.graph, []
        branches = {one.name: one.g for one in graph.node[0].attribute}
        for branch in branches["else_branch"], branches["then_branch"]:
            weights = [*graph.initializer, *branch.initializer]
            side = onnx.helper.make_graph(branch.node, "side", graph.input, branch.output, weights)
            versions = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
            alone = onnx.helper.make_model(side, **versions)
            runners.append(engines.onnx_runtime(alone.SerializeToString(), threads))
        return runners
