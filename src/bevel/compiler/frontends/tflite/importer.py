"""Turns a TFLite model into a graph. Shapes are worked out, and then held against the file's."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from bevel.artifact.aliases import without_aliases
from bevel.artifact.manifest import fingerprint
from bevel.artifact.shapes import Shapes, sizes_by_dimension
from bevel.compiler.frontends.refusals import blaming, refuse_operators, suggesting_a_cut
from bevel.compiler.frontends.signature import Observer, input_shapes
from bevel.compiler.frontends.tflite import complex_numbers
from bevel.compiler.frontends.tflite import operators as operators  # Importing them registers them.
from bevel.compiler.frontends.tflite.call import CONVERTERS, TfliteCall, Value, results_of
from bevel.compiler.frontends.tflite.parts import dataflow_of
from bevel.compiler.frontends.tflite.records import (
    OperatorRecord,
    Port,
    Subgraph,
    TensorRecord,
    TfliteModel,
)
from bevel.compiler.ir.expression import constant
from bevel.compiler.ir.graph import Graph, Origin, Shape, Tensor
from bevel.compiler.ir.printer import show_shape
from bevel.compiler.ops import quantized
from bevel.compiler.ops.builder import Builder
from bevel.errors import ModelError, UnsupportedError
from bevel.support import limits
from bevel.support.machine import require_memory
from bevel.support.types import INT32

_TAKING_BLOCKS = ("DEQUANTIZE", "EMBEDDING_LOOKUP", "FULLY_CONNECTED", "STABLEHLO_COMPOSITE")
_KEEPING_STATE = ("LSTM", "RNN", "SVDF")  # The endings of their names.


def import_model(model: TfliteModel, fixed: Shapes, typical: Shapes, observer: Observer) -> Graph:
    missing: dict[str, list[str]] = defaultdict(list)
    for one in (one for subgraph in model.reached() for one in subgraph.operators):
        if one.label not in CONVERTERS:
            missing[one.label].append(one.name)
    importer, lacking = TfliteImporter(model, observer), set().union(*missing.values())

    def refused() -> list[str]:
        operators = (one for one in model.main.operators if one.name in lacking)
        return [*importer.converting, *(name for one in operators for name in one.outputs)]

    with suggesting_a_cut(lambda: dataflow_of(model.main), refused):
        refuse_operators(missing)
        return importer.run(fixed, typical)


def _require_suitable(kind: str, inputs: Sequence[TensorRecord]) -> None:
    """Some kinds of tensor are for a few operators only."""
    for record in inputs:
        if record.is_variable and not kind.endswith(_KEEPING_STATE):
            raise UnsupportedError("it is not supported on another operator's state")
        if record.blocks and kind not in _TAKING_BLOCKS:
            raise UnsupportedError(f"it does not take weights in blocks, as {record.name!r} are")


class TfliteImporter:
    def __init__(self, model: TfliteModel, observer: Observer) -> None:
        self.builder, self._model, self._observer = Builder(), model, observer
        self.resources: dict[Tensor, Hashable] = {}
        self.states: dict[Hashable, Tensor] = {}
        self.converting: Sequence[str] = ()  # The outputs of the main graph's current operator.
        self._depth = self._converted = 0
        self._is_resized = False

    def run(self, fixed: Shapes, typical: Shapes) -> Graph:
        graph, main = self.builder.graph, self._model.main
        shapes, given = self._input_shapes(fixed, typical), dict[str, Tensor]()
        for port in self._model.inputs:
            with blaming(f"the input {port.name!r}"):
                given[port.tensor] = self._input(port, shapes[port.tensor])
        if not main.outputs:
            raise ModelError("the model has no outputs.")
        results = self._convert(main, [given[name] for name in main.inputs])
        by_tensor = dict(zip(main.outputs, results, strict=True))
        for port in self._model.outputs:
            with blaming(f"the output {port.name!r}"):
                self._add_output(port, by_tensor[port.tensor])
        graph.input_aliases, graph.output_aliases = (
            {port.name: port.alias for port in side if port.alias}
            for side in (self._model.inputs, self._model.outputs)
        )
        return graph

    def _input(self, port: Port, shape: Shape) -> Tensor:
        record = self._model.main.tensors[port.tensor]
        tensor = self.builder.input(record.stored, shape + (constant(2),) * record.is_complex)
        self.builder.graph.inputs[port.name] = self._described(tensor, record)
        return tensor

    def _add_output(self, port: Port, result: Tensor) -> None:
        record = self._model.main.tensors[port.tensor]
        tensor = self.builder.output(result, record.stored)
        self.builder.graph.outputs[port.name] = self._described(tensor, record)

    def _described(self, boundary: Tensor, record: TensorRecord) -> Tensor:
        graph = self.builder.graph
        if record.bits:
            raise UnsupportedError(f"integers of {record.bits} bits are only for inner tensors")
        if record.scales is not None and record.scales.size == 1:
            graph.quantization[boundary] = float(record.scales[0]), record.zero_point
        return boundary

    def _input_shapes(
        self, fixed: Shapes, typical: Shapes, opens_all: bool = False
    ) -> dict[str, Shape]:
        """By tensor. As in LiteRT, a resizable dimension has its stored size by default."""
        ports = self._model.inputs
        records = {port.name: self._model.main.tensors[port.tensor] for port in ports}
        fixed, typical = without_aliases(fixed, ports), without_aliases(typical, ports)

        def declared(name: str, kept: Sequence[str] | None) -> list[int | str]:
            labels = {at: f"{name}[{at}]" if at else "batch" for at in records[name].resizable}
            labels = {axis: one for axis, one in labels.items() if kept is None or one in kept}
            return [labels.get(axis, size) for axis, size in enumerate(records[name].shape)]

        resizable = {name: declared(name, None) for name in records}
        if opens_all:
            stored = {name: one.shape for name, one in records.items()}
            typical = sizes_by_dimension(resizable, stored) | sizes_by_dimension(resizable, typical)
        chosen = [*sizes_by_dimension(resizable, fixed), *sizes_by_dimension(resizable, typical)]
        self._is_resized = bool(chosen)
        shapes = {name: declared(name, chosen) for name in records}
        found = input_shapes(self.builder, shapes, fixed, typical)
        return {port.tensor: found[port.name] for port in ports}

    def subgraph(self, number: int) -> Subgraph:
        if not 0 <= number < len(self._model.subgraphs):
            raise ModelError(f"there is no subgraph number {number}")
        return self._model.subgraphs[number]

    def run_subgraph(self, number: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self._depth >= limits.NESTING:
            raise UnsupportedError(
                f"subgraphs are nested more than {limits.NESTING} deep, the limit"
            )
        self._depth, outer = self._depth + 1, self.builder.origin
        results = self._convert(self.subgraph(number), inputs)
        self._depth, self.builder.origin = self._depth - 1, outer
        return results

    def _convert(self, subgraph: Subgraph, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = {
            name: self._observed(
                subgraph.tensors[name], self._entering(subgraph.tensors[name], one)
            )
            for name, one in zip(subgraph.inputs, inputs, strict=True)
        }
        for one in subgraph.operators:
            self._converted += 1
            if self._converted > limits.NODES:
                raise UnsupportedError(
                    f"the model has more than {limits.NODES:,} nodes, the limit."
                )
            self.builder.origin = Origin(self._converted, one.name, one.kind)
            self.converting = self.converting if self._depth else one.outputs
            with blaming(f"the {one.kind} node {one.name!r}"):
                values |= self._convert_operator(one, subgraph, values)
            self.converting = self.converting if self._depth else ()
        self.builder.origin = None
        with blaming("an output"):
            return [self._leaving(self._find(subgraph, values, name)) for name in subgraph.outputs]

    def _convert_operator(
        self, record: OperatorRecord, subgraph: Subgraph, values: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        inputs = [self._find(subgraph, values, name) if name else None for name in record.inputs]
        _require_suitable(record.kind, [one.record for one in inputs if one])
        outputs = [subgraph.tensors[name] for name in record.outputs]
        inner = [subgraph.tensors[name] for name in record.intermediates]
        call, converter = TfliteCall(record, inputs, outputs, inner, self), CONVERTERS[record.label]
        try:
            with np.errstate(all="ignore"):  # A factor that overflows is refused where it is used.
                if any(one and one.record.is_complex for one in inputs):
                    results = complex_numbers.convert(call, converter)
                else:
                    results = results_of(converter(call))
            pairs = list(zip(outputs, results, strict=True))
        except (ValueError, LookupError, TypeError, ArithmeticError, struct.error) as error:
            raise ModelError(f"its operands and options do not fit together ({error})") from error
        call.refuse_unread()
        for output, tensor in pairs:
            self._require_as_declared(output, tensor)
        return {output.name: self._observed(output, tensor) for output, tensor in pairs}

    def _require_as_declared(self, record: TensorRecord, tensor: Tensor) -> None:
        if record.type == "resource":
            return
        if tensor.dtype is not (INT32 if record.is_quantized else record.dtype):
            raise UnsupportedError(
                f"it is not supported with these inputs and an output of {record.type}"
            )
        sizes = [size.known for size in tensor.shape]
        if record.is_complex and (not sizes or sizes.pop() != 2):
            raise ModelError("its result is not complex, as the file says")
        # Converters leave the shape out, or make it up, where it depends on data.
        is_settled = record.shape and not (self._is_resized or self._depth or record.resizable)
        if is_settled and None not in sizes and tuple(sizes) != record.shape:
            raise ModelError(
                f"its result is {show_shape(tensor.shape)}, and the file says {list(record.shape)}"
            )

    def _find(self, subgraph: Subgraph, values: dict[str, Tensor], name: str) -> Value:
        record = subgraph.tensors[name]
        if record.refusal:
            raise UnsupportedError(f"the tensor {name!r} {record.refusal}")
        if name not in values:
            values[name] = self._observed(record, self._constant(record))
        return Value(values[name], record)

    def _constant(self, record: TensorRecord) -> Tensor:
        if record.is_complex and record.data is not None:
            return self.builder.constant(np.stack([record.data.real, record.data.imag], -1))
        dtype = record.dtype
        if record.is_variable:  # Only the operator that owns it reads it, through `states`.
            return self.builder.tensor(INT32 if record.is_quantized else dtype, record.shape)
        if record.data is None and 0 not in record.shape:
            raise ModelError(f"the tensor {record.name!r} is used, but nothing gives it")
        shape = *record.shape, *[2] * record.is_complex
        data = np.empty(shape, dtype.numpy) if record.data is None else record.data
        if not self._depth:
            self.builder.graph.fingerprints[record.name] = fingerprint(data)
        if not record.is_quantized or record.zero_points is None:
            return self.builder.constant(data.astype(record.stored.numpy, copy=False))
        require_memory(4 * data.size, f"reading {record.name!r}")
        offsets = record.zero_points.astype(np.int32)
        if np.ptp(offsets) == 0:
            return self.builder.constant(np.asarray(data - offsets[0], np.int32))
        if data.shape[record.axis :][:1] != offsets.shape or record.axis < 0:
            raise ModelError(f"the zero points of {record.name!r} do not fit its shape")
        return self.builder.constant(
            data - offsets.reshape(-1, *[1] * (data.ndim - record.axis - 1))
        )

    def _observed(self, record: TensorRecord, tensor: Tensor) -> Tensor:
        return tensor if self._depth else self._observer(self.builder, record.name, tensor)

    def _entering(self, record: TensorRecord, stored: Tensor) -> Tensor:
        if record.type == "resource":
            return stored
        if stored.dtype is not record.dtype:
            raise ModelError(f"the input {record.name!r} is {record.type}, not {stored.dtype}")
        return (
            quantized.centre(self.builder, stored, record.zero_point)
            if record.is_quantized
            else stored
        )

    def _leaving(self, value: Value) -> Tensor:
        tensor, record = value
        if record.is_variable:
            raise UnsupportedError(f"{record.name!r} is an operator's state")
        if record.type == "resource" and self._depth:
            return tensor
        dtype = record.dtype
        return (
            quantized.uncentre(self.builder, tensor, record.zero_point, dtype)
            if record.is_quantized
            else tensor
        )
