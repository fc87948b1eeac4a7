"""Either kind of model: which it is, and the way to its graph."""

from __future__ import annotations

import mmap
import os
from typing import TYPE_CHECKING, NamedTuple

from bevel.compiler.frontends.signature import Observer, unobserved
from bevel.compiler.frontends.sources import ModelFile, is_tflite, locate
from bevel.compiler.frontends.tflite.records import TfliteModel
from bevel.compiler.ir.graph import Graph
from bevel.options import CompileOptions, ModelPart

if TYPE_CHECKING:
    from bevel.compiler.frontends.onnx import OnnxModel


class Observed(NamedTuple):
    model: OnnxModel | TfliteModel
    observer: Observer


def read_model(
    source: object, part: ModelPart | None = None, *, is_in_place: bool = False
) -> OnnxModel | TfliteModel:
    """One that has been read stays as it is. Each reader takes long to import, so only one is."""
    if isinstance(source, TfliteModel):
        return source
    part = part or ModelPart()
    if isinstance(source, str | os.PathLike):
        source = locate(source)
    contents = source.view() if isinstance(source, ModelFile) else source
    if isinstance(contents, bytes | bytearray | memoryview | mmap.mmap) and is_tflite(contents):
        from bevel.compiler.frontends.tflite.parts import select
        from bevel.compiler.frontends.tflite.reader import parse

        name = source.name if isinstance(source, ModelFile) else "the model"
        steady = contents if isinstance(contents, mmap.mmap) else bytes(contents)
        return select(parse(steady, name), part)
    del contents  # The other reader lets go of it early.
    from bevel.compiler.frontends import onnx

    if isinstance(source, onnx.OnnxModel):
        return source
    return onnx.select(onnx.read_model(source, is_in_place), part)


def import_model(source: object, options: CompileOptions) -> Graph:
    model, observer = source if isinstance(source, Observed) else (source, unobserved)
    model = read_model(model, options.part, is_in_place=True)
    fixed, typical = options.shapes, options.typical_shapes
    if isinstance(model, TfliteModel):
        from bevel.compiler.frontends.tflite import importer

        graph = importer.import_model(model, fixed, typical, observer)
    else:
        from bevel.compiler.frontends import onnx

        graph = onnx.import_model(model, fixed, typical, observer)
    graph.is_calibrated = model.is_calibrated
    return graph
