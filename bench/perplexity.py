"""What narrow weights cost SmolLM2-135M, as perplexity on text that it was not calibrated on."""

import gzip
import io
import re
import struct
import subprocess
import tarfile
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

import bevel
from bench import language_models, models
from bench.page import Rows, Unmeasurable

_LENGTH, _SAMPLES = 512, 16
_BLOCK = 32


def of_smollm2() -> Rows:
    """The rise's standard error is from its differences between passages."""
    yield "SmolLM2-135M", "MB", "perplexity", "rise", "over plain rounding's"
    folder = language_models.folder_of("smollm2", "fp32")
    path = folder / "model.onnx"
    data, held_out = passages(jargon_file(), folder), passages(austen(), folder)
    exact, plain = losses(path, held_out), losses(plainly_rounded(path), held_out)
    small = bevel.quantize(path, weights=4)

    def row(name: str, size: int, ours: np.ndarray) -> tuple[str, ...]:
        rise, plain_rise = (np.expm1((one - exact).mean()) for one in (ours, plain))
        spread = (1 + rise) * (ours - exact).std(ddof=1) / len(ours) ** 0.5
        figures = f"{np.exp(ours.mean()):.2f}", f"{100 * rise:.2f} ± {spread:.2%}"
        return name, f"{size / 1e6:.0f}", *figures, f"{rise / plain_rise:.2f}"

    yield *row("float32", small.bytes_before, exact)[:3], "", ""
    yield row("4 bits, plain rounding", small.bytes_after, plain)
    variants: dict[str, Callable[[], Any]] = {
        "`--weights 4`": lambda: small,
        "`--weights 4 --data`": lambda: bevel.quantize(path, data, weights=4),
        "`--weights 8`": lambda: bevel.quantize(path, weights=8),
    }
    for name, make in variants.items():
        result = make()
        yield row(name, result.bytes_after, losses(result, held_out))


def losses(source: object, tokens: np.ndarray) -> np.ndarray:
    """For each passage, the mean negative logarithm of the next token's probability."""
    means = []
    with bevel.load(bevel.compile(source)) as model:
        for passage in tokens:
            logits = model.run(model.decoder.inputs(passage) | model.decoder.empty_cache())
            scores = logits[model.decoder.logits][0, :-1]
            scores -= scores.max(1, keepdims=True)
            chosen = scores[np.arange(len(scores)), passage[1:]]
            means.append(np.mean(np.log(np.exp(scores).sum(1)) - chosen, dtype=np.float64))
    return np.array(means)


def plainly_rounded(path: Path) -> onnx.ModelProto:
    """As llama.cpp's Q4_0: a block's largest weight becomes -8, with a float16 scale.

    The values are kept in float32. The embedding is the last MatMul's weight.
    """
    model = onnx.load(path)
    names = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    for tensor in (one for one in model.graph.initializer if one.name in names):
        blocks = numpy_helper.to_array(tensor).reshape(-1, _BLOCK, tensor.dims[1])
        peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
        scales = np.float32(np.float16(peaks / -8))
        steps = np.clip(np.rint(blocks / np.where(scales, scales, 1)), -8, 7)
        tensor.raw_data = (steps * scales).tobytes()
    return model


def passages(text: str, folder: Path) -> np.ndarray:
    """Spread evenly over the text, but for its first and last tenth."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # As of 1.0.
    paragraphs = re.split(r"\n\s*\n", text)
    paragraphs = [" ".join(one.split()) for one in paragraphs if one.strip()]
    starts = np.linspace(0.1, 0.9, _SAMPLES) * len(paragraphs)
    texts = ("\n\n".join(paragraphs[start : start + _LENGTH]) for start in starts.astype(int))
    return np.array([tokenizer.encode(one).ids[:_LENGTH] for one in texts])


def jargon_file() -> str:
    """Without its headings and its index."""
    text = gzip.decompress(_from_debian("jargon-text", "jargon.txt.gz")).decode()
    paragraphs = re.sub("[{}]", "", text).split("\n\n")
    return "\n\n".join(one for one in paragraphs if len(one.split()) > 20)


def austen() -> str:
    """Her six novels, as R stores them: zlib streams, with a tag and a length before each line."""
    rest, lines = _from_debian("r-cran-janeaustenr", "Rdata.rdb"), []
    while rest:
        stream = zlib.decompressobj()
        contents, rest = stream.decompress(rest[4:]), stream.unused_data
        for tag in re.finditer(rb"\x00(\x04\x00|\x00\x80)\x09(?=\x00\x00\x00)", contents):
            (length,) = struct.unpack_from(">i", contents, tag.end())
            lines.append(contents[tag.end() + 4 : tag.end() + 4 + length].decode())
    return "\n".join(lines)


def _from_debian(package: str, name: str) -> bytes:
    path = models.folder() / name
    if not path.exists():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                subprocess.run(["apt-get", "download", "-qq", package], cwd=scratch, check=True)
                command = ["dpkg-deb", "--fsys-tarfile", *Path(scratch).glob("*.deb")]
                archive = subprocess.run(command, check=True, capture_output=True).stdout
            except (OSError, subprocess.CalledProcessError) as error:
                raise Unmeasurable(f"its text comes from Debian's {package}: {error}") from error
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            member = next(one for one in files if one.name.endswith(name) and one.isfile())
            path.write_bytes(files.extractfile(member).read())
    return path.read_bytes()
