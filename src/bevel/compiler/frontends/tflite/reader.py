"""Reads a TFLite flatbuffer into records. Nothing after this touches the file's offsets."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from bevel.compiler.frontends.tflite.records import OperatorRecord, Signature, Subgraph, TfliteModel
from bevel.compiler.frontends.tflite.tables import File, names_in
from bevel.compiler.frontends.tflite.tensor_reader import TensorReader
from bevel.errors import ModelError

_SCHEMA_VERSION = 3
# With one that is newer than the schema's accessors.
_OPERATORS = names_in(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
_UNIONS_OF_OPTIONS = {
    "BuiltinOptions": names_in(tflite.BuiltinOptions),
    "BuiltinOptions2": names_in(tflite.BuiltinOptions2),
}


def parse(contents: bytes | mmap.mmap, name: str) -> TfliteModel:
    """Its main graph is the first, until a signature is selected."""
    try:
        return _Reader(File(contents)).model()
    except (struct.error, ValueError, TypeError, IndexError, OverflowError) as error:
        raise ModelError(
            f"{name} is not a whole TFLite model: it is cut short or damaged ({error}). "
            "Convert or download it again."
        ) from error


class _Reader:
    def __init__(self, file: File) -> None:
        self._file, self._tensors = file, TensorReader(file)

    def model(self) -> TfliteModel:
        file = self._file
        if (version := file.model.Version()) != _SCHEMA_VERSION:
            raise ValueError(f"its schema has version {version}, not {_SCHEMA_VERSION}")
        kinds = [self._kind(code) for code in file.tables(file.model, "OperatorCodes")]
        graphs = tuple(self._subgraph(one, kinds) for one in file.tables(file.model, "Subgraphs"))
        if not graphs:
            raise ValueError("it has no graph")
        signatures = {
            file.text(one.SignatureKey()): self._signature(one, graphs)
            for one in file.tables(file.model, "SignatureDefs")
        }
        return TfliteModel(graphs, file.contents, signatures)

    def _kind(self, code: Any) -> tuple[str, bool]:
        number = code.BuiltinCode()
        if number == tflite.BuiltinOperator.CUSTOM:
            return self._file.text(code.CustomCode()), True
        return _OPERATORS.get(number, f"the builtin number {number}"), False

    def _signature(self, table: Any, graphs: Sequence[Subgraph]) -> Signature:
        if (number := table.SubgraphIndex()) >= len(graphs):
            raise ValueError(f"there is no subgraph number {number}")
        self._file.spend(len(graphs[number].tensors))
        names = list(graphs[number].tensors)
        inputs, outputs = (
            {
                self._file.text(one.Name()): _tensor_name(names, one.TensorIndex())
                for one in self._file.tables(table, side)
            }
            for side in ("Inputs", "Outputs")
        )
        return Signature(number, inputs, outputs)

    def _subgraph(self, table: Any, kinds: Sequence[tuple[str, bool]]) -> Subgraph:
        tensors = self._tensors.tensors_of(table)
        names = list(tensors)

        def named(parent: Any, side: str) -> tuple[str, ...]:
            return tuple(_tensor_name(names, at) for at in self._file.vector(parent, side).tolist())

        def operator(one: Any) -> OperatorRecord:
            places = self._file.vector(one, "Inputs").tolist()
            inputs = tuple(None if at == -1 else _tensor_name(names, at) for at in places)
            kind, is_custom = kinds[one.OpcodeIndex()]
            return OperatorRecord(
                kind,
                inputs,
                named(one, "Outputs"),
                self._options(one, kind),
                is_custom,
                self._custom_options(one) if is_custom else b"",
                named(one, "Intermediates") if "LSTM" in kind else (),
            )

        operators = tuple(map(operator, self._file.tables(table, "Operators")))
        return Subgraph(tensors, named(table, "Inputs"), named(table, "Outputs"), operators)

    def _custom_options(self, operator: Any) -> bytes:
        if (start := operator.LargeCustomOptionsOffset()) <= 1:
            return self._file.vector(operator, "CustomOptions").tobytes()
        self._file.spend(size := operator.LargeCustomOptionsSize())  # After the flatbuffer.
        return np.frombuffer(self._file.contents, np.uint8, size, start).tobytes()

    def _options(self, operator: Any, kind: str) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for union, names in _UNIONS_OF_OPTIONS.items():
            table, code = getattr(operator, union)(), getattr(operator, f"{union}Type")()
            if table is not None and kind == "STABLEHLO_CASE":
                options["BranchSubgraphIndices"] = self._file.integers_field(table, 0)
            elif table is not None:
                options |= self._file.options(table, names.get(code, ""))
        return options


def _tensor_name(names: Sequence[str], position: int) -> str:
    if not 0 <= position < len(names):
        raise ValueError(f"there is no tensor number {position}")
    return names[position]
