"""Storage on a microcontroller: one arena of a fixed size, with the inputs and outputs in it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bevel.compiler.backends.common.context import Context
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.mcu.accesses import overlap_of
from bevel.compiler.backends.mcu.overlap import Overlap, Sharing, plan_overlapping
from bevel.compiler.backends.mcu.refusals import refuse_unfixed, require_arena
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Graph, Loop, Tensor
from bevel.compiler.ir.loops import Address, Area
from bevel.compiler.lowering.arena import Lifetime
from bevel.compiler.lowering.steps import BlockEnd, LoweredCall, Step
from bevel.compiler.lowering.storage import Storage, lifetimes_of


class StaticStorage(Storage):
    is_static = True

    def __init__(self, graph: Graph, steps: Sequence[Step], context: Context) -> None:
        self._calls = {at: step for at, step in enumerate(steps) if isinstance(step, LoweredCall)}
        super().__init__(graph, steps, context)

    def _place(self, graph: Graph, steps: Sequence[Step], context: Context) -> None:
        found = lifetimes_of(steps, graph.inputs.values())
        spans = {tensor: span for tensor, span in found.items() if tensor not in graph.state}
        for tensor in graph.outputs.values():
            spans[tensor] = spans[tensor][0], len(steps)
        self._refuse_unfixed()
        owners: list[Tensor | LoweredCall] = [*spans, *self._calls.values()]
        self._lifetimes = [
            *(Lifetime(int(self._aligned_size(one)), *span) for one, span in spans.items()),
            *(Lifetime(self._scratch_bytes(call), at, at) for at, call in self._calls.items()),
        ]
        numbers = {owner: number for number, owner in enumerate(owners)}
        self._sharings = dict(self._find_sharings(steps, spans, numbers))
        layout = plan_overlapping(self._lifetimes, self._sharings, self._alignment)
        self.typical_arena_bytes, self._offsets = layout.size, layout.offsets
        require_arena(layout.size)
        places = [Address(Area.ARENA, offset=constant(offset)) for offset in layout.offsets]
        self._addresses |= {tensor: places[numbers[tensor]] for tensor in spans}
        self._scratch = {call: places[numbers[call]] for call in self._calls.values()}
        self._backwards = {self._calls[at]: self._sharings[at].group for at in layout.backwards}

    def lay_out_arena(self, emitter: Emitter) -> Expression:
        return constant(self.typical_arena_bytes)

    def scratch_of(self, call: LoweredCall) -> Address | None:
        return self._scratch[call] if self._scratch_bytes(call) else None

    def backwards(self, call: LoweredCall) -> int:
        return self._backwards.get(call, 0)

    def bytes_in_use(self) -> Iterator[int]:
        """Of the arena, during each call."""
        born = sorted(zip(self._lifetimes, self._offsets, strict=True), key=lambda x: -x[0].first)
        alive: list[tuple[Lifetime, int]] = []
        for step in self._calls:
            while born and born[-1][0].first <= step:
                alive.append(born.pop())
            alive = [pair for pair in alive if pair[0].last >= step]
            total = reached = 0
            for start, end in sorted((offset, offset + one.size) for one, offset in alive):
                total, reached = total + max(end - max(start, reached), 0), max(reached, end)
            yield total

    def _scratch_bytes(self, call: LoweredCall) -> int:
        return -(-int(call.kernel.scratch_bytes) // self._alignment) * self._alignment

    def _refuse_unfixed(self) -> None:
        """The graph does not show the copies and the tasks that a generator chooses."""
        for call in self._calls.values():
            if call.output.size.known is None or call.kernel.tasks.known is None:
                refuse_unfixed(call.origins)

    def _find_sharings(
        self,
        steps: Sequence[Step],
        spans: dict[Tensor, tuple[int, int]],
        numbers: dict[Tensor | LoweredCall, int],
    ) -> Iterator[tuple[int, Sharing]]:
        """For calls outside loops that start their output, and are the last to read a tensor."""
        depth = 0
        for at, step in enumerate(steps):
            is_loop_end = isinstance(step, BlockEnd) and isinstance(step.owner, Loop)
            depth += isinstance(step, Loop) - is_loop_end
            if depth or not isinstance(step, LoweredCall) or spans.get(step.output, (-1,))[0] != at:
                continue
            read = (one for one in step.operands[1:] if isinstance(one, Tensor))
            dying = [one for one in read if one in spans and spans[one][1] == at]
            if found := overlap_of(step, [one for one in dying if one is not step.output]):
                group, overlaps = found
                by_number: dict[int, Overlap] = {numbers[one]: overlaps[one] for one in overlaps}
                yield at, Sharing(numbers[step.output], by_number, group)
