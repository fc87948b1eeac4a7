"""Stores a weight once, though several nodes read it or the model holds it several times."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from bevel.compiler.ir.arithmetic import cast, load, select
from bevel.compiler.ir.blocks import BlockMatrix
from bevel.compiler.ir.expression import ONE, ZERO, Expression, Load
from bevel.compiler.ir.graph import Compute, Graph, Tensor, points_in, tensor_of
from bevel.compiler.ir.patterns import contraction_in
from bevel.compiler.ir.rewrite import estimate, rewrite_loads
from bevel.compiler.ir.uses import Uses
from bevel.support.types import FLOAT32, INT32, Array

_FEWEST_ELEMENTS = 2**12
_CHUNK_ELEMENTS = 2**18

_Reader = Callable[[Load], Expression]  # Gives what a load of a copy would.


class _Original(NamedTuple):
    """What a copy's elements are found in."""

    tensor: Tensor
    is_transposed: bool
    offset: int  # The copy's integers are greater by this, as they are with their zero point.

    def element(self, of_copy: Load) -> Expression:
        pairs = zip(of_copy.indices, tensor_of(of_copy).shape, strict=True)
        at = [one for one, size in pairs if size is not ONE]
        given = iter(at[::-1] if self.is_transposed else at)
        indices = [ZERO if size is ONE else next(given) for size in self.tensor.shape]
        value = load(self.tensor, indices, of_copy.guard)
        if self.offset:
            value = select(of_copy.guard, value + self.offset, 0)
        return cast(value, of_copy.dtype)


def share_weights(graph: Graph) -> None:
    """Lowering then has all readers take a weight from the panels that one GEMM packs."""
    _merge_copies(graph)
    for weights, readers in Uses(graph.nodes).readers.items():
        if len(readers) > 1 and _is_large(weights):
            gemms = {node: rows for node in readers if (rows := _rows_of(node, weights, graph))}
            for node in gemms:
                assert isinstance(node, Compute)
                node.shared_rows = max(gemms.values())


def shared_weights(graph: Graph) -> set[Tensor]:
    nodes = (one for one in graph.all_nodes() if isinstance(one, Compute) and one.shared_rows)
    return {tensor_of(gemm.right) for gemm in map(contraction_in, nodes) if gemm}


def _is_large(tensor: Tensor) -> bool:
    is_matrix = sum(size is not ONE for size in tensor.shape) > 1
    return tensor.data is not None and is_matrix and tensor.data.size >= _FEWEST_ELEMENTS


def _rows_of(node: object, weights: Tensor, graph: Graph) -> int:
    """The typical M of a GEMM with these weights, or 0 for any other node."""
    gemm = contraction_in(node) if isinstance(node, Compute) else None
    if not (gemm and gemm.columns and gemm.right.source is weights):
        return 0
    rows = points_in(gemm.reduction.variables - gemm.right.variables)
    return max(estimate(rows, graph.dimensions), 1)


def _merge_copies(graph: Graph) -> None:
    nodes = list(graph.all_nodes())
    gemms = filter(None, map(contraction_in, nodes))
    factors = dict.fromkeys(tensor_of(one) for gemm in gemms for one in (gemm.right, gemm.left))
    originals: dict[Hashable, list[Tensor]] = defaultdict(list)
    copies: dict[Tensor, _Reader] = {}
    # Factors come first, since a GEMM has to read plain loads.
    for tensor in filter(_is_large, factors | {one: None for n in nodes for one in n.own_reads}):
        alike = originals[_signature(tensor)]
        found = (_original_of(tensor, one, tensor in factors) for one in alike)
        if original := next(filter(None, found), None):
            copies[tensor] = original.element
        else:
            alike.append(tensor)

    for table in {one: None for node in nodes for one in node.own_reads if one not in factors}:
        if table.matrix and (element := _from_integers(table.matrix, table.name, originals)):
            copies[table] = element

    def redirect(one: Load) -> Expression:
        return copies[tensor_of(one)](one) if one.source in copies else one

    for node in nodes:
        if not copies.keys().isdisjoint(node.own_reads):
            node.rewrite(lambda root: rewrite_loads(root, redirect))


def _from_integers(
    matrix: BlockMatrix, name: str, originals: Mapping[Hashable, list[Tensor]]
) -> _Reader | None:
    """For a dequantized table whose bytes a GEMM of integers has too."""
    encoding = matrix.encoding
    if (encoding.bits, encoding.blocks, encoding.rounding) != (8, 1, None):
        return None
    numbers = Tensor.constant(f"{name}_numbers", matrix.numbers[:, 0, : matrix.depth])
    alike = originals.get(_signature(numbers), []) if _is_large(numbers) else []
    found = (_original_of(numbers, one, is_factor=False) for one in alike)
    if not (original := next(filter(None, found), None)):
        return None
    scales, zeros = (
        Tensor.constant(f"{name}_{label}", values[:, 0].astype(np.float32))
        for label, values in (("scales", matrix.scales), ("zeros", matrix.zeros))
    )

    def element(one: Load) -> Expression:
        number = original.element(Load.of(load(numbers, one.indices, one.guard)))
        zero, scale = (load(each, one.indices[:1], one.guard) for each in (zeros, scales))
        return (cast(number, FLOAT32) - zero) * scale

    return element


def _signature(tensor: Tensor) -> Hashable:
    """What neither a transposition nor an offset changes."""
    data = tensor.contents().squeeze()
    first, last = data[(0,) * data.ndim].item(), data[(-1,) * data.ndim].item()
    ends = last - first if tensor.dtype.is_integer else (tensor.dtype, repr(first), repr(last))
    return tuple(sorted(data.shape)), ends


def _original_of(copy: Tensor, other: Tensor, is_factor: bool) -> _Original | None:
    ours, theirs = copy.contents().squeeze(), other.contents().squeeze()
    offset = int(ours.flat[0]) - int(theirs.flat[0]) if copy.dtype.is_integer else 0
    if (offset or copy.dtype is not other.dtype) and (is_factor or other.dtype is not INT32):
        return None
    for is_transposed, data in (False, theirs), (True, theirs.T):
        if data.shape == ours.shape and _are_equal(ours, data, offset):
            return _Original(other, is_transposed, offset)
    return None


def _are_equal(ours: Array, theirs: Array, offset: int) -> bool:
    """Bit for bit. The first row settles it for nearly all that differ."""
    if ours.__array_interface__ == theirs.__array_interface__:
        return True
    step = max(_CHUNK_ELEMENTS // ours[0].size, 1)
    wide = np.int64 if ours.dtype.kind in "iu" else np.float64
    for rows in slice(1), *(slice(at, at + step) for at in range(1, len(ours), step)):
        first, second = (one[rows].astype(wide).view(np.int64) for one in (ours, theirs))
        if np.any(first - second != offset):
            return False
    return True
