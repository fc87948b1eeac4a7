"""The weights: every constant that a kernel reads, in the form and the order that it is read in."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from bevel.compiler.backends.common.nest import DerivedNest, Nest
from bevel.compiler.ir.blocks import BlockArray
from bevel.compiler.ir.encodings import encode
from bevel.compiler.ir.evaluate import evaluate_into
from bevel.compiler.ir.expression import Load, find_all, symbols_in
from bevel.compiler.ir.graph import Tensor, axes_for, points_in
from bevel.compiler.ir.loops import Buffer, buffer_of
from bevel.compiler.ir.rewrite import rewrite_loads
from bevel.compiler.lowering.nests import canonical
from bevel.support.machine import usable_cores
from bevel.support.types import Array, DataType


@dataclass(frozen=True)
class Packed:
    """A constant that a kernel wants in another form. It is worked out straight into its place."""

    nest: Nest
    sources: frozenset[tuple[Buffer, Tensor]]

    @classmethod
    def if_constant(cls, nest: Nest, sources: Mapping[Buffer, object]) -> Packed | None:
        known = {
            buffer: tensor
            for buffer, tensor in sources.items()
            if isinstance(tensor, Tensor) and buffer in nest.constants
        }
        if len(known) < len(sources) or symbols_in(nest.value, *nest.axes):
            return None
        if type(nest) is not Nest:
            return cls(nest, frozenset(known.items()))
        nest, names = _anonymous(nest)
        return cls(nest, frozenset((names[buffer], tensor) for buffer, tensor in known.items()))

    @property
    def size_in_bytes(self) -> int:
        return _bytes_for(int(points_in(self.nest.axes)), self.nest.output)

    def write(self, destination: Array) -> None:
        nest, sources = self.nest, dict(self.sources)
        stored = destination.view(nest.output.raw.dtype.numpy)
        if isinstance(nest, DerivedNest):
            source = replace(self, nest=nest.source)
            source.write(given := np.empty(source.size_in_bytes, np.uint8))
            given = given.view(nest.source.output.raw.dtype.numpy).reshape(nest.shape)
            stored[...] = nest.function(given).reshape(-1)
            return
        shaped = stored.reshape([int(axis.extent) for axis in nest.axes])
        flat = functools.cache(lambda buffer: _as_stored(sources[buffer]).reshape(-1))
        evaluate_into(shaped, encode(nest.value, nest.output.encoding), nest.axes, flat)


def _anonymous(nest: Nest) -> tuple[Nest, dict[Buffer, Buffer]]:
    """With buffers and axes named by position, so kernels that pack alike share the result."""
    sources = dict.fromkeys(map(buffer_of, find_all(Load, nest.value)))
    names = {one: one._replace(name=f"source_{at}") for at, one in enumerate(sources)}
    value = rewrite_loads(nest.value, lambda one: names[buffer_of(one)].read(one.offset, one.guard))
    output = nest.output._replace(name="packed")
    return canonical(Nest(output, nest.axes, nest.offset, value, frozenset())), names


Constant = Tensor | Packed | BlockArray


def _as_stored(tensor: Tensor) -> Array:
    return tensor.contents().transpose(tensor.order or range(tensor.rank))


class Weights:
    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self._offsets: dict[Constant, int] = {}
        self.size = 0

    def place(self, constant: Constant) -> int:
        """The offset in bytes. Each follows the one before, so prefetching runs on into it."""
        if constant not in self._offsets:
            self._offsets[constant] = self.size
            self.size += -(-_size_in_bytes(constant) // self._alignment) * self._alignment
        return self._offsets[constant]

    def bytes_of(self, operand: Constant) -> int:
        return _size_in_bytes(operand) if operand in self._offsets else 0

    @property
    def is_mostly_float(self) -> bool:
        floats = (one for one in self._offsets if _type_of(one).is_float)
        return 2 * sum(map(_size_in_bytes, floats)) > self.size

    def write(self, memory: Array) -> None:
        """On all cores, since NumPy lets go of the GIL."""

        def write_one(constant: Constant) -> None:
            destination = memory[self._offsets[constant] :][: _size_in_bytes(constant)]
            if isinstance(constant, Tensor):
                _write_plain(constant, destination)
            else:
                constant.write(destination)

        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(write_one, sorted(self._offsets, key=_size_in_bytes, reverse=True)))


def _write_plain(constant: Tensor, destination: Array) -> None:
    data, axes = _as_stored(constant), axes_for(constant.shape)
    shaped = destination.view(constant.stored.numpy).reshape(data.shape)
    if constant.encoding is None:
        shaped[...] = data
    else:
        ordered = [axes[at] for at in constant.order or range(constant.rank)]
        value = encode(constant[axes], constant.encoding)
        evaluate_into(shaped, value, ordered, lambda tensor: tensor.data)


def _size_in_bytes(constant: Constant) -> int:
    if not isinstance(constant, Tensor):
        return constant.size_in_bytes
    return _bytes_for(int(constant.size), constant)


def _bytes_for(count: int, like: Tensor | Buffer) -> int:
    return like.encoding.size_in_bytes(count) if like.encoding else count * like.dtype.size


def _type_of(constant: Constant) -> DataType:
    return constant.nest.output.dtype if isinstance(constant, Packed) else constant.dtype
