"""Bevel as an external delegate of LiteRT. See docs/offload.md."""

from __future__ import annotations

import importlib.metadata
import os
import re
import tempfile
from collections.abc import Mapping
from typing import Any

from bevel.compiler.frontends.sources import locate
from bevel.errors import ArtifactError, InputError, ModelError, UnsupportedError
from bevel.offload import plugin
from bevel.offload.reports import OffloadReport, report
from bevel.support.text import how_to_install

__all__ = ["OffloadReport", "delegate", "report"]

_OLDEST = (1, 2)


def delegate(
    model: str | os.PathLike[str] | bytes,
    options: Mapping[str, object] | None = None,
    **keywords: object,
) -> Any:
    """For `Interpreter(..., experimental_delegates=[...])`, with the same model as a path or bytes.

    It compiles now, unless `artifacts_folder` is right already. Options are a dict or keywords.
    """
    load_delegate, path = _loader(), plugin.library_path("LiteRT")
    contents = bytes(model) if isinstance(model, bytes | bytearray) else locate(model).view()
    if contents[4:8] != b"TFL3":
        raise ModelError("this is not a TFLite model. For ONNX, use bevel.onnxruntime.")
    given = {name: _as_text(value) for name, value in {**(options or {}), **keywords}.items()}
    with tempfile.NamedTemporaryFile(prefix="bevel-") as copy:
        copy.write(contents)
        copy.flush()
        plugin.take_failure()
        try:
            return load_delegate(path, given | {"bevel:model": copy.name})
        except ValueError as error:
            text = str(error).partition("\n")[2]
    kind = ArtifactError if text.startswith("cannot use the folder") else InputError
    raise plugin.take_failure() or kind(text)


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return "" if value is None else str(value)


def _loader() -> Any:
    try:
        from ai_edge_litert.interpreter import load_delegate
    except ImportError:
        raise UnsupportedError(f"LiteRT is not installed. {how_to_install('litert')}") from None
    version = importlib.metadata.version("ai-edge-litert")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise UnsupportedError(f"LiteRT {version} is too old for the delegate. Use 1.2 or later.")
    return load_delegate
