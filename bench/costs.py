"""What compiling and loading cost. Each figure comes from a new process."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench import models

_LOAD_AND_RUN = """
import re, sys, time
import numpy as np, bevel

def status(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

image = np.ones((1, 3, 224, 224), np.float32)
before, start = status("VmRSS"), time.perf_counter()
model = bevel.load(sys.argv[1])
seconds = time.perf_counter() - start
for _ in range(5):
    model.run(image)
print(seconds, status("VmHWM") - before)
"""
_COMPILE = """
import sys, time
import bevel, bevel.compiler

start = time.perf_counter()
bevel.compile(sys.argv[1])
print(time.perf_counter() - start)
"""


def run_python(cache: Path, *arguments: str | Path) -> list[float]:
    """The seconds that the process took, and the numbers that it printed if it was a script."""
    start = time.perf_counter()
    environment = os.environ | {"BEVEL_CACHE": str(cache)}
    text = subprocess.check_output([sys.executable, *arguments], env=environment, text=True)
    return [time.perf_counter() - start, *map(float, text.split() if arguments[0] == "-c" else ())]


def of_resnet50() -> Iterator[tuple[str, str]]:
    source = models.path_of("resnet50")
    with tempfile.TemporaryDirectory() as name:
        cache, artifact = Path(name, "cache"), Path(name, "model.bevel")
        command = ("-m", "bevel", "compile", source, "-o", artifact)
        cold, *cached = (run_python(cache, *command)[0] for _ in range(6))
        first, *loads = (run_python(cache, "-c", _LOAD_AND_RUN, artifact)[1:] for _ in range(6))
        size = artifact.stat().st_size
    seconds, growths = zip(*loads, strict=True)
    yield "`bevel compile`, empty cache", f"{cold:.1f} s"
    yield "`bevel compile`, cached", f"{statistics.median(cached):.2f} s"
    yield "`bevel.load`", f"{statistics.median(seconds):.3f} s"
    yield "`bevel.load`, the first on a machine", f"{first[0]:.3f} s"
    yield "artifact over ONNX file", f"{size / source.stat().st_size:.3f}"
    yield "memory added by running, beyond the artifact", f"{(max(growths) - size) / 1e6:.1f} MB"


def of_long_models() -> Iterator[tuple[str, str]]:
    for kind in "elementwise", "layers":
        seconds = []
        for count in 1000, 10_000:
            with tempfile.TemporaryDirectory() as name:
                onnx.save(_chain(kind, count), path := Path(name, "chain.onnx"))
                seconds.append(run_python(Path(name, "cache"), "-c", _COMPILE, path)[1])
        few, many = seconds
        label = f"compiling 1,000 and 10,000 nodes, {kind}"
        yield label, f"{few:.1f} s and {many:.1f} s: {many / few:.1f} times"


def _chain(kind: str, count: int) -> onnx.ModelProto:
    """Operators that all fuse, in an order that never repeats; or layers with an open batch."""
    generator, nodes, weights = np.random.default_rng(0), [], []
    shapes = {"MatMul": (16, 16), "Add": (16,), "Mul": (16,)}
    layer = ["MatMul", "Add", "Relu", "Mul", "Softmax"]
    mixed = generator.choice(["Add", "Mul", "Relu", "Neg", "Abs"], count)
    for at, operator in enumerate(layer * (count // len(layer)) if kind == "layers" else mixed):
        operands = [f"x{at}"]
        if operator in shapes:
            values = generator.standard_normal(shapes[operator], np.float32)
            weights.append(numpy_helper.from_array(values, f"w{at}"))
            operands.append(f"w{at}")
        nodes.append(helper.make_node(operator, operands, [f"x{at + 1}"]))
    ends = [[helper.make_tensor_value_info(f"x{at}", 1, ["batch", 16])] for at in (0, count)]
    graph = helper.make_graph(nodes, kind, *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
