"""Marks the float convolutions that may use Winograd's method. All others stay direct.

Winograd's kernels check their input as they run, and hold each result's error to a small multiple
of direct convolution's. That is not enough where the filters, or what is done with the results,
depend on sums being exact or on equal windows giving equal results.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bevel.compiler.backends.cpu.winograd.generator import FEWEST_CHANNELS
from bevel.compiler.backends.cpu.winograd.matrices import TAPS
from bevel.compiler.ir.evaluate import evaluate
from bevel.compiler.ir.expression import (
    Constant,
    Expression,
    Load,
    Opcode,
    Reduce,
    Reduction,
    find,
    symbols_in,
    walk,
)
from bevel.compiler.ir.graph import Compute, Elementwise, Graph, Node, Selection, Tensor, tensor_of
from bevel.compiler.ir.patterns import Contraction, contraction_in
from bevel.compiler.ir.remarks import about, holds
from bevel.support.types import BOOL, FLOAT32, Array

_ROUNDED_OR_ROOTED = (
    Opcode.FLOOR,
    Opcode.ROUND_EVEN,
    Opcode.ROUND_WITHIN,
    Opcode.SQUARE_ROOT,
    Opcode.POWER,
)
_LARGEST_FILTER = 2.0**40  # The sum of its absolute weights. Up to here no product can overflow.
_MOST_LEVELS = 16  # A filter with so few magnitudes was written by hand.
_MOST_ZEROS = 1 / 8  # Of a filter's weights.
_MOST_IGNORED_CHANNELS = 3  # With more, they alone could make a window pass for well filled.
_NEGLIGIBLE = 1 / 256  # Of what the scales of a weight's filter and channel would suggest.
_MOST_NEGLIGIBLE = 0.4  # Of the channels, at one tap. The trained ResNets reach 0.28.


def allow_winograd(graph: Graph) -> None:
    for node, sensitive in tolerant_nodes(graph):
        if contraction := _dense_window(node):
            with about(node.origins):
                node.allows_winograd = holds(
                    contraction.reduction not in sensitive,
                    "not Winograd: the result is compared, rounded or rooted",
                ) and holds(
                    _are_ordinary(_filters(contraction)), "not Winograd: a filter counts or selects"
                )


def tolerant_nodes(graph: Graph) -> Iterator[tuple[Compute, set[Expression]]]:
    """Each `Compute`, with those of its parts in which a small error could become a large one."""
    sensitive: set[Tensor] = set()
    for node in reversed(list(graph.all_nodes())):
        is_sensitive = not sensitive.isdisjoint(node.own_writes)
        if not isinstance(node, Elementwise):
            sensitive.update(node.own_reads if is_sensitive else ())
            continue
        parts = _sensitive_parts(node, is_sensitive)
        sensitive.update(tensor_of(part) for part in parts if isinstance(part, Load))
        if isinstance(node, Compute):
            yield node, parts


def _sensitive_parts(node: Elementwise, is_sensitive: bool) -> set[Expression]:
    """All that is compared, rounded or rooted, as far back as a sum, which blurs what it takes."""
    roots = [node.value] if is_sensitive or node.value.dtype is BOOL else []
    roots += node.expressions if isinstance(node, Selection) else ()
    roots += [operand for part in walk(node.expressions) for operand in _amplified_by(part)]
    parts = set(walk(roots, lambda part: not _is_sum(part)))
    return {part for part in parts if part.dtype.is_float}


def _is_sum(part: Expression) -> bool:
    return isinstance(part, Reduce) and part.kind is Reduction.SUM


def _amplified_by(part: Expression) -> tuple[Expression, ...]:
    match part.opcode, part.operands:
        case Opcode.SELECT, (condition, *choices):
            return (condition,) if _jumps(condition, choices) else ()
        case Opcode.CAST, (value,):
            return () if part.dtype.is_float else (value,)
        case Opcode.LOG, (value,):
            return () if find(Opcode.EXP, value) else (value,)  # As in Softplus.
    return part.operands if part.opcode in _ROUNDED_OR_ROOTED else ()


def _jumps(condition: Expression, choices: list[Expression]) -> bool:
    """An activation compares too, but its pieces are functions of what it compares, and meet."""
    if not any(condition.sources & choice.sources for choice in choices):
        return True
    limits = condition.operands if condition.opcode is Opcode.LESS else ()
    ends = [one.value for one in (*limits, *choices) if isinstance(one, Constant)]
    return bool(limits) and len(set(ends)) == 2 and 0 in ends  # As in Sign and ThresholdedRelu.


def _dense_window(node: Node) -> Contraction | None:
    contraction = contraction_in(node)
    if (
        not contraction
        or contraction.reduction.dtype is not FLOAT32
        or len(contraction.columns) != 1
    ):
        return None
    is_known = all(one.data is not None for one in contraction.right.sources)
    *taps, channel = contraction.depth
    is_shaped = not contraction.shared and (channel.extent.known or 0) >= FEWEST_CHANNELS
    is_shaped = is_shaped and any((tap.extent.known or 0) >= TAPS for tap in taps)
    return contraction if is_known and is_shaped and not symbols_in(contraction.right) else None


def _filters(contraction: Contraction) -> Array:
    """By filter, tap and channel."""
    axes = [*contraction.columns, *contraction.depth]
    weights = evaluate(contraction.right, axes)
    return weights.reshape(len(weights), -1, weights.shape[-1])


def _are_ordinary(filters: Array) -> bool:
    """Whether they look like the dense filters that training gives, at any scale."""
    sizes = np.abs(filters)
    if not np.all(sizes.sum((1, 2), np.float64) <= _LARGEST_FILTER):
        return False
    if not filters.min() < 0 < filters.max():
        return False
    # A filter or a channel that is all zero adds exact zeros, by either method.
    if not sizes.all():
        sizes = sizes[sizes.any((1, 2))][..., sizes.any((0, 1))]
    return not (any_counts(sizes.reshape(len(sizes), -1)) or _any_selects(sizes))


def any_counts(sizes: Array) -> bool:
    """The first few weights clear nearly every trained filter, and sorting all would take long."""
    return bool(_counting(sizes[_counting(sizes[:, : 4 * _MOST_LEVELS])]).any())


def _counting(sizes: Array) -> Array:
    levels = np.count_nonzero(np.diff(np.sort(sizes)), axis=1) + 1
    return np.asarray((levels <= _MOST_LEVELS) | np.all(sizes == np.rint(sizes), axis=1))


def _any_selects(sizes: Array) -> bool:
    """Whether a filter passes over much of its window, which then says little about its result."""
    shares = sizes / sizes.sum((1, 2), keepdims=True)
    expected = shares.mean(1).max(0)
    return bool(
        np.any(np.mean(sizes == 0, (1, 2)) > _MOST_ZEROS)
        or np.any(np.sum(~sizes.any(1), 1) > _MOST_IGNORED_CHANNELS)
        or np.any(np.mean(shares < expected * _NEGLIGIBLE, 2) > _MOST_NEGLIGIBLE)
    )
