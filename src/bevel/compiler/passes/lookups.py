"""Turns any costly function of one 8-bit value into a lookup in a table of 256 bytes.

No operator is named. The pass follows each tensor that depends on a single such value, through
arithmetic and views, until it is rounded to 8 bits again. So an activation, the roundings inside it
and the requantizing for a Concat become one table, which is filled when compiling.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bevel.compiler.ir.arithmetic import cast, minimum
from bevel.compiler.ir.elementary import FUNCTIONS
from bevel.compiler.ir.evaluate import evaluate
from bevel.compiler.ir.expression import (
    TRUE,
    ZERO,
    Expression,
    Load,
    Opcode,
    Reduce,
    symbols_in,
    variable,
    walk,
)
from bevel.compiler.ir.graph import Compute, Graph, Tensor, tensor_of
from bevel.compiler.ir.patterns import LOOKUP_ENTRIES, looked_up
from bevel.compiler.ir.rewrite import bind, estimate, rewrite_loads, substitute
from bevel.compiler.ir.uses import Uses
from bevel.compiler.passes.dead_code import remove_dead_code
from bevel.compiler.passes.ranges import Range, range_of, ranges_in
from bevel.support.types import INDEX, INT8, INT32, UINT8

_SLOW = (*FUNCTIONS, Opcode.DIVIDE, Opcode.MULTIPLY_HIGH, Opcode.LOAD)
_MOST_OPERATIONS = 12  # Up to here, they are cheaper in the epilogue of what comes before.
_MOST_PARTS = 400  # Keeps the time to compile in proportion to the model.
_FEWEST_ELEMENTS = 1024  # With fewer, a kernel of its own costs more than it saves.
_ENTRY = variable("entry", LOOKUP_ENTRIES)


def look_up_bytes(graph: Graph) -> None:
    ranges, writers = ranges_in(graph), Uses(graph.nodes).writers
    for block in graph.blocks():
        known: dict[Tensor, Compute] = {}  # With values in terms of their 8-bit arguments.
        for node in block:
            if not isinstance(node, Compute):
                known = {} if node.writes else known  # It may overwrite an argument.
            elif writers[node.output] == [node] and (function := _as_function(node, known, ranges)):
                before = (known[one].origins for one in node.value.sources if one in known)
                value, origins = function.value, node.origins.union(*before)
                if (shorter := _tabulated(node, function, ranges)) is not None:
                    node.value = value = shorter
                    node.origins = origins
                known[node.output] = replace(node, value=value, origins=origins)
    remove_dead_code(graph)


class _Function(NamedTuple):
    value: Expression
    argument: Load
    arguments: Expression  # That of each entry in a table.
    results: Expression  # Likewise.


def _as_function(
    node: Compute, known: Mapping[Tensor, Compute], ranges: Mapping[Tensor, Range]
) -> _Function | None:
    """If its value depends on one 8-bit load, and on no position or size."""
    sources = (one for one in node.value.sources if one.data is None)
    if node.corner or not all(one in known or _holds_bytes(one, ranges) for one in sources):
        return None
    value = rewrite_loads(node.value, lambda load: _inlined(load, known))
    argument = _only_argument(value)
    if argument is None or not _holds_bytes(tensor_of(argument), ranges):
        return None
    low, high = range_of(argument, ranges)
    # An argument's entry is its lowest 8 bits. Those that no argument has repeat the highest's.
    entries = minimum(((cast(_ENTRY, INT32) - low) & (LOOKUP_ENTRIES - 1)) + low, high)
    results = substitute(value, {argument: cast(entries, argument.dtype)})
    is_pure = results.variables <= {_ENTRY} and not symbols_in(results)
    return _Function(value, argument, entries, results) if is_pure else None


def _tabulated(
    node: Compute, function: _Function, ranges: Mapping[Tensor, Range]
) -> Expression | None:
    """A lookup where that pays, or a mere view where the function changes nothing."""
    output, argument = node.output, function.argument
    is_large = estimate(output.size, {}) >= _FEWEST_ELEMENTS
    if isinstance(node.value, Load) or not (is_large and _holds_bytes(output, ranges)):
        return None
    try:
        arguments, results = (
            evaluate(one, [_ENTRY]) for one in (function.arguments, function.results)
        )
    except IndexError:  # A Gather from a constant, whose check rules out some of the arguments.
        return None
    if output.dtype is argument.dtype and np.array_equal(arguments, results):
        return argument
    if not _is_costly(function):
        return None
    low = ranges[output][0] if output in ranges else int(output.dtype.lowest)
    data = (results.astype(np.int32) - low).astype(np.uint8)
    table = Tensor(f"{output.name}_table", UINT8, (_ENTRY.extent,), data)
    return cast(looked_up(table, argument, low), output.dtype)


def _holds_bytes(tensor: Tensor, ranges: Mapping[Tensor, Range]) -> bool:
    if tensor.dtype is INT32 and tensor in ranges:
        return ranges[tensor][1] - ranges[tensor][0] < LOOKUP_ENTRIES
    return tensor.dtype in (INT8, UINT8)


def _inlined(load: Load, known: Mapping[Tensor, Compute]) -> Expression:
    node = known.get(tensor_of(load))
    if node is None or load.guard is not TRUE:
        return load
    axes = zip(node.axes, load.indices, strict=True)
    return bind(node.value, {axis: at for axis, at in axes if axis is not ZERO})


def _only_argument(value: Expression) -> Load | None:
    """The one load that is not of a constant."""

    def is_argument(part: Expression) -> bool:
        return isinstance(part, Load) and tensor_of(part).data is None

    parts = list(walk([value], lambda part: not is_argument(part)))
    loads = [Load.of(part) for part in parts if is_argument(part)]
    is_plain = len(parts) <= _MOST_PARTS and not any(isinstance(part, Reduce) for part in parts)
    return loads[0] if is_plain and len(loads) == 1 and loads[0].guard is TRUE else None


def _is_costly(function: _Function) -> bool:
    parts = set(walk([function.value], lambda part: part is not function.argument))
    parts.remove(function.argument)
    operations = [part.opcode for part in parts if part.operands and part.dtype is not INDEX]
    return len(operations) > _MOST_OPERATIONS or any(one in _SLOW for one in operations)
