"""The operators that prepare features, and ZipMap."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bevel.compiler.frontends.onnx.call import OnnxCall, operator, refuses
from bevel.compiler.frontends.onnx.operators.ml import operands
from bevel.compiler.frontends.onnx.types import Map
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import absolute, cast, is_nan, load, minimum, select
from bevel.compiler.ir.expression import Expression, Reduction, constant
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import indexing, movement, reduction
from bevel.compiler.ops.elementwise import map_elements, square_root
from bevel.compiler.ops.ordered_keys import look_up
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import FLOAT32, FLOAT64, INT64, Array

refuses("Maps with strings as keys or values.", "ai.onnx.ml.CastMap", "ai.onnx.ml.DictVectorizer")

Function = Callable[[Expression], Expression]

# What is reduced, how, and what is done with the total.
_NORMS: dict[str, tuple[Function, Reduction, Function]] = {
    "MAX": (lambda x: x, Reduction.PEAK, lambda total: total),
    "L1": (absolute, Reduction.SUM, lambda total: total),
    "L2": (lambda x: x * x, Reduction.SUM, square_root),
}


def _by_feature(call: OnnxCall, name: str, x: Tensor) -> Tensor:
    """An attribute with one value for all features, or one for each."""
    values = operands.array(call, name, x.dtype.numpy)
    if len(values) == 1:
        return call.builder.constant(values.reshape(()))
    width = x.shape[-1] if x.rank else constant(1)
    message = f"its {name} has {len(values)} elements, and a row has {{}} features"
    call.builder.require(width.equals(len(values)), message, width)
    return call.builder.constant(values)


@operator("ai.onnx.ml.Scaler")
def _scale(call: OnnxCall) -> Tensor:
    x = operands.converted(call, call[0], FLOAT64 if call[0].dtype is FLOAT64 else FLOAT32)
    return map_elements(
        call.builder,
        lambda one, offset, scale: cast((one - offset) * scale, FLOAT32),
        x,
        *(_by_feature(call, name, x) for name in ("offset", "scale")),
    )


@operator("ai.onnx.ml.Imputer")
def _impute(call: OnnxCall) -> Tensor:
    x = call[0]
    kind, other = ("float", "int64") if x.dtype.is_float else ("int64", "float")
    call.ignore(f"replaced_value_{other}")
    replaced = call.attribute(f"replaced_value_{kind}")

    def imputed(one: Expression, value: Expression) -> Expression:
        return select(is_nan(one) if np.isnan(replaced) else one.equals(replaced), value, one)

    return map_elements(call.builder, imputed, x, _by_feature(call, f"imputed_value_{kind}s", x))


@operator("ai.onnx.ml.Binarizer")
def _binarize(call: OnnxCall) -> Tensor:
    threshold, dtype = call.attribute("threshold"), call[0].dtype
    wide = dtype if dtype.is_float else FLOAT64
    return map_elements(call.builder, lambda x: cast(cast(x, wide) > threshold, dtype), call[0])


@operator("ai.onnx.ml.Normalizer")
def _normalize(call: OnnxCall) -> Tensor:
    builder, x = call.builder, operands.rows(call)
    term, kind, norm = call.choice("norm", _NORMS)
    totals = reduction.reduce_axes(builder, map_elements(builder, term, x), [1], kind)
    result = map_elements(
        builder, lambda one, total: select(total.equals(0), one, one / norm(total)), x, totals
    )
    return movement.reshape(builder, result, call[0].shape)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def _extract(call: OnnxCall) -> Tensor:
    builder, x = call.builder, call[0]
    if not x.rank:
        raise ModelError("a scalar has no features")
    x = x if x.rank > 1 else movement.insert_axes(builder, x, [0])
    return indexing.gather(
        builder, x, movement.reshape(builder, call[1], [call[1].size]), x.rank - 1
    )


@operator("ai.onnx.ml.FeatureVectorizer")
def _vectorize(call: OnnxCall) -> Tensor:
    """Each input is cut or padded to its width."""
    builder, inputs = call.builder, call.inputs()
    widths = operands.array(call, "inputdimensions", np.int64, len(inputs)).tolist()

    def part(x: Tensor, width: int) -> Tensor:
        rows, *rest = x.shape if x.rank > 1 else (constant(1), *x.shape)
        flat = movement.reshape(builder, x, [rows, index.product(rest)])
        return builder.compute(
            (rows, width), lambda at: cast(load(flat, at, at[1] < flat.shape[1]), FLOAT32)
        )

    return movement.concatenate(builder, list(map(part, inputs, widths)), 1)


@operator("ai.onnx.ml.OneHotEncoder")
def _encode_one_hot(call: OnnxCall) -> Tensor:
    builder, x = call.builder, operands.converted(call, call[0], INT64)
    categories = operands.class_labels(call, "cats_int64s")
    if not call.attribute("zeros"):
        unknown = look_up(builder, x, categories, np.zeros(len(categories), np.int32), 1)
        count = reduction.reduce_all(builder, unknown, Reduction.MAXIMUM)
        builder.require(count[()] <= 0, "a value is none of its categories")
    table = builder.constant(categories)
    return builder.compute(
        (*x.shape, len(categories)), lambda at: cast(x[at[:-1]].equals(table[at[-1]]), FLOAT32)
    )


def _listed(call: OnnxCall, role: str) -> Array:
    if tensor := call.attribute(f"{role}_tensor"):
        return call.scope.array(tensor).ravel()
    if call.attribute(f"{role}_floats"):
        return operands.array(call, f"{role}_floats")
    return operands.array(call, f"{role}_int64s", np.int64)


@operator("ai.onnx.ml.LabelEncoder")
def _encode_labels(call: OnnxCall) -> Tensor:
    call.ignore("default_float", "default_int64", "default_string")
    x, keys, values = call[0], _listed(call, "keys"), _listed(call, "values")
    if len(keys) != len(values) or keys.dtype != x.dtype.numpy:
        raise ModelError(
            f"its {len(keys)} keys of {keys.dtype} do not fit {len(values)} values "
            f"and an input of {x.dtype}"
        )
    default = call.attribute("default_float" if values.dtype.kind == "f" else "default_int64")
    if call.attribute("default_tensor"):
        (default,) = operands.array(call, "default_tensor", values.dtype, 1)
    return look_up(call.builder, x, keys, values, default)


@operator("ai.onnx.ml.CategoryMapper")
def _map_categories(call: OnnxCall) -> Tensor:
    """`frontends.onnx.labels` has made a LabelEncoder of each one in the main graph."""
    raise UnsupportedError("it works on strings, which are supported only in the main graph")


def _map_of(call: OnnxCall) -> Map:
    given = call[0]
    assert isinstance(given, Map)  # The specification allows nothing else.
    return given


@operator("ai.onnx.ml.DictVectorizer")
def _vectorize_map(call: OnnxCall) -> Tensor:
    given, words = _map_of(call), operands.class_labels(call, "int64_vocabulary")
    distinct, places = np.unique(words, return_inverse=True)
    found = look_up(call.builder, given.keys, distinct, np.arange(len(distinct)), len(distinct))
    row = _placed(call, given.values, found, len(distinct))
    return indexing.gather(call.builder, row, call.builder.constant(places[None]), 0)


@operator("ai.onnx.ml.CastMap")
def _cast_map(call: OnnxCall) -> Tensor:
    builder, given, width = call.builder, _map_of(call), call.attribute("max_map")
    dtype = call.choice("cast_to", {"TO_FLOAT": FLOAT32, "TO_INT64": INT64})
    row = operands.converted(call, given.values, dtype)
    if call.choice("map_form", {"DENSE": False, "SPARSE": True}):
        least = reduction.reduce_all(builder, given.keys, Reduction.MINIMUM)[()]
        builder.require(least >= 0, "a key of {} is negative", least)
        places = map_elements(builder, lambda key: minimum(key, width), given.keys)
        row = movement.narrow(builder, _placed(call, row, places, width), 0, 0, constant(width))
    return movement.insert_axes(builder, row, [0])


def _placed(call: OnnxCall, values: Tensor, places: Tensor, width: int) -> Tensor:
    """Among zeros. One more place, at `width`, takes the values that are not wanted."""
    zeros = call.builder.compute([width + 1], lambda _: constant(0, values.dtype))
    return indexing.scatter_elements(call.builder, zeros, places, values, 0, lambda _, new: new)


@operator("ai.onnx.ml.ZipMap")
def _zip(call: OnnxCall) -> Tensor:
    """The scores stay a matrix. `frontends.onnx.labels` notes their keys."""
    x, (numbers, names) = (
        operands.rows(call),
        (call.attribute(f"classlabels_{one}s", []) for one in ("int64", "string")),
    )
    count = len(numbers or names)
    call.builder.require(
        x.shape[1].equals(count), "it has {} keys for {} scores", count, x.shape[1]
    )
    return x
