"""Locality-sensitive hashing of numbers, which rests on FarmHash's 64-bit fingerprint."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.compiler.frontends.tflite.call import TfliteCall, operator
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import cast, reduce, reinterpret
from bevel.compiler.ir.expression import Expression, Reduction
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import movement
from bevel.errors import ModelError, UnsupportedError
from bevel.support.types import BOOL, FLOAT64, INT32, INT64, UINT64

_K1, _K2 = 0xB492B66FBE98F273, 0x9AE16A3B2F90404F  # As FarmHash names its primes.
_LONGEST_ITEM = 28  # In bytes. After the seed's 4, FarmHash would change its method.


def _turned(x: Expression, count: int) -> Expression:
    return x >> count | x << 64 - count


def _mixed(first: Expression, second: Expression, factor: int) -> Expression:
    for _ in range(2):
        product = (first ^ second) * factor
        first = product ^ product >> 47
    return first * factor


def _fingerprint(octets: Sequence[Expression]) -> Expression:
    """Of 4 to 32 bytes, each in a uint64."""
    count, factor = len(octets), _K2 + 2 * len(octets)

    def word(start: int, size: int = 8) -> Expression:
        first, *others = (one << 8 * n for n, one in enumerate(octets[start:][:size]))
        return sum(others, first)

    if count < 8:
        return _mixed((word(0, 4) << 3) + count, word(-4, 4), factor)
    if count <= 16:
        head, tail = word(0) + _K2, word(-8)
        return _mixed(
            _turned(tail, 37) * factor + head, (_turned(head, 25) + tail) * factor, factor
        )
    head, second, tail = word(0) * _K1, word(8), word(-8) * factor
    left = _turned(head + second, 43) + _turned(tail, 30) + word(-16) * _K2
    return _mixed(left, head + _turned(second + _K2, 18) + tail, factor)


def _octets(x: Expression) -> list[Expression]:
    bits = cast(reinterpret(x, x.dtype.as_integer(signed=False)), UINT64)
    return [bits >> 8 * n & 255 for n in range(x.dtype.size)]


def _scores(call: TfliteCall) -> Tensor:
    """For each seed, the weighted sum of its fingerprints with all the items."""
    builder, seeds, x = call.builder, call[0], call.stored(1)
    width = index.product(x.shape[1:]).known
    if call.value(1).record.type != str(x.dtype) or x.dtype is BOOL:
        raise UnsupportedError(f"it is not supported for {call.value(1).record.type}")
    if width is None or width * x.dtype.size > _LONGEST_ITEM:
        raise UnsupportedError(f"its items must have a fixed size of at most {_LONGEST_ITEM} bytes")
    rows, item = movement.reshape(builder, x, [x.shape[0], width]), builder.axis(x.shape[0])
    if weights := call.optional(2) and call[2]:
        builder.require_same_shape(weights.shape, x.shape[:1])

    def score(at: Indices) -> Expression:
        numbers = seeds[at], *(rows[item, n] for n in range(width))
        signed = cast(_fingerprint([one for each in numbers for one in _octets(each)]), INT64)
        term = cast(signed, FLOAT64) * (cast(weights[item], FLOAT64) if weights else 1)
        return reduce(Reduction.SUM, term, [item])

    return builder.compute(seeds.shape, score)


@operator("LSH_PROJECTION")
def _project(call: TfliteCall) -> Tensor:
    """The dense form lists the bits. The sparse one numbers each hash's bucket among all."""
    builder, bits = call.builder, call.map(lambda one: cast(one > 0, INT32), _scores(call))
    hashes, count = bits.shape
    if not call.choice("Type", {1: True, 2: False}):
        return movement.reshape(builder, bits, [bits.size])
    if int(count) > 31:
        raise ModelError(f"the numbers of its buckets cannot have {count} bits")
    bit = builder.axis(count)

    def bucket(at: Indices) -> Expression:
        term = bits[at[0], bit] << cast(count - 1 - bit, INT32)
        return reduce(Reduction.SUM, term, [bit]) + (cast(at[0], INT32) << int(count))

    return builder.compute([hashes], bucket)
