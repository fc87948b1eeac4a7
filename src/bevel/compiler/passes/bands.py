"""Skips the zeros of a constant matrix whose columns are each a short run, as mel filters are."""

from __future__ import annotations

import math
from collections.abc import Callable

from bevel.compiler.ir.arithmetic import cast, reduce, reinterpret, select
from bevel.compiler.ir.expression import TRUE, ZERO, Expression, Reduction, constant
from bevel.compiler.ir.graph import Compute, Graph, Node, Tensor, axes_for, tensor_of
from bevel.compiler.ir.patterns import Contraction, contraction_in
from bevel.compiler.ir.rewrite import bind, substitute
from bevel.compiler.ir.row_programs import RowProgram, Sweep
from bevel.compiler.ops.bands import Bands
from bevel.support.types import FLOAT32, INDEX, INT32, Array

_WIDEST_BAND = 1 / 4  # Of a column.
_FEWEST_COLUMNS = 16  # They share the search for infinities.
# Without vectors, and in terms of a GEMM's multiply-accumulate.
_SEARCHING, _BANDED_TERM, _STARTING_A_BAND = 10, 2.5, 10


def multiply_by_bands(graph: Graph) -> None:
    """Where that beats a GEMM with no row program to fuse with. With vectors it seldom does."""
    for block in graph.blocks():
        block[:] = [as_banded(node, _beats_gemm) or node for node in block]


def _beats_gemm(depth: int, columns: int, width: int) -> bool:
    each = _STARTING_A_BAND + _BANDED_TERM * width
    return _SEARCHING * depth + columns * each <= depth * columns


def _is_narrow(depth: int, columns: int, width: int) -> bool:
    return columns >= _FEWEST_COLUMNS and width <= depth * _WIDEST_BAND


def as_banded(node: Node, pays: Callable[[int, int, int], bool] = _is_narrow) -> RowProgram | None:
    contraction = contraction_in(node)
    if not (isinstance(node, Compute) and node.corner is None and contraction):
        return None
    if (matrix := _matrix_of(contraction)) is None:
        return None
    bands, (columns, depth) = Bands.of(matrix), matrix.shape
    return _program(node, contraction, bands) if pays(depth, columns, bands.width) else None


def _matrix_of(contraction: Contraction) -> Array | None:
    """The columns of the right operand, if that is a plain matrix of float32."""
    right, data = contraction.right, tensor_of(contraction.right).data
    axes = [at for at in right.indices if at is not ZERO]
    if data is None or right.dtype is not FLOAT32 or right.guard is not TRUE:
        return None
    if len(contraction.columns) != 1 or len(contraction.depth) != 1 or len(axes) != 2:
        return None
    matrix = data[tuple(0 if at is ZERO else slice(None) for at in right.indices)]
    if set(axes) != {*contraction.columns, *contraction.depth}:
        return None
    if matrix.shape != tuple(axis.extent.known for axis in axes):
        return None
    return (matrix.T if axes[0] in contraction.depth else matrix).astype(FLOAT32.numpy, copy=False)


def _program(node: Compute, contraction: Contraction, bands: Bands) -> RowProgram:
    """An infinity or a NaN times a skipped zero still has to give NaN. So each row is searched for
    the first and the last of those, and a column whose band does not hold both is NaN."""
    (column,), (depth,), dtype = contraction.columns, contraction.depth, contraction.left.dtype
    start = Tensor.constant(f"{node.output.name}_starts", bands.starts)[column]
    weights = Tensor.constant(f"{node.output.name}_bands", bands.weights)
    reach = Tensor(f"{node.output.name}_reach", INT32, (constant(2),))
    place, length = cast(depth, INT32), int(depth.extent)
    places = (_unless_finite(contraction.left) & one for one in (length - place, place + 1))
    search = Sweep(
        (), (reach[0], reach[1]), tuple(reduce(Reduction.MAXIMUM, one, [depth]) for one in places)
    )
    (step,) = axes_for([bands.width], "band")
    term = bind(contraction.left, {depth: cast(start, INDEX) + step}) * weights[column, step]
    is_within = (reach[0] <= length - start) & (reach[1] <= start + bands.width)
    total = select(is_within, reduce(Reduction.SUM, term, [step]), constant(math.nan, dtype))
    rows = tuple(axis for axis in node.axes if axis in contraction.left.variables)
    value = substitute(node.value, {contraction.reduction: total})
    return RowProgram(node.output, node.axes, value, rows, [search], origins=node.origins)


def _unless_finite(x: Expression) -> Expression:
    """All ones or else 0. Only the highest exponent carries into the sign."""
    return (reinterpret(x, INT32) & 0x7F800000) + 0x00800000 >> 31
