"""Operators that draw random numbers. From the same seed, they draw what LiteRT does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.frontends.tflite.records import OperatorRecord
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, maximum, select
from bevel.compiler.ir.expression import Expression, constant
from bevel.compiler.ir.graph import Indices, Shape, Tensor
from bevel.compiler.ops import control, elementwise, random
from bevel.compiler.ops.counter_based import philox, threefry
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64

DRAWING = ("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM")
_SEEDS = ("Seed", "Seed2")

Stream = Callable[[Expression], Expression]  # From a position to a uint32.


def is_unseeded(record: OperatorRecord) -> bool:
    return record.kind in DRAWING and record.options.keys().isdisjoint(_SEEDS)


def _stream(
    call: TfliteCall,
    count: Expression,
    width: int,
    block: Callable[[Expression], Sequence[Expression]],
) -> Stream:
    """Of `count` words, which come in numbered blocks of `width`."""

    def word(at: Indices) -> Expression:
        result, *others = block(cast(at[0], UINT64))
        for number, other in enumerate(others, 1):
            result = select(at[1] >= number, other, result)
        return result

    words = call.builder.compute([index.ceiling_divide(count, width), width], word)
    return lambda position: words[position // width, position % width]


def _seeded_stream(call: TfliteCall, count: Expression, blocks_spent: Expression) -> Stream:
    """Each run goes on where the last one ended. LiteRT reads 32 bits of each seed."""
    builder, spent = call.builder, call.builder.state(UINT64, [])
    seeds = [(call.option(one) + 2**31) % 2**32 - 2**31 for one in _SEEDS]
    key, high = (constant(one % 2**64, UINT64) for one in seeds)
    if not any(seeds):
        key, high = builder.graph.entropy[()], high + len(builder.graph.state)
    first = control.snapshot(builder, spent)
    control.overwrite(builder, spent, call.map(lambda one: one + cast(blocks_spent, UINT64), first))
    return _stream(call, count, 4, lambda number: philox(key, first[()] + number, high))


def _fraction(word: Expression) -> Expression:
    return cast(cast(word & 2**23 - 1, INT32), FLOAT32) * 2.0**-23


def _joined(high: Expression, low: Expression) -> Expression:
    return cast(high, UINT64) << 32 | cast(low, UINT64)


def _by_position(call: TfliteCall, shape: Shape, element: Stream) -> Tensor:
    return call.builder.compute(shape, lambda at: element(index.flatten(at, shape)))


@operator("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def _reals(call: TfliteCall) -> Tensor:
    shape = tuple(map(call.builder.dimension, call.sizes(0)))
    blocks = index.ceiling_divide(index.product(shape), 4)
    stream = _seeded_stream(call, blocks * 4, blocks)

    def normal(position: Expression) -> Expression:
        """By the Box-Muller transform, of each pair of words."""
        size, turn = (_fraction(stream(position // 2 * 2 + one)) for one in (0, 1))
        radius = elementwise.square_root(elementwise.log(maximum(size, 1e-7)) * -2)
        angle = turn * math.tau
        return radius * select(position % 2 < 1, elementwise.sine(angle), elementwise.cosine(angle))

    if call.operator == "RANDOM_UNIFORM":
        return _by_position(call, shape, lambda position: _fraction(stream(position)))
    return _by_position(call, shape, normal)


@operator("MULTINOMIAL")
def _multinomial(call: TfliteCall) -> Tensor:
    (batch, _), (samples,) = call[0].shape, map(call.builder.dimension, call.sizes(1))
    spent = batch * index.ceiling_divide(samples, 4) * 2048
    stream = _seeded_stream(call, batch * samples * 2, spent)

    def uniform(position: Expression) -> Expression:
        bits = _joined(stream(position * 2) & 2**20 - 1, stream(position * 2 + 1))
        return cast(cast(bits, INT64), FLOAT64) * 2.0**-52

    draws = _by_position(call, (batch, samples), uniform)
    classes = random.classes_for(call.builder, call[0], draws)
    return call.map(lambda one: cast(one, call.output.dtype), classes)


@operator("STABLEHLO_RNG_BIT_GENERATOR")
def _bits(call: TfliteCall) -> list[Tensor]:
    """Its state is a key and a counter, and comes out again with the counter moved on."""
    state, output = call.builder.elements(call[0]), call.outputs[1]
    width = call.choice("Algorithm", {0: 4, 1: 4, 2: 2})
    if call[0].dtype is not UINT64 or len(state) not in (2, 2 + (width == 4)):
        raise ModelError("its state does not fit its algorithm")
    if not output.dtype.is_integer or output.dtype.size < UINT32.size:
        raise UnsupportedError(f"it is not supported for {output.type}")
    (key, first, *rest), words = state, output.dtype.size // UINT32.size
    count = constant(math.prod(output.shape) * words)

    def block(number: Expression) -> Sequence[Expression]:
        counter = first + number
        return (
            philox(key, counter, rest[0] if rest else key) if width == 4 else threefry(key, counter)
        )

    def element(position: Expression) -> Expression:
        low = stream(position * words)
        return cast(_joined(stream(position * 2 + 1), low) if words == 2 else low, output.dtype)

    stream = _stream(call, count, width, block)
    following = [key, first + int(index.ceiling_divide(count, width)), *rest]
    return [
        call.builder.from_elements(following, call[0].shape),
        _by_position(call, tuple(map(constant, output.shape)), element),
    ]
