"""Runs an ONNX graph in NumPy, with every float held in float64.

Arithmetic comes from the formulas here, and operators that make no error from `onnx.reference`.
"""

import functools
import warnings
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.support.oracle import elementwise, layers, reductions, windows
from tests.support.oracle.roughening import UndefinedError

NARROW = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
_FORMULAS = elementwise.FORMULAS | reductions.FORMULAS | windows.FORMULAS | layers.FORMULAS
_FOR_INTEGERS_TOO = {"ConvInteger", "MaxPool", "GatherElements", "ScatterElements"}
_ORDERING = {"ArgMax", "ArgMin", "Hardmax", "TopK", "Unique"}


class Value(NamedTuple):
    data: np.ndarray  # A sequence is a plain list of values.
    dtype: np.dtype  # In the model.


def is_float(dtype):
    return dtype.kind == "f" or dtype in NARROW


def value_of(array):
    array = np.asarray(array)
    return Value(array.astype(float) if is_float(array.dtype) else array, array.dtype)


def _stored(value):
    """float16 and bfloat16 are rounded only at outputs and casts, which quantizing counts among."""
    return value_of(value.data.astype(value.dtype)) if value.dtype in NARROW else value


def evaluate(model, feed, arithmetic, names=None):
    graph, given = model.graph, {name: value_of(array) for name, array in feed.items()}
    scope = Scope(graph.node, graph.initializer, given, arithmetic)
    return {name: scope[name] for name in names or [one.name for one in graph.output]}


class Scope:
    """Works out a graph's values as they are asked for, and keeps them in `values`."""

    def __init__(self, nodes, weights, values, arithmetic, outer=None):
        self._producers = {name: node for node in nodes for name in node.output}
        self._weights = {one.name: one for one in weights}
        self._values, self._arithmetic = values, arithmetic
        self._outer = outer

    def __getitem__(self, name):
        if name not in self._values:
            if name in self._weights:
                self._values[name] = value_of(numpy_helper.to_array(self._weights[name]))
            elif name in self._producers:
                node = self._producers[name]
                self._values.update(zip(node.output, self._run(node), strict=False))
            else:
                return self._outer[name]
        return self._values[name]

    def _run(self, node):
        names = list(node.input)
        while names and not names[-1]:
            names.pop()
        attributes = {one.name: _attribute(one) for one in node.attribute}
        structural = _STRUCTURAL.get(node.op_type)
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                inputs = [self[name] if name else None for name in names]
                if structural:
                    return structural(self, *inputs, **attributes)
                if node.op_type == "QuantizeLinear":
                    inputs[0] = _stored(inputs[0])
                results = self._compute(node, inputs, attributes)
                return map(_stored, results) if node.op_type == "DequantizeLinear" else results
        except (ValueError, IndexError, RuntimeError) as error:
            raise UndefinedError(f"{node.op_type}: {error}") from error

    def _compute(self, node, inputs, attributes):
        arrays, name = [one and one.data for one in inputs], node.op_type
        dtype = next((one.dtype for one in inputs if one and is_float(one.dtype)), None)
        if name in _ORDERING and np.isnan(arrays[0]).any():
            raise ValueError("NaN has no place in an order")
        self._arithmetic.precision = np.float64 if dtype == np.float64 else np.float32
        if name in _FORMULAS and (dtype is not None or name in _FOR_INTEGERS_TOO):
            results = _FORMULAS[name](self._arithmetic, *arrays, **attributes)
        else:
            operator = _reference_operator(node.SerializeToString())
            results = operator.run(None, dict(zip(node.input, arrays, strict=False)))
        results = map(np.asarray, results if isinstance(results, list) else [results])
        return [
            Value(one.astype(float, copy=False), dtype) if is_float(one.dtype) else value_of(one)
            for one in results
        ]

    def call(self, graph, *arguments):
        values = {info.name: value for info, value in zip(graph.input, arguments, strict=True)}
        scope = Scope(graph.node, graph.initializer, values, self._arithmetic, self)
        return [scope[one.name] for one in graph.output]

    def cast(self, x, dtype):
        data = x.data
        if is_float(x.dtype) and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            if not np.all((data > limits.min - 1) & (data < limits.max + 1)):
                raise ValueError("the integer does not fit")
        if dtype == x.dtype:
            return [x]
        self._arithmetic.precision = np.float64 if dtype == np.float64 else np.float32
        data = self._arithmetic(data) if is_float(dtype) else data
        return [value_of(data.astype(dtype))]


@functools.lru_cache(1024)
def _reference_operator(node):
    return ReferenceEvaluator(onnx.NodeProto.FromString(node))


def _attribute(attribute):
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _joined(items, axis=0, new_axis=1):
    join = np.stack if new_axis else np.concatenate
    return Value(join([one.data for one in items], axis), items[0].dtype)


def _if(scope, condition, then_branch, else_branch):
    return scope.call(then_branch if condition.data.item() else else_branch)


def _loop(scope, count, condition, *carried, body):
    trips, scanned = 0, [[] for _ in body.output[1 + len(carried) :]]
    while trips < count.data.item() and condition.data.item():
        condition, *results = scope.call(body, value_of(trips), condition, *carried)
        carried, trips = results[: len(carried)], trips + 1
        for items, item in zip(scanned, results[len(carried) :], strict=True):
            items.append(item)
    return [*carried, *map(_joined, scanned)]


def _scan(scope, state, x, body, num_scan_inputs, scan_input_directions):
    """With one state, one input and one output."""
    items = []
    for row in x.data[:: -1 if scan_input_directions[0] else 1]:
        state, item = scope.call(body, state, Value(np.asarray(row), x.dtype))
        items.append(item)
    return [state, _joined(items)]


_STRUCTURAL = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "Cast": lambda scope, x, to: scope.cast(x, helper.tensor_dtype_to_np_dtype(to)),
    "CastLike": lambda scope, x, like: scope.cast(x, like.dtype),
    "SequenceEmpty": lambda scope, dtype: [[]],
    "SequenceConstruct": lambda scope, *items: [list(items)],
    "SequenceInsert": lambda scope, items, item: [[*items, item]],
    "SequenceAt": lambda scope, items, at: [items[at.data.item()]],
    "ConcatFromSequence": lambda scope, items, axis, new_axis: [_joined(items, axis, new_axis)],
}
