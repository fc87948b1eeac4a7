"""Gives a random graph the values and the types that a normal distribution in float32 misses."""

import contextlib

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bevel.compiler.frontends.onnx.structure import all_nodes, subgraphs
from tests.support import reference_runner
from tests.support.oracle.interpreter import evaluate
from tests.support.oracle.roughening import Exact, UndefinedError


def _blocks(random, x):
    """Uniform numbers that are the same along some axes, as for whole pixels or channels."""
    return random.random([size if random.random() < 0.6 else 1 for size in x.shape])


def _with_a_few(random, x, values):
    x = x.copy()
    if x.size:
        x.flat[random.integers(x.size, size=random.choice([1, 1, 3]))] = random.choice(values)
    return x


def _sparse(random, x):
    is_kept = _blocks(random, x) < random.choice([0.002, 0.02, 0.3])
    return np.where(is_kept, np.abs(x) if random.random() < 0.7 else x, 0)


def _sentinels(random, x):
    return _with_a_few(random, x, [400, 1e4, 1e9, -1e9])


def _non_finite(random, x):
    return _with_a_few(random, x, [np.nan, np.nan, np.inf, -np.inf])


def _wide_range(random, x):
    return x * 10 ** (random.choice([2, 6]) * (2 * _blocks(random, x) - 1))


def _large_mean(random, x):
    return x + random.choice([100, 1e3, -1e3, 1e4])


def _scaled(random, x):
    return x * random.choice([1e-12, 1e-4, 30, 1e4])


def _constant(random, x):
    return np.full_like(x, random.choice([0.7, 0.7, -0.1, 0]))


def _tied(random, x):
    return np.round(2 * x) / 2


_STYLES = [_sparse, _sentinels, _non_finite, _wide_range, _large_mean, _scaled, _constant, _tied]


def hardened(model, feeds, random):
    """The model, at times in a narrow type, with plain and hard feeds that have a result."""
    styles = random.choice(_STYLES, 5, replace=False)
    hard = [
        {name: np.asarray(style(random, x), np.float32) for name, x in feed.items()}
        for style, feed in zip(styles, feeds * 2, strict=False)
    ]
    plain = {tuple(x.shape for x in feed.values()): feed for feed in feeds}
    feeds = [*plain.values(), *_accepted(model, hard)]
    kind = random.choice(
        [*[TensorProto.FLOAT] * 8, *[TensorProto.FLOAT16] * 2, TensorProto.BFLOAT16]
    )
    if kind != TensorProto.FLOAT and (narrow := _narrowed(model, kind)):
        model = narrow
        feeds = [{name: _stored(x, kind) for name, x in feed.items()} for feed in feeds]
    return model, [feed for feed in feeds if _has_a_result(model, feed)]


def _accepted(model, feeds):
    """Where sizes depend on values, some values do not fit the graph."""
    run = reference_runner(model)
    for feed in feeds:
        with contextlib.suppress(Exception):
            run(feed)
            yield feed


def _has_a_result(model, feed):
    with contextlib.suppress(UndefinedError):
        return bool(evaluate(model, feed, Exact()))
    return False


def _stored(x, kind):
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.where(np.isfinite(x), np.clip(x, -limit, limit), x).astype(dtype)


def _narrowed(model, kind):
    """With `kind` for float32, and float32 for float16. None if an operator lacks the type."""
    result, types = (
        onnx.ModelProto(),
        {TensorProto.FLOAT: kind, TensorProto.FLOAT16: TensorProto.FLOAT},
    )
    result.CopyFrom(model)
    nodes = list(all_nodes(result.graph))
    scales = {node.input[2] for node in nodes if node.op_type == "Resize"}
    for graph in (result.graph, *(inner for node in nodes for inner in subgraphs(node))):
        for weight in graph.initializer:
            if weight.data_type == TensorProto.FLOAT and weight.name not in scales:
                array = _stored(numpy_helper.to_array(weight), kind)
                weight.CopyFrom(numpy_helper.from_array(array, weight.name))
        for info in graph.input:
            is_sequence = info.type.HasField("sequence_type")
            tensor = (info.type.sequence_type.elem_type if is_sequence else info.type).tensor_type
            tensor.elem_type = types.get(tensor.elem_type, tensor.elem_type)
    for attribute in (one for node in nodes for one in node.attribute):
        if attribute.name in ("to", "dtype"):
            attribute.i = types.get(attribute.i, attribute.i)
    with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
        onnx.shape_inference.infer_shapes(result, check_type=True, strict_mode=True)
        return result
    return None
