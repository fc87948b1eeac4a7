"""Lets nests share a kernel where they differ only in which namesakes they have as sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from bevel.compiler.backends.common.nest import Nest
from bevel.compiler.ir.expression import (
    Expression,
    Symbol,
    Variable,
    find_all,
    symbols_in,
    variable,
)
from bevel.compiler.ir.graph import Graph
from bevel.compiler.ir.loops import Kernel
from bevel.compiler.ir.rewrite import substitute
from bevel.compiler.ir.row_programs import Sweep

Renaming = Mapping[Expression, Expression]


class StandIns:
    def __init__(self, graph: Graph) -> None:
        families: dict[object, list[Expression]] = defaultdict(list)
        self._families: dict[Expression, list[Expression]] = {}
        for size, typical in graph.dimensions.items():
            family = families[graph.namesakes.get(size, size), typical, Symbol.of(size).limit]
            family.append(size)
            self._families[size] = family
        pitches = list(dict.fromkeys(one.pitch[1] for one in graph.outputs.values() if one.pitch))
        self._families |= dict.fromkeys(pitches, pitches)

    def for_nest(self, nest: Nest) -> tuple[Nest, Renaming]:
        """The nest with the first few of each family in it, and the way back to its own sizes."""
        if all(len(family) == 1 for family in self._families.values()):
            return nest, {}
        roots, back = list(_expressions(nest)), dict[Expression, Expression]()
        for size in symbols_in(*roots):
            back[next(one for one in self._families.get(size, [size]) if one not in back)] = size
        forth: dict[Expression, Expression] = {
            size: stand_in for stand_in, size in back.items() if size is not stand_in
        }
        if not forth:
            return nest, {}
        for axis in find_all(Variable, *roots):
            forth[axis] = variable(axis.name, substitute(axis.extent, forth))
        return _renamed(nest, forth), back


def with_own_sizes(kernel: Kernel, back: Renaming) -> Kernel:
    """As one call sees a shared kernel: the same function, with other arguments."""
    if not back:
        return kernel
    figures = ("sizes", "tasks", "work", "scratch_bytes")
    return replace(kernel, **{name: _renamed(getattr(kernel, name), back) for name in figures})


def _expressions(part: object) -> Iterator[Expression]:
    if isinstance(part, Expression):
        yield part
    elif isinstance(part, Nest):
        yield from _expressions([getattr(part, one.name) for one in fields(part)])
    elif type(part) in (tuple, list, Sweep) and isinstance(part, tuple | list):
        yield from (inner for one in part for inner in _expressions(one))


def _renamed(part: Any, names: Renaming) -> Any:
    if isinstance(part, Expression):
        return substitute(part, names)
    if isinstance(part, Nest):
        values = {one.name: _renamed(getattr(part, one.name), names) for one in fields(part)}
        return replace(part, **values)
    if isinstance(part, Sweep):
        return Sweep(*_renamed(tuple(part), names))
    return tuple(_renamed(one, names) for one in part) if type(part) in (tuple, list) else part
