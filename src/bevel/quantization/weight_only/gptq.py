"""GPTQ: rounds a matrix row by row, and has the later rows make up for each one's error.

It minimizes |X̃Q - XW|², where X is the layer's input in the float model and X̃ is that input
after the layers that are already quantized. So it also makes up for what those have lost.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from bevel.quantization.weight_only import blocks
from bevel.quantization.weight_only.blocks import BlockFormat, Blocks
from bevel.support.types import Array

_LEAST_DAMPING = 0.01
_DAMPING_FOR_FEW_ROWS = 0.5  # With as many rows as K. Correlations from few rows are mostly noise.
_SHARED_DAMPING = 0.2
_ROWS_AT_ONCE = (128, 16, 1)  # Errors reach the rows of later batches in one GEMM.
_ELEMENTS_AT_ONCE = 2**23


class Moments:
    """Of a layer's inputs: the Hessian X̃ᵀX̃, and the drift X̃ᵀ(X - X̃)."""

    def __init__(self, depth: int) -> None:
        self.hessian, self.drift = np.zeros((2, depth, depth), np.float32)
        self.count = 0

    def add(self, exact: Array, actual: Array) -> None:
        """Each has a row for each time that the matrix is applied."""
        with np.errstate(over="ignore", invalid="ignore"):
            self.hessian += actual.T @ actual
            self.drift += actual.T @ (exact - actual)
        self.count += len(actual)

    @property
    def is_usable(self) -> bool:
        is_finite = np.isfinite(self.hessian).all() and np.isfinite(self.drift).all()
        return bool(is_finite and self.hessian.any())


class _Factors(NamedTuple):
    """With the rows in `order`, the damped Hessian is `feedback.T @ diag(costs) @ feedback`."""

    order: Array  # The largest inputs come first, while most rows are left to make up for them.
    feedback: Array  # Lower triangular, with ones on the diagonal.
    costs: Array  # Of a row's rounding error, once later rows have done their best.


class Gptq:
    """For any matrices that read one input.

    A matrix that `is_shared` serves other inputs too, so it must stay near its own values.
    """

    def __init__(self, moments: Moments, is_shared: bool) -> None:
        self.moments, self._is_shared = moments, is_shared

    @functools.cached_property
    def _factors(self) -> _Factors:
        """Each input is damped by its own size. A mean would let one outlier drown all others."""
        hessian, count = self.moments.hessian, self.moments.count
        sizes = np.diag(hessian).astype(np.float64)
        order = np.argsort(-sizes, kind="stable")
        share = _LEAST_DAMPING + _DAMPING_FOR_FEW_ROWS * len(sizes) / count
        typical = np.median(sizes[sizes > 0])
        damping = share * (sizes + typical) / 2 + self._is_shared * _SHARED_DAMPING * typical
        backwards = hessian[np.ix_(order[::-1], order[::-1])].astype(np.float64)
        backwards[np.diag_indices(len(sizes))] += damping[order[::-1]]
        root = np.linalg.cholesky(backwards)[::-1, ::-1].T
        diagonal = np.diag(root).copy()
        root /= diagonal[:, None]
        return _Factors(order, np.ascontiguousarray(root, np.float32), np.square(diagonal))

    def rounded(self, matrix: Array, format: BlockFormat) -> Blocks:
        result, (order, feedback, costs) = blocks.empty_blocks(matrix.shape, format), self._factors
        row_costs = (costs / costs.max())[np.argsort(order)]
        for part in blocks.column_runs(matrix, _ELEMENTS_AT_ONCE):
            wanted = np.array(matrix[:, part], np.float32, order="C")
            if not self._is_shared:
                wanted[order] += self._solved((self.moments.drift @ wanted)[order])
            result.scales[:, part] = scales = blocks.best_scales(wanted, format, row_costs)
            rows = _Rows(wanted[order], scales, order // format.size, feedback, format)
            rows.round(0, len(order))
            result.integers[order, part] = rows.steps
        return result

    def _solved(self, right: Array) -> Array:
        """The damped Hessian's inverse times `right`, by substitution in batches of rows."""
        _, lower, costs = self._factors
        size = _ROWS_AT_ONCE[0]
        batches = [slice(start, start + size) for start in range(0, len(lower), size)]
        inverses = [np.linalg.inv(lower[rows, rows]) for rows in batches]
        for rows, inverse in zip(batches[::-1], inverses[::-1], strict=True):
            after = slice(rows.stop, None)
            right[rows] = inverse.T @ (right[rows] - lower[after, rows].T @ right[after])
        right /= costs[:, None]
        for rows, inverse in zip(batches, inverses, strict=True):
            right[rows] = inverse @ (right[rows] - lower[rows, : rows.start] @ right[: rows.start])
        return right


class _Rows:
    """A row of `steps` holds what that row should be until it is rounded, and then its integers."""

    def __init__(
        self, wanted: Array, scales: Array, owners: Array, feedback: Array, format: BlockFormat
    ) -> None:
        self.steps, self._errors = wanted.copy(), wanted
        self._scales, self._inverses, self._owners = scales, blocks.inverse(scales), owners
        self._feedback, self._format = feedback, format

    def round(self, start: int, end: int, level: int = 0) -> None:
        for first in range(start, end, size := _ROWS_AT_ONCE[level]):
            last = min(first + size, end)
            self.steps[first:last] += (
                self._feedback[first:last, start:first] @ self._errors[start:first]
            )
            if size > 1:
                self.round(first, last, level + 1)
                continue
            row, block = self.steps[first], self._owners[first]
            self._format.nearest(np.multiply(row, self._inverses[block], out=row))
            self._errors[first] -= row * self._scales[block]
