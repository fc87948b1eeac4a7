"""Writes an ONNX model whose large tensors lie in memory beside it, each under a location."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from bevel.errors import InputError
from bevel.support.files import replacing, write_file
from bevel.support.types import Array

if TYPE_CHECKING:
    import onnx
    from google.protobuf.message import Message

MOST_BYTES_INSIDE = 2**30  # Half of protobuf's limit, since readers copy a model several times.
_ALIGNMENT = 4096  # So that a reader can map each tensor.


def tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    """Wherever in a model they are."""
    from google.protobuf.message import Message
    from onnx import TensorProto  # Slow to import.

    if isinstance(message, TensorProto):
        yield message
        return
    for value in (value for kind, value in message.ListFields() if kind.message_type):
        for part in [value] if isinstance(value, Message) else value:
            yield from tensors_in(part)


def whole(model: onnx.ModelProto, contents: Mapping[str, Array]) -> onnx.ModelProto:
    copy, outside = _copied(model, contents)
    for tensor, data in outside:
        tensor.raw_data = data.tobytes()
        tensor.ClearField("data_location")
    return copy


def paths_for(path: Path, size: int) -> list[Path]:
    return [path] if size <= MOST_BYTES_INSIDE else [path, path.with_name(f"{path.name}.data")]


def write(paths: Sequence[Path], model: onnx.ModelProto, contents: Mapping[str, Array]) -> None:
    """Whole or not at all. The old model goes before its data does, so it never reads the new."""
    path, *data_paths = paths
    if not data_paths:
        return write_file(path, whole(model, contents).SerializeToString())
    copy, outside = _copied(model, contents)
    try:
        with replacing(path) as graph, replacing(data_paths[0], sweeps=False) as weights:
            for tensor, data in outside:
                _append(weights, data_paths[0].name, tensor, data)
            graph.write(copy.SerializeToString())
            graph.flush()
            weights.flush()
            if path.is_file():
                path.resolve().unlink()
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}.") from error


def _append(stream: BinaryIO, location: str, tensor: onnx.TensorProto, data: Array) -> None:
    stream.write(bytes(-stream.tell() % _ALIGNMENT))
    for key, value in ("location", location), ("offset", stream.tell()), ("length", data.size):
        tensor.external_data.add(key=key, value=str(value))
    stream.write(data.data)


def _copied(
    model: onnx.ModelProto, contents: Mapping[str, Array]
) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, Array]]]:
    """With its external tensors, whose locations are yet to be written."""
    copy = type(model)()
    copy.CopyFrom(model)
    tensors = [one for one in tensors_in(copy) if one.external_data]
    outside = [(one, contents[one.external_data[0].value]) for one in tensors]
    for tensor in tensors:
        tensor.ClearField("external_data")
    return copy, outside
