"""The references for ONNX models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from bevel.checking.activations import int8_inputs, with_int8_inputs
from bevel.checking.corrections import corrected
from bevel.compiler.frontends.onnx import OnnxModel, structure
from bevel.compiler.frontends.onnx.operators.draws import refuse_draws, refuse_dropping
from bevel.errors import ModelError, UnsupportedError
from bevel.support.telemetry import import_onnxruntime
from bevel.support.types import Array

# How the names of operators begin that round their result, and that round their first input.
_ROUNDING = ("DynamicQuantizeLinear", "QGemm", "QLinear", "QuantizeLinear")
_ROUNDING_FIRST = ("DynamicQuantizeLSTM", "DynamicQuantizeMatMul")


def producers_in(model: OnnxModel) -> dict[str, tuple[str, str]]:
    """Each tensor's node and operator, in running order."""
    refuse_draws(model.proto.graph, "Make its result an input of the model to check it.")
    nodes = structure.in_running_order(model.proto.graph)
    return {
        name: (structure.name_of(one), one.op_type) for one in nodes for name in one.output if name
    }


def rounded_in(model: OnnxModel) -> list[str]:
    """The tensors where two right runtimes may come to be a step apart: reals that have been
    rounded, or that a node is about to round inside itself."""
    nodes = model.proto.graph.node
    made = {name for node in nodes for name in node.output}
    names = [node.output[0] for node in nodes if node.op_type.startswith(_ROUNDING)]
    names += [node.input[0] for node in nodes if node.op_type.startswith(_ROUNDING_FIRST)]
    return [name for name in dict.fromkeys(names + int8_inputs(model)) if name in made]


def run_with_int8(
    model: OnnxModel, names: Sequence[str], feed: Mapping[str, Array], given: Mapping[str, Array]
) -> dict[str, Array]:
    """These tensors, from layers that are `given` their inputs, and quantize them where the model
    allows int8 activations. If it allows none, nothing."""
    if not int8_inputs(model):
        return {}
    cut, inputs = cut_at(model.with_outputs(names), given)
    return run_reference(with_int8_inputs(cut), {**feed, **inputs})[1]


def cut_at(model: OnnxModel, given: Mapping[str, Array]) -> tuple[OnnxModel, dict[str, Array]]:
    """The model in which the readers of these tensors get new inputs instead; and those inputs."""
    proto, renamed = model.with_outputs([]).proto, {name: f"{name}\0given" for name in given}
    for node in structure.all_nodes(proto.graph):
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for name, array in given.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.input.append(
            onnx.helper.make_tensor_value_info(renamed[name], kind, array.shape)
        )
    return replace(model, proto=proto), {renamed[name]: array for name, array in given.items()}


def run_reference(model: OnnxModel, feed: Mapping[str, Array]) -> tuple[str, dict[str, Array]]:
    """ONNX Runtime, or onnx's own evaluator where that is missing or cannot load the model."""
    refuse_dropping(model.proto.graph, feed)
    reasons = []
    runs = {"ONNX Runtime said:": _run_onnx_runtime, "And onnx.reference:": _run_onnx_evaluator}
    for label, run in runs.items():
        try:
            reference, arrays = run(model, dict(feed))
        except UnsupportedError as error:
            reasons.append(str(error))
        except Exception as error:  # Neither has a base class for its errors.
            reasons.append(" ".join([label, *str(error).split()]))
        else:
            names = [output.name for output in model.proto.graph.output]
            return reference, dict(zip(names, map(_as_presented, arrays), strict=True))
    raise ModelError(
        f"Bevel ran the model, but there is nothing to compare with. {' '.join(reasons)}"
    )


def _as_presented(value: Any) -> Any:
    return value if isinstance(value, list | None) else np.asarray(value)


def _run_onnx_runtime(model: OnnxModel, feed: dict[str, Array]) -> tuple[str, Sequence[Any]]:
    results = _run_session(corrected(model, _run_session), feed)
    return f"ONNX Runtime {import_onnxruntime().__version__}", results


def _run_session(model: OnnxModel, feed: Mapping[str, Array]) -> Sequence[Any]:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors come as exceptions too.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False  # It would trust names of dimensions, which are only labels.
    # Large weights are handed over in memory: they may pass what a serialized model can hold.
    weights = {
        tensor.name: onnxruntime.OrtValue.ortvalue_from_numpy(
            np.require(model.array(tensor), None, ["C", "A"])
        )
        for tensor in model.proto.graph.initializer
        if tensor.data_location == onnx.TensorProto.EXTERNAL
    }
    if weights:
        options.add_external_initializers(list(weights), list(weights.values()))
    serialized = model.proto.SerializeToString()
    session = onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])
    return [  # It gives this one type as its bits.
        array.view("float8_e4m3fn") if output.type == "tensor(float8e4m3fn)" else array
        for output, array in zip(session.get_outputs(), session.run(None, feed), strict=True)
    ]


def _run_onnx_evaluator(model: OnnxModel, feed: dict[str, Array]) -> tuple[str, Sequence[Any]]:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model.whole())
    return f"onnx.reference {onnx.__version__}", list(evaluator.run(None, feed))
