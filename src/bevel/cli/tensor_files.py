"""Inputs from files, and outputs to one."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import numpy as np

from bevel.artifact import TensorInfo
from bevel.cli.pictures import Normalisation, read_picture
from bevel.errors import BevelError, InputError
from bevel.files import replacing
from bevel.ir.types import Array
from bevel.runtime.arrays import by_name
from bevel.targets.host import require_memory

_TENSOR_ENDINGS = (".npy", ".npz", ".pb")


def read_inputs(
    arguments: Sequence[str], expected: Sequence[TensorInfo], normalisation: Normalisation
) -> dict[str, Array]:
    """Each argument is NAME=FILE, or a FILE for the next input that has none yet."""
    pairs = [_split(argument, expected) for argument in arguments]
    if normalisation.is_given and all(path.suffix.lower() in _TENSOR_ENDINGS for _, path in pairs):
        raise InputError("--mean and --std apply to pictures, and no input is one.")
    inputs: dict[str, Array] = {}
    for name, path in sorted(pairs, key=lambda pair: pair[0] is None):
        free = [
            info
            for info in expected
            if info.name == name or (name is None and info.name not in inputs)
        ]
        if not free:
            raise InputError(f"the model has no input left for {str(path)!r}.")
        found = _read(path, free[0], normalisation)
        is_by_own_names = name is None and (
            len(found) != 1 or set(found) <= {one.name for one in expected}
        )
        for key, array in (
            found if is_by_own_names else _one_of(found, free[0].name, path)
        ).items():
            if key in inputs:
                raise InputError(f"the input {key!r} was given twice.")
            inputs[key] = array
    return inputs


def _split(argument: str, expected: Sequence[TensorInfo]) -> tuple[str | None, Path]:
    """Both a name and a path may hold "="."""
    names = [info.name for info in expected if argument.startswith(f"{info.name}=")]
    if names:
        name = max(names, key=len)
        return name, Path(argument[len(name) + 1 :]).expanduser()
    if "=" in argument and not os.path.exists(argument):  # noqa: PTH110 (Path raises on long names.)
        by_name({argument.partition("=")[0]: None}, expected, "input")
    return None, Path(argument)


def _one_of(found: Mapping[str, Array], name: str, path: Path) -> dict[str, Array]:
    if name not in found and len(found) != 1:
        raise InputError(f"{str(path)!r} holds the arrays {list(found)}, and none is {name!r}.")
    return {name: found[name] if name in found else next(iter(found.values()))}


def _read(path: Path, info: TensorInfo, normalisation: Normalisation) -> dict[str, Array]:
    """The arrays in a file, by the names that they have there."""
    ending = path.suffix.lower()
    try:
        require_memory(2 * path.stat().st_size, f"reading {str(path)!r}")
        if ending == ".pb":
            return _read_onnx_tensor(path)
        if ending in _TENSOR_ENDINGS:
            return _read_numpy(path, info)
        return {info.name: read_picture(path, info, normalisation)}
    except BevelError:
        raise
    except Exception as error:  # Each of these libraries has its own errors for a damaged file.
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        kinds = "Inputs are .npy, .npz, ONNX .pb tensors or pictures."
        raise InputError(f"cannot read {str(path)!r}: {reason}. {kinds}") from error


def _read_numpy(path: Path, info: TensorInfo) -> dict[str, Array]:
    if not zipfile.is_zipfile(path):
        with path.open("rb") as stream:
            return {info.name: np.lib.format.read_array(stream)}
    with np.load(path) as archive:
        require_memory(
            sum(one.file_size for one in archive.zip.infolist()), f"reading {str(path)!r}"
        )
        return dict(archive)


def _read_onnx_tensor(path: Path) -> dict[str, Array]:
    from bevel.frontends.onnx.reader import read_tensor  # Slow to import, and seldom needed.

    name, array = read_tensor(path)
    return {name: array}


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """As `numpy.savez`, which however takes names as keywords, and so cannot take all."""
    try:
        with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{_member_name(name)}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}.") from error


def _member_name(name: str) -> str:
    """Percent-encoded if unpacking the archive could otherwise write outside its folder."""
    path = PurePosixPath(name)
    is_safe = name.isprintable() and not path.is_absolute() and ".." not in path.parts
    return name if is_safe and not set(name) & set("\\%") else quote(name, safe="")
