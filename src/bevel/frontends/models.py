"""Either kind of model: which it is, and the way to its graph."""

from __future__ import annotations

import mmap
import os
from typing import TYPE_CHECKING, NamedTuple

from bevel.artifact.shapes import Shapes
from bevel.frontends.signature import Observer, unobserved
from bevel.frontends.sources import ModelFile, is_tflite, locate
from bevel.frontends.tflite.records import TfliteModel
from bevel.ir.graph import Graph
from bevel.options import Selected, Selection

if TYPE_CHECKING:
    from bevel.frontends.onnx import OnnxModel


class Observed(NamedTuple):
    model: OnnxModel | TfliteModel
    observer: Observer


def read_model(source: object) -> OnnxModel | TfliteModel:
    """Each reader is imported only for its own kind, since both take long."""
    if isinstance(source, TfliteModel):
        return source
    source, selection = source if isinstance(source, Selected) else (source, Selection())
    if isinstance(source, str | os.PathLike):
        source = locate(source)
    contents = source.view() if isinstance(source, ModelFile) else source
    if isinstance(contents, bytes | bytearray | memoryview | mmap.mmap) and is_tflite(contents):
        from bevel.frontends.tflite.reader import parse
        from bevel.frontends.tflite.selection import select

        name = source.name if isinstance(source, ModelFile) else "the model"
        steady = contents if isinstance(contents, mmap.mmap) else bytes(contents)
        return select(parse(steady, name), selection)
    del contents  # The other reader lets go of it early.
    from bevel.frontends import onnx

    return onnx.select(onnx.read_model(source), selection)


def import_model(source: object, fixed: Shapes, typical: Shapes) -> Graph:
    model, observer = source if isinstance(source, Observed) else (read_model(source), unobserved)
    if isinstance(model, TfliteModel):
        from bevel.frontends.tflite import importer

        return importer.import_model(model, fixed, typical, observer)
    from bevel.frontends import onnx

    return onnx.import_model(model, fixed, typical, observer)
