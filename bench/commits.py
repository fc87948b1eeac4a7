"""Today's compiler beside another commit's: its C, its compile time, and its code's speed."""

import functools
import hashlib
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from bench import engines, models
from bench.page import Rows
from bench.race import compare
from bench.ratios import Ratio, steady

_ROOT = Path(__file__).parents[1]
COMPILED = ("resnet50", "ch_PP-OCRv4_det_infer", "yolo_open", "smollm2_step")
# Between them, these reach each generator, pass and kind of target.
_CASES: list[tuple[str, str, dict[str, Any]]] = [
    ("resnet18", "x86-64-v3", {}),
    ("resnet18_open", "x86-64-v4+bf16", {"precision": "bf16"}),
    ("mobilenetv2", "aarch64-linux", {}),
    ("minilm_open", "x86-64-v4", {}),
    ("minilm_dynq", "android-arm64+dotprod+i8mm", {}),
    ("yolo_open", "x86-64-v3", {}),
    ("silero_vad", "riscv64-linux+v", {}),
    ("tract_xgboost_regressor_tree", "x86-64-v2", {}),
    ("pretrainedResnet", "armv7-linux", {}),
    ("pretrainedResnet_quant", "x86-64-v3", {}),
    ("vww_96_int8", "x86-64-v4+vnni", {}),
    ("kws_ref_model", "android-arm64+dotprod", {}),
    ("kws_ref_model", "cortex-m0plus", {}),
    ("kws_ref_model_float32", "cortex-m55", {}),
    ("vww_96_int8", "cortex-m4", {"ram": 34_000}),
    ("pretrainedResnet_quant", "cortex-m55", {}),
    ("ad01_int8", "riscv32", {}),
]
_COMPILE = "import bevel, json, sys; bevel.compile(**json.loads(sys.argv[1])).save(sys.argv[2])"
_COMMENT, _NAME = re.compile(r"/\*.*?\*/", re.DOTALL), re.compile(r"\b[A-Za-z_]\w*")
_KEYWORDS = {"break", "const", "continue", "else", "for", "goto", "if", "return", "void", "while"}
_SEEDS = range(1, 41)  # Of the fuzzer's graphs, which have the rarer operators.


@functools.cache
def source_of(commit: str | None) -> Path:
    """None stands for the working tree."""
    if commit is None:
        return _ROOT / "src"
    git = ("git", "-C", _ROOT)
    name = subprocess.check_output([*git, "rev-parse", commit], text=True).strip()
    if not (folder := models.folder() / "commits" / name).exists():
        (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output([*git, "archive", name, "src"])
        subprocess.run(["tar", "-x", "-C", partial], input=archive, check=True)
        partial.rename(folder)
    return folder / "src"


def _python(commit: str | None, *arguments: str | Path, **variables: str) -> float:
    """Runs that commit's Bevel, and gives the seconds that it took."""
    environment = os.environ | variables | {"PYTHONPATH": str(source_of(commit))}
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-P", *arguments], env=environment, check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - start


def _compile(commit: str | None, artifact: Path, **options: object) -> None:
    _python(commit, "-c", _COMPILE, json.dumps(options, default=str), artifact)


def of_code(base: str) -> Rows:
    """A refactoring leaves every row the same. The dumps stay, for diff."""
    yield "model", "target", "C files", f"that {base} does not have", "weights"
    cases = [(models.path_of(name), *rest) for name, *rest in _CASES] + list(_fuzzed_cases())
    source_of(base)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = list(pool.map(lambda case: _compare_code(base, *case), cases))
    yield from rows
    if any(row[3] or row[4] != "same" for row in rows):
        raise SystemExit(f"The code differs. Both sides are in {models.folder() / 'commits'}.")


def _fuzzed_cases() -> Iterator[tuple[Path, str, dict[str, Any]]]:
    from tests.support.fuzzing import TARGETS, case_for

    for seed in _SEEDS:
        if not (path := models.folder() / f"fuzzed_{seed}.onnx").exists():
            onnx.save(case_for(seed)[0], path)
        yield path, TARGETS[seed % len(TARGETS)], {}


def _compare_code(base: str, model: Path, target: str, options: dict[str, Any]) -> Sequence[object]:
    from bevel.artifact import read_artifact

    sides = []
    for commit in base, None:
        home = source_of(commit).parent if commit else models.folder() / "commits" / "working"
        folder = home / "dumps" / f"{model.stem}-{target}"
        if not (commit and (folder / "model.bevel").exists()):
            _compile(
                commit, folder / "model.bevel", model=model, target=target, dump=folder, **options
            )
        weights = hashlib.sha256(read_artifact(folder / "model.bevel").weights.data).digest()
        sides.append((Counter(_without_names(folder / "c")), weights))
    (theirs, their_weights), (ours, our_weights) = sides
    verdict = "same" if our_weights == their_weights else "different"
    return model.stem, target, ours.total(), (ours - theirs).total(), verdict


def _without_names(folder: Path) -> Iterator[str]:
    """Each C file, with what it names itself numbered by first use, and kernels by their code."""
    headers = "".join(path.read_text() for path in folder.glob("*.h"))
    kept = _KEYWORDS | set(_NAME.findall(_COMMENT.sub("", headers)))

    def numbered(path: Path, names: dict[str, str]) -> str:
        code = _COMMENT.sub("", path.read_text())
        names |= {one: f"macro{at}" for at, one in enumerate(re.findall(r"#define (\w+)", code))}

        def rename(match: re.Match[str]) -> str:
            is_given = match[0] in kept or re.match(r"_|u?int\d|float\d|bool\d", match[0])
            return names.setdefault(match[0], match[0] if is_given else f"name{len(names)}")

        return _NAME.sub(rename, code)

    kernels = {path.stem: numbered(path, {}) for path in folder.glob("*.c") if path.stem != "entry"}
    yield from kernels.values()
    digests = {name: hashlib.sha256(code.encode()).hexdigest() for name, code in kernels.items()}
    yield numbered(folder / "entry.c", digests)


def of_compile_time(base: str, names: Sequence[str], rounds: int) -> Rows:
    """Of the command, from an empty cache; and then of the same graph with other weights."""
    yield (
        "model",
        f"{source_of(base).parent.name[:7]}, s",
        "cold, s",
        "ratio",
        "new weights, s",
        "ratio",
    )
    for commit in base, None:
        _python(commit, "-m", "compileall", "-q", source_of(commit))
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            path, retrained = models.path_of(name), Path(folder, "retrained.onnx")
            onnx.save(_retrained(onnx.load(path)), retrained)
            row = steady(functools.partial(_compile_times, base, path, retrained, rounds))
        yield name, *row


def _compile_times(base: str, path: Path, retrained: Path, rounds: int) -> Sequence[object]:
    before, *ours = zip(
        *(_time_compiling(base, path, retrained) for _ in range(rounds)), strict=True
    )
    figures = ((f"{statistics.median(one):.1f}", Ratio(one, before)) for one in ours)
    return f"{statistics.median(before):.1f}", *itertools.chain(*figures)


def _time_compiling(base: str, path: Path, retrained: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = ("-m", "bevel", "compile", "-o", Path(folder, "model.bevel"))
        return [
            _python(commit, *command, model, BEVEL_CACHE=f"{folder}/{commit}")
            for commit, model in ((base, path), (None, path), (None, retrained))
        ]


def _retrained(model: onnx.ModelProto) -> onnx.ModelProto:
    """Every float tensor that is large enough to be learned changes by about a percent."""
    attributes = (one for node in model.graph.node for one in node.attribute)
    generator = np.random.default_rng(0)
    for tensor in (*model.graph.initializer, *(one.t for one in attributes if one.HasField("t"))):
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) >= 8:
            values = numpy_helper.to_array(tensor)
            noise = generator.random(values.shape, np.float32) / 50
            tensor.CopyFrom(numpy_helper.from_array(values * (1 + noise), tensor.name))
    return model


def of_speed(base: str, names: Sequence[str], threads: Sequence[int], rounds: int) -> Rows:
    """Both artifacts run in today's runtime."""
    yield "model", "threads", f"{base}, ms", "now, ms", "ratio"
    for name in names:
        path = models.path_of(name)
        with tempfile.TemporaryDirectory() as folder:
            pair = []
            for commit in None, base:
                _compile(commit, artifact := Path(folder, f"{commit}.bevel"), model=path)
                pair.append(functools.partial(engines.artifact, artifact))
            feed = models.inputs_for(onnx.load(path), **models.USUAL_SIZES)
            for count in threads:
                ratio, ours, theirs = compare(
                    pair, path, feed, count, -(-rounds // 3), heats=3, digits=3
                )
                times = (f"{one.milliseconds:.2f}" for one in (theirs, ours))
                yield name, count, *times, ratio
