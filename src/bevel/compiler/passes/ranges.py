"""The range of values of each int32 tensor, and of each operand of an int64 GEMM."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

from bevel.compiler.ir.encodings import of_integers
from bevel.compiler.ir.expression import (
    TRUE,
    Constant,
    Expression,
    Load,
    Opcode,
    Reduce,
    Reduction,
    walk,
)
from bevel.compiler.ir.graph import Compute, Graph, Tensor, tensor_of
from bevel.compiler.ir.patterns import contraction_in
from bevel.support.types import INDEX, INT32, INT64, DataType

Range = tuple[int, int]


def ranges_in(graph: Graph) -> dict[Tensor, Range]:
    """Of constants, and of tensors that only `Compute` nodes write."""
    nodes = list(graph.all_nodes())
    tensors = {one for node in nodes for one in node.reads if one.dtype is INT32}
    for contraction in filter(None, map(contraction_in, nodes)):
        if contraction.reduction.dtype is INT64:
            tensors |= {tensor_of(contraction.left), tensor_of(contraction.right)}
    ranges = {
        one: (int(one.data.min(initial=0)), int(one.data.max(initial=0)))
        for one in tensors
        if one.data is not None
    }
    for tensor in graph.inputs.values():
        if encoding := of_integers(tensor.encoding):
            low, high = _whole(encoding.stored)
            ranges[tensor] = low - encoding.offset, high - encoding.offset
    changing = {one for node in nodes if not isinstance(node, Compute) for one in node.own_writes}
    for node in nodes:
        if isinstance(node, Compute) and node.output in tensors and node.output not in changing:
            earlier = ranges.get(node.output, (0, 0))  # Padding is 0, so every range has it.
            ranges[node.output] = _union(earlier, range_of(node.value, ranges))
    return ranges


def range_of(root: Expression, tensors: Mapping[Tensor, Range]) -> Range:
    known: dict[Expression, Range] = {}
    for node in walk([root], _follows_from_operands):
        if _is_value(node):
            whole = _whole(node.dtype)
            low, high = _range_of_node(node, known, tensors) or whole
            known[node] = (low, high) if whole[0] <= low and high <= whole[1] else whole
    return known[root]


def _is_value(node: Expression) -> bool:
    return node.dtype.is_integer and node.dtype is not INDEX


def _follows_from_operands(node: Expression) -> bool:
    return _is_value(node) and not isinstance(node, Load)


def _whole(dtype: DataType) -> Range:
    return int(dtype.lowest), int(dtype.highest)


def _union(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _range_of_node(
    node: Expression, known: Mapping[Expression, Range], tensors: Mapping[Tensor, Range]
) -> Range | None:
    if node.is_constant:
        return int(node), int(node)
    if isinstance(node, Load):
        stored = tensors.get(tensor_of(node))
        return stored if stored is None or node.guard is TRUE else _union(stored, (0, 0))
    if node.opcode is Opcode.ROUND_WITHIN:
        low, high = (int(Constant.of(end).value) for end in node.operands[1:])
        return low, high
    operands = [known[one] for one in node.operands if one in known]
    match node.opcode, operands:
        case Opcode.CAST, [only]:
            return only
        case _, [only] if isinstance(node, Reduce):
            is_extreme = node.kind in (Reduction.MAXIMUM, Reduction.MINIMUM)
            is_never_empty = all(axis.extent.is_constant for axis in node.axes)
            return only if is_extreme and is_never_empty else None
        case Opcode.SELECT, _:
            return _union(*operands)
        case Opcode.BIT_AND, [_, (least, most)] if least >= 0:
            return 0, most
        case Opcode.SHIFT_RIGHT, [(low, high), (least, most)] if least == most >= 0:
            return low >> least, high >> least
        case _, [left, right] if operation := _MONOTONIC.get(node.opcode):
            corners = [operation(*pair) for pair in itertools.product(left, right)]
            return min(corners), max(corners)
    return None


_MONOTONIC: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: int.__add__,
    Opcode.SUBTRACT: int.__sub__,
    Opcode.MULTIPLY: int.__mul__,
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
}
