"""A host's graph as the partitioner sees it, whichever format it came from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from bevel.artifact.shapes import Shapes
from bevel.compiler.ir import graph as ir
from bevel.compiler.ir.expression import Expression, Opcode, find
from bevel.compiler.ir.rewrite import estimate
from bevel.compiler.ir.row_programs import RowProgram
from bevel.errors import ModelError

if TYPE_CHECKING:
    from bevel.quantization.layers import Model

Watcher = Callable[[str], None]  # Is told of each node before it is looked at.

KEEPS_STATE = "it keeps state or draws random numbers, which stay the host's"


@dataclass(eq=False)
class HostNode:
    name: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    type_names: tuple[str, ...]  # That a deny list may call its operator by.
    reason: str = ""  # Why it stays with the host.
    is_constant: bool = False  # It reads only weights, and each subgraph that needs it folds it.
    work: int = 0  # Roughly, in operations. Nodes that only move or rename elements have none.
    has_gemm: bool = False
    follows: list[HostNode] = field(default_factory=list)  # Beyond those that make its inputs.

    @property
    def label(self) -> str:
        return f"the {self.operator} node {self.name!r}"

    def weigh(self, made: Iterable[ir.Node], typical: dict[Expression, int]) -> None:
        """By what its operator has added to Bevel's graph."""
        for node in ir.nodes_in(list(made)):
            if isinstance(node, RowProgram):  # As worthwhile as a GEMM, even alone.
                self.work += estimate(ir.points_in(node.axes), typical) * len(node.sweeps)
                self.has_gemm = True
            elif isinstance(node, ir.Selection):
                *rows, _, position, _ = node.axes
                self.work += estimate(ir.points_in([*rows, position]), typical)
                self.has_gemm |= bool(node.value.sources)  # A sort is as worthwhile too.
            elif isinstance(node, ir.Elementwise) and node.value.opcode is not Opcode.LOAD:
                sums = list(find(Opcode.REDUCE, node.value))
                terms = sum(estimate(ir.points_in(one.operands[1:]), typical) for one in sums)
                self.work += estimate(ir.points_in(node.axes), typical) * max(terms, 1)
                self.has_gemm |= any(len(one.sources) > 1 for one in sums)

    def refuse(self, error: ModelError) -> None:
        self.reason = str(error).removeprefix(f"{self.label}: ").rstrip(".")


class Cut(NamedTuple):
    """A subgraph."""

    members: tuple[int, ...]  # The nodes that the host gives up, by position.
    needed: tuple[int, ...]  # Those that it is compiled from, the constant ones among them.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Identity(NamedTuple):
    """By which the C library knows the model again."""

    graph_hash: int
    file_hash: int
    details: Sequence[int] = ()


class HostGraph(ABC):
    nodes: list[HostNode]  # In running order.
    positions: Sequence[int]  # The host's number for each.
    outputs: set[str]
    weights: set[str]
    # Whether the host groups the nodes itself, beginning with the first. It then also keeps those
    # that are constant, and runs them only once.
    groups_nodes_itself: bool

    @abstractmethod
    def model_of(self, cut: Cut) -> tuple[Model, Shapes]:
        """With the typical sizes of its dynamic dimensions."""

    @abstractmethod
    def number_of(self, tensor: str) -> int:
        """The host's, if it numbers them."""

    @abstractmethod
    def identity(self, cuts: Sequence[Cut]) -> Identity: ...

    def mark_constants(self) -> None:
        constant = set(self.weights)
        for node in self.nodes:
            node.is_constant = not node.reason and constant.issuperset(node.inputs)
            constant.update(node.outputs if node.is_constant else ())
