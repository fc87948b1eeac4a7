"""A list of positions with integer keys, and its stable sort.

Both ways to sort count, and then move each entry straight to its place in a second list. Neither
branches on a key, so no order of the data is slow. A short list counts the smaller keys of each
entry, in vectors. A long one takes a radix sort, over those digits that its keys' range has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.ir import index
from bevel.compiler.ir.arithmetic import (
    broadcast,
    cast,
    maximum,
    minimum,
    reinterpret,
    select,
)
from bevel.compiler.ir.expression import ZERO, Expression, constant
from bevel.compiler.ir.loops import Buffer
from bevel.support.types import INDEX, INT32, DataType

# Up to so many vectors of keys, comparing all pairs is faster than a radix sort.
_MOST_VECTORS_COMPARED = 32

Allocate = Callable[[DataType, Expression], Buffer]


class Candidates:
    def __init__(
        self,
        emitter: Emitter,
        allocate: Allocate,
        capacity: Expression,
        key_type: DataType,
        position_type: DataType,
    ) -> None:
        self._emitter, isa = emitter, emitter.target.isa
        # A microcontroller has little stack for the counts, and little flash for copies of code.
        self._digit_bits, self._batch = (5, 1) if emitter.target.is_bare_metal else (8, 4)
        is_wide = isa.has_vectors and index.bounds(capacity)[1] > isa.lanes
        self._lanes = Lanes.full(isa.lanes * (2 if is_wide else 1))
        self._capacity, self._room = capacity, self._in_vectors(capacity)
        fitting = _MOST_VECTORS_COMPARED * isa.lanes * INT32.size // key_type.size
        self._most_compared = min(fitting, 2**self._digit_bits)
        # Each has two halves, of which one is in use.
        self._keys = allocate(key_type, 2 * self._room)
        self._positions = allocate(position_type, 2 * self._room)
        self._front, self.length = emitter.counter("front"), emitter.counter("length")

    def append(self, key: Expression, position: Expression) -> None:
        self._put(self._front + self.length, key, cast(position, self._positions.dtype))
        self._emitter.assign(self.length, self.length + 1)

    def position(self, entry: Expression) -> Expression:
        return cast(self._positions.read(self._front + entry), INDEX)

    def sort(self) -> None:
        """By ascending keys."""
        most = self._most_compared
        for is_short in self._emitter.branch((self._capacity <= most) | (self.length <= most)):
            (self._sort_by_ranks if is_short else self._sort_by_digits)()

    def _sort_by_ranks(self) -> None:
        emitter, lanes = self._emitter, self._lanes
        size = int(self._in_vectors(min(index.bounds(self._capacity)[1], self._most_compared)))
        ranks, places = (emitter.temporary(name, INT32, size, None) for name in ("ranks", "places"))
        steps = index.ceiling_divide(self.length, lanes.width)
        for step in emitter.loop("step", size // lanes.width, 0, steps):
            first = step * lanes.width
            own = emitter.let(lanes.vectorize(self._key(first + lanes.position)), "keys")
            rank = emitter.mutable(broadcast(constant(0, INT32), lanes.width), "rank")
            for other in emitter.loop("other", size, 0, self.length):
                emitter.assign(rank, rank - select(self._key(other) < own, constant(-1, INT32), 0))
            emitter.store(ranks, first, rank)
            emitter.store(places, first, lanes.vectorize(cast(first + lanes.position, INT32)))
        self._distribute(places, lambda entry: cast(ranks.read(entry), INDEX))

    def _sort_by_digits(self) -> None:
        emitter, unsigned = self._emitter, self._keys.dtype.as_integer(signed=False)
        least, most = self._range()
        rest = emitter.mutable(reinterpret(most - least, unsigned), "rest")
        shift = emitter.mutable(constant(0, unsigned), "shift")

        def digit(entry: Expression) -> Expression:
            excess = reinterpret(self._key(entry) - least, unsigned)
            return cast(cast(excess >> shift, INT32) & 2**self._digit_bits - 1, INDEX)

        for _ in emitter.loop_while(~rest.equals(0)):
            self._distribute(self._first_places(digit), digit)
            emitter.assign(rest, rest >> self._digit_bits)
            emitter.assign(shift, shift + self._digit_bits)

    def _range(self) -> tuple[Expression, Expression]:
        emitter = self._emitter
        least, most = (emitter.mutable(self._key(ZERO), name) for name in ("least", "most"))
        for entry in emitter.loop("entry", self._capacity, 0, self.length):
            key = emitter.let(self._key(entry), "key")
            emitter.assign(least, minimum(least, key))
            emitter.assign(most, maximum(most, key))
        return least, most

    def _first_places(self, digit: Callable[[Expression], Expression]) -> Buffer:
        """For each digit, how many entries have a smaller one."""
        emitter, radix, width = self._emitter, 2**self._digit_bits, self._lanes.width
        places = emitter.temporary("places", self._positions.dtype, radix, None)
        zero = constant(0, places.dtype)
        for step in emitter.loop("step", radix // width):
            emitter.store(places, step * width, broadcast(zero, width))
        for entries in self._batches():
            for own in [emitter.let(digit(entry), "digit") for entry in entries]:
                emitter.store(places, own, places.read(own) + 1)
        total = emitter.mutable(zero, "total")
        for own in emitter.loop("digit", radix):
            count = emitter.let(places.read(own), "count")
            emitter.store(places, own, total)
            emitter.assign(total, total + count)
        return places

    def _distribute(self, places: Buffer, bucket: Callable[[Expression], Expression]) -> None:
        """Moves each entry to its bucket's next place, in the other half."""
        emitter = self._emitter
        back = emitter.let(self._room - self._front, "back")
        for entries in self._batches():
            moves = []
            for own in [emitter.let(bucket(entry), "bucket") for entry in entries]:
                moves.append(emitter.let(places.read(own), "place"))
                emitter.store(places, own, moves[-1] + 1)
            keys = [emitter.let(self._key(entry), "key") for entry in entries]
            positions = [emitter.let(self._positions.read(self._front + one)) for one in entries]
            for place, key, position in zip(moves, keys, positions, strict=True):
                self._put(back + cast(place, INDEX), key, position)
        emitter.assign(self._front, back)

    def _batches(self) -> Iterator[list[Expression]]:
        """Loops over the entries, a few at a time, so that loads need not wait behind stores."""
        size, whole = self._batch, self.length // self._batch
        for batch in self._emitter.loop("batch", self._capacity, 0, whole):
            yield [batch * size + number for number in range(size)]
        for entry in self._emitter.loop("entry", self._capacity, whole * size, self.length):
            yield [entry]

    def _key(self, entry: Expression) -> Expression:
        return self._keys.read(self._front + entry)

    def _put(self, place: Expression, key: Expression, position: Expression) -> None:
        self._emitter.store(self._keys, place, key)
        self._emitter.store(self._positions, place, position)

    def _in_vectors(self, count: Expression | int) -> Expression:
        return index.ceiling_divide(count, self._lanes.width) * self._lanes.width
