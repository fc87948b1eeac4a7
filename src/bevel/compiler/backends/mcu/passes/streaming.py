"""Streams a run of layers line by line, where their whole feature maps would not fit in memory.

Each layer works out a line as soon as those that it reads are there, into a line buffer that
holds just the lines still needed. Nothing is worked out twice.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bevel.compiler.ir.expression import (
    Expression,
    Load,
    constant,
    find_all,
    symbol,
    symbols_in,
)
from bevel.compiler.ir.graph import Compute, Graph, If, Loop, Measure, Node, Tensor, tensor_of
from bevel.compiler.ir.rewrite import estimate
from bevel.compiler.ir.uses import Uses
from bevel.compiler.passes.slicing import Ring, outermost_axis, receptive_field, sliced
from bevel.support import limits

_LONGEST_RUN = 32


@dataclass
class _Stage:
    """Line `n` of the node is worked out in round `delay + n * period`."""

    node: Compute
    side: int  # The axis of its lines.
    period: int = 1
    delay: int = 0
    held: int = 1  # How many lines its readers so far need at once.

    @property
    def lines(self) -> int:
        return int(self.node.output.shape[self.side])


class Streamer:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, graph.nodes
        self._writers = Uses(graph.nodes).writers
        self._spans = dict.fromkeys(graph.inputs.values(), (-1, -1))
        for at, node in enumerate(graph.nodes):
            for tensor in (*node.reads, *node.writes):
                if not tensor.is_constant and tensor not in graph.state:
                    self._spans[tensor] = self._spans.get(tensor, (at,))[0], at
        for tensor in graph.outputs.values():
            self._spans[tensor] = self._spans[tensor][0], len(graph.nodes)
        self._entering = self._bytes_entering()
        self._runs = [list(self._runs_from(start)) for start in range(len(graph.nodes))]
        peaks = [0] + [2**63] * len(graph.nodes)
        for start, runs in enumerate(self._runs):
            for end, size in runs:
                peaks[end] = min(peaks[end], max(peaks[start], size))
        self.least = peaks[-1]  # An estimate of the smallest arena.

    def within(self, size: int) -> Graph:
        """The graph that streams fewest layers, and is estimated to need at most `size` bytes."""
        best: dict[int, tuple[int, int]] = {0: (0, 0)}  # By end: layers streamed, and last start.
        for start, runs in enumerate(self._runs):
            for end, needed in runs if start in best else ():
                count = best[start][0] + (end - start) * (end - start > 1)
                if needed <= max(size, self.least) and count < best.get(end, (math.inf,))[0]:
                    best[end] = count, start
        nodes, end = list[Node](), len(self._nodes)
        while end:
            start = best[end][1]
            nodes.append(self._nodes[start] if end - start == 1 else self._as_loop(start, end))
            end = start
        return replace(self._graph, nodes=nodes[::-1])

    def _bytes_entering(self) -> list[int]:
        """For each node, of the tensors that are alive as it starts."""
        changes = [0] * (len(self._nodes) + 2)
        for tensor, (first, last) in self._spans.items():
            changes[first + 1] += _bytes_of(tensor)
            changes[last + 1] -= _bytes_of(tensor)
        return list(itertools.accumulate(changes))

    def _runs_from(self, start: int) -> Iterator[tuple[int, int]]:
        """Where each ends, and the bytes that it needs. One node alone can write over an input."""
        node = self._nodes[start]
        born = sum(_bytes_of(one) for one in set(node.writes) if self._is_born(one, start))
        dying = (_bytes_of(one) for one in node.reads if self._spans.get(one, (0, -1))[1] == start)
        yield start + 1, self._entering[start] + born - min(born, max(dying, default=0))
        for stages in itertools.islice(self._stages_from(start), 1, _LONGEST_RUN):
            end = start + len(stages)
            tensors = (self._held(one, end) for one in stages.values())
            yield end, self._entering[start] + sum(map(_bytes_of, tensors))

    def _is_born(self, tensor: Tensor, at: int) -> bool:
        return self._spans.get(tensor, (-1,))[0] == at

    def _stages_from(self, start: int) -> Iterator[dict[Tensor, _Stage]]:
        """Yields those so far, by their outputs, after each node that can join."""
        stages: dict[Tensor, _Stage] = {}
        for node in self._nodes[start : start + _LONGEST_RUN]:
            if not (isinstance(node, Compute) and self._is_plain(node)):
                return
            if not (stage := _joining(node, stages)):
                return
            stages[node.output] = stage
            yield stages

    def _is_plain(self, node: Compute) -> bool:
        is_whole = (
            len(self._writers[node.output]) == 1 and not node.corner and node.output in self._spans
        )
        return is_whole and bool(node.output.size.known) and not symbols_in(node.value)

    def _ring(self, stage: _Stage, end: int) -> Ring | None:
        """None if the whole tensor is needed."""
        is_whole = self._spans[stage.node.output][1] >= end or stage.held >= stage.lines
        return None if is_whole else Ring(stage.node.output, stage.side, stage.held)

    def _held(self, stage: _Stage, end: int) -> Tensor:
        ring = self._ring(stage, end)
        return ring.tensor if ring else stage.node.output

    def _as_loop(self, start: int, end: int) -> Loop:
        stages = next(one for one in self._stages_from(start) if len(one) == end - start)
        rings = {tensor: ring for tensor, one in stages.items() if (ring := self._ring(one, end))}
        turn = symbol(f"round{start}", "the round", limits.OPEN_DIMENSION)
        body: list[Node] = []
        for number, stage in enumerate(stages.values(), start):
            line = symbol(f"line{number}", "the line", stage.lines - 1)
            elapsed = turn - stage.delay
            is_due = (elapsed >= 0) & (elapsed % stage.period).equals(0)
            is_due &= elapsed < stage.lines * stage.period
            steps = [
                Measure(line, elapsed // stage.period),
                sliced(stage.node, stage.side, line, rings),
            ]
            body.append(If(is_due, steps, rounds=constant(stage.lines)))
        rounds = max(one.delay + one.period * (one.lines - 1) + 1 for one in stages.values())
        kept = tuple(rings[one].tensor if one in rings else one for one in stages)
        return Loop(turn < rounds, turn, body, kept=kept)


def _bytes_of(tensor: Tensor) -> int:
    return estimate(tensor.size, {}) * tensor.stored.size


def _joining(node: Compute, stages: dict[Tensor, _Stage]) -> _Stage | None:
    """It also tells the earlier stages how many lines to hold."""
    loads = [one for one in find_all(Load, node.value) if one.source in stages]
    reads = [(stages[tensor_of(one)], one.indices[stages[tensor_of(one)].side]) for one in loads]
    side = _side_of(node, [position for _, position in reads])
    if side is None:
        return None
    stage, windows = _Stage(node, side), []
    for source, position in reads:
        if not (window := receptive_field(position, node.axes[side])):
            return None
        windows.append((source, source.period * window.stride, window.low, window.high))
    if len({period for _, period, _, _ in windows}) > 1:
        return None
    for source, period, _, high in windows:
        stage.period, stage.delay = period, max(stage.delay, source.delay + source.period * high)
    for source, _, low, _ in windows:
        source.held = max(source.held, (stage.delay - source.delay) // source.period - low + 1)
    return stage


def _side_of(node: Compute, positions: Sequence[Expression]) -> int | None:
    """The axis that picks the lines of earlier stages or, without any, the outermost."""
    if not positions:
        return outermost_axis(node.output)
    sides = [at for at, axis in enumerate(node.axes) if axis in positions[0].variables]
    return sides[0] if len(sides) == 1 else None
