"""An `onnx.backend` implementation: `prepare`, `run_model`, `run_node` and `supports_device`.

That interface hands over every operand at run time. The few that Bevel needs when compiling are
compiled in at the first run, and again when they change. Data never is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from bevel import api
from bevel.compiler.frontends.onnx import OnnxModel, read_model, structure
from bevel.compiler.frontends.onnx.call import NotConstantError
from bevel.compiler.frontends.onnx.importer import is_supported
from bevel.compiler.frontends.onnx.operators.draws import refuse_draws, refuse_dropping
from bevel.errors import InputError, UnsupportedError
from bevel.runtime import Model, load
from bevel.support.types import Array

__all__ = ["BevelBackend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: OnnxModel, threads: int | None) -> None:
        self._model, self._threads, graph = model, threads, model.proto.graph
        weights = {tensor.name for tensor in graph.initializer}
        self._inputs = {one.name: one.type for one in graph.input if one.name not in weights}
        self._compiled: Model | None = None
        self._settings: dict[str, Array] = {}  # The operands that are compiled in.
        self._shapes: dict[str, tuple[int, ...]] = {}  # Of inputs that declare no rank.

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        feed = self._feed(inputs)
        unranked = (name for name, kind in self._inputs.items() if _lacks_rank(kind))
        shapes = {name: np.shape(feed[name]) for name in unranked}
        is_same = all(np.array_equal(feed[name], value) for name, value in self._settings.items())
        if not (self._compiled and is_same and shapes == self._shapes):
            self._compiled, self._shapes = None, shapes
            self._compiled = self._compile(feed)
        results = self._compiled.run({name: feed[name] for name in feed.keys() - self._settings})
        names = self._model.output_names
        return tuple.__new__(namedtupledict("Outputs", names), (results[name] for name in names))

    def _feed(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(values) != len(self._inputs):
                raise InputError(f"the model takes {len(self._inputs)} inputs, not {len(values)}.")
            inputs = dict(zip(self._inputs, values, strict=True))
        if inputs.keys() != self._inputs.keys():
            raise InputError(f"the model's inputs are {list(self._inputs)}, not {list(inputs)}.")
        return {name: _as_value(inputs[name], kind) for name, kind in self._inputs.items()}

    def _compile(self, feed: Mapping[str, Array]) -> Model:
        refuse_dropping(self._model.proto.graph, feed)
        # A Dropout's mode is compiled in, so that a run with another comes here again.
        dropouts = (one for one in self._model.proto.graph.node if one.op_type == "Dropout")
        modes = (name for one in dropouts for name in one.input[1:] if name in feed)
        self._settings = {name: feed[name].copy() for name in modes}
        while True:
            model = self._model.with_outputs([])
            constants = (
                onnx.numpy_helper.from_array(one, name) for name, one in self._settings.items()
            )
            model.proto.graph.initializer.extend(constants)
            shapes = {name: one for name, one in self._shapes.items() if name not in self._settings}
            try:
                return load(api.compile(model, shapes=shapes), threads=self._threads)
            except UnsupportedError as error:
                cause = error.__cause__
                if not (isinstance(cause, NotConstantError) and cause.inputs):
                    raise
                self._settings |= {name: feed[name].copy() for name in cause.inputs}


def _held_in(kind: onnx.TypeProto) -> onnx.TypeProto:
    return kind.optional_type.elem_type if kind.HasField("optional_type") else kind


def _lacks_rank(kind: onnx.TypeProto) -> bool:
    kind = _held_in(kind)
    return kind.HasField("tensor_type") and not kind.tensor_type.HasField("shape")


def _as_value(value: Any, kind: onnx.TypeProto) -> Any:
    """`Model.run` checks whatever is not a tensor."""
    is_tensor = value is not None and _held_in(kind).HasField("tensor_type")
    return _as_array(value) if is_tensor else value


def _as_array(value: Any) -> Array:
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )


class BevelBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`threads` is the one keyword that counts."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"Bevel runs on the device 'CPU', not on {device!r}.")
        source = read_model(model)
        graph = structure.without_functions(source.proto).graph
        structure.refuse_unsupported(graph, is_supported)
        refuse_draws(graph, "Run it with bevel.compile and bevel.load.")
        return _Prepared(source, kwargs.get("threads"))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """At `opset_version`, or else the newest."""
        names, helper = [name for name in node.input if name], onnx.helper
        if len(inputs) != len(names):
            raise InputError(f"the node takes {len(names)} inputs, not {len(inputs)}.")
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        feed = {name: _as_array(value) for name, value in given.items()}
        described = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(one.dtype), one.shape
            )
            for name, one in feed.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", structure.NEWEST_OPSET))
        graph = helper.make_graph([node], "node", described, results)
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(
            feed
        )


is_compatible = BevelBackend.is_compatible
prepare = BevelBackend.prepare
run_model = BevelBackend.run_model
run_node = BevelBackend.run_node
supports_device = BevelBackend.supports_device
