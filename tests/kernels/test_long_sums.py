"""Sums of very many terms, in each generator. Equal terms are the worst: all round the same way."""

import numpy as np
import pytest

import bevel
from bevel.compiler.backends.cpu.gemm.generator import GemmGenerator
from bevel.compiler.backends.cpu.gemm.loops import GemmSchedule
from tests.support import Graph, kernel_kinds
from tests.support.machines import check_guarded
from tests.support.static import OnHost

TERM = np.float32(0.7)
LONG = 100_003


def terms(*shape):
    return np.broadcast_to(TERM, shape).copy()


def ones(*shape):
    return np.ones(shape, np.float32)


def assert_sums(results, counts, term=TERM):
    for (name, result), count in zip(results.items(), counts, strict=True):
        np.testing.assert_allclose(result, np.float64(term) * count, rtol=2e-5, err_msg=name)


@pytest.mark.parametrize("depth", [None, "k"])
def test_products_and_reductions(depth):
    g, k = Graph(), depth or LONG
    rows, columns = g.input(terms(3, LONG), [3, k]), g.input(ones(LONG, 17), [k, 17])
    g.output(g.MatMul(rows, columns), g.MatMul(g.input(terms(LONG), [k]), columns))
    g.output(g.ReduceSum(rows, [1]), g.ReduceSum(g.Mul(columns, TERM), [0]))
    g.output(g.Einsum(rows, g.input(ones(3, LONG), [3, k]), equation="ik,ik->i"))
    g.output(g.CumSum(rows, 1))
    results = g.load(threads=1).run(g.feed)
    assert_sums(results, [LONG] * 5 + [np.tile(np.arange(1, LONG + 1), (3, 1))])
    for name, result in g.load(threads=2).run(g.feed).items():
        np.testing.assert_array_equal(result, results[name])


def test_the_sum_of_the_spans_is_accurate_too():
    g, count = Graph(), 2**25
    g.output(g.ReduceSum(g.Expand(g.input(terms(1, 1)), [count, 1])))
    assert_sums(g.load().run(g.feed), [count])


def test_a_gemm_in_very_many_slices(monkeypatch):
    schedule = GemmSchedule(rows=2, vectors=1, tiles_in_block=2, slice=4)
    monkeypatch.setattr(GemmGenerator, "schedules", lambda _: [schedule])
    g = Graph()
    g.output(g.MatMul(g.input(terms(4, LONG)), ones(LONG, 3)))
    assert_sums(g.load().run(g.feed), [LONG])


def test_windows():
    g = Graph()
    image = g.input(terms(1, 16, 101, 101))
    g.output(g.Conv(image, ones(3, 16, 100, 100)))
    g.output(g.Conv(image, ones(16, 1, 100, 100), group=16))
    g.output(g.Conv(g.input(terms(1, 20_001, 2, 3)), ones(3, 20_001, 2, 2)))
    g.output(g.AveragePool(image, kernel_shape=[100, 100]), g.GlobalAveragePool(image))
    assert_sums(g.load().run(g.feed), [160_000, 10_000, 80_004, 1, 1])


def test_attention_over_a_long_sequence():
    g = Graph()
    scores = g.MatMul(g.input(ones(2, 4, 8)), g.input(ones(2, 8, 50_000), [2, 8, "keys"]))
    g.output(g.MatMul(g.Softmax(scores), g.input(terms(2, 50_000, 8), [2, "keys", 8])))
    artifact = bevel.compile(g.model())
    assert "attention" in kernel_kinds(artifact)
    assert_sums(bevel.load(artifact).run(g.feed), [1])


def test_winograd_and_packed_weights(monkeypatch):
    monkeypatch.setattr(GemmGenerator, "cost", lambda *_: np.inf)
    g, channels = Graph(), 10_000
    kernel = np.broadcast_to(1 + g.normal(16, 1, 3, 3) / 8, (16, channels, 3, 3)).copy()
    kernel[:, :20] = g.normal(16, 20, 3, 3)
    g.output(g.Conv(g.input(terms(1, channels, 4, 4)), kernel))
    depth, nines = 2**19, np.full((1, 2**15, 8), 0x99, np.uint8)  # Each is 1 past the zero point.
    options = {"K": depth, "N": 1, "bits": 4, "block_size": 16, "domain": "com.microsoft"}
    g.output(g.MatMulNBits(g.input(terms(1, depth)), nines, ones(2**15), **options))
    artifact = bevel.compile(g.model())
    assert "winograd" in kernel_kinds(artifact)
    totals = np.broadcast_to(kernel.sum((1, 2, 3), np.float64)[:, None, None], (1, 16, 2, 2))
    assert_sums(bevel.load(artifact).run(g.feed), [totals, depth])


def test_scatters_and_folded_constants():
    g = Graph()
    zeros, places = g.input(np.zeros(2, np.float32)), np.arange(2 * LONG) % 2
    g.output(g.ScatterElements(zeros, places, g.input(terms(2 * LONG)), reduction="add"))
    g.output(g.ScatterND(zeros, places[:, None], g.input(terms(2 * LONG)), reduction="add"))
    g.output(g.Add(zeros, g.ReduceSum(terms(LONG, 2), [0])))
    assert_sums(g.load().run(g.feed), [LONG] * 3)


def test_a_long_sum_scattered_into_a_far_larger_tensor():
    g = Graph()
    x, places = g.input(np.zeros(3 * LONG, np.float32)), np.full(LONG, 7)
    (sums,) = g.output(g.ScatterElements(x, places, g.input(terms(LONG)), reduction="add")).run()
    np.testing.assert_allclose(sums, np.float64(TERM) * LONG * (np.arange(3 * LONG) == 7), 2e-5)


def test_on_a_microcontroller():
    g = Graph()
    rows = g.input(terms(2, LONG))
    g.output(g.MatMul(rows, ones(LONG, 3)), g.ReduceSum(rows, [1]))
    assert_sums(OnHost(g.model()).run(g.feed), [LONG] * 2)


def test_no_term_is_lost_at_the_end_of_a_span_and_infinities_stay():
    g = Graph()
    rows, columns = g.input((5, 1), [5, "k"]), g.input((1, 5), ["k", 5])
    g.output(g.MatMul(rows, columns), g.ReduceSum(rows, [1]), g.CumSum(rows, 1))
    feeds = [{rows: g.normal(5, k), columns: g.normal(k, 5)} for k in (0, 4096, 4097, 70_001)]
    for feed in feeds:
        feed[rows][:3, :1] = np.c_[[np.inf, -np.inf, np.nan]]
    check_guarded(g, "host", feeds)
