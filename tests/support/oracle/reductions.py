"""Formulas for reductions, matrix products and scatters."""

import math

import numpy as np

from tests.support.oracle.roughening import FUNCTION


def count_of(x, axes):
    return math.prod(x.shape[axis] for axis in axes)


def total(r, x, axes):
    return r.summed(lambda terms: terms.sum(axes, keepdims=True), [x], count_of(x, axes))


def mean(r, x, axes):
    return r.unspecified(r(total(r, x, axes) / count_of(x, axes), 2), not count_of(x, axes))


def largest(r, x, axes):
    return x.max(axes, keepdims=True, initial=-np.inf)


def norm(r, x, axes, p=2):
    return total(r, np.abs(x), axes) if p == 1 else r(np.sqrt(total(r, r(x * x), axes)), 2)


def _product(r, x, axes):
    """Some orders of the factors may overflow or underflow, where others do not."""
    limits, sizes = np.finfo(r.precision), np.where(np.isfinite(x) & (x != 0), np.abs(x), 1)
    overflows = np.maximum(sizes, 1).prod(axes, keepdims=True) > limits.max
    underflows = np.minimum(sizes, 1).prod(axes, keepdims=True) < limits.tiny
    return r.unspecified(r(x.prod(axes, keepdims=True), count_of(x, axes)), overflows | underflows)


def exponentials(r, shifted):
    """Of what is at most 0, as in a softmax."""
    return r(np.exp(shifted), 2 * FUNCTION)


def _log_sum_exp(r, x, axes):
    shift = np.nan_to_num(largest(r, x, axes), posinf=0, neginf=0)
    return r(shift + r(np.log(total(r, exponentials(r, r(x - shift)), axes)), FUNCTION))


def _reduction(formula):
    def evaluate(r, x, axes=(), keepdims=1):
        axes = tuple(axes) or tuple(range(x.ndim))
        result = np.asarray(formula(r, x, axes))
        return result if keepdims else result.squeeze(axes)

    return evaluate


def _global_pool(formula):
    return lambda r, x: formula(r, x, tuple(range(2, x.ndim)))


def _cumulative_sum(r, x, axis, exclusive=0, reverse=0):
    way = -1 if reverse else 1
    x = np.moveaxis(x, int(axis), 0)[::way]
    if exclusive:
        x = np.concatenate([np.zeros_like(x[:1]), x[:-1]])
    return np.moveaxis(r.summed(lambda terms: terms.cumsum(0), [x], len(x))[::way], 0, int(axis))


def matmul(r, a, b):
    return r.summed(np.matmul, [a, b], a.shape[-1])


def _gemm(r, a, b, c=0.0, alpha=1.0, **transposes):
    a, b = (one.T if transposes.get(f"trans{name}") else one for one, name in ((a, "A"), (b, "B")))
    return r.summed(lambda a, b, c: alpha * (a @ b) + c, [a, b, c], len(b))


def _einsum(r, *operands, equation):
    longest = max(size for one in operands for size in one.shape)
    return r.summed(lambda *factors: np.einsum(equation, *factors), operands, longest)


def _places(indices, axis):
    places = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def _scatter_elements(r, x, indices, updates, axis, reduction):
    def scattered(x, updates):
        result = x.copy()
        {"add": np.add, "max": np.maximum}[reduction].at(result, _places(indices, axis), updates)
        return result

    is_inexact = reduction == "add" and x.dtype.kind == "f"
    return r.summed(scattered, [x, updates], x.shape[axis]) if is_inexact else scattered(x, updates)


FORMULAS = {
    "ReduceSum": _reduction(total),
    "ReduceMean": _reduction(mean),
    "ReduceMax": _reduction(largest),
    "ReduceMin": _reduction(lambda r, x, axes: -largest(r, -x, axes)),
    "ReduceL1": _reduction(lambda r, x, axes: norm(r, x, axes, 1)),
    "ReduceL2": _reduction(norm),
    "ReduceSumSquare": _reduction(lambda r, x, axes: total(r, r(x * x), axes)),
    "ReduceProd": _reduction(_product),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "GlobalAveragePool": _global_pool(mean),
    "GlobalMaxPool": _global_pool(largest),
    "CumSum": _cumulative_sum,
    "MatMul": matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "GatherElements": lambda r, x, indices, axis: x[_places(indices, axis)],
    "ScatterElements": _scatter_elements,
}
