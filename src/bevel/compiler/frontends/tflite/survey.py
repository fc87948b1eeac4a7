"""Imports a model one operator at a time, and carries on past the operators that it refuses."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.artifact.shapes import Shapes
from bevel.compiler.frontends.signature import unobserved
from bevel.compiler.frontends.tflite.call import CONVERTERS
from bevel.compiler.frontends.tflite.importer import TfliteImporter
from bevel.compiler.frontends.tflite.records import OperatorRecord, TensorRecord, TfliteModel
from bevel.compiler.ir.expression import constant
from bevel.compiler.ir.graph import Node, Shape, Tensor
from bevel.errors import UnsupportedError
from bevel.support import limits


class TfliteSurvey(TfliteImporter):
    """Resizable dimensions stay dynamic, unless they are fixed."""

    def __init__(self, model: TfliteModel, fixed: Shapes, typical: Shapes) -> None:
        super().__init__(model, unobserved)
        self._main, self._values = model.main, dict[str, Tensor]()
        self._shapes = self._input_shapes(fixed, typical, opens_all=True)

    def shape_of(self, name: str) -> Shape:
        """Of a tensor that an operator was imported with."""
        return self._values[name].shape

    def visit(self, operator: OperatorRecord) -> Sequence[Node]:
        """Returns what it has added to the graph, or raises a `ModelError`."""
        if operator.label not in CONVERTERS:
            raise UnsupportedError(f"Bevel does not support the operator {operator.kind}")
        for record in (self._main.tensors[name] for name in operator.inputs if name):
            if record.name not in self._values and record.data is None:
                self._values[record.name] = self._entering(record, self._from_host(record))
        count = len(self.builder.graph.nodes)
        self._values |= self._convert_operator(operator, self._main, self._values)
        return self.builder.graph.nodes[count:]

    def _from_host(self, record: TensorRecord) -> Tensor:
        if record.is_complex:
            raise UnsupportedError("complex numbers cannot be handed over")
        if record.name in self._shapes:
            return self.builder.tensor(record.dtype, self._shapes[record.name])
        shape = list(map(constant, record.shape))
        batches = [one[0] for one in self._shapes.values() if one and one[0].known is None]
        for axis in record.resizable:
            if axis == 0 and batches:
                shape[axis] = batches[0]
            else:
                shape[axis] = self.builder.symbol(f"{record.name}[{axis}]", limits.OPEN_DIMENSION)
                self.builder.graph.dimensions[shape[axis]] = record.shape[axis]
        return self.builder.tensor(record.dtype, shape)
