"""Depth-first fusion: a GEMM and the window that slides over its result, a line at a time.

A task is one line of the window's result. It first works out those lines of the GEMM that the
task before has not, into a line buffer in scratch memory. So the GEMM's result, the largest
tensor of a mobile network, never leaves the cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.maps import MapGenerator, MapSchedule
from bevel.compiler.backends.common.nest import GroupNest, Nest, Plan, normalize, parts_together
from bevel.compiler.backends.cpu.gemm import GemmGenerator
from bevel.compiler.backends.cpu.gemm_loops import GemmSchedule
from bevel.compiler.backends.cpu.tiling import as_tiled_gemm
from bevel.compiler.backends.cpu.winograd import as_window
from bevel.compiler.ir import loops
from bevel.compiler.ir.arithmetic import maximum, minimum
from bevel.compiler.ir.expression import (
    ZERO,
    Expression,
    Load,
    constant,
    find_all,
    symbol,
    symbols_in,
)
from bevel.compiler.ir.graph import Compute, Group, Tensor
from bevel.compiler.ir.loops import Buffer
from bevel.compiler.ir.remarks import holds, remark
from bevel.compiler.lowering.nests import nest_of
from bevel.compiler.passes.slicing import (
    ReceptiveField,
    Ring,
    outermost_axis,
    receptive_field,
    sliced,
)
from bevel.support import limits

_PRODUCED = symbol("produced_line", "a line", limits.OPEN_DIMENSION)
_CONSUMED = symbol("consumed_line", "a line", limits.OPEN_DIMENSION)
_FEWEST_LINES_AT_ONCE = 16  # Each new start works out the window's first lines again.


@dataclass(frozen=True)
class LineBufferNest(GroupNest):
    each_line: tuple[Nest, ...]  # The two parts, for one line each.
    window: ReceptiveField  # Of the second part, in the first.
    produced: int  # How many lines the GEMM has,
    consumed: int  # and the window.
    line_size: int  # Of the GEMM, in elements.


@dataclass(frozen=True)
class LineBufferSchedule:
    kind: ClassVar = "lines"
    rows: int  # Of the GEMM's microkernel.
    vectors: int
    vector_axis: int | None  # The rest are the window's.
    block_axis: int | None
    block: int


def line_buffer_nest(
    group: Group, parts: Sequence[Nest], buffers: dict[Tensor, Buffer], context: Context
) -> LineBufferNest | None:
    """None where the two nodes are better off apart."""
    (producer, consumer), cache = group.nodes, context.target.core.level_2_bytes
    tensor = producer.output
    if not (
        holds(tensor.size.is_constant, "no line buffer: the feature map has a dynamic shape")
        and holds(_bytes_of(tensor) > 1.5 * cache, "no line buffer: the feature map fits the cache")
        and holds(
            not as_window(parts[0], context), "no line buffer: Winograd takes the first layer"
        )
    ):
        return None
    side = outermost_axis(tensor) or 0
    if not (found := _sliding_window(producer, consumer, side)):
        remark("no line buffer: the consumer is not one window that slides down the lines")
        return None
    (axis, window), lines = found, int(tensor.shape[side])
    rings = {tensor: (ring := Ring(tensor, side, window.lines, window.low))}
    held = sum(_bytes_of(one) for one in producer.reads if one.data is not None)
    if not holds(
        held + _bytes_of(ring.tensor) <= cache // 2, "no line buffer: the lines are too long"
    ):
        return None
    nodes = sliced(producer, side, _PRODUCED, rings), sliced(consumer, axis, _CONSUMED, rings)
    each_line = tuple(nest_of(node, buffers | {ring.tensor: parts[0].output}) for node in nodes)
    if not holds(
        _needs_no_copies(each_line[0], context), "no line buffer: the GEMM copies an operand"
    ):
        return None
    sizes = lines, int(consumer.axes[axis].extent), int(tensor.size) // lines
    return LineBufferNest.of(parts, each_line, window, *sizes)


def _bytes_of(tensor: Tensor) -> int:
    return int(tensor.size) * tensor.stored.size


def _sliding_window(
    producer: Compute, consumer: Compute, side: int
) -> tuple[int, ReceptiveField] | None:
    """The consumer's axis that goes down the producer's lines, and which of those it reads."""
    reads = [one for one in find_all(Load, consumer.value) if one.source is producer.output]
    if len(reads) != 1 or any(one is not ZERO for one in producer.corner or ()):
        return None
    position = reads[0].indices[side]
    match [axis for axis in consumer.axes if axis in position.variables]:
        case [axis] if axis.extent.is_constant and (window := receptive_field(position, axis)):
            return consumer.axes.index(axis), window
    return None


def _needs_no_copies(nest: Nest, context: Context) -> bool:
    gemm = as_tiled_gemm(normalize(nest, context), context)
    if not gemm or gemm.preparations:
        return False
    return gemm.right.sources <= nest.constants and not symbols_in(gemm.right)


class LineBufferGenerator:
    def __init__(self, nest: LineBufferNest, context: Context) -> None:
        self._nest, self._target = nest, context.target
        first, window = (normalize(part, context) for part in nest.each_line)
        gemm = as_tiled_gemm(first, context)
        assert gemm
        self._gemm = GemmGenerator(gemm, context)
        self._window = MapGenerator(window, context)

    def schedules(self) -> Iterator[LineBufferSchedule]:
        for tile in self._gemm.schedules():
            for window in self._window.schedules():
                yield LineBufferSchedule(tile.rows, tile.vectors, **vars(window))

    def all_schedules(self) -> Iterator[LineBufferSchedule]:
        return self.schedules()

    def cost(self, schedule: LineBufferSchedule) -> float:
        (tile, window), nest = _parts(schedule), self._nest
        return self._gemm.cost(tile) * nest.produced + self._window.cost(window) * nest.consumed

    def build(self, schedule: LineBufferSchedule) -> Plan:
        (tile, each), nest, window = _parts(schedule), self._nest, self._nest.window
        emitter, held = Emitter(self._target, nest.output), nest.parts[0].output.raw
        plans = [self._gemm.build(tile), self._window.build(each)]
        names, preparations = parts_together(plans)
        ring = {held: emitter.temporary("ring", held.dtype, 0, ZERO)}

        def invoke(part: int, name: Expression, line: Expression) -> None:
            kernel = plans[part].kernel
            emitter.add(loops.Let(name, emitter.lower(line)))
            emitter.invoke(kernel, ring | names[part], ZERO, kernel.tasks)

        for (line,) in emitter.tasks([constant(nest.consumed)]):
            first = line * window.stride + window.low
            kept = minimum(line - loops.FIRST_TASK, 1) * max(window.lines - window.stride, 0)
            span = maximum(first + kept, 0), minimum(first + window.lines, nest.produced)
            for needed in emitter.loop("line", nest.produced, *span):
                invoke(0, _PRODUCED, needed)
            invoke(1, _CONSUMED, line)
        work = round(self.cost(schedule) / nest.consumed)
        ring_bytes = window.lines * nest.line_size * held.dtype.size
        kernel = emitter.kernel("lines", schedule, constant(nest.consumed), work, ring_bytes)
        return Plan(replace(kernel, fewest_tasks=_FEWEST_LINES_AT_ONCE), preparations)


def _parts(schedule: LineBufferSchedule) -> tuple[GemmSchedule, MapSchedule]:
    tile = GemmSchedule(schedule.rows, schedule.vectors, tiles_in_block=40)
    return tile, MapSchedule(schedule.vector_axis, schedule.block_axis, schedule.block)
