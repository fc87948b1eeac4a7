"""Compares a compiled model with a reference runtime, first whole and then layer by layer."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from bevel.artifact import Manifest
from bevel.comparison import Comparison, Difference
from bevel.compiler import compile_model
from bevel.devices import Device
from bevel.errors import InputError, ModelError, UnsupportedError
from bevel.frontends.onnx import OnnxModel, read_model, structure
from bevel.ir.types import Array
from bevel.runtime import load

_Producers = Mapping[str, onnx.NodeProto]


def check_model(
    source: object,
    inputs_for: Callable[[Manifest], Any],
    options: Mapping[str, Any],
    threads: int | None,
    tolerance: float,
    device: Device | None = None,
) -> Comparison:
    """`options` are the compiler's. `inputs_for` may give None, to have inputs made up."""
    if not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise InputError(f"the tolerance must be 0 or more, not {tolerance}.")
    model = read_model(source)
    _refuse_random(model.proto)
    with load(compile_model(model, **options), threads=threads, device=device) as compiled:
        feed = compiled._feed(inputs_for(compiled._manifest))
        results = compiled.run(feed)
    nodes = structure.in_running_order(model.proto.graph)
    producers = {name: node for node in nodes for name in node.output if name}
    reference, expected = _run_reference(model, feed)
    outputs = _differences(list(results), results, expected, producers, tolerance)
    first = None
    if not all(output.passed for output in outputs):
        exposed = _with_outputs(model, list(producers))
        with load(compile_model(exposed, **options), threads=threads, device=device) as compiled:
            results = compiled.run(feed)
        expected = _run_reference(exposed, feed)[1]
        layers = _differences(list(producers), results, expected, producers, tolerance)
        first = next((layer for layer in layers if not layer.passed), None)
    shapes = {name: array.shape for name, array in feed.items()}
    return Comparison(reference, tolerance, shapes, outputs, first)


def relative_error(actual: Array, expected: Array) -> float:
    """See `Difference.error`."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    is_approximate = np.isfinite(expected) & (expected.dtype.kind == "f")
    exact = ~is_approximate
    if not np.array_equal(actual[exact], expected[exact], equal_nan=True):
        return math.inf
    ours, theirs = (array[is_approximate].astype(np.float64) for array in (actual, expected))
    gap, largest = (float(np.abs(values).max(initial=0)) for values in (ours - theirs, theirs))
    return gap / (largest or 1) if math.isfinite(gap) else math.inf


def _differences(
    names: Sequence[str],
    actual: Mapping[str, Array],
    expected: Mapping[str, Array],
    producers: _Producers,
    tolerance: float,
) -> tuple[Difference, ...]:
    def compare(name: str) -> Difference:
        node, error = producers.get(name), relative_error(actual[name], expected[name])
        source = (structure.name_of(node), node.op_type) if node else ("", "")
        return Difference(name, *source, error, error <= tolerance)

    return tuple(map(compare, names))


def _refuse_random(model: onnx.ModelProto) -> None:
    for node in structure.all_nodes(model.graph):
        if str(node.op_type).startswith("Random"):
            raise UnsupportedError(
                f"the {node.op_type} node {structure.name_of(node)!r} draws random numbers, and no "
                "two runtimes draw the same. Make its result an input of the model to check it."
            )


def _with_outputs(model: OnnxModel, names: Sequence[str]) -> OnnxModel:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    present = {output.name for output in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=one) for one in names if one not in present)
    return replace(model, proto=proto)


def _run_reference(model: OnnxModel, feed: Mapping[str, Array]) -> tuple[str, dict[str, Array]]:
    """ONNX Runtime or, for what it cannot load, such as the newest opset, onnx's own evaluator."""
    reasons = []
    for run in _run_onnx_runtime, _run_onnx_evaluator:
        try:
            reference, arrays = run(model, dict(feed))
        except Exception as error:  # Neither has a base class for its errors.
            reasons.append(" ".join(str(error).split()))
        else:
            names = [output.name for output in model.proto.graph.output]
            return reference, dict(zip(names, map(np.asarray, arrays), strict=True))
    raise ModelError(
        "Bevel ran the model, but there is nothing to compare with. ONNX Runtime said: "
        f"{reasons[0]} And onnx.reference: {reasons[1]}"
    )


def _run_onnx_runtime(model: OnnxModel, feed: dict[str, Array]) -> tuple[str, Sequence[Any]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors come as exceptions too.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Large weights are handed over in memory: they may pass what a serialised model can hold.
    weights = {
        tensor.name: onnxruntime.OrtValue.ortvalue_from_numpy(
            np.require(model.array(tensor), None, ["C", "A"])
        )
        for tensor in model.proto.graph.initializer
        if tensor.data_location == onnx.TensorProto.EXTERNAL
    }
    if weights:
        options.add_external_initializers(list(weights), list(weights.values()))
    serialised = model.proto.SerializeToString()
    session = onnxruntime.InferenceSession(serialised, options, ["CPUExecutionProvider"])
    return f"ONNX Runtime {onnxruntime.__version__}", session.run(None, feed)


def _run_onnx_evaluator(model: OnnxModel, feed: dict[str, Array]) -> tuple[str, Sequence[Any]]:
    from onnx.reference import ReferenceEvaluator

    proto = _with_outputs(model, []).proto
    for tensor in proto.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(onnx.numpy_helper.from_array(model.array(tensor), tensor.name))
    return f"onnx.reference {onnx.__version__}", list(ReferenceEvaluator(proto).run(None, feed))
