"""Formulas for elementwise operators. In all formulas, `r` is the arithmetic, which rounds."""

import math

import numpy as np

from tests.support.oracle.roughening import FUNCTION


def _rounded(function):
    return lambda r, *operands: r(function(*operands))


def _approximate(function, units=FUNCTION):
    return lambda r, *operands, **attributes: r(function(*operands, **attributes), units)


def _or_its_limit(formula):
    """At an infinity the formula gives NaN, though the function has a limit there."""

    def evaluate(r, x, **attributes):
        result = formula(r, x, **attributes)
        return r.unspecified(result, np.isinf(x) & np.isnan(result))

    return evaluate


def _erf(x):
    return np.fromiter(map(math.erf, x.ravel().tolist()), float).reshape(x.shape)


def _softplus(x):
    return np.logaddexp(x, 0)


def _elu(x, alpha=1.0):
    return np.where(x < 0, alpha * np.expm1(x), x)


def _divide(r, x, y):
    """A zero's sign is open after a sum or a maximum."""
    return r(x / np.where(y == 0, r.either(0.0, -0.0), y))


def _hard_sigmoid(r, x, alpha=0.2, beta=0.5):
    return np.clip(r(r(alpha * x, 2) + beta, 1), 0, 1)


def _gelu(r, x, approximate="none"):
    is_erf = approximate == "none"
    odd = _erf(x / 2**0.5) if is_erf else np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))
    return r(x / 2 * (1 + r(odd, FUNCTION, 1)), 2)


def _sum(r, *operands):
    terms = np.stack(np.broadcast_arrays(*operands))
    return r.summed(lambda one: one.sum(0), [terms], len(operands))


def _dequantize(r, x, scale, zero=0, axis=1, block_size=0):
    if block_size:
        blocks = np.arange(x.shape[axis]) // block_size
        scale, zero = (
            np.broadcast_to(one, scale.shape).take(blocks, axis) for one in (scale, zero)
        )
    return r((x.astype(float) - zero) * scale)


def _quantize(r, x, scale, zero):
    if np.isnan(x).any():
        raise ValueError("NaN has no integer")
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(r(x / scale)) + zero, limits.min, limits.max).astype(zero.dtype)


sigmoid, tanh = _approximate(lambda x: np.exp(-_softplus(-x))), _approximate(np.tanh)

FORMULAS = {
    "Add": _rounded(np.add),
    "Sub": _rounded(np.subtract),
    "Mul": _rounded(np.multiply),
    "Div": _divide,
    "Reciprocal": lambda r, x: _divide(r, 1, x),
    "Sqrt": _rounded(np.sqrt),
    "Sum": _sum,
    "Mean": lambda r, *operands: r(_sum(r, *operands) / len(operands), 2),
    "Pow": _approximate(np.power),
    "Exp": _approximate(np.exp),
    "Log": _approximate(np.log),
    "Sin": _approximate(np.sin),
    "Cos": _approximate(np.cos),
    "Atan": _approximate(np.arctan),
    "Asinh": _approximate(np.arcsinh),
    "Erf": _approximate(_erf),
    "Tanh": tanh,
    "Sigmoid": sigmoid,
    "Softplus": _approximate(_softplus),
    "Elu": _approximate(_elu),
    "Celu": _approximate(_elu),
    "Selu": _approximate(lambda x: 1.05070102 * _elu(x, 1.67326319)),
    "LeakyRelu": _approximate(lambda x: np.where(x < 0, 0.01 * x, x), 2),
    "PRelu": _rounded(lambda x, slope: np.where(x < 0, slope * x, x)),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _or_its_limit(lambda r, x: r(x * _hard_sigmoid(r, x, 1 / 6), 2)),
    "Softsign": _or_its_limit(_approximate(lambda x: x / (1 + np.abs(x)), 2)),
    "Mish": _or_its_limit(_approximate(lambda x: x * np.tanh(_softplus(x)), 2 * FUNCTION)),
    "Gelu": _or_its_limit(_gelu),
    "Sign": lambda r, x: r.unspecified(np.sign(x), np.isnan(x)),
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
}
