"""Compiles a model file only if the cache does not already hold its artifact.

A hit needs neither the compiler nor the onnx package, which alone takes a second to import.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import os
from contextlib import suppress
from pathlib import Path

from bevel import targets
from bevel.artifact import Artifact, read_artifact
from bevel.artifact.shapes import GivenShapes, checked
from bevel.errors import ArtifactError
from bevel.files import as_path
from bevel.frontends.sources import locate
from bevel.options import Selected, Selection
from bevel.progress import Progress, silent
from bevel.records import read_records
from bevel.targets.host import thread_count
from bevel.toolchain.cache import Cache, key_of


def compile_or_reuse(
    model: object,
    *,
    target: str,
    shapes: GivenShapes | None,
    typical_shapes: GivenShapes | None,
    threads: int | None,
    dump: str | os.PathLike[str] | None,
    records: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
    precision: str = "fp32",
) -> Artifact:
    count = thread_count(threads)  # Work is divided when it runs, so only records need it.
    tuned = None if records is None else read_records(as_path(records))
    machine = targets.with_precision(targets.resolve(target), precision)
    choices = (machine, checked(shapes), checked(typical_shapes))

    def compile_anew(source: object) -> Artifact:
        from bevel.compiler import compile_model

        return compile_model(
            source, *choices, records=tuned, threads=count, dump=dump, progress=progress
        )

    address, selection = model if isinstance(model, Selected) else (model, Selection())
    if dump is not None or tuned or not isinstance(address, str | os.PathLike):
        return compile_anew(model)
    progress("reading", 0, 1)
    file, cache = locate(address), Cache()
    digest = hashlib.sha256(file.view()).hexdigest()
    key = key_of([_compiler_identity(), digest, repr((choices, selection))])
    with suppress(ArtifactError):
        return read_artifact(cache.path_to_read(key))
    artifact = compile_anew(selection.within(file))
    # The key does not cover data files.
    if not file.has_siblings and cache.has_room_for(artifact._weights.size):
        with suppress(ArtifactError, OSError):
            artifact.save(path := cache.path_to_write(key))
            cache.count_written(path.stat().st_size)
        cache.trim()
    return artifact


@functools.cache
def _compiler_identity() -> str:
    """By its source, not its version: whoever works on the compiler must see their changes."""
    files = sorted(
        path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".h")
    )
    versions = map(importlib.metadata.version, ("numpy", "onnx", "tflite", "ziglang"))
    return key_of([*versions, *(path.read_text(encoding="utf-8") for path in files)])
