"""Reads a subgraph's tensors: their shapes, their data and their quantization."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tflite

from bevel.compiler.frontends.tflite import storage
from bevel.compiler.frontends.tflite.records import Blocks, TensorRecord
from bevel.compiler.frontends.tflite.tables import File, integer_field, names_in, slot, view
from bevel.support import limits
from bevel.support.types import Array

# With those that are newer than the schema's accessors.
_TYPES = names_in(tflite.TensorType) | {19: "INT2", 20: "UINT4"}
_BLOCKWISE, _EXTERNAL_BUFFER_FIELD = 2, 10
_INDEX_VECTORS = names_in(tflite.SparseIndexVector)


class TensorReader:
    def __init__(self, file: File) -> None:
        self._file = file
        self._decoded: dict[tuple[int, str], Array] = {}  # Signatures share their weights.

    def tensors_of(self, subgraph: Any) -> dict[str, TensorRecord]:
        tables, records = list(self._file.tables(subgraph, "Tensors")), dict[str, TensorRecord]()
        for position, table in enumerate(tables):
            name = self._file.text(table.Name()) or f"tensor_{position}"
            while name in records:
                name += f"_{position}"
            records[name] = self._tensor(table, name)
        plain = list(records.values())
        return {
            one.name: self._with_quantization(one, table.Quantization(), plain)
            for one, table in zip(plain, tables, strict=True)
        }

    def _tensor(self, table: Any, name: str) -> TensorRecord:
        shape = tuple(self._file.vector(table, "Shape").tolist())
        kind = _TYPES.get(table.Type(), f"number {table.Type()}").lower()
        if min(shape, default=0) < 0 or len(shape) > limits.RANK:
            raise ValueError(f"the tensor {name!r} has the shape {list(shape[: limits.RANK])}")
        signature = self._file.vector(table, "ShapeSignature")[: len(shape)]
        wide, bits = storage.PACKED_TYPES.get(kind, (kind, None))
        is_external = integer_field(table._tab, _EXTERNAL_BUFFER_FIELD)
        return TensorRecord(
            name,
            wide,
            shape,
            self._data(table, name, kind, shape) if storage.is_numeric(kind) else None,
            resizable=tuple(np.flatnonzero(signature == -1).tolist()),
            is_variable=table.IsVariable(),
            bits=bits,
            refusal="has its data in another file" if is_external else None,
        )

    def _data(self, table: Any, name: str, kind: str, shape: tuple[int, ...]) -> Array | None:
        stored, sparsity = self._buffer(table.Buffer()), table.Sparsity()
        if not sparsity and not stored.size:
            return None
        positions = storage.positions_in(shape, self._sparsity(sparsity)) if sparsity else None
        count = math.prod(shape) if positions is None else positions.size
        if stored.size != (size := storage.bytes_for(kind, count)):
            raise ValueError(f"the tensor {name!r} needs {size:,} bytes, and has {stored.size:,}")
        key = table.Buffer(), f"{kind}[{count}]"
        if key not in self._decoded:
            self._decoded[key] = storage.decoded(stored, kind, count)
            self._file.spend(0 if np.may_share_memory(self._decoded[key], stored) else size)
        if positions is None:
            return self._decoded[key].reshape(shape)
        self._file.spend(math.prod(shape) // 256)
        dense = np.zeros(shape, self._decoded[key].dtype)
        dense.reshape(-1)[positions] = self._decoded[key]
        return dense

    def _buffer(self, number: int) -> Array:
        if number >= max(self._file.model.BuffersLength(), 1):
            raise ValueError(f"there is no buffer number {number}")
        buffer = self._file.model.Buffers(number)
        if buffer and buffer.Offset() > 1:  # After the flatbuffer, as in very large files.
            return np.frombuffer(self._file.contents, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer and buffer.DataLength() else np.empty(0, np.uint8)

    def _sparsity(self, table: Any) -> storage.Sparsity:
        def indices(level: Any, field: str) -> Array:
            kind = _INDEX_VECTORS.get(getattr(level, f"{field}Type")(), "NONE")
            if kind == "NONE":
                raise ValueError("a sparse tensor has no indices")
            return self._file.vector(view(kind, getattr(level, field)()), "Values")

        levels = [
            one.DenseSize()
            if one.Format() == tflite.DimensionType.DENSE
            else storage.Compressed(indices(one, "ArraySegments"), indices(one, "ArrayIndices"))
            for one in self._file.tables(table, "DimMetadata")
        ]
        order, axes = (self._file.vector(table, one) for one in ("TraversalOrder", "BlockMap"))
        return storage.Sparsity(order.tolist(), axes.tolist(), levels)

    def _with_quantization(
        self, record: TensorRecord, table: Any, others: Sequence[TensorRecord]
    ) -> TensorRecord:
        if not table or not record.type.startswith(("int", "uint")):
            return record
        if details := table.DetailsType() and table.Details():
            if table.DetailsType() != _BLOCKWISE or details.Offset(slot(3)):
                return replace(record, refusal="is quantized by a scheme that is not supported")
            return replace(record, blocks=_blocks(record, details, others))
        if not table.ScaleLength():
            return record
        scales, zero_points = (self._file.vector(table, one) for one in ("Scale", "ZeroPoint"))
        zero_points = zero_points if zero_points.size else np.zeros(1, np.int64)
        reach, are_finite = np.iinfo(record.type), np.all((scales >= 0) & (scales < np.inf))
        if not are_finite or zero_points.size not in (1, scales.size):
            raise ValueError(f"the tensor {record.name!r} has no valid scale")
        if zero_points.min() < reach.min or zero_points.max() > reach.max:
            raise ValueError(f"the zero point of {record.name!r} is outside its type")
        axis = table.QuantizedDimension()
        return replace(record, scales=scales, zero_points=zero_points, axis=axis)


def _blocks(record: TensorRecord, details: Any, others: Sequence[TensorRecord]) -> Blocks:
    """Blocks run along the last axis. Their scales and zero points are tensors of their own."""
    scales, zero_points, size = (integer_field(details, field) for field in range(3))
    if not record.shape or size < 1 or record.shape[-1] % size:
        raise ValueError(f"blocks of {size} do not fit the tensor {record.name!r}")
    shape = *record.shape[:-1], record.shape[-1] // size

    def per_block(number: int) -> Array:
        data = others[number].data if 0 <= number < len(others) else None
        if data is None or data.size != math.prod(shape):
            raise ValueError(f"the tensor {record.name!r} has no valid scales for its blocks")
        return data.reshape(shape)

    # Writers that know of no zero points leave the field out, and then it reads as 0.
    offsets = per_block(zero_points) if zero_points > 0 else None
    return Blocks(size, per_block(scales).astype(np.float32, copy=False), offsets)
