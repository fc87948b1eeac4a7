"""Moves the sums that need no earlier round out of a loop.

One that is the same in every round is worked out once. A GEMM of a few rows that each round picks
from an input becomes one GEMM for all rounds, which reads its weights once.
"""

from __future__ import annotations

import itertools

from bevel.compiler.ir.arithmetic import load, maximum
from bevel.compiler.ir.expression import (
    TRUE,
    ZERO,
    Expression,
    Load,
    Opcode,
    Variable,
    find_all,
    symbols_in,
)
from bevel.compiler.ir.graph import (
    Compute,
    Control,
    Graph,
    If,
    Indices,
    Loop,
    Node,
    Require,
    Tensor,
    axes_for,
    points_in,
    tensor_of,
)
from bevel.compiler.ir.patterns import contraction_in, reductions_in
from bevel.compiler.ir.rewrite import estimate, rewrite_loads, substitute
from bevel.compiler.ir.uses import Uses

_MOST_ROWS = 32  # Of a GEMM in one round. More share the weights well enough as they are.
# A model may loop in order to save memory. So a result for all rounds has to be small, or else
# in proportion to what the loop reads, even where every dynamic size is large.
_FEW_ELEMENTS, _MOST_GROWTH, _LARGE_SIZE = 2**22, 64, 4096


def hoist_from_loops(graph: Graph) -> None:
    if not any(isinstance(node, Loop) for node in graph.all_nodes()):
        return
    uses = Uses(graph.nodes)
    for block in list(graph.blocks()):
        nodes, block[:] = list(block), []
        for node in nodes:
            block += _Hoister(node, graph, uses).before() if isinstance(node, Loop) else []
            block.append(node)


def _count_of(loop: Loop, graph: Graph) -> Expression | None:
    """Its number of rounds, if that is known before a run."""
    if loop.condition.opcode is not Opcode.NONNEGATIVE:
        return None
    count = loop.condition.operands[0] + loop.counter + 1
    return maximum(count, 0) if graph.is_planned(count) else None


def _when_large(size: Expression) -> int:
    return estimate(size, {}, otherwise=_LARGE_SIZE)


class _Hoister:
    """It makes twins of nodes, and leaves views of their results in the loop."""

    def __init__(self, loop: Loop, graph: Graph, uses: Uses) -> None:
        self._loop, self._graph, self._writers = loop, graph, uses.writers
        self._count, self._changing = _count_of(loop, graph), set(loop.writes)
        self._twins: dict[Tensor, Tensor] = {}  # With a first axis of rounds, if it needs one.
        self._checked = TRUE  # What the checks so far ask of the counter.
        given = (one for one in loop.reads if not one.is_constant and one not in self._changing)
        limits = (_MOST_GROWTH * _when_large(one.size) for one in given)
        self._most_elements = max([_FEW_ELEMENTS, *limits])

    def before(self) -> list[Node]:
        """What to run before the loop. Dead code is left for its own pass."""
        nodes, is_worthwhile = list[Node](), False
        for node in itertools.takewhile(lambda one: not isinstance(one, Control), self._loop.body):
            # A check of data stays, and so does every node with a size or an index from data.
            if isinstance(node, Require) and self._is_of_sizes(node.condition):
                if not all(map(self._is_of_sizes, node.values)):
                    break
                nodes.append(self._early(node))
            elif isinstance(node, Compute) and self._can_hoist(node):
                nodes.append(self._twin(node))
                if self._pays(node):
                    node.value, is_worthwhile = self._element(node.output, node.axes), True
        if not is_worthwhile:
            return []
        is_entered = self._in_first_round(self._loop.condition)
        return nodes if is_entered is TRUE else [If(is_entered, nodes)]

    def _early(self, check: Require) -> Require:
        """The first round's, which comes before the twins. Later ones become guards."""
        if self._varies(check.condition):
            self._checked &= check.condition
        condition, *values = map(self._in_first_round, check.expressions)
        return Require(condition, check.message, tuple(values), origins=check.origins)

    def _in_first_round(self, value: Expression) -> Expression:
        return substitute(value, {self._loop.counter: ZERO})

    def _is_of_sizes(self, value: Expression) -> bool:
        return not value.sources and self._is_known(value)

    def _is_known(self, value: Expression) -> bool:
        sizes = set(symbols_in(value)) - {self._loop.counter}
        return self._graph.is_planned(*sizes)

    def _can_hoist(self, node: Compute) -> bool:
        loads, value = find_all(Load, node.value), node.value
        sizes = [size for one in (node.output, *node.reads) for size in one.shape]
        sizes += [axis.extent for axis in find_all(Variable, value)]
        return (
            len(self._writers[node.output]) == 1
            and not node.corner
            and all(one in self._twins or one not in self._changing for one in value.sources)
            and not any(position.sources for one in loads for position in one.indices)
            and self._graph.is_planned(*sizes)
            and self._is_known(value)
            and (not self._varies(value) or self._fits_for_all_rounds(node.output))
        )

    def _varies(self, value: Expression) -> bool:
        """Whether it differs between rounds."""
        twins = ((one, self._twins.get(one, one)) for one in value.sources)
        return self._loop.counter in symbols_in(value) or any(a.rank < b.rank for a, b in twins)

    def _fits_for_all_rounds(self, tensor: Tensor) -> bool:
        if self._count is None:
            return False
        return 0 < _when_large(self._count) * _when_large(tensor.size) <= self._most_elements

    def _pays(self, node: Compute) -> bool:
        if not self._varies(node.value):
            return bool(reductions_in(node.value))
        if not (gemm := contraction_in(node)) or self._varies(gemm.right) or not gemm.columns:
            return False
        rows = points_in(axis for axis in node.axes if axis not in gemm.columns)
        return (rows.known or 0) <= _MOST_ROWS

    def _twin(self, node: Compute) -> Compute:
        counter, tensor = self._loop.counter, node.output
        rounds = [self._count] if self._count is not None and self._varies(node.value) else []
        twin = Tensor(f"{tensor.name}_hoisted", tensor.dtype, (*rounds, *tensor.shape))
        axes = axes_for(twin.shape)
        value = rewrite_loads(node.value, self._read)
        pairs = zip((*[counter] * len(rounds), *node.axes), axes, strict=True)
        renaming = {old: new for old, new in pairs if old is not ZERO}
        self._twins[tensor] = twin
        return Compute(twin, axes, substitute(value, renaming), origins=set(node.origins))

    def _read(self, access: Load) -> Expression:
        """The counter serves as an index only in those rounds that would get past the checks."""
        tensor, indices, guard = tensor_of(access), access.indices, access.guard
        if self._loop.counter in symbols_in(*indices):
            guard &= self._checked
        return (self._element if tensor in self._twins else load)(tensor, indices, guard)

    def _element(self, tensor: Tensor, indices: Indices, guard: Expression = TRUE) -> Expression:
        twin = self._twins[tensor]
        return load(twin, (*[self._loop.counter] * (twin.rank - tensor.rank), *indices), guard)
