"""Language models at 4 bits, beside ONNX Runtime GenAI and llama.cpp."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import bevel
from bench import costs, decoders, language_models
from bench.page import Rows
from bench.race import Lane
from bench.ratios import Ratio
from bevel.checking import relative_error

_ENGINES = {
    "Bevel": decoders.Bevel,
    "GenAI": decoders.GenAi,
    "llama.cpp": partial(decoders.LlamaCpp, flash_attention=False),
    "llama.cpp with flash attention": partial(decoders.LlamaCpp, flash_attention=True),
}
# For each length of prompt, the rounds. The peers take seconds over the longest.
_PROMPTS = {"smollm2": {16: 7, 256: 3, 2000: 1}, "llama_1b": {16: 3, 256: 1}}
_TOKENS = np.random.default_rng(0).integers(100, 30000, 2000).tolist()
_TOKENS_IN_A_TURN, _TURNS_AFTER_A_PROMPT = 8, 4
_LARGEST_ERROR = 0.1  # From GenAI. Both round their activations to 8 bits, thirty layers deep.

_GENERATE = """
import sys
import bevel, psutil

before = psutil.Process().memory_info().rss
model = bevel.load(sys.argv[1])
model.bind()
for tokens in [range(100, 2100), *[[100]] * 32]:
    model.run(model.decoder.inputs(tokens, past=model.cache_length))
cache = model.cache_length * model.decoder.bytes_per_token
print(psutil.Process().memory_info().rss - before, cache)
"""

Times = dict[str, list[float]]  # Milliseconds, by engine.


def of_speed(names: Sequence[str] | None, threads: Sequence[int]) -> Rows:
    times = (f"{engine}, ms" for engine in _ENGINES)
    yield "model", "job", "threads", *times, "ratio", "memory bound, ms"
    for name in names or language_models.NAMES:
        folder = language_models.folder_of(name)
        for count in threads:
            bound = _memory_bound(folder, count)
            for job, context, found in _races(folder, count, _PROMPTS[name]):
                cells = (f"{statistics.median(each):,.1f}" for each in found.values())
                yield name, job, count, *cells, Ratio(*found.values()), f"{bound(context):.1f}"


def of_sizes(names: Sequence[str] | None) -> Rows:
    """The memory is what a process gains by loading, a prompt of 2,000 tokens, and 32 more."""
    sizes = ("file", "artifact", "cache", "other memory")
    yield "model", *(f"{one}, MB" for one in sizes), "cold compile, s"
    for name in names or language_models.NAMES:
        source = language_models.folder_of(name) / "model.onnx"
        with tempfile.TemporaryDirectory() as scratch:
            cache, path = Path(scratch, "cache"), Path(scratch, "model.bevel")
            options = ("--last-position", "logits", "-o", path)
            (seconds,) = costs.run_python(cache, "-m", "bevel", "compile", source, *options)
            _, gained, held = costs.run_python(cache, "-c", _GENERATE, path)
            artifact = path.stat().st_size
        file = sum(one.stat().st_size for one in source.parent.glob("model.onnx*"))
        cells = (f"{one / 1e6:,.1f}" for one in (file, artifact, held, gained - artifact - held))
        yield name, *cells, f"{seconds:.1f}"


def _memory_bound(folder: Path, threads: int) -> Callable[[int], float]:
    """For a context, the milliseconds that it takes to read the weights and the cache once."""
    artifact = bevel.compile(folder / "model.onnx", last_position="logits", threads=threads)
    with bevel.load(artifact, threads=threads) as model:
        rate = model.profile(prompt=1, context=1, repeat=1, progress=False).peak_bytes_per_second
        weights, each = artifact.weights.nbytes, model.decoder.bytes_per_token
    return lambda context: 1e3 * (weights + context * each) / rate


def _races(folder: Path, threads: int, prompts: dict[int, int]) -> Iterator[tuple[str, int, Times]]:
    with ExitStack() as cleanup:
        lanes = {
            name: cleanup.enter_context(Lane(partial(_Timer, engine, folder, threads), threads))
            for name, engine in _ENGINES.items()
        }
        ours, theirs, *_ = (lane.call("logits") for lane in lanes.values())  # A warm-up, too.
        if not (error := relative_error(ours, theirs)) <= _LARGEST_ERROR:
            raise SystemExit(f"Bevel's logits differ by {error:.1e} of the largest.")
        for length, rounds in prompts.items():
            prompt, token = ({name: [] for name in lanes} for _ in range(2))
            for _ in range(rounds):
                for name, lane in lanes.items():
                    prompt[name].append(lane.call("prompt", length))
                for name, lane in [*lanes.items()] * _TURNS_AFTER_A_PROMPT:
                    token[name].append(lane.call("token"))
            yield f"a prompt of {length:,}", length, prompt
            yield f"a token after {length:,}", length, token


class _Timer:
    """Gives milliseconds."""

    def __init__(self, engine: Callable[..., decoders.Decoder], folder: Path, threads: int) -> None:
        self._decoder = engine(folder, threads)

    def logits(self) -> np.ndarray:
        self.prompt(16)
        return np.array(self._decoder.feed(_TOKENS[:1]))

    def prompt(self, length: int) -> float:
        self._decoder.reset()
        return self._time(_TOKENS[:length])

    def token(self) -> float:
        return statistics.median(self._time([one]) for one in _TOKENS[:_TOKENS_IN_A_TURN])

    def _time(self, tokens: Sequence[int]) -> float:
        start = time.perf_counter()
        self._decoder.feed(tokens).argmax()
        return 1e3 * (time.perf_counter() - start)
