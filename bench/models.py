"""The benchmark models by name. Each is built once, into $BEVEL_MODELS."""

import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

MAIN = (
    "resnet18",
    "resnet50",
    "mobilenetv2",
    "vgg16",
    "minilm",
    "vit_base",
    "whisper_tiny_encoder",
    "distilgpt2",
)
FAMILIES = ("t5_small", "wav2vec2", "distilbert_squad", "smollm2_step")
QUANTIZED = ("resnet50_qdq", "mobilenetv2_qdq", "minilm_dynq")
_MINILM = {"minilm": "onnx/model.onnx", "minilm_dynq": "onnx/model_quantized.onnx"}
_LIGHT_FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"
LIGHT = tuple(sorted(path.stem for path in _LIGHT_FOLDER.glob("light_*.onnx")))


USUAL_SIZES = {
    "batch": 1,
    "batch_size": 1,
    "sequence_length": 128,
    "past": 256,
    "height": 640,
    "width": 640,
}


def folder() -> Path:
    path = Path(os.environ.get("BEVEL_MODELS", "~/.cache/bevel-models")).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    return path


def published_folder() -> Path:
    """Files that others have published are kept outside the repository."""
    return Path(os.environ.get("BEVEL_PUBLISHED_MODELS", "../shared/models")).resolve()


def published_file(name: str) -> Path | None:
    found = published_folder().glob(f"*/{name}.*")
    return next((path.resolve() for path in found if path.suffix in (".onnx", ".tflite")), None)


def path_of(name: str) -> Path:
    """`minilm_open` is the file as published, and `resnet18_open` has an open batch."""
    if name == "minilm_open":
        return _published("minilm")
    if path := published_file(name):
        return path
    path, partial = folder() / f"{name}.onnx", folder() / f"{name}.partial.onnx"
    if not path.exists():
        if name in _MINILM:
            onnx.save(_with_sizes(_published(name), batch_size=1, sequence_length=128), partial)
        elif name.endswith("_qdq"):
            quantize_with_onnx_runtime(path_of(name.removesuffix("_qdq")), partial)
        elif name.endswith("_fp16"):
            onnx.save(_in_float16(path_of(name.removesuffix("_fp16"))), partial)
        elif name in LIGHT:
            onnx.save(light_model(name), partial)
        else:
            python = os.environ.get("BEVEL_EXPORT_PYTHON", sys.executable)
            script = Path(__file__).with_name("export.py")
            subprocess.run([python, script, name, partial], check=True, stdout=sys.stderr)
        partial.rename(path)
    return path


def _published(name: str) -> Path:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", _MINILM[name]))


def quantize_with_onnx_runtime(source: Path, path: Path, views: int = 1, **options: Any) -> None:
    from onnxruntime import quantization

    from bench import photos

    class Reader(quantization.CalibrationDataReader):
        feeds = ({"input": one} for one in photos.inputs(photos.CALIBRATION, views))

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    options |= {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
    quantization.quantize_static(source, path, Reader(), **options)


def _in_float16(path: Path) -> onnx.ModelProto:
    """By the converter that made the Hub's `model_fp16.onnx` files."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(path), keep_io_types=True))
    model.topological_sort()
    return model.model


def _with_sizes(path: Path, **sizes: int) -> onnx.ModelProto:
    """So that the peers, too, know the sizes when they compile."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        for axis in value.type.tensor_type.shape.dim:
            axis.dim_value = sizes.get(axis.dim_param, axis.dim_value)
    return model


def light_model(name: str) -> onnx.ModelProto:
    """A model from the onnx package, with seeded random weights in place of its constant ones.

    What goes into its last softmax is an output too: a softmax can hide a wrong layer.
    """
    model, generator = onnx.load(_LIGHT_FOLDER / f"{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    fills = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    for node in fills:
        shape = arrays[node.input[0]].tolist()
        if len(shape) == 1:  # A bias, or a scale or a variance, which must be positive.
            values = generator.uniform(0.3, 0.9, shape).astype(np.float32)
        else:
            fan_in = math.prod(shape[1:]) if shape[0] > 1 else shape[-1]
            values = generator.standard_normal(shape, np.float32) * np.float32(fan_in**-0.5)
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    inputs = [value for value in graph.input if value.name not in arrays]
    del graph.input[:]
    graph.input.extend(inputs)
    if graph.node[-1].op_type == "Softmax":
        graph.output.add(name=graph.node[-1].input[0])
    model.ir_version = max(model.ir_version, 4)  # From which weights need not be inputs.
    return model


def inputs_for(model: onnx.ModelProto, **sizes: int) -> dict[str, np.ndarray]:
    """Seeded noise or tokens, the same for every engine."""
    generator, feed = np.random.default_rng(0), {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [axis.dim_value or sizes[axis.dim_param] for axis in kind.shape.dim]
        if kind.elem_type == onnx.TensorProto.FLOAT:
            feed[value.name] = generator.standard_normal(shape, np.float32)
        else:
            ranges = {"attention_mask": (1, 2), "token_type_ids": (0, 2)}
            feed[value.name] = generator.integers(*ranges.get(value.name, (0, 28000)), shape)
    return feed
