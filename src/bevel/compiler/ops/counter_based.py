"""The counter-based generators of Salmon et al. They go from uint64 operands to uint32 words."""

from __future__ import annotations

from bevel.compiler.ir.arithmetic import cast
from bevel.compiler.ir.expression import Expression
from bevel.support.types import UINT32, UINT64

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def _halves(x: Expression) -> tuple[Expression, Expression]:
    return cast(x, UINT32), cast(x >> 32, UINT32)


def philox(key: Expression, low: Expression, high: Expression) -> list[Expression]:
    """Philox4x32-10, of a counter in two halves."""
    (even, odd), words = _halves(key), [*_halves(low), *_halves(high)]
    for _ in range(10):
        first = _halves(cast(words[0], UINT64) * 0xD2511F53)
        second = _halves(cast(words[2], UINT64) * 0xCD9E8D57)
        words = [second[1] ^ words[1] ^ even, second[0], first[1] ^ words[3] ^ odd, first[0]]
        even, odd = even + 0x9E3779B9, odd + 0xBB67AE85
    return words


def threefry(key: Expression, counter: Expression) -> list[Expression]:
    """Threefry2x32-20."""
    (low, high), (left, right) = _halves(key), _halves(counter)
    keys = low, high, low ^ high ^ 0x1BD11BDA
    left, right = left + low, right + high
    for group in range(1, 6):
        for count in _ROTATIONS[1 - group % 2]:
            left += right
            right = (right << count | right >> 32 - count) ^ left
        left, right = left + keys[group % 3], right + keys[(group + 1) % 3] + group
    return [left, right]
