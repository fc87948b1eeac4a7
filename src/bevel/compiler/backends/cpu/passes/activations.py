"""Quantizes the activations of GEMMs with block-quantized weights, where the model allows int8."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.compiler.backends.cpu.blocks.recognition import column_axes
from bevel.compiler.ir.activations import BLOCK_SIZES, ActivationEncoding
from bevel.compiler.ir.arithmetic import select
from bevel.compiler.ir.blocks import BlockEncoding
from bevel.compiler.ir.expression import TRUE, Expression, Load, find_all
from bevel.compiler.ir.graph import Compute, Graph, Node, Tensor, axes_for, tensor_of
from bevel.compiler.ir.patterns import Contraction, as_contraction, contraction_in, reductions_in
from bevel.compiler.ir.remarks import about, holds
from bevel.compiler.ir.rewrite import bind, guarded, substitute
from bevel.compiler.ir.uses import Uses
from bevel.support.types import FLOAT32


def quantize_activations(graph: Graph) -> None:
    """In the kernel that makes them if only such GEMMs read them, and otherwise in a copy."""
    gemms = {node: one for node in graph.all_nodes() if (one := _gemm_with_int8(node))}
    if not gemms:
        return
    uses, boundary = Uses(graph.nodes), graph.boundary
    for tensor in {tensor_of(gemm.left) for gemm in gemms.values()} - boundary:
        readers = [(node, gemms.get(node)) for node in uses.readers[tensor]]
        sizes = {gemm and _block_of_rows(tensor, node, gemm) for node, gemm in readers}
        if len(sizes) == 1 and (size := sizes.pop()) and _can_quantize(uses.writers[tensor]):
            tensor.encoding, tensor.order = ActivationEncoding(size=size), None
    for block in graph.blocks():
        block[:] = _with_copies(block, gemms)


def _weights_of(gemm: Contraction) -> BlockEncoding | None:
    encoding = tensor_of(gemm.right).encoding
    return encoding if isinstance(encoding, BlockEncoding) else None


def _size_for(gemm: Contraction) -> int:
    weights = _weights_of(gemm)
    assert weights
    return weights.size


def _gemm_with_int8(node: Node) -> Contraction | None:
    if not (isinstance(node, Compute) and node.allows_int8 and (gemm := contraction_in(node))):
        return None
    if not (weights := _weights_of(gemm)):
        return None
    offset = tensor_of(gemm.right).offset(gemm.right.indices)
    with about(node.origins):
        suits = holds(
            weights.size in BLOCK_SIZES, "not int8: a block is not a power of two from 16 to 256"
        ) and holds(column_axes(gemm, offset, weights), "not int8: it does not take whole columns")
    return gemm if suits else None


def _block_of_rows(tensor: Tensor, node: Node, gemm: Contraction) -> int | None:
    """Its size, if the GEMM is all in the node that reads the tensor, and takes whole rows."""
    loads = [one for one in find_all(Load, *node.expressions) if one.source is tensor]
    if loads != [gemm.left] or gemm.left.guard is not TRUE:
        return None
    (*others, last), (k,), size = gemm.left.indices, gemm.depth, _size_for(gemm)
    is_row = last is k and k.extent is tensor.shape[-1]
    is_row = is_row and not any(k in one.variables for one in others)
    return size if is_row and int(k.extent) % size == 0 else None


def _can_quantize(writers: Sequence[Node]) -> bool:
    """Whether it is one map, with no reductions but the statistics of its rows."""
    match writers:
        case [Compute(corner=None) as node] if not node.output.encoding:
            reductions = reductions_in(node.value)
            return not any(
                node.axes[-1] in one.variables or as_contraction(one) for one in reductions
            )
    return False


def _with_copies(block: Sequence[Node], gemms: dict[Node, Contraction]) -> list[Node]:
    """GEMMs share a copy for as long as nothing writes what it was made from."""
    result: list[Node] = []
    copies: dict[tuple[Expression, int, tuple[Expression, ...]], Tensor] = {}
    for node in block:
        gemm = gemms.get(node)
        if gemm and not isinstance(tensor_of(gemm.left).encoding, ActivationEncoding):
            assert isinstance(node, Compute)
            rows = [axis for axis in node.axes if axis in gemm.left.variables]
            copy = _quantized_copy(node, gemm, rows)
            if (key := (copy.value, _size_for(gemm), copy.axes)) not in copies:
                copies[key] = copy.output
                result.append(copy)
            node.value = substitute(node.value, {gemm.left: copies[key][(*rows, *gemm.depth)]})
        result.append(node)
        written = set(node.writes)
        copies = {key: one for key, one in copies.items() if written.isdisjoint(key[0].sources)}
    return result


def _quantized_copy(node: Compute, gemm: Contraction, rows: Sequence[Expression]) -> Compute:
    """With zeros after K, up to a whole block."""
    (k,), size = gemm.depth, _size_for(gemm)
    shape = (*(axis.extent for axis in rows), k.extent + -k.extent % size)
    name, encoding = f"{node.output.name}_activations", ActivationEncoding(size=size)
    axes = axes_for(shape)
    exists, value = axes[-1] < k.extent, bind(gemm.left, dict(zip((*rows, k), axes, strict=True)))
    output = Tensor(name, FLOAT32, shape, encoding=encoding)
    return Compute(
        output, axes, select(exists, guarded(exists, value), 0), origins=set(node.origins)
    )
