"""Turns a node into a nest, by applying the layouts of its tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bevel.ir.expression import ZERO, Expression, Opcode, find, symbols_in, variable
from bevel.ir.graph import Compute, Elementwise, Scan, Scatter, Tensor, Traversal
from bevel.ir.loops import Buffer
from bevel.ir.patterns import reductions_in
from bevel.ir.rewrite import rewrite_loads, substitute
from bevel.kernels.attention import as_attention
from bevel.kernels.contraction import as_contraction
from bevel.kernels.generator import Context
from bevel.kernels.lines import LineChain, by_line
from bevel.kernels.nest import ChainNest, Nest, ScanNest, ScatterNest, normalise
from bevel.kernels.traversal import TraversalNest
from bevel.kernels.winograd import as_window


def buffer_for(tensor: Tensor, name: str) -> Buffer:
    return Buffer(name, tensor.dtype, tensor.encoding)


def flatten_loads(root: Expression, buffers: Mapping[Tensor, Buffer]) -> Expression:
    """`root`, reading flat buffers in place of tensors."""

    def flatten(load: Expression) -> Expression:
        guard, *indices = load.operands
        return buffers[load.attribute].read(load.attribute.offset(tuple(indices)), guard)

    return rewrite_loads(root, flatten)


def nest_of(node: Elementwise, buffers: dict[Tensor, Buffer]) -> Nest:
    """`buffers` has the output's, and gains the others."""
    output = buffers[node.output]
    for load in find(Opcode.LOAD, *node.expressions):
        buffers.setdefault(load.attribute, buffer_for(load.attribute, f"input_{len(buffers) - 1}"))
    constants = frozenset(buffer for tensor, buffer in buffers.items() if tensor.data is not None)
    axes = tuple(axis for axis in node.axes if axis is not ZERO)
    offset = flatten_loads(node.output.offset(node.destination), buffers)
    parts = (output, axes, offset, flatten_loads(node.value, buffers), constants)
    if isinstance(node, Scan):
        return ScanNest(*parts, node.along, node.kind)
    if isinstance(node, Traversal):
        (path, position), step = node.axes[-2:], flatten_loads(node.step, buffers)
        start = flatten_loads(node.start, buffers)
        return TraversalNest(*parts, path, position, start, step, node.steps, node.kind)
    if isinstance(node, Scatter):
        return ScatterNest(*parts, flatten_loads(node.guard, buffers))
    return canonical(
        Nest(*parts, allows_winograd=isinstance(node, Compute) and node.allows_winograd)
    )


def canonical(nest: Nest) -> Nest:
    """With variables named by position, so that two layers that are alike are equal."""
    summed = dict.fromkeys(axis for node in reductions_in(nest.value) for axis in node.operands[1:])
    names = {axis: variable(f"i{number}", axis.extent) for number, axis in enumerate(nest.axes)}
    names |= {axis: variable(f"k{number}", axis.extent) for number, axis in enumerate(summed)}
    axes = tuple(names[axis] for axis in nest.axes)
    offset, value = substitute(nest.offset, names), substitute(nest.value, names)
    return replace(nest, axes=axes, offset=offset, value=value)


def chain_of(
    nodes: Sequence[Compute], buffers: dict[Tensor, Buffer], context: Context
) -> ChainNest | None:
    """None if the nodes are better off apart."""
    parts = [nest_of(node, buffers) for node in nodes]
    if len(parts) != 2:
        chain = ChainNest.of(parts)
        return chain if as_attention(chain, context) else None
    lines = None if as_window(parts[0], context) else by_line(nodes[0], nodes[1], context)
    if not lines:
        return None
    producer, consumer, reach = lines
    with_ring = buffers | {producer.output: parts[0].output}
    each_line = nest_of(producer, with_ring), nest_of(consumer, with_ring)
    product = as_contraction(normalise(each_line[0], context), context)
    if not product or product.preparations:
        return None
    is_packed_early = product.right.sources <= product.nest.constants and not symbols_in(
        product.right
    )
    return LineChain.of(parts, each_line, reach) if is_packed_early else None
