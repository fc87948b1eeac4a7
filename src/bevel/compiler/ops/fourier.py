"""The discrete Fourier transform, as GEMMs. A complex tensor has a last axis of 2."""

from __future__ import annotations

import math

import numpy as np

from bevel.compiler.ir.arithmetic import clamp, multiply_add, select
from bevel.compiler.ir.expression import ONE, Expression, Index, Reduction, coerce, constant
from bevel.compiler.ir.graph import Indices, Tensor
from bevel.compiler.ops import chirps, linear, movement
from bevel.compiler.ops.builder import Builder
from bevel.compiler.ops.elementwise import map_elements
from bevel.compiler.ops.reduction import reduce_axes
from bevel.support.types import Array

_LONGEST_WHOLE = 512  # A longer one is split into two factors, as by Cooley and Tukey.
_LONGEST_PRIME = 4096  # Past these, the tables would be too large.
_LONGEST = 2**24


def transform(builder: Builder, x: Tensor, wanted: Index, *, inverse: bool) -> Tensor:
    """The first frequencies of `x`, which is (rows, length, 1 or 2). It does not scale them."""
    length = x.shape[1].known
    if length is None or length > _LONGEST or not _has_small_factors(length):
        return chirps.transform(builder, x, coerce(wanted), inverse=inverse)
    return _by_matrices(builder, x, int(wanted), inverse=inverse)


def windowed(builder: Builder, x: Tensor, window: Tensor, wanted: Expression) -> Tensor:
    """As `transform`, of each row times a window.

    The side lobes of a level row, as in silence, are smaller than the rounding errors of its sums,
    and might cancel to a 0 that has no phase. So the level is taken out first, and its share comes
    from the window's exact spectrum. No sample grows by that, and a row that crosses 0 has none.
    """
    weights = movement.reshape(builder, window, [x.shape[1], 1])
    if window.data is None or x.shape[2] is not ONE:
        tapered = map_elements(builder, Expression.__mul__, x, weights)
        return transform(builder, tapered, wanted, inverse=False)
    low, high = (
        reduce_axes(builder, x, [1], one) for one in (Reduction.MINIMUM, Reduction.MAXIMUM)
    )
    levels = map_elements(builder, lambda least, most: clamp(0, least, most), low, high)
    rest = map_elements(builder, lambda one, level, by: (one - level) * by, x, levels, weights)
    exact = np.fft.fft(window.data.astype(np.float64).ravel())[: int(wanted)]
    lobes = builder.constant(np.stack([exact.real, exact.imag], 1).astype(x.dtype.numpy))
    return map_elements(
        builder, multiply_add, levels, lobes, transform(builder, rest, wanted, inverse=False)
    )


def _has_small_factors(length: int) -> bool:
    for factor in range(2, min(length, _LONGEST_PRIME) + 1):
        while length % factor == 0:
            length //= factor
    return length == 1


def _by_matrices(builder: Builder, x: Tensor, wanted: int, *, inverse: bool) -> Tensor:
    rows, length, parts = x.shape[0], int(x.shape[1]), int(x.shape[2])
    factor = next(one for one in range(math.isqrt(length), 0, -1) if length % one == 0)
    if length > _LONGEST_WHOLE and factor > 1:
        return movement.narrow(
            builder, _in_two(builder, x, factor, inverse), 1, 0, constant(wanted)
        )
    waves = _waves(length, wanted, length, inverse)
    matrix = np.stack([waves, waves * 1j][:parts], 1).view(np.float64).reshape(length * parts, -1)
    flat = movement.reshape(builder, x, [rows, length * parts])
    product = linear.matmul(builder, flat, builder.constant(matrix.astype(x.dtype.numpy)))
    return movement.reshape(builder, product, [rows, wanted, 2])


def _waves(times: int, frequencies: int, length: int, inverse: bool) -> Array:
    """Quarter turns are exact, so that what should be real is."""
    turns = np.outer(np.arange(times), np.arange(frequencies)) % length / length
    waves = np.exp((2j if inverse else -2j) * np.pi * turns)
    return np.asarray(np.where(turns * 4 % 1 == 0, np.round(waves), waves))


def _in_two(builder: Builder, x: Tensor, outer: int, inverse: bool) -> Tensor:
    rows, length = x.shape[0], int(x.shape[1])
    inner = length // outer

    def swapped(tensor: Tensor, first: int, second: int) -> Tensor:
        """From `first` runs of `second` to `second` runs of `first`, each a row of its own."""
        grid = movement.reshape(builder, tensor, [rows, first, second, tensor.shape[-1]])
        turned = movement.transpose(builder, grid, [0, 2, 1, 3])
        return movement.reshape(builder, turned, [rows * second, first, tensor.shape[-1]])

    partial = _by_matrices(builder, swapped(x, outer, inner), outer, inverse=inverse)
    table = _waves(inner, outer, length, inverse)
    real, imaginary = (
        builder.constant(one.astype(x.dtype.numpy)) for one in (table.real, table.imag)
    )

    def twiddled(at: Indices) -> Expression:
        place, crossed = (at[0] % inner, at[1]), partial[at[0], at[1], 1 - at[2]]
        turn = select(at[2] < 1, -imaginary[place], imaginary[place])
        return multiply_add(partial[at], real[place], crossed * turn)

    turned = swapped(builder.compute(partial.shape, twiddled), inner, outer)
    whole = _by_matrices(builder, turned, inner, inverse=inverse)
    return movement.reshape(builder, swapped(whole, outer, inner), [rows, length, 2])
