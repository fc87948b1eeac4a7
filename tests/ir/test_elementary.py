"""Error bounds of the generated functions, in units in the last place, against wider arithmetic."""

import math

import numpy as np
import pytest

from tests.support import Graph, assert_close, compile_for
from tests.support.machines import every_target, run_guarded, runnable

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.0, 3.0, -3.0, -2.5, np.inf, -np.inf, np.nan]
FUNCTIONS = {
    "Exp": (np.exp, 1.5),
    "Log": (np.log, 1.5),
    "Tanh": (np.tanh, 3),
    "Erf": (np.vectorize(math.erf), 8),
    "Sin": (np.sin, 1),
    "Cos": (np.cos, 1),
}


def samples(dtype):
    """Every magnitude that the type has, and densely where the functions bend."""
    generator, bits = np.random.default_rng(0), np.dtype(dtype).itemsize
    anything = np.frombuffer(generator.bytes(20_000 * bits), dtype)
    reach = 1.3 * np.log(np.finfo(dtype).max)
    spans = [generator.uniform(-limit, limit, 20_000) for limit in (1.5, 6, reach)]
    return np.concatenate([SPECIAL, anything[~np.isnan(anything)], *spans]).astype(dtype)


def is_subnormal(values, dtype):
    return (values != 0) & (np.abs(values) < np.finfo(dtype).tiny)


def assert_within(actual, exact, units, target, *operands):
    with np.errstate(all="ignore"):
        if target == "armv7-linux" and actual.dtype == np.float32:  # Its NEON takes them for zero.
            kept = ~np.any([is_subnormal(one, np.float32) for one in (exact, *operands)], 0)
            actual, exact = actual[kept], exact[kept]
        rounded = exact.astype(actual.dtype)
        is_finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
        error = np.abs(actual - exact)[is_finite] / np.spacing(np.abs(rounded[is_finite]))
    assert error.max() <= units


def run(graph, target):
    like = dict.fromkeys(graph.outputs, next(iter(graph.feed.values())))
    return run_guarded(compile_for(graph.model(), target=runnable(target)), graph.feed, like)


@every_target
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_error_bounds(dtype, target):
    graph, values = Graph(), samples(dtype)
    names = [name for name in FUNCTIONS if name in ("Exp", "Log", "Tanh") or dtype is np.float32]
    x = graph.input(values)
    graph.output(*(getattr(graph, name)(x) for name in names))
    for name, actual in zip(names, run(graph, target).values(), strict=True):
        function, units = FUNCTIONS[name]
        with np.errstate(all="ignore"):
            assert_within(actual, function(values.astype(np.longdouble)), units, target, values)


@every_target
def test_sigmoid(target):
    graph, values = Graph(), samples(np.float32)
    (actual,) = run(graph.output(graph.Sigmoid(graph.input(values))), target).values()
    with np.errstate(all="ignore"):
        exact = 1 / (1 + np.exp(-values.astype(np.float64)))
    vanishes = exact < np.finfo(np.float32).tiny
    assert_within(actual[~vanishes], exact[~vanishes], 3, target, values[~vanishes])
    np.testing.assert_allclose(actual[vanishes], 0, atol=np.finfo(np.float32).tiny)
    assert actual[np.isinf(values)].tolist() == [1, 0]


def test_erf_is_exactly_one_in_its_tails():
    graph = Graph()
    graph.output(graph.Erf(graph.input(np.float32([4, 10, 1e30, -4, -1e30]))))
    assert graph.run()[0].tolist() == [1, 1, 1, -1, -1]


@every_target
@pytest.mark.parametrize(("dtype", "units"), [(np.float32, 1), (np.float64, 2)])
def test_power(dtype, units, target):
    graph, generator = Graph(), np.random.default_rng(0)
    bases, exponents = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    bases = np.array([*bases, *generator.lognormal(0, 3, 9000)], dtype)
    exponents = np.array([*exponents, *generator.normal(0, [8, 8, 100] * 3000)], dtype)
    # The largest results, from bases of every size and from those whose logarithm is hardest.
    hard = np.array(generator.lognormal(0, [1e-6, 0.3, 20] * 2000), dtype)
    reach = generator.uniform(-1, 1, hard.size) * np.log(np.finfo(dtype).max)
    with np.errstate(divide="ignore"):
        bases, exponents = (
            np.r_[bases, hard],
            np.r_[exponents, (reach / np.log(hard)).astype(dtype)],
        )
    graph.output(graph.Pow(graph.input(bases), graph.input(exponents)))
    with np.errstate(all="ignore"):
        exact = np.power(bases.astype(np.longdouble), exponents)
    assert_within(*run(graph, target).values(), exact, units, target, bases)


@every_target
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_exact(dtype, target):
    graph, whole = Graph(), 2.0 ** np.finfo(dtype).nmant
    halves = np.arange(-8, 8) / 2
    values = np.concatenate([halves, halves + whole, halves - whole, samples(dtype)]).astype(dtype)
    values = values[~is_subnormal(values, dtype)]
    x = graph.input(values)
    graph.output(graph.Round(x), graph.Floor(x), graph.Ceil(x))
    for actual, function in zip(
        run(graph, target).values(), (np.rint, np.floor, np.ceil), strict=True
    ):
        np.testing.assert_array_equal(actual, function(values))
        assert (np.signbit(actual) == np.signbit(values))[actual == 0].all()


def test_the_weights_of_a_softmax():
    graph, gaps = Graph(), np.float32([*np.linspace(-87, 0, 9999), -89, -1e30, -np.inf])
    graph.output(graph.Softmax(graph.input(np.stack([gaps, np.zeros_like(gaps)], 1))))
    exact = 1 / (1 + np.exp(-np.maximum(gaps, -700, dtype=np.float64)))
    np.testing.assert_allclose(graph.run()[0][:, 0], exact, rtol=2e-6, atol=2e-38)


@pytest.mark.parametrize("target", ["x86-64-v3", "armv7-linux"])
def test_floats_of_every_size_become_int64(target):
    graph, values = Graph(), samples(np.float32)
    values = np.r_[values[np.abs(values) < 2.0**63], np.float32([2**31, -(2**31), -(2**63)])]
    graph.output(graph.Cast(graph.input(values), to=7))
    expected = dict.fromkeys(graph.outputs, values.astype(np.int64))
    artifact = compile_for(graph.model(), target=runnable(target))
    assert_close(run_guarded(artifact, graph.feed, expected), expected)
