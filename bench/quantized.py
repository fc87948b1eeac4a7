"""Integer models beside their peers, and the accuracy of Bevel's own calibration."""

import functools
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

import bevel
from bench import engines, models, photos
from bench.page import Rows, Unmeasurable
from bench.race import compare
from bevel.runtime.arrays import made_up_inputs

TFLITE = (
    "ad01_int8",
    "kws_ref_model",
    "pretrainedResnet_quant",
    "vww_96_int8",
    "mobilenet_v2_quantized_1x3x224x224",
)
_VIEWS = 3


def of_onnx(names: Sequence[str], threads: Sequence[int], rounds: int) -> Rows:
    """A time counts only if each layer is within one step of ONNX Runtime's plain operators."""
    yield "model", "threads", "Bevel, ms", "ONNX Runtime, ms", "OpenVINO, ms", "ratio"
    contest = [engines.bevel, engines.onnx_runtime, engines.openvino]
    for name in names:
        path = models.path_of(name)
        feed = models.inputs_for(onnx.load(path))
        if name.endswith("_qdq") and not (comparison := bevel.check(path, feed)):
            raise SystemExit(f"{name} differs at {comparison.first_difference}.")
        for count in threads:
            ratio, *results = compare(contest, path, feed, count, rounds)
            times = (f"{result.milliseconds:.1f}" for result in results)
            yield name, count, *times, ratio


def of_detector(threads: Sequence[int], rounds: int) -> Rows:
    """YOLOv8n's layers after `bevel quantize`, over the same in float32, on another photograph."""
    yield "threads", "int8, ms", "float32, ms", "ratio", "error of the boxes", "of the scores"
    source, feed = models.path_of("yolo"), {"input": next(photos.inputs(photos.OTHERS, side=640))}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "quantized.onnx")
        bevel.quantize(source, photos.inputs(photos.CALIBRATION, side=640)).save(path)
        if not (comparison := bevel.check(path, feed)):
            raise SystemExit(f"The quantized model differs at {comparison.first_difference}.")
        bevel.compile(source).save(compiled := Path(folder, "float.bevel"))
        pair = [engines.bevel, functools.partial(engines.artifact, compiled)]
        for count in threads:
            ratio, *both = compare(pair, path, feed, count, rounds)
            parts = zip(*(np.split(one.outputs[0], [4], 1) for one in both), strict=True)
            errors = (f"{_error(*part):.2%}" for part in parts)
            yield count, *(f"{one.milliseconds:.1f}" for one in both), ratio, *errors


def of_tflite(rounds: int) -> Rows:
    yield "model", "Bevel, µs", "LiteRT, µs", "ratio", "bytes equal to TFLite Micro's"
    for name in TFLITE:
        path = models.published_file(name)
        if path is None:
            raise Unmeasurable(f"{name} is not in $BEVEL_PUBLISHED_MODELS")
        feed = made_up_inputs(bevel.compile(path).manifest)
        comparison = bevel.check(path, feed)
        is_equal = comparison.passed and comparison.reference.startswith("TFLite Micro")
        ratio, *results = compare([engines.bevel, engines.litert], path, feed, 1, rounds)
        times = (f"{1e3 * result.milliseconds:.1f}" for result in results)
        yield name, *times, ratio, "yes" if is_equal else "NO"


def of_calibration() -> Rows:
    """All are run by ONNX Runtime's plain operators, which unlike its fused ones never saturate."""
    from onnxruntime import quantization

    yield "quantized by Bevel or ONNX Runtime", "error of the logits", "same top-1"
    source, judged = models.path_of("resnet50"), list(photos.inputs(photos.OTHERS, 5))
    expected = _logits(source, judged)

    def row(label: str, path: Path) -> Sequence[object]:
        actual = _logits(path, judged)
        return (
            label,
            f"{_error(actual, expected):.2%}",
            f"{(actual.argmax(1) == expected.argmax(1)).sum()} of {len(judged)}",
        )

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "quantized.onnx")
        for method in "least-error", "percentile", "min-max":
            bevel.quantize(source, photos.inputs(photos.CALIBRATION, _VIEWS), method=method).save(
                path
            )
            yield row(f"Bevel, {method}", path)
        settings = [("MinMax", {}), ("Entropy", {})]
        settings += [("Percentile", {"CalibPercentile": one}) for one in (99.999, 99.99)]
        for method, extra in settings:
            models.quantize_with_onnx_runtime(
                source,
                path,
                _VIEWS,
                calibrate_method=quantization.CalibrationMethod[method],
                extra_options=extra,
            )
            yield row(" ".join(map(str, ["ONNX Runtime,", method, *extra.values()])), path)


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    return math.sqrt(np.square(actual - expected).sum() / np.square(expected).sum())


def _logits(path: Path, inputs: Sequence[np.ndarray]) -> np.ndarray:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, settings)
    return np.concatenate([session.run(None, {"input": one})[0] for one in inputs])
