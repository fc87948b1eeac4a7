"""Leaves large weights where they are in a model's bytes. Protobuf would copy each one twice.

Their tensors are rewritten as external data, whose file is those bytes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx

OWN_FILE = "\0"  # No other file can have this name.

_SMALLEST = 2**16
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_DATA_LOCATION = onnx.TensorProto.DATA_LOCATION_FIELD_NUMBER
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # By wire type.
_MOST_FIELDS = 10**6  # Of one message. Past that, protobuf is the faster.


class _Field(NamedTuple):
    number: int
    start: int
    body: int
    end: int


def without_large_weights(contents: bytes) -> bytes:
    """Or the same bytes if they are damaged, so that protobuf says how."""
    try:
        return _slimmed(contents, 0, len(contents), (_GRAPH, _INITIALIZER))
    except (IndexError, KeyError, ValueError):
        return contents


def _slimmed(contents: bytes, start: int, end: int, path: tuple[int, ...]) -> bytes:
    """`path` has the numbers of the fields that lead from this message to a tensor."""
    if not path:
        return _as_external(contents, list(_fields(contents, start, end)))
    parts = []
    for field in _fields(contents, start, end):
        if field.number == path[0] and field.end - field.body >= _SMALLEST:
            body = _slimmed(contents, field.body, field.end, path[1:])
            parts += [_encoded(field.number << 3 | _DELIMITED), _encoded(len(body)), body]
        else:
            parts.append(contents[field.start : field.end])
    return b"".join(parts)


def _as_external(contents: bytes, fields: list[_Field]) -> bytes:
    raw = [one for one in fields if one.number == _RAW_DATA]
    is_external = any(one.number == _DATA_LOCATION and contents[one.body] for one in fields)
    # Another field may be what made the tensor large, and a length of 0 would mean "all it needs".
    if len(raw) != 1 or raw[0].end - raw[0].body < _SMALLEST or is_external:
        return contents[fields[0].start : fields[-1].end]
    place = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    entries = {"location": OWN_FILE, "offset": raw[0].body, "length": raw[0].end - raw[0].body}
    for key, value in entries.items():
        place.external_data.add(key=key, value=str(value))
    others = (contents[one.start : one.end] for one in fields if one is not raw[0])
    return b"".join([*others, place.SerializeToString()])


def _fields(contents: bytes, position: int, end: int) -> Iterator[_Field]:
    for _ in range(_MOST_FIELDS):
        if position >= end:
            break
        start, (tag, body) = position, _varint(contents, position)
        if tag & 7 == _DELIMITED:
            length, body = _varint(contents, body)
            position = body + length
        elif tag & 7 == _VARINT:
            position = _varint(contents, body)[1]
        else:
            position = body + _FIXED_SIZES[tag & 7]
        yield _Field(tag >> 3, start, body, position)
    if position != end:
        raise ValueError("a field does not end with its message")


def _varint(contents: bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count in range(10):
        value |= (contents[start + count] & 0x7F) << 7 * count
        if contents[start + count] < 0x80:
            return value, start + count + 1
    raise ValueError("a number does not end")


def _encoded(value: int) -> bytes:
    return bytes([value & 0x7F | 0x80]) + _encoded(value >> 7) if value >> 7 else bytes([value])
