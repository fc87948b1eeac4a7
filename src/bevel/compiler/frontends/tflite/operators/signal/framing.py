"""Operators that keep samples from one run for the next. A frame that is not ready is zeros."""

from __future__ import annotations

from collections.abc import Callable

from bevel.compiler.frontends.tflite.call import TfliteCall
from bevel.compiler.frontends.tflite.operators.signal.operands import (
    fixed,
    memory,
    operand,
    setting,
    signal_operator,
)
from bevel.compiler.ir.arithmetic import cast, clamp, load, minimum, select
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import control, movement
from bevel.errors import ModelError
from bevel.support.types import FLOAT32, INT16, INT32


def _after_history(call: TfliteCall, x: Tensor, length: int) -> Tensor:
    """The last samples of earlier runs, which at first are zeros, and then `x`."""
    if not length:
        return x
    builder, axis = call.builder, x.rank - 1
    history = memory(call, "history", x.dtype, [*x.shape[:-1], length])
    joined = movement.concatenate(builder, [control.snapshot(builder, history), x], axis)
    latest = movement.narrow(builder, joined, axis, x.shape[-1], constant(length))
    control.overwrite(builder, history, latest)
    return joined


def _counted(call: TfliteCall, following: Callable[[Expression], Expression]) -> Expression:
    """What a counter held before this run. It starts at 0."""
    counter = memory(call, "count", INT32, [])
    before = control.snapshot(call.builder, counter)
    control.overwrite(call.builder, counter, call.map(following, before))
    return before[()]


@signal_operator("Delay")
def _delay(call: TfliteCall) -> Tensor:
    x = operand(call, 0, INT16)
    joined = _after_history(call, x, setting(call, "delay_length"))
    return movement.narrow(call.builder, joined, x.rank - 1, 0, x.shape[-1])


@signal_operator("Framer")
def _frames(call: TfliteCall) -> list[Tensor]:
    """A frame for each step of samples, and whether all of them are ready."""
    builder, x, is_prefilled = call.builder, operand(call, 0, INT16), call.field("prefill")
    step = setting(call, "frame_step", 1)
    size = setting(call, "frame_size", step if is_prefilled else 1)
    count, rest = divmod(fixed(x.shape[-1]), step)
    if rest or not count:
        raise ModelError(f"steps of {step} do not fill {x.shape[-1]} samples")
    early = 0 if is_prefilled else (size - 1) // step  # The steps before the first frame.
    joined = _after_history(call, x, size - step if is_prefilled else early * step)
    seen = _counted(call, lambda old: minimum(old + count, early))

    def element(at: Indices) -> Expression:
        *row, frame, sample = at
        return select(seen + cast(frame, INT32) >= early, joined[(*row, frame * step + sample)], 0)

    frames = builder.compute([*x.shape[:-1], count, size], element)
    return [frames, builder.compute([], lambda _: seen >= early)]


@signal_operator("Stacker")
def _stack(call: TfliteCall) -> list[Tensor]:
    """A frame between its neighbours, every few runs. The first stands for those before it."""
    builder, x = call.builder, operand(call, 0, INT16, rank=1)
    channels = setting(call, "num_channels", 1)
    builder.require_same_shape(x.shape, (constant(channels),))
    left, right = (setting(call, f"stacker_{side}_context") for side in ("left", "right"))
    step = setting(call, "stacker_step", 1, frames := left + right + 1)
    # It counts the runs up to the first result, and then goes round a step.
    runs = _counted(call, lambda old: select(old < right + step, old, right) + 1)
    is_ready = runs.equals(right) | runs.equals(right + step)
    state = memory(call, "frames", INT16, [frames, channels])
    before = control.snapshot(builder, state)

    def element(at: Indices) -> Expression:
        kept = load(before, (at[0] + 1, at[1]), is_old := at[0] + 1 < frames)
        return select(is_old & (runs > 0), kept, x[at[1]])

    control.overwrite(builder, state, stack := builder.compute(state.shape, element))
    flat = movement.reshape(builder, stack, [stack.size])
    return [
        call.map(lambda one: select(is_ready, one, 0), flat),
        builder.compute([], lambda _: is_ready),
    ]


@signal_operator("OverlapAdd")
def _overlap_add(call: TfliteCall) -> Tensor:
    """In int16 each sum saturates, so the frames are added in order."""
    builder, x = call.builder, operand(call, 0, INT16, FLOAT32)
    if x.rank < 2:
        raise ModelError("its input needs an axis of frames and an axis of samples")
    *rows, count, size = x.shape
    step, axis = setting(call, "frame_step", 1, fixed(size)), len(rows)

    def add(left: Expression, right: Expression) -> Expression:
        if x.dtype.is_float:
            return left + right
        return cast(
            clamp(cast(left, INT32) + cast(right, INT32), INT16.lowest, INT16.highest), INT16
        )

    def add_frame(frame: Expression, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        total = call.map(add, carried[0], movement.pick(builder, x, axis, frame))
        later = builder.compute(
            total.shape, lambda at: load(total, (*at[:-1], at[-1] + step), at[-1] + step < size)
        )
        return [later], [movement.narrow(builder, total, axis, 0, constant(step))]

    state = memory(call, "sums", x.dtype, [*rows, size])
    (pending,), (steps,) = control.repeat(builder, count, [state], add_frame)
    control.overwrite(builder, state, pending)
    by_row = movement.transpose(builder, steps, [*range(1, axis + 1), 0, axis + 1])
    return movement.reshape(builder, by_row, [*rows, count * step])
