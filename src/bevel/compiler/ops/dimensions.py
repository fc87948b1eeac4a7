"""The dynamic shapes of a graph. A name is only a label, so each axis has a symbol of its own.

Axes of one name are *namesakes*. They are nearly always equal, and code is best where the graph
knows that. So namesakes that some node needs equal are *tied*, and their block is built again with
one symbol for both. What namesakes broadcast to is a *derived* symbol, which keeps sizes as simple
as if all were tied. An axis that every run needs to be of one size is tied to that constant.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import select
from bevel.compiler.ir.expression import ONE, Expression, Opcode, constant, symbol
from bevel.compiler.ir.graph import Require
from bevel.compiler.ir.rewrite import estimate, rewrite, substitute
from bevel.support import limits


class Tie(NamedTuple):
    other: Expression  # The symbol or the constant to use instead.
    check: Require  # The node that needs them equal.


class Dimensions:
    """It outlasts one attempt at a graph, so that the next begins with its ties."""

    def __init__(self, ties_names: bool = True) -> None:
        self.ties_names = ties_names  # Then there are no namesakes: one name is one symbol.
        self.typical: dict[Expression, int] = {}
        self.namesakes: dict[Expression, Expression] = {}  # Each symbol, were all names tied.
        self.derived: dict[Expression, Expression] = {}
        self.ties: dict[Expression, Tie] = {}  # That hold in the current block.
        self._axes: dict[object, Expression] = {}
        self._formulas: dict[Expression, Expression] = {}
        self._members: dict[Expression, frozenset[Expression]] = {}  # Of a broadcast.

    def of_axis(self, place: tuple[str, int], label: str, typical: int) -> Expression:
        """The symbol for an axis of an input."""
        if self.ties_names and label in self._axes:
            return self._axes[label]
        if place not in self._axes:
            size = self._axes[place] = self._symbol(label, limits.OPEN_DIMENSION, typical)
            self.namesakes[size] = self._axes.setdefault(label, size)
        size = self._axes[place]
        if size in self.ties:  # The host checks that they are equal, and passes only one.
            self.derived[size] = self.settled(size)
        return self.settled(size)

    def check_that_fixes(self, place: tuple[str, int]) -> Require:
        """Of an input's axis that is tied to a constant, perhaps through its namesakes."""
        tie = self.ties[self._axes[place]]
        while tie.other in self.ties:
            tie = self.ties[tie.other]
        return tie.check

    @property
    def tied_in_module(self) -> list[Expression]:
        """The tied sizes that are not axes of inputs, and so are not checked by the host."""
        return [size for size in self.ties if size in self._formulas.values()]

    def by_name(self, size: Expression) -> Expression:
        return size if self.ties_names else substitute(size, self.namesakes)

    def are_namesakes(self, first: Expression, second: Expression) -> bool:
        return first is not second and self.by_name(first) is self.by_name(second)

    def settled(self, size: Expression) -> Expression:
        """With the ties applied."""
        return rewrite(size, self._settled) if self.ties else size

    def broadcast(self, first: Expression, second: Expression) -> Expression:
        """Of namesakes that are equal, unless one is 1."""
        return self.settled(self._join([first, second]))

    def derive(self, formula: Expression, by_name: Expression) -> Expression:
        """A symbol for a size that is `by_name` where namesakes are equal."""
        if formula not in self._formulas:
            limit = min(index.bounds(by_name)[1], limits.TENSOR_BYTES)
            size = self._symbol(str(by_name), limit, max(estimate(formula, self.typical), 0))
            self._formulas[formula] = size
            self.derived[size], self.namesakes[size] = formula, by_name
        return self._formulas[formula]

    def learn(self, check: Require) -> None:
        """From a check that every run of the current block makes."""
        if check.condition.opcode is not Opcode.EQUAL:
            return
        left, right = map(self.settled, check.condition.operands)
        if not self.are_namesakes(left, right):
            return
        terms = index.terms_of(left - right)
        if (
            len(terms) == 2
            and not sum(terms.values())
            and all(one in self.typical for one in terms)
        ):
            kept, dropped = sorted(terms, key=self._order)
            self.ties[dropped] = Tie(kept, check)

    def learn_size(self, check: Require) -> None:
        """From a check that every run of the model makes, such as that of a head's size."""
        if check.condition.opcode is not Opcode.EQUAL:
            return
        left, right = map(self.settled, check.condition.operands)
        terms = index.terms_of(left - right)
        offset = terms.pop(ONE, 0)
        for size, factor in terms.items() if len(terms) == 1 else ():
            only, misfit = divmod(-offset, factor)
            if size in self.typical and not misfit and only >= 0:
                self.typical[size] = only
                if size in self._axes.values():
                    self.ties[size] = Tie(constant(only), check)

    def _order(self, size: Expression) -> tuple[int, int]:
        """The simplest and earliest comes first."""
        parts = len(self._members.get(size, ())) + (size in self.derived)
        return parts, list(self.typical).index(size)

    def _symbol(self, label: str, limit: int, typical: int) -> Expression:
        size = symbol(f"dimension_{len(self.typical)}", label, limit)
        self.typical[size] = typical
        return size

    def _join(self, sizes: Iterable[Expression]) -> Expression:
        """Broadcasting has no order and no repeats, so a set of sizes stands for its result."""
        members = frozenset().union(*(self._members.get(one, {one}) for one in sizes))
        first, *others = sorted(members, key=lambda one: one.rank)
        if not others:
            return first
        formula = functools.reduce(
            lambda one, other: select(one.equals(1), other, one), others, first
        )
        size = self.derive(formula, self.by_name(first))
        self._members[size] = members
        return size

    def _settled(self, size: Expression) -> Expression:
        seen = set()
        while size not in seen and size in self.typical:
            seen.add(size)
            if size in self.ties:
                size = self.ties[size].other
            elif size in self._members:
                size = self._join(map(self.settled, self._members[size]))
        return size
