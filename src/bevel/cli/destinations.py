"""The files that commands write. Each is checked before the work, and not after it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import typer

from bevel.artifact import Manifest, is_artifact
from bevel.datafiles.tensors import split_argument
from bevel.errors import InputError
from bevel.results.profile import format_of
from bevel.support.files import is_same_file


def destination(text: str) -> Path:
    path = Path(text)
    if text.endswith((os.sep, "/")) or path.is_dir():
        raise InputError(f"{text!r} is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {text!r}: there is no folder {str(path.parent)!r}.")
    return path


def artifact_destination(text: str) -> Path:
    """A slip of the hand must not cost the model, or the weights beside it."""
    path = destination(text)
    if path.is_file() and path.stat().st_size and not is_artifact(path):
        raise InputError(f"the output would overwrite {text!r}, which is not an artifact.")
    return path


def outputs_destination(text: str, inputs: Sequence[str], manifest: Manifest) -> Path:
    path = destination(text)
    if path.suffix.lower() != ".npz" and (path.is_file() or not path.exists()):
        raise typer.BadParameter(f"outputs go in a .npz file, and {text!r} is not named as one.")
    sources = [split_argument(argument, manifest.inputs)[1] for argument in inputs]
    if any(is_same_file(path, source) for source in sources):
        raise InputError(f"the output would overwrite the input {text!r}.")
    return path


def model_destination(text: str, source: str) -> Path:
    path = _named(text, ".onnx", "a quantized model")
    if is_same_file(path, source):
        raise InputError(f"the output would overwrite the float model {text!r}.")
    return path


def page_destination(text: str | None) -> Path | None:
    return None if text is None else _named(text, ".html", "a report")


def _named(text: str, ending: str, what: str) -> Path:
    path = destination(text)
    if path.suffix.lower() != ending and (path.is_file() or not path.exists()):
        raise typer.BadParameter(
            f"{what} goes in a {ending} file, and {text!r} is not named as one."
        )
    return path


def profile_destination(text: str) -> Path:
    path = destination(text)
    format_of(path)
    return path
