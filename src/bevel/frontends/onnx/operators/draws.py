"""Operators that draw random numbers."""

from __future__ import annotations

import struct
from collections.abc import Callable

import onnx

from bevel.errors import ModelError, UnsupportedError
from bevel.frontends.onnx import structure
from bevel.frontends.onnx.call import Call, operator
from bevel.frontends.onnx.types import ElementType, computed_in, element_type
from bevel.ir.arithmetic import multiply_add
from bevel.ir.expression import Expression, constant
from bevel.ir.graph import Shape, Tensor
from bevel.ir.types import FLOAT64
from bevel.ops import random
from bevel.ops.elementwise import map_elements

_OF_REALS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
DRAWING = (*_OF_REALS, "Bernoulli", "Multinomial")


def refuse_draws(graph: onnx.GraphProto, remedy: str) -> None:
    """Where results are to be compared with another runtime's."""
    for node in structure.all_nodes(graph):
        if node.op_type in DRAWING:
            raise UnsupportedError(
                f"the {node.op_type} node {structure.name_of(node)!r} draws random numbers, and no "
                f"two runtimes draw the same. {remedy}"
            )


def _draw(call: Call, shape: Shape, convert: Callable[[Expression], Expression]) -> Tensor:
    seed = call.attribute("seed")
    bits = None if seed is None else int.from_bytes(struct.pack("<d", seed), "little")
    return random.draw(call.builder, shape, bits, convert)


def _result_type(call: Call) -> ElementType:
    code = call.attribute("dtype")
    return call.types.of(call[0]) if code is None else element_type(code)


@operator(*_OF_REALS)
def _reals(call: Call) -> Tensor:
    is_like, kind = call.operator.endswith("Like"), _result_type(call)
    shape = call[0].shape if is_like else tuple(map(constant, call.attribute("shape")))
    if not (dtype := computed_in(kind)).is_float:
        raise ModelError(f"it cannot give {kind}")
    if "Normal" in call.operator:
        distribution, offset, scale = random.normal, call.attribute("mean"), call.attribute("scale")
    else:
        distribution, offset = random.uniform, call.attribute("low")
        scale = call.attribute("high") - offset
    reals = _draw(call, shape, lambda bits: multiply_add(distribution(bits, dtype), scale, offset))
    return call.types.converted(reals, kind)


@operator("Bernoulli")
def _bernoulli(call: Call) -> Tensor:
    draws = _draw(call, call[0].shape, lambda bits: random.uniform(bits, call[0].dtype))
    hits = map_elements(call.builder, Expression.__lt__, draws, call[0])
    return call.types.converted(hits, _result_type(call))


@operator("Multinomial")
def _multinomial(call: Call) -> Tensor:
    (batch, _), samples = call[0].shape, constant(call.attribute("sample_size"))
    draws = _draw(call, (batch, samples), lambda bits: random.uniform(bits, FLOAT64))
    classes = random.classes_for(call.builder, call[0], draws)
    return call.types.converted(classes, _result_type(call))
