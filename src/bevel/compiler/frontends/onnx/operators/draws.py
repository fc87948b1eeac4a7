"""Operators that draw random numbers."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import NoReturn

import onnx

from bevel.compiler.frontends.onnx import structure
from bevel.compiler.frontends.onnx.call import OnnxCall, operator
from bevel.compiler.frontends.onnx.types import ElementType, element_type
from bevel.compiler.ir.arithmetic import cast, multiply_add, select
from bevel.compiler.ir.expression import FALSE, Expression, constant
from bevel.compiler.ir.graph import Shape, Tensor
from bevel.compiler.ops import random
from bevel.compiler.ops.elementwise import map_elements
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import BOOL, FLOAT64, Array

_OF_REALS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
DRAWING = (*_OF_REALS, "Bernoulli", "Multinomial")


def refuse_draws(graph: onnx.GraphProto, remedy: str) -> None:
    """Where results are to be compared with another runtime's."""
    for node in structure.all_nodes(graph):
        if node.op_type in DRAWING:
            _refuse(node, remedy)


def refuse_dropping(graph: onnx.GraphProto, feed: Mapping[str, Array]) -> None:
    """Likewise, for a Dropout that a weight, a Constant or an input puts in training mode."""
    nodes = list(structure.all_nodes(graph))
    stored = {one.name: one for one in graph.initializer}
    constants = (one for one in nodes if one.op_type == "Constant" and one.attribute)
    stored |= {one.output[0]: one.attribute[0].t for one in constants}

    def is_set(name: str, otherwise: bool) -> bool:
        if name in stored and stored[name].data_type and not stored[name].external_data:
            return bool(onnx.numpy_helper.to_array(stored[name]).any())
        return bool(feed[name].any()) if name in feed else otherwise

    for node in (one for one in nodes if one.op_type == "Dropout" and one.input[2:]):
        if is_set(node.input[2], False) and is_set(node.input[1], True):
            _refuse(node, "Take it out of training mode.")


def _refuse(node: onnx.NodeProto, remedy: str) -> NoReturn:
    raise UnsupportedError(
        f"the {node.op_type} node {structure.name_of(node)!r} draws random numbers, and no "
        f"two runtimes draw the same. {remedy}"
    )


def _draw(call: OnnxCall, shape: Shape, convert: Callable[[Expression], Expression]) -> Tensor:
    seed = call.attribute("seed")
    bits = None if seed is None else int.from_bytes(struct.pack("<d", seed), "little")
    return random.draw(call.builder, shape, bits, convert)


def _result_type(call: OnnxCall) -> ElementType:
    code = call.attribute("dtype")
    return call.types.of(call[0]) if code is None else element_type(code)


@operator(*_OF_REALS)
def _reals(call: OnnxCall) -> Tensor:
    is_like, kind = call.operator.endswith("Like"), _result_type(call)
    shape = call[0].shape if is_like else tuple(map(constant, call.attribute("shape")))
    if not (dtype := kind.wide).is_float:
        raise ModelError(f"it cannot give {kind}")
    if "Normal" in call.operator:
        distribution, offset, scale = random.normal, call.attribute("mean"), call.attribute("scale")
    else:
        distribution, offset = random.uniform, call.attribute("low")
        scale = call.attribute("high") - offset
    reals = _draw(call, shape, lambda bits: multiply_add(distribution(bits, dtype), scale, offset))
    return call.types.converted(reals, kind)


@operator("Bernoulli")
def _bernoulli(call: OnnxCall) -> Tensor:
    draws = _draw(call, call[0].shape, lambda bits: random.uniform(bits, call[0].dtype))
    hits = map_elements(call.builder, Expression.__lt__, draws, call[0])
    return call.types.converted(hits, _result_type(call))


@operator("Dropout")
def _dropout(call: OnnxCall) -> list[Tensor]:
    """A mode that comes from data gives the model state, even in runs that drop nothing."""
    call.ignore("ratio", "seed")
    builder, x, is_training = call.builder, call[0], call.optional_scalar(2)
    given = call.optional_scalar(1)
    ratio = constant(0.5, x.dtype) if given is None else cast(given, x.dtype)
    if is_training is None or (is_training & ~ratio.equals(0)) is FALSE:
        kept = constant(1, BOOL if call.opset >= 10 else x.dtype)
        return [x, builder.compute(x.shape, lambda _: kept)]
    ratio = select(is_training, ratio, 0)
    builder.require((ratio >= 0) & (ratio < 1), "its ratio must be at least 0 and under 1")
    mask = _draw(call, x.shape, lambda bits: random.uniform(bits, x.dtype) >= ratio)
    scale = 1 / (1 - ratio)
    return [builder.compute(x.shape, lambda at: x[at] * select(mask[at], scale, 0)), mask]


@operator("Multinomial")
def _multinomial(call: OnnxCall) -> Tensor:
    (batch, _), samples = call[0].shape, constant(call.attribute("sample_size"))
    draws = _draw(call, (batch, samples), lambda bits: random.uniform(bits, FLOAT64))
    classes = random.classes_for(call.builder, call[0], draws)
    return call.types.converted(classes, _result_type(call))
