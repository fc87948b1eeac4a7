"""Rescaling without vectors: takes the top word of a product, which is one instruction or two."""

from __future__ import annotations

import numpy as np

from bevel.compiler.ir.arithmetic import cast, load
from bevel.compiler.ir.expression import TRUE, Expression, Load, Opcode, constant
from bevel.compiler.ir.graph import Compute, Graph, Tensor, tensor_of
from bevel.compiler.ir.rewrite import rewrite
from bevel.support.types import INT32, INT64

_HALF = 2**30


def take_top_words(graph: Graph) -> None:
    """For a factor `m` of at least a half, `x * m / 2**31` is `x + x * (2 * m - 2**32) / 2**32`."""
    doubled: dict[Tensor, Tensor] = {}

    def factor_for(node: Expression) -> Expression | None:
        if node.is_constant:
            return constant(2 * int(node) - 2**32, INT32) if int(node) >= _HALF else None
        if not isinstance(node, Load) or node.guard is not TRUE:
            return None
        table = tensor_of(node)
        if table not in doubled and table.data is not None and np.all(table.data >= _HALF):
            doubled[table] = Tensor(f"{table.name}_doubled", INT32, table.shape, table.data << 1)
        return load(doubled[table], node.indices) if table in doubled else None

    def rule(node: Expression) -> Expression:
        factor = factor_for(node.operands[1]) if node.opcode is Opcode.MULTIPLY_HIGH else None
        if factor is None:
            return node
        x = node.operands[0]
        return cast(cast(x, INT64) * cast(factor, INT64) + 2**31 >> 32, INT32) + x

    for node in graph.all_nodes():
        if isinstance(node, Compute):
            node.value = rewrite(node.value, rule)
