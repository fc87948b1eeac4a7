"""Lets kernels read a quantized input as it is stored, where a centred copy would cost memory."""

from __future__ import annotations

from bevel.compiler.ir.arithmetic import cast
from bevel.compiler.ir.encodings import IntegerEncoding
from bevel.compiler.ir.expression import Expression, Opcode
from bevel.compiler.ir.graph import Compute, Graph, Node, Tensor
from bevel.compiler.ir.uses import Uses
from bevel.support.types import INT32


def absorb_centring(graph: Graph) -> None:
    """The centred tensor becomes the input, with an encoding that has the same bytes."""
    uses = Uses(graph.nodes)
    for name, stored in list(graph.inputs.items()):
        readers = uses.readers[stored]
        offset = _zero_point(readers[0], stored) if len(readers) == 1 else None
        if offset is None or readers[0] not in graph.nodes or stored in graph.outputs.values():
            continue
        (centred,) = readers[0].writes
        is_plain = uses.writers[centred] == readers and centred.shape == stored.shape
        if is_plain and centred not in graph.boundary:
            graph.nodes.remove(readers[0])
            graph.inputs[name], centred.encoding = centred, IntegerEncoding(stored.dtype, offset)
            if stored in graph.quantization:
                graph.quantization[centred] = graph.quantization.pop(stored)
            if stored in graph.index_limits:
                graph.index_limits[centred] = graph.index_limits.pop(stored)


def _zero_point(node: Node, stored: Tensor) -> int | None:
    """If the node does nothing but take that off, in int32."""
    if not (isinstance(node, Compute) and stored.dtype.is_integer and stored.dtype.size <= 2):
        return None
    if node.corner or node.output.shape != stored.shape:
        return None
    widened: Expression = cast(stored[node.axes], INT32)
    if node.value is widened:
        return 0
    sign = {Opcode.ADD: -1, Opcode.SUBTRACT: 1}.get(node.value.opcode)
    if not sign or node.value.operands[0] is not widened or node.value.operands[1].known is None:
        return None
    zero_point = sign * int(node.value.operands[1])
    return zero_point if stored.dtype.lowest <= zero_point <= stored.dtype.highest else None
