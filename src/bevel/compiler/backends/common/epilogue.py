"""The epilogue: all that a nest does with a sum of products, up to its store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.gemm import Gemm
from bevel.compiler.backends.common.nest import Nest
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.ir import index
from bevel.compiler.ir.elementary import FUNCTIONS
from bevel.compiler.ir.expression import ONE, Expression, Opcode, local, walk
from bevel.compiler.ir.patterns import loads_in
from bevel.compiler.ir.rewrite import bind, substitute
from bevel.support.types import INDEX

_MOST_OPERATIONS = 12


def write_result(
    emitter: Emitter,
    nest: Nest,
    reduction: Expression,
    point: Mapping[Expression, Expression],
    lanes: Lanes,
    sums: Expression,
) -> None:
    """`sums` is the reduction's value there, as a vector."""
    write_results(emitter, nest, reduction, lanes, [(point, sums)])


def write_results(
    emitter: Emitter,
    nest: Nest,
    reduction: Expression,
    lanes: Lanes,
    sums: Sequence[tuple[Mapping[Expression, Expression], Expression]],
) -> None:
    """As `write_result`, for several points whose work should overlap."""
    total = local("total", reduction.dtype)
    value = substitute(nest.value, {reduction: total})
    results = [lanes.vectorize(bind(value, point), {total: vector}) for point, vector in sums]
    if len(results) > 1:
        results = emitter.interleave(results)
    for (point, _), result in zip(sums, results, strict=True):
        lanes.store(emitter, nest.output, bind(nest.offset, point), result)


def operations_in(nest: Nest) -> int:
    return len(_operations(nest))


def has_functions(nest: Nest) -> bool:
    return any(node.opcode in FUNCTIONS for node in _operations(nest))


def _operations(nest: Nest) -> list[Expression]:
    nodes = walk(
        [nest.value], lambda node: node.opcode is not Opcode.REDUCE and node.dtype is not INDEX
    )
    return [node for node in nodes if node.operands and node.dtype is not INDEX]


def is_short_epilogue(gemm: Gemm) -> bool:
    """Whether a copy for each vector of a tile is little code, and needs few registers."""
    nest, (column, *others) = gemm.nest, gemm.n
    offsets = [nest.offset, *(load.offset for load in loads_in(nest.value))]
    return (
        not others
        and operations_in(nest) <= _MOST_OPERATIONS
        and not has_functions(nest)
        and all(
            index.stride_along(one, column) is ONE for one in offsets if column in one.variables
        )
    )
