"""Sums of quantized integers that never wrap. They stay in int32 where that is sure to hold them.

A *reach* is the largest absolute value that a tensor can have.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bevel.compiler.ir.arithmetic import cast
from bevel.compiler.ir.expression import Expression
from bevel.compiler.ir.graph import Tensor
from bevel.compiler.ops import branches
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.quantized import Multiplication
from bevel.support.types import INT32, INT64

Finish = Callable[[Tensor], Tensor]

BYTE_REACH = 255  # Of 8 bits less any zero point.
_LARGEST = int(INT32.highest)
_USUAL_DEPTH = 4096


def reach_of(tensor: Tensor | None, otherwise: int = _LARGEST) -> int:
    if tensor is None:
        return 0
    data = tensor.data
    return otherwise if data is None else max(-int(data.min(initial=0)), int(data.max(initial=0)))


def widened(builder: Builder, x: Tensor) -> Tensor:
    return x if x.dtype is INT64 else map_elements(builder, lambda one: cast(one, INT64), x)


@dataclass(frozen=True)
class IntegerGemm:
    """A MatMul or a convolution of centred operands."""

    multiply: Multiplication
    left: Tensor
    right: Tensor
    depth: Expression  # K: the terms in each sum.
    channels: Expression  # The size of the right operand's axis of output channels.
    left_reach: int = BYTE_REACH
    right_reach: int = BYTE_REACH
    bias_reach: int = 0  # The sums' type has room to add that.

    def sums(self, builder: Builder, finish: Finish = lambda sums: sums) -> Tensor:
        """`finish` gets them as int32 or int64. For a dynamic K, it has to give one type."""
        if self.depth.known is not None:
            return finish(self._sums(builder, self._largest_norm()))
        each = max(reach_of(self.right, self.right_reach), 1)
        most = (_LARGEST - min(self.bias_reach, _LARGEST // 2)) // (self.left_reach * each)
        most = most if most >= _USUAL_DEPTH else _LARGEST // (self._half_reach * each)
        (result,) = branches.branch(
            builder,
            self.depth <= most,
            lambda: [finish(self._sums(builder, most * each))],
            lambda: [finish(self._in_int64(builder))],
        )
        return result

    @property
    def _half_reach(self) -> int:
        return 1 << (self.left_reach.bit_length() + 1) // 2

    def _largest_norm(self) -> int:
        """A bound on the sum of an output channel's absolute weights, as tight as is of any use."""
        bound, data = int(self.depth) * self.right_reach, self.right.data
        if data is None or bound * self.left_reach + self.bias_reach <= _LARGEST:
            return bound
        sizes, axes = np.abs(data), set(range(data.ndim))
        norms = (
            int(sizes.sum(tuple(axes - {axis}), np.int64).max(initial=0))
            for axis in axes
            if self.right.shape[axis] is self.channels
        )
        return min(max(norms, default=bound), int(self.depth) * reach_of(self.right))

    def _sums(self, builder: Builder, norm: int) -> Tensor:
        if (reach := norm * self.left_reach) <= _LARGEST:
            sums = self.multiply(self.left, self.right)
            return sums if reach + self.bias_reach <= _LARGEST else widened(builder, sums)
        if norm * self._half_reach <= _LARGEST:
            return self._by_halves(builder)
        return self._in_int64(builder)

    def _by_halves(self, builder: Builder) -> Tensor:
        """The left operand's upper and lower bits each have a GEMM, on the fast instructions."""
        base = self._half_reach
        upper = map_elements(builder, lambda x: x >> base.bit_length() - 1, self.left)
        lower = map_elements(builder, lambda x: x & base - 1, self.left)
        halves = (widened(builder, self.multiply(half, self.right)) for half in (upper, lower))
        return map_elements(builder, lambda high, low: high * base + low, *halves)

    def _in_int64(self, builder: Builder) -> Tensor:
        return self.multiply(widened(builder, self.left), widened(builder, self.right))
