"""Single operators beside ONNX Runtime, on one thread, to find cliffs before a model does."""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench import engines
from bench.operator_cases import CASES, graph_of
from bench.page import Rows
from bench.race import compare, error_of


def of_cases(words: Sequence[str] | None, rounds: int) -> Rows:
    """All of them, or those whose names hold one of the words."""
    yield "operator", "Bevel, ms", "ONNX Runtime, ms", "ratio", "error"
    names = [name for name in CASES if not words or any(word in name for word in words)]
    pair, ratios = [engines.bevel, engines.onnx_runtime], []
    for name in names:
        graph = graph_of(name)
        with tempfile.TemporaryDirectory() as folder:
            path = graph.save(Path(folder, "case.onnx"))
            ratio, ours, peer = compare(pair, path, graph.feed, 1, rounds)
        ratios.append(ratio.median)
        tolerance = 1e-2 if peer.outputs[0].dtype == np.float16 else 1e-3
        times = (f"{result.milliseconds:.3f}" for result in (ours, peer))
        yield name, *times, ratio, error_of(ours, peer, tolerance)
    yield "geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}", ""
    yield "highest", "", "", f"{max(ratios):.2f}", ""
