"""The artifact's file: a header, the manifest, the code, and then the weights on a page boundary.

All numbers are little-endian. The header holds the magic bytes, the format version (uint32), four
zero bytes, the lengths of the three parts (uint64), and an XXH3-64 checksum of everything else in
the file. The magic bytes and the version stay where they are in every later format.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NoReturn

import pydantic
import xxhash

from bevel.artifact.manifest import INTERFACE_VERSION, Manifest, TensorInfo
from bevel.artifact.memory import allocate
from bevel.errors import ArtifactError
from bevel.report import notebook
from bevel.support import limits
from bevel.support.files import as_path, replacing
from bevel.support.text import show_bytes
from bevel.support.types import Array

FORMAT_VERSION = 1
MAGIC = b"\x89BEVEL\r\n"
_FIELDS = struct.Struct("<8sI4x3Q")
_CHECKSUM_BYTES = 8
_PAGE = 16384  # The largest that any target has, so that the weights can be mapped anywhere.
_REMEDY = "Copy it again, or compile the model again."


class Artifact:
    """A compiled model. It holds native code, so trust it as you would a program."""

    def __init__(self, manifest: Manifest, code: bytes, weights: Array) -> None:
        self.manifest, self.code, self.weights = manifest, code, weights

    @property
    def target(self) -> str:
        return self.manifest.system.target

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self.manifest.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self.manifest.outputs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file whole, or leaves what was there."""
        manifest = self.manifest.model_dump_json().encode()
        lengths = (len(manifest), len(self.code), self.weights.size)
        fields = _FIELDS.pack(MAGIC, FORMAT_VERSION, *lengths)
        parts: list[bytes | memoryview] = [
            manifest,
            self.code,
            bytes(_padding(*lengths[:2])),
            self.weights.data,
        ]
        try:
            with replacing(as_path(path)) as stream:
                stream.writelines([fields, _checksum([fields, *parts]), *parts])
        except OSError as error:
            raise ArtifactError(f"cannot write {os.fspath(path)!r}: {error.strerror}.") from error

    def __reduce__(self) -> NoReturn:
        raise ArtifactError("an Artifact cannot be pickled. Save it, and load the file there.")

    def _repr_html_(self) -> str:
        facts = {"target": self.target, "weights": show_bytes(self.weights.size)}
        return notebook.interface("Artifact", facts, self.inputs, self.outputs)

    def __repr__(self) -> str:
        inputs, outputs = ([one.name for one in side] for side in (self.inputs, self.outputs))
        return f"<bevel.Artifact for {self.target}: {inputs} -> {outputs}>"


def is_artifact(path: Path) -> bool:
    """By its first bytes or, so that a damaged one is called that, by its name."""
    if path.suffix == ".bevel":
        return True
    if not (os.access(path, os.R_OK) and path.is_file()):
        return False
    with path.open("rb") as stream:
        return stream.read(len(MAGIC)) == MAGIC


def read_artifact(path: str | os.PathLike[str]) -> Artifact:
    """The weights are read, not mapped: a mapped file that is overwritten kills the process."""
    name = repr(os.fspath(path))
    try:
        with as_path(path).open("rb") as stream:
            return _read(stream, name)
    except OSError as error:
        raise ArtifactError(f"cannot read {name}: {error.strerror}.") from error


def _read(stream: BinaryIO, name: str) -> Artifact:
    fields, checksum = stream.read(_FIELDS.size), stream.read(_CHECKSUM_BYTES)
    manifest_bytes, code_bytes, weights_bytes = _lengths(
        fields, os.fstat(stream.fileno()).st_size, name
    )
    lengths = (manifest_bytes, code_bytes, _padding(manifest_bytes, code_bytes))
    text, code, padding = map(stream.read, lengths)
    weights = allocate(weights_bytes, f"loading {name}")
    stream.readinto(weights.data)  # type: ignore[attr-defined]
    if _checksum([fields, text, code, padding, weights.data]) != checksum:
        raise ArtifactError(f"{name} is damaged: its checksum does not match. {_REMEDY}")
    try:
        manifest = Manifest.model_validate_json(text)
    except pydantic.ValidationError as error:
        raise ArtifactError(f"{name} has a manifest that is not valid. {_REMEDY}") from error
    _require_version(name, "module interface", manifest.interface_version, INTERFACE_VERSION)
    return Artifact(manifest, code, weights)


def _lengths(fields: bytes, size: int, name: str) -> tuple[int, int, int]:
    if fields.startswith(b"version https://git-lfs"):
        raise ArtifactError(f"{name} is a Git LFS pointer. Run `git lfs pull` in its repository.")
    if not fields or not MAGIC.startswith(fields[: len(MAGIC)]):
        raise ArtifactError(
            f"{name} is {'not a Bevel artifact' if fields else 'empty'}. "
            "Make one from a model with `bevel compile` or bevel.compile."
        )
    if len(fields) < _FIELDS.size:
        raise ArtifactError(f"{name} is cut short, within its header. {_REMEDY}")
    _, version, manifest, code, weights = _FIELDS.unpack(fields)
    _require_version(name, "format", version, FORMAT_VERSION)
    expected = _FIELDS.size + _CHECKSUM_BYTES + manifest + code + _padding(manifest, code) + weights
    if size != expected or max(manifest, code) > limits.ARTIFACT_PART_BYTES:
        raise ArtifactError(
            f"{name} is damaged: it has {size:,} bytes, and should have {expected:,}. {_REMEDY}"
        )
    return manifest, code, weights


def _require_version(name: str, what: str, version: int, newest: int) -> None:
    if version > newest:
        raise ArtifactError(
            f"{name} has {what} version {version}, and this Bevel reads up to version {newest}. "
            "Upgrade Bevel, or compile the model again with this one."
        )


def _padding(manifest_bytes: int, code_bytes: int) -> int:
    return -(_FIELDS.size + _CHECKSUM_BYTES + manifest_bytes + code_bytes) % _PAGE


def _checksum(parts: Iterable[bytes | memoryview]) -> bytes:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.intdigest().to_bytes(_CHECKSUM_BYTES, "little")
