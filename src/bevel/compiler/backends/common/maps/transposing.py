"""Loads and stores for a block of neighbouring points, where memory runs across the vector.

Each lane then has a short row of its own, with an element for each point. The rows move as vectors,
and are transposed in registers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from bevel.compiler.backends.common import shuffles
from bevel.compiler.backends.common.emitter import Emitter
from bevel.compiler.backends.common.vectors import Lanes
from bevel.compiler.ir import encodings, index
from bevel.compiler.ir.expression import ONE, Expression, Load, constant, walk
from bevel.compiler.ir.loops import Buffer
from bevel.support.types import INDEX


def vectorize_block(lanes: Lanes, values: Sequence[Expression]) -> list[Expression]:
    """As `lanes.vectorize` for each value."""
    alike: dict[object, dict[Expression, Load]] = defaultdict(dict)
    for load in walk(values, lambda node: node.dtype is not INDEX):
        if type(load) is Load and lanes.position not in load.guard.variables:
            alike[load.source, load.guard][load.offset] = load
    vectors: dict[Expression, Expression] = {}
    for loads in alike.values():
        for run in _runs(lanes, loads):
            if len(run) > 1 and (_is_dense(lanes, run[0], len(run)) or not lanes.cover(run[0])):
                columns = _load_run(lanes, loads[run[0]], len(run))
                vectors.update(zip(map(loads.__getitem__, run), columns, strict=True))
    return [lanes.vectorize(value, loaded=vectors) for value in values]


def store_block(
    emitter: Emitter, lanes: Lanes, buffer: Buffer, vectors: dict[Expression, Expression]
) -> None:
    """As `lanes.store` for each offset and its vector."""
    for run in _runs(lanes, vectors):
        if len(run) > 1:
            _store_run(emitter, lanes, buffer, run[0], [vectors[offset] for offset in run])
        else:
            lanes.store(emitter, buffer, run[0], vectors[run[0]])


def _runs(lanes: Lanes, offsets: Iterable[Expression]) -> Iterator[list[Expression]]:
    """All the offsets, in runs of consecutive ones that are worth moving together."""
    shifts: dict[Expression, list[int]] = defaultdict(list)
    for offset in offsets:
        if lanes.has_shuffles and lanes.is_scattered(offset):
            shift = index.terms_of(offset).get(ONE, 0)
            shifts[offset - shift].append(shift)
        else:
            yield [offset]
    for base, found in shifts.items():
        runs: list[list[int]] = []
        for shift in sorted(found):
            if not runs or runs[-1][-1] != shift - 1 or len(runs[-1]) == lanes.width:
                runs.append([])
            runs[-1].append(shift)
        yield from ([base + shift for shift in run] for run in runs)


def _is_dense(lanes: Lanes, offset: Expression, length: int) -> bool:
    """Whether each lane's row ends where the next one's begins."""
    return lanes.is_full and index.stride_along(offset, lanes.position) is constant(length)


def _load_run(lanes: Lanes, first: Load, length: int) -> list[Expression]:
    width = lanes.width
    if _is_dense(lanes, first.offset, length):
        starts = (lanes.at(first.offset, 0) + at * width for at in range(length))
        return shuffles.deinterleaved([lanes.load_from(first, start) for start in starts])
    row = Lanes(width, constant(length))
    rows = [row.load_from(first, start) for start in lanes.each(first.offset)]
    return shuffles.transposed(rows)[:length]


def _store_run(
    emitter: Emitter, lanes: Lanes, buffer: Buffer, first: Expression, columns: list[Expression]
) -> None:
    width, length = lanes.width, len(columns)
    # Encoded first, since narrow elements are the cheaper to move.
    columns = [emitter.let(encodings.encode(column, buffer.encoding)) for column in columns]
    if _is_dense(lanes, first, length):
        for at, vector in enumerate(shuffles.interleaved(columns)):
            emitter.store(buffer.raw, lanes.at(first, 0) + at * width, vector)
        return
    rows = shuffles.transposed(columns + columns[-1:] * (width - length))
    for number, row in enumerate(list(map(emitter.let, rows[: int(lanes.position.extent)]))):
        for _ in emitter.when(number < lanes.count):
            emitter.store(buffer.raw, lanes.at(first, number), row, length)
