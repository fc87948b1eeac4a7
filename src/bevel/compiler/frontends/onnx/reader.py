"""Opens an ONNX model and reads its tensors, wherever they are kept."""

from __future__ import annotations

import errno
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from bevel.compiler.frontends import other_formats
from bevel.compiler.frontends.onnx.in_place import OWN_FILE, without_large_weights
from bevel.compiler.frontends.onnx.sparse import densified
from bevel.compiler.frontends.onnx.types import ElementType, bits_in, element_type
from bevel.compiler.frontends.sources import ModelFile, locate
from bevel.errors import ModelError, OutOfMemoryError
from bevel.support.onnx_files import tensors_in
from bevel.support.types import Array

# Mapping keeps a file open, and some models have a small file for each of thousands of tensors.
_SMALLEST_MAPPED_FILE = 2**24
SMALLEST_HELD = 2**12  # Bytes. Shape inference reads small tensors, and only inside a proto.
_HELD = itertools.count()


@dataclass
class OnnxModel:
    proto: onnx.ModelProto
    file: ModelFile | None = None
    _data_files: dict[str, Array] = field(default_factory=dict)
    is_calibrated: bool = False  # By Bevel, on its way to the compiler.
    _mappings: WeakValueDictionary[str, Array] = field(default_factory=WeakValueDictionary)

    def array(self, tensor: onnx.TensorProto) -> Array:
        kind = element_type(tensor.data_type)
        with _reading(tensor):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor, kind)
            return onnx.numpy_helper.to_array(tensor)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(output.name for output in self.proto.graph.output)

    def with_outputs(self, names: Sequence[str]) -> OnnxModel:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        present = {output.name for output in proto.graph.output}
        proto.graph.output.extend(
            onnx.ValueInfoProto(name=one) for one in names if one not in present
        )
        return replace(self, proto=proto)

    def whole(self) -> onnx.ModelProto:
        """A copy that holds its external weights itself."""
        proto = self.with_outputs([]).proto
        for tensor in proto.graph.initializer:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(onnx.numpy_helper.from_array(self.array(tensor), tensor.name))
        return proto

    def bytes_of(self, tensor: onnx.TensorProto) -> Array:
        """As `raw_data` has them."""
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            bits = bits_in(element_type(tensor.data_type))
            with _reading(tensor):
                return self._external_bytes(tensor, -(-math.prod(tensor.dims) * bits // 8))
        return np.frombuffer(onnx.numpy_helper.from_array(self.array(tensor)).raw_data, np.uint8)

    def hold(self, tensor: onnx.TensorProto, contents: Array) -> None:
        """Gives it these bytes. Many stay outside the proto, which is then cheap to copy."""
        shell = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        if contents.size < SMALLEST_HELD:
            shell.raw_data = contents.tobytes()
        else:
            self._data_files[location := f"{OWN_FILE}{next(_HELD)}"] = contents
            shell.data_location = onnx.TensorProto.EXTERNAL
            shell.external_data.add(key="location", value=location)
        tensor.CopyFrom(shell)

    def paths(self) -> tuple[Path, ...]:
        """Of its own file and its data files."""
        if self.file is None:
            return ()
        named = (one for one in data_files(self.proto) if not one.startswith(OWN_FILE))
        return self.file.path, *map(self.file.sibling, named)

    def close_data_files(self) -> None:
        """Mapped ones, as soon as no array lies in them. They open again when they are needed."""
        for location in list(self._mappings):
            self._data_files.pop(location, None)

    def _external(self, tensor: onnx.TensorProto, kind: ElementType) -> Array:
        contents = self.bytes_of(tensor)
        if bits_in(kind) >= 8:
            return contents.view(kind.numpy).reshape(tensor.dims)
        whole = onnx.TensorProto(
            data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(contents)
        )
        return onnx.numpy_helper.to_array(whole)

    def _external_bytes(self, tensor: onnx.TensorProto, size: int) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, start = entries.get("location", ""), int(entries.get("offset", 0))
        if location not in self._data_files:
            self._data_files[location] = self._open_data_file(location)
        contents = self._data_files[location]
        if int(entries.get("length", size)) not in (size, 0) or start < 0:
            raise ValueError("its bytes do not match its shape")
        if start + size > contents.size:
            raise ModelError(
                f"the data file {location!r} has {contents.size:,} bytes, but the tensor "
                f"{tensor.name!r} ends at byte {start + size:,}. It is cut short: fetch it again."
            )
        return contents[start : start + size]

    def _open_data_file(self, location: str) -> Array:
        if self.file is None:
            raise ModelError(
                f"the model keeps weights in the file {location!r}, and it came without a folder. "
                "Pass the model's path, or load it with its external data."
            )
        path = self.file.sibling(location)
        try:
            if path.stat().st_size >= _SMALLEST_MAPPED_FILE:
                if (mapped := self._mappings.get(location)) is None:
                    mapped = self._mappings[location] = np.memmap(path, np.uint8, "r")
                return np.asarray(mapped)
            contents = path.read_bytes()
        except OSError as error:
            kind = OutOfMemoryError if error.errno == errno.ENOMEM else ModelError
            raise kind(f"cannot read {str(path)!r}: {error.strerror}.") from error
        other_formats.refuse_pointer(contents, repr(str(path)))
        return np.frombuffer(contents, np.uint8)


@contextmanager
def _reading(tensor: onnx.TensorProto) -> Iterator[None]:
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"the tensor {tensor.name!r} has the shape {list(tensor.dims)}")
    try:
        yield
    except ValueError as error:
        raise ModelError(f"the tensor {tensor.name!r} is damaged: {error}") from error


def read_model(source: object, is_in_place: bool = False) -> OnnxModel:
    """From a path, a Hub address, bytes, a ModelProto, or what `torch.onnx.export` returns.

    `is_in_place` is faster, and is for a model whose proto will not be handed on.
    """
    if isinstance(source, OnnxModel):
        return source
    model = _opened(source, is_in_place)
    return replace(model, proto=densified(model.proto, model.array))


def _opened(source: object, is_in_place: bool) -> OnnxModel:
    if isinstance(source, str | os.PathLike):
        source = locate(source)
    if isinstance(source, ModelFile):
        contents = source.contents
        del source.contents  # Its parse is a copy.
        if not is_in_place:
            return OnnxModel(_parse(contents, source.name, source.path), source)
        proto = _parse(without_large_weights(contents), source.name, source.path)
        return OnnxModel(proto, source, {OWN_FILE: np.frombuffer(contents, np.uint8)})
    if isinstance(source, bytes | bytearray | memoryview):
        return OnnxModel(_parse(bytes(source), "the model"))
    given = getattr(source, "model_proto", source)
    if not isinstance(given, onnx.ModelProto):
        raise ModelError(
            "a model is a path, hf:OWNER/REPO/FILE, bytes, an onnx.ModelProto or what "
            f"torch.onnx.export returns, not {type(source)}."
        )
    return OnnxModel(given)


def data_files(message: Message) -> set[str]:
    """The files that hold a model's external tensors, wherever in it those are."""
    outside = (one for one in tensors_in(message) if one.data_location == one.EXTERNAL)
    return {
        entry.value for one in outside for entry in one.external_data if entry.key == "location"
    }


def read_tensor(path: Path) -> tuple[str, Array]:
    """The name and the contents of a TensorProto in a file of its own."""
    tensor = onnx.TensorProto.FromString(path.read_bytes())
    if not tensor.data_type or tensor.HasField("segment"):
        raise ValueError("it holds something other than one ONNX tensor")
    return tensor.name, OnnxModel(onnx.ModelProto(), ModelFile(path)).array(tensor)


def _parse(contents: bytes, name: str, path: Path | None = None) -> onnx.ModelProto:
    if not contents:
        raise ModelError(f"{name} is empty. Export or download it again.")
    other_formats.refuse_by_signature(contents[: other_formats.HEAD_BYTES], name, contents)
    try:
        proto = onnx.ModelProto.FromString(contents)
        if proto.HasField("graph") and proto.opset_import:
            return proto
        fault = "has no graph or no opset, so it is cut short or not an ONNX model"
    except DecodeError:
        fault = (
            "is not a whole ONNX or TFLite model: it is cut short, damaged, nested too deeply or "
            "another kind of file"
        )
    if path:
        other_formats.refuse_by_name(path, name)
    raise ModelError(f"{name} {fault}. Export or download it again.")
