"""Finds a weight's elements in the panels that a GEMM packs, so that a Gather needs no copy."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from bevel.compiler.backends.common.nest import Nest
from bevel.compiler.ir import index
from bevel.compiler.ir.expression import Expression, Load
from bevel.compiler.ir.graph import Compute, Node, Tensor, nodes_in, points_in, tensor_of
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.patterns import contraction_in
from bevel.compiler.ir.rewrite import rewrite_loads
from bevel.compiler.lowering.weights import Packed


def packers_in(nodes: Iterable[Node]) -> dict[Tensor, Compute]:
    """For each shared weight, a GEMM that reads all of it."""
    packers: dict[Tensor, Compute] = {}
    for node in nodes_in(list(nodes)):
        if isinstance(node, Compute) and node.shared_rows and (gemm := contraction_in(node)):
            weights = tensor_of(gemm.right)
            if points_in(gemm.right.variables) is weights.size:
                packers.setdefault(weights, node)
    return packers


@dataclass(frozen=True)
class PackedWeights:
    packed: Packed
    strides: dict[Expression, int]  # Of each of its axes in the weight, from the longest down.

    @classmethod
    def of(cls, packed: Packed) -> PackedWeights | None:
        """If it is a plain rearrangement: a load whose offset has the axes as its digits."""
        nest = packed.nest
        if type(nest) is not Nest or not isinstance(nest.value, Load):
            return None
        terms = index.terms_of(nest.value.offset)
        strides = dict(sorted(terms.items(), key=lambda term: -term[1]))
        reach = 1
        for axis, stride in reversed(strides.items()):
            if axis not in nest.axes or not 0 < stride <= reach:
                return None
            reach = stride * int(axis.extent)
        return cls(packed, strides) if len(strides) == len(nest.axes) else None

    def read(self, root: Expression, weights: Buffer, panels: Buffer) -> Expression:
        """`root`, reading the one buffer in place of the other."""

        def redirect(load: Load) -> Expression:
            is_ours = load.source == weights
            return panels.read(self._position(load.offset), load.guard) if is_ours else load

        return rewrite_loads(root, redirect)

    def _position(self, offset: Expression) -> Expression:
        axes, digits = self.packed.nest.axes, {}
        for axis, stride in self.strides.items():
            digits[axis], offset = offset // stride, offset % stride
        return index.flatten([digits[axis] for axis in axes], [axis.extent for axis in axes])
