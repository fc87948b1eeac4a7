"""The references for TFLite models: TFLite Micro and, for what that lacks, LiteRT's plain kernels.

Each runs in a child process, since both end the process on some models.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import struct
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from bevel.compiler.frontends.tflite.operators.draws import is_unseeded
from bevel.compiler.frontends.tflite.records import TensorRecord, TfliteModel
from bevel.compiler.frontends.tflite.tables import slot
from bevel.errors import ModelError, UnsupportedError
from bevel.support.text import how_to_install
from bevel.support.types import Array

_REFERENCES = {
    "micro": ("tflite_micro", "TFLite Micro", ""),
    "BUILTIN_REF": ("ai_edge_litert", "LiteRT", ""),
    "BUILTIN_WITHOUT_DEFAULT_DELEGATES": ("ai_edge_litert", "LiteRT", " with optimized kernels"),
    "AUTO": ("ai_edge_litert", "LiteRT", " with XNNPACK"),
}
_SUBGRAPHS_FIELD = 2
_CHILD = Path(__file__).with_name("tflite_child.py")


def producers_in(model: TfliteModel) -> dict[str, tuple[str, str]]:
    """Each tensor's node and operator, in running order."""
    return {
        name: (one.name, one.kind)
        for one in model.main.operators
        for name in one.outputs
        if model.main.tensors[name].type != "resource"
    }


def run_reference(model: TfliteModel, feed: Mapping[str, Array]) -> tuple[str, dict[str, Array]]:
    _refuse_draws(model)
    numbers = {name: str(at) for at, name in enumerate(model.main.tensors)}
    wanted = [numbers[port.tensor] for port in model.outputs]
    reasons, missing = [], dict[str, None]()
    with tempfile.TemporaryDirectory(prefix="bevel-check-") as folder:
        _write_with_main_first(model, Path(folder, "model.tflite"))
        inputs: dict[str, Any] = {
            numbers[port.tensor]: _as_declared(feed[port.name], model.main.tensors[port.tensor])
            for port in model.inputs
        }
        np.savez(Path(folder, "inputs.npz"), **inputs)
        np.save(Path(folder, "blanks.npy"), [int(numbers[name]) for name in _partly_written(model)])
        for kernels in _kernels_for(model):
            package, label, remark = _REFERENCES[kernels]
            if importlib.util.find_spec(package) is None:
                missing[label] = None
                continue
            command = [sys.executable, "-PXutf8", str(_CHILD), kernels, folder, *wanted]
            child = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
            if child.returncode == 0:
                with np.load(Path(folder, "outputs.npz")) as arrays:
                    results = dict(
                        zip(model.output_names, map(_as_real, arrays.values()), strict=True)
                    )
                return f"{label} {importlib.metadata.version(package)}{remark}", results
            said = child.stderr.strip().splitlines()[-1:] or [
                f"it ended with status {child.returncode}"
            ]
            reasons.append(f"{label}{remark} said: {said[0].rstrip('.')}.")
    if missing:
        reasons.append(f"Not installed: {' and '.join(missing)}. {how_to_install('check-tflite')}")
    raise ModelError(
        f"Bevel ran the model, but there is nothing to compare with. {' '.join(reasons)}"
    )


def _as_declared(array: Array, record: TensorRecord) -> Array:
    return np.ascontiguousarray(array).view(record.type)[..., 0] if record.is_complex else array


def _as_real(array: Array) -> Array:
    return np.stack([array.real, array.imag], -1) if np.iscomplexobj(array) else array


def _refuse_draws(model: TfliteModel) -> None:
    for graph in model.reached():
        for one in filter(is_unseeded, graph.operators):
            raise UnsupportedError(
                f"the {one.kind} node {one.name!r} has no seed, so no two runs draw the same. "
                "Give it one, or make its result an input of the model, to check it."
            )


def _partly_written(model: TfliteModel) -> list[str]:
    """LiteRT leaves the rows past the last detection as they were, so they are cleared first."""
    operators = (one for one in model.main.operators if one.kind == "TFLite_Detection_PostProcess")
    return [name for one in operators for name in one.outputs]


def _kernels_for(model: TfliteModel) -> list[str]:
    """The plainest first, of those that would not be wrong without a word."""
    if any(one.blocks for graph in model.subgraphs for one in graph.tensors.values()):
        return list(_REFERENCES)[2:]  # The others take the weights' scale for 0.
    tensors = model.main.tensors
    # A signal operator's scalars are meant. Another's lack of a shape leaves it no room.
    custom = (one for one in model.main.operators if one.is_custom)
    written = (
        tensors[name] for one in custom if not one.kind.startswith("Signal") for name in one.outputs
    )
    misleads_micro = any(not one.shape for one in written) or any(
        one.kind == "RELU6" and _grid(tensors[one.inputs[0] or ""]) != _grid(tensors[one.name])
        for one in model.main.operators
    )
    return list(_REFERENCES)[misleads_micro or _has_appended_weights(model) :]


def _has_appended_weights(model: TfliteModel) -> bool:
    """TFLite Micro takes those that follow the flatbuffer for tensors with no data."""
    root = tflite.Model.GetRootAs(model.contents)
    return any(root.Buffers(at).Offset() > 1 for at in range(root.BuffersLength()))


def _grid(record: TensorRecord) -> tuple[float, int] | None:
    return (float(record.scale), record.zero_point) if record.is_quantized else None


def _write_with_main_first(model: TfliteModel, path: Path) -> None:
    """The references run the first subgraph, and prepare all, so unused ones give way to it."""
    main, called = model.signature.subgraph, model.called()
    if main and 0 in called:
        raise ModelError("no reference can run a signature that calls the file's first subgraph.")
    root = tflite.Model.GetRootAs(model.contents)
    start = root._tab.Vector(root._tab.Offset(slot(_SUBGRAPHS_FIELD)))
    with path.open("wb") as stream:
        stream.write(model.contents)
        for number in set(range(len(model.subgraphs))) - called:
            place = stream.seek(start + 4 * number)
            stream.write(struct.pack("<I", root.Subgraphs(main)._tab.Pos - place))
