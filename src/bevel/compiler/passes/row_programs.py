"""Fuses row programs with the nodes around them, so that frames and spectra are never stored."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import load
from bevel.compiler.ir.elementary import FUNCTIONS
from bevel.compiler.ir.expression import TRUE, ZERO, Expression, Load, find_all, walk
from bevel.compiler.ir.graph import (
    Compute,
    Elementwise,
    Graph,
    Indices,
    Node,
    Tensor,
    axes_for,
    points_in,
)
from bevel.compiler.ir.patterns import as_contraction, loads_in, reductions_in
from bevel.compiler.ir.rewrite import bind, estimate, inline
from bevel.compiler.ir.row_programs import RowProgram, Sweep
from bevel.compiler.ir.uses import Uses
from bevel.compiler.passes.bands import as_banded
from bevel.support.types import INDEX

_MOST_REPEATED_OPERATIONS = 6  # Frames overlap, so a producer is worked out several times.
_MOST_GROWTH = 2  # A consumer with more work is better off with tasks and vectors of its own.
_LONG_SIGNAL = 2**16  # Stands for a dynamic size, and holds many frames.


def fuse_into_row_programs(graph: Graph) -> None:
    """Views and short maps. It comes before other fusion, which would join padding with frames."""
    _fuse_pairs(graph, _with_producer)


def fuse_after_row_programs(graph: Graph) -> None:
    """Whatever takes the result row by row: maps, statistics, banded products and programs."""
    _fuse_pairs(graph, _with_consumer)


def _fuse_pairs(graph: Graph, fuse: Callable[[Elementwise, Node], RowProgram | None]) -> None:
    """`fuse` gives one node for a producer and its only consumer, or None."""
    blocks = [one for one in graph.blocks() if any(isinstance(node, RowProgram) for node in one)]
    for block in blocks:
        uses = Uses(graph.nodes)
        local = {one for one in uses.local_to(block) - graph.boundary if uses.is_private(one)}
        nodes: dict[Node, None] = {}  # In order.
        writers: dict[Tensor, Elementwise] = {}
        for node in block:
            pending = node.own_reads
            while pending:
                if (producer := writers.get(pending.pop())) and (fused := fuse(producer, node)):
                    del nodes[producer], writers[producer.output]
                    fused.origins = producer.origins | node.origins
                    node, pending = fused, fused.reads
            nodes[node] = None
            if isinstance(node, Elementwise) and node.output in local:
                writers[node.output] = node
        block[:] = nodes


def _with_producer(producer: Elementwise, program: Node) -> RowProgram | None:
    if not (isinstance(program, RowProgram) and isinstance(producer, Compute)):
        return None
    if not _is_light(producer) or (_is_irregular(producer) and _overlaps(producer, program)):
        return None
    program.rewrite(functools.partial(inline, producer.output, producer.axes, producer.value))
    return program


def _with_consumer(program: Elementwise, consumer: Node) -> RowProgram | None:
    if not isinstance(program, RowProgram):
        return None
    if isinstance(consumer, Compute) and consumer.corner is None:
        return _continued(program, as_banded(consumer) or consumer)
    return _continued(program, consumer) if isinstance(consumer, RowProgram) else None


def _is_light(node: Compute) -> bool:
    parts = walk([node.value], lambda part: not isinstance(part, Load))
    steps = [one for one in parts if one.operands and one.dtype is not INDEX]
    is_plain = not reductions_in(node.value) and not any(one.opcode in FUNCTIONS for one in steps)
    return node.corner is None and is_plain and len(steps) <= _MOST_REPEATED_OPERATIONS


def _is_irregular(node: Compute) -> bool:
    """Whether its loads are padded or mirrored, so that vectors would take them lane by lane."""
    return any(
        one.guard is not TRUE
        or any(index.stride_along(at, axis) is None for at in one.indices for axis in at.variables)
        for one in loads_in(node.value)
    )


def _overlaps(producer: Compute, program: RowProgram) -> bool:
    """Whether rows may share elements, as frames do."""
    indices = (at for one in _loads_of(producer.output, program) for at in one.indices)
    return any(len(at.variables) > 1 for at in indices)


def _loads_of(tensor: Tensor, node: Node) -> list[Load]:
    return [one for one in find_all(Load, *node.expressions) if one.source is tensor]


def _continued(program: RowProgram, consumer: Elementwise) -> RowProgram | None:
    """One program for both, if each of the consumer's rows reads a row of its own."""
    loads = _loads_of(program.output, consumer)
    places = [
        at for at, axis in enumerate(program.axes) if axis in program.rows and axis is not ZERO
    ]
    row, *others = {tuple(one.indices[at] for at in places) for one in loads}
    rows = tuple(axis for axis in consumer.axes if any(axis in at.variables for at in row))
    if (
        others
        or any(one.guard is not TRUE for one in loads)
        or not _suits(program, consumer, row, rows)
    ):
        return None
    point = dict(zip((program.axes[at] for at in places), row, strict=True))
    sweeps, value = list(program.sweeps), program.value
    if reductions_in(value) or isinstance(consumer, RowProgram):  # It would be repeated.
        sweep, value = _kept(program, places)
        sweeps.append(sweep)
    sweeps = [sweep.rewritten(lambda root: bind(root, point)) for sweep in sweeps]
    consumer.rewrite(functools.partial(inline, program.output, program.axes, value))
    sweeps += consumer.sweeps if isinstance(consumer, RowProgram) else []
    return RowProgram(consumer.output, consumer.axes, consumer.value, rows, sweeps)


def _suits(program: RowProgram, consumer: Elementwise, row: Indices, rows: Indices) -> bool:
    if any(at.sources or not at.variables <= set(rows) for at in row):
        return False
    if isinstance(consumer, RowProgram):
        return set(rows) == set(consumer.rows) - {ZERO} and _points(rows) <= _points(program.rows)
    reductions = reductions_in(consumer.value)
    terms = max([_points(one.axes) for one in reductions], default=1)
    return (
        _points(rows) <= _points(program.rows)
        and _points(consumer.axes) * terms <= _MOST_GROWTH * _points(program.axes)
        and not any(map(as_contraction, reductions))
    )


def _kept(program: RowProgram, places: list[int]) -> tuple[Sweep, Expression]:
    """A sweep that stores a row of the result in a private tensor, and an element of that."""
    output = program.output
    inner = [at for at in range(output.rank) if at not in places]
    tensor = Tensor(f"{output.name}_row", output.dtype, tuple(output.shape[at] for at in inner))
    old, new = [program.axes[at] for at in inner], axes_for(tensor.shape, "s")
    value = bind(
        program.value, {one: at for one, at in zip(old, new, strict=True) if one is not ZERO}
    )
    return Sweep(new, (tensor[new],), (value,)), load(tensor, old)


def _points(axes: Iterable[Expression]) -> int:
    return estimate(points_in(axes), {}, otherwise=_LONG_SIGNAL)
