"""Operators whose indices or sizes come from data."""

from __future__ import annotations

import operator as python

from bevel.errors import UnsupportedError
from bevel.frontends.onnx.call import Call, operator
from bevel.ir.arithmetic import maximum, minimum
from bevel.ir.expression import ONE, ZERO, Reduction
from bevel.ir.graph import Tensor
from bevel.ir.types import BOOL
from bevel.ops import indexing, movement
from bevel.ops.sizes import normal_axis, replaced

_MERGES: dict[str, indexing.Merge] = {
    "none": lambda _, update: update,
    "add": python.add,
    "mul": python.mul,
    "max": maximum,
    "min": minimum,
}


@operator("Gather")
def _gather(call: Call) -> Tensor:
    return indexing.gather(call.builder, call[0], call[1], call.axis(call[0].rank))


@operator("GatherElements")
def _gather_elements(call: Call) -> Tensor:
    return indexing.gather_elements(call.builder, call[0], call[1], call.axis(call[0].rank))


@operator("GatherND")
def _gather_tuples(call: Call) -> Tensor:
    return indexing.gather_tuples(call.builder, call[0], call[1], call.attribute("batch_dims", 0))


@operator("ScatterElements", "Scatter")
def _scatter_elements(call: Call) -> Tensor:
    axis = call.axis(call[0].rank)
    return indexing.scatter_elements(call.builder, call[0], call[1], call[2], axis, _merge(call))


@operator("ScatterND")
def _scatter_tuples(call: Call) -> Tensor:
    return indexing.scatter_tuples(call.builder, call[0], call[1], call[2], _merge(call))


def _merge(call: Call) -> indexing.Merge:
    merge = call.choice("reduction", _MERGES, "none")
    if call[0].dtype is BOOL and merge in (python.add, python.mul):
        raise UnsupportedError("bool elements cannot be added or multiplied")
    return merge


@operator("NonZero")
def _nonzero(call: Call) -> Tensor:
    return indexing.nonzero(call.builder, call[0])


@operator("CumSum")
def _running_sum(call: Call) -> Tensor:
    builder, x = call.builder, call[0]
    (given,) = call.integers(1) or []
    axis = normal_axis(given, x.rank)
    is_reversed, extent = call.attribute("reverse"), x.shape[axis]
    if is_reversed:
        x = movement.narrow(builder, x, axis, extent - 1, extent, -1)
    if call.attribute("exclusive"):
        none = (ZERO,) * x.rank
        x = movement.pad(builder, x, replaced(none, axis, ONE), replaced(none, axis, -ONE))
    x = indexing.running(builder, x, axis, Reduction.SUM)
    return movement.narrow(builder, x, axis, extent - 1, extent, -1) if is_reversed else x
