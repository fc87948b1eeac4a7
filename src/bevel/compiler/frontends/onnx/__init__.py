"""The ONNX front end: `reader` opens a model, `importer` walks it, `operators` define its nodes."""

from bevel.compiler.frontends.onnx.importer import import_model
from bevel.compiler.frontends.onnx.parts import select
from bevel.compiler.frontends.onnx.reader import OnnxModel, read_model

__all__ = ["OnnxModel", "import_model", "read_model", "select"]
