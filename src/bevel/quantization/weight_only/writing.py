"""Writes narrowed weights back, in standard operators that ONNX Runtime also runs fast."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from bevel.compiler.frontends.onnx import OnnxModel, structure
from bevel.compiler.ir.blocks import bytes_of
from bevel.quantization.onnx_preparation import Names, set_all
from bevel.quantization.weight_only.blocks import Blocks
from bevel.quantization.weight_only.finding import Use, Weight
from bevel.quantization.weight_only.halves import Halves
from bevel.support.types import Array

_TYPES = onnx.TensorProto
_INTEGERS = {4: _TYPES.INT4, 8: _TYPES.INT8}


class WeightWriter:
    """Constants go in the main graph, and the nodes that widen them just before each reader."""

    def __init__(self, model: OnnxModel, names: Names, allows_int8: bool) -> None:
        self._model, self._names, self._allows_int8 = model, names, allows_int8
        self._constants: list[onnx.TensorProto] = []
        self._before: dict[str, list[onnx.NodeProto]] = {}  # By the name of the use.
        self._replaced: set[str] = set()
        self._nodes: list[onnx.NodeProto] = []
        self._owner = ""

    def add(self, weight: Weight, narrowed: Blocks | Halves) -> int:
        """Gives the bytes that it takes."""
        self._owner, count = weight.name, len(self._constants)
        for use in weight.uses:
            _untranspose(use)
        # It lies as a GEMM wants it, since ONNX Runtime fuses only what it finds that way round.
        main = min(weight.uses, key=lambda use: use.axis)
        if isinstance(narrowed, Blocks):
            widened = self._stored_blocks(narrowed, main)
        else:
            widened = self._stored_halves(narrowed, main)
        sizes = [self._model.bytes_of(one).size for one in self._constants[count:]]
        for use in weight.uses:
            self._nodes = self._before[use.name] = []
            result = widened(use)
            if use.stored_shape != use.shape:
                self._node(
                    "Reshape", result, self._constant("shape", np.array(use.shape, np.int64))
                )
            self._nodes[-1].output[0] = use.node.output[0] if use.is_lookup else use.name
            if use.is_lookup:  # The Gather itself is among the new nodes.
                self._replaced.add(use.name)
        return sum(sizes)

    def finish(self) -> None:
        """Rebuilds the lists of nodes, after which the uses point at nothing."""
        for graph in reversed(structure.all_graphs(self._model.proto.graph)):
            nodes = []
            for node in graph.node:
                nodes += [one for name in node.input for one in self._before.get(name, ())]
                nodes += [node] if self._replaced.isdisjoint(node.input) else []
            set_all(graph.node, nodes)
        self._model.proto.graph.initializer.extend(self._constants)

    def _stored_blocks(self, blocks: Blocks, main: Use) -> Callable[[Use], str]:
        integers = self._integers(main.as_stored(blocks.integers), blocks.format.bits)
        scales = self._constant("scales", main.as_stored(blocks.scales))
        scale_type = helper.np_dtype_to_tensor_dtype(blocks.scales.dtype)
        is_native = scale_type == main.element_type
        kind, size = scale_type if is_native else _TYPES.FLOAT, blocks.format.size

        def widened(use: Use) -> str:
            operands = [integers, self._cast(scales, scale_type, kind)]
            if use.is_lookup:  # Gather takes no int4. Runtimes fold all that comes before it.
                operands[0] = self._cast(integers, _INTEGERS[blocks.format.bits], _TYPES.INT8)
                tables = [self._turned(one, use, main) for one in operands]
                real = self._looked_up(tables, use, size)
            else:
                operands = [self._local(one, use) for one in operands]
                real = self._node("DequantizeLinear", *operands, axis=main.axis, block_size=size)
                real = self._turned(real, use, main)
            if self._allows_int8 and use.position == 1 and use.node.op_type in ("MatMul", "Gemm"):
                use.node.metadata_props.add(key="accuracy_level", value="4")
            return self._cast(real, kind, use.element_type)

        return widened

    def _stored_halves(self, halves: Halves, main: Use) -> Callable[[Use], str]:
        values = self._constant("float16", main.as_stored(halves.values))
        factors = [self._constant("factors", main.as_stored(one)) for one in halves.factors]

        def widened(use: Use) -> str:
            view = self._rows if use.is_lookup else self._turned
            real = self._cast(view(values, use, main), _TYPES.FLOAT16, use.element_type)
            for one in factors:
                real = self._node("Mul", real, view(one, use, main))
            return real

        return widened

    def _looked_up(self, tables: Sequence[str], use: Use, size: int) -> str:
        """A lone scale of rank 1 would count as the whole tensor's, so short rows get an axis."""

        def rows_at(indices: str) -> str:
            rows = [self._node("Gather", one, indices) for one in tables]
            return self._node("DequantizeLinear", *rows, axis=-1, block_size=size)

        if use.shape[1] > size:
            return rows_at(use.node.input[1])
        axes = self._constant("axes", np.zeros(1, np.int64))
        real = rows_at(self._node("Unsqueeze", use.node.input[1], axes))
        return self._node("Squeeze", real, axes)

    def _local(self, name: str, use: Use) -> str:
        """ONNX Runtime fails to fuse a constant of an outer graph, but folds this to an inner."""
        if not use.is_nested or any(name in one.output for one in self._nodes):
            return name
        return self._node("Transpose", name, perm=range(len(use.stored_shape)))

    def _rows(self, table: str, use: Use, main: Use) -> str:
        return self._node("Gather", self._turned(table, use, main), use.node.input[1])

    def _turned(self, name: str, use: Use, main: Use) -> str:
        if use.axis == main.axis:
            return name
        *stack, rows, columns = range(len(use.stored_shape))
        return self._node("Transpose", name, perm=[*stack, columns, rows])

    def _cast(self, name: str, kind: int, to: int) -> str:
        return name if kind == to else self._node("Cast", name, to=to)

    def _node(self, operator: str, *operands: str, **attributes: Any) -> str:
        name = self._names.new(self._owner, operator)
        self._nodes.append(helper.make_node(operator, operands, [name], name, **attributes))
        return name

    def _integers(self, integers: Array, bits: int) -> str:
        packed = bytes_of(integers.ravel(), bits)
        return self._held("integers", _INTEGERS[bits], integers.shape, packed)

    def _constant(self, role: str, array: Array) -> str:
        return self._held(role, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array)

    def _held(self, role: str, kind: int, shape: Sequence[int], contents: Array) -> str:
        tensor = onnx.TensorProto(
            name=self._names.new(self._owner, role), data_type=kind, dims=shape
        )
        self._model.hold(tensor, contents.ravel().view(np.uint8))
        self._constants.append(tensor)
        return str(tensor.name)


def _untranspose(use: Use) -> None:
    """ONNX Runtime fuses no Gemm with `transB`."""
    if use.node.op_type == "Gemm" and use.position == 1 and use.axis == 1:
        set_all(use.node.attribute, [one for one in use.node.attribute if one.name != "transB"])
        use.shape = use.shape[::-1]
