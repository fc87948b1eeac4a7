"""Strassen's method against float64 products, under guard pages."""

import dataclasses

import numpy as np
import pytest

import bevel
from bevel.compiler.backends.cpu.gemm.generator import GemmGenerator
from bevel.compiler.backends.cpu.strassen import StrassenGenerator
from tests.support import Graph, assert_close, compile_for, kernel_kinds
from tests.support.machines import check_guarded, every_target, run_guarded, runnable


@pytest.fixture
def insist(monkeypatch):
    """Makes Strassen's method the cheapest wherever it is allowed, with these fields."""
    offered = StrassenGenerator.schedules

    def choose(**fields):
        def schedules(self):
            return [dataclasses.replace(one, **fields) for one in offered(self)]

        monkeypatch.setattr(StrassenGenerator, "schedules", schedules)
        monkeypatch.setattr(GemmGenerator, "cost_at", lambda *_: np.inf)

    return choose


@every_target
def test_odd_rows_and_panels_with_an_epilogue(insist, target):
    insist(tiles_in_block=3, slices=2)
    g = Graph()
    x = g.input((67, 512))
    x_with_gaps = g.Mul(x, (np.arange(67)[:, None] % 29 > 0).astype(np.float32))
    product = g.Add(g.MatMul(x_with_gaps, g.normal(512, 131) / 20), g.normal(131))
    g.output(g.Add(g.Tanh(product), g.input((67, 131))))
    assert "strassen" in kernel_kinds(compile_for(g.model(), target=runnable(target)))
    check_guarded(g, target, tolerance=2e-5)


def test_no_launch_takes_the_left_operands_of_the_one_before(insist):
    insist()
    g = Graph()
    x, first, second = g.input((64, 256)), g.normal(256, 256), g.normal(256, 256)
    y = g.MatMul(g.MatMul(x, first), second)
    artifact = bevel.compile(g.output(y).model())
    assert kernel_kinds(artifact) == ["strassen"] * 2
    with bevel.load(artifact, threads=3) as model:
        for rows in g.normal(20, 64, 256):
            assert_close(model.run({x: rows}), {y: rows @ first @ second}, 2e-5)


def test_split_and_transposed_operands(insist):
    insist()
    g = Graph()
    joined = g.Reshape(g.Transpose(g.input((2, 4, 33, 64)), perm=[0, 2, 1, 3]), [66, 256])
    g.output(g.Gemm(joined, g.normal(160, 256), transB=1))
    heads = g.Reshape(g.MatMul(g.input((70, 288)), g.normal(288, 192)), [70, 3, 64])
    g.output(g.Transpose(heads, perm=[1, 0, 2]))
    g.output(g.Conv(g.input((1, 256, 17, 15)), g.normal(128, 256, 1, 1), strides=[2, 2]))
    assert kernel_kinds(bevel.compile(g.model())).count("strassen") == 3
    check_guarded(g, "host", tolerance=2e-5)


def test_a_dynamic_number_of_rows_chooses_as_it_runs():
    g = Graph()
    x, weights = g.input((1, 5, 768), ["n", "tokens", 768]), g.normal(768, 768) / 20
    g.output(g.Relu(g.MatMul(x, weights)))
    artifact = bevel.compile(g.model(), target=runnable("x86-64-v3"), threads=1)
    assert kernel_kinds(artifact) == ["dispatch"]
    assert artifact.weights.nbytes < 1.01 * weights.nbytes
    sizes = [(1, 1), (1, 7), (2, 20), (1, 65), (3, 101), (7, 190)]
    feeds = [{x: g.normal(*size, 768)} for size in sizes]
    check_guarded(g, "x86-64-v3", feeds, tolerance=2e-5)
    for feed in *feeds, {x: g.normal(0, 4, 768)}:
        one, three = (bevel.load(artifact, threads=count).run(feed) for count in (1, 3))
        assert_close(one, three, 0)


def test_a_layer_that_many_threads_will_share_stays_direct(tmp_path):
    """The hint is in the keys of both caches. A named target expects the same on any host."""
    g = Graph()
    g.output(g.MatMul(g.input((128, 768)), g.normal(768, 384)))
    (path := tmp_path / "model.onnx").write_bytes(g.model().SerializeToString())
    for threads, kind in (1, "strassen"), (8, "contract"), (None, "contract"):
        assert kernel_kinds(bevel.compile(path, target="x86-64-v3", threads=threads)) == [kind]


def test_a_number_of_rows_that_depends_on_data(insist):
    insist()
    g = Graph()
    kept = g.Compress(g.input((100, 256)), g.input(g.normal(100) > -0.5), axis=0)
    g.output(g.MatMul(kept, g.normal(256, 128)))
    g.check()


def rough_rows(g, depth):
    """Each kind beside ordinary rows, in tiles of its own."""

    def some(share, *sizes):
        return g.random.random(sizes) < share

    x = g.normal(26, depth)
    for outlier in 0, 1e-30, 30, 300, 3000, 1e9, 1e30, np.nan, np.inf:
        yield np.where(some(3 / x.size, *x.shape), np.float32(outlier), x)
        yield np.where(some(0.2, 26, 1), x * np.float32(outlier), x)
    for share in 0.005, 0.03, 0.1, 0.3:
        yield x * some(share, *x.shape)
    yield from (x * (np.arange(depth) < depth // 2), x * (np.arange(depth) >= 30), x + 100)
    for spread in x.shape, (26, 1), (depth,):
        yield from (x * np.exp(scale * g.normal(*spread)) for scale in (1, 2, 4))
    yield np.where(np.arange(depth) % 128 == 40, np.float32(1e30), x * np.float32(1e-12))
    yield x * np.where(np.arange(depth) < 30, 1e4, 1).astype(np.float32)


@pytest.mark.parametrize("target", ["host", "x86-64-v2"])
def test_each_result_follows_its_own_row_and_column(insist, target):
    insist()
    g = Graph()
    weights = g.normal(256, 150) * np.exp(g.normal(150)) / 100
    weights[:30] /= 1e4
    weights[40::128], weights[:, 7], weights[100, 20] = 0, 0, 30 * weights[:, 20].std()
    rows = np.concatenate(list(rough_rows(g, 256)))
    x = g.input(rows, ["m", 256])
    y = g.MatMul(x, weights)
    artifact = compile_for(g.output(y).model(), runnable(target), {x: rows.shape})
    assert "strassen" in kernel_kinds(artifact)
    result = run_guarded(artifact, {x: rows}, {y: np.empty((len(rows), 150), np.float32)})[y]
    with np.errstate(invalid="ignore"):
        expected, size = rows.astype(float) @ weights, abs(rows).astype(float) @ abs(weights)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~is_finite], expected[~is_finite])
    assert np.all(abs(result[is_finite] - expected[is_finite]) <= 4e-6 * size[is_finite])
    assert not np.signbit(result[is_finite[:, 7], 7]).any()


def with_one(weights, place, value):
    weights[place] = value
    return weights


@pytest.mark.parametrize(
    "change",
    [
        np.triu,
        np.sign,
        lambda w: np.rint(w * 50),
        lambda w: np.rint(w * 64) / 64,
        lambda w: with_one(w, (3, 4), np.inf),
        lambda w: with_one(w, (3, 4), np.nan),
        lambda w: with_one(w, np.s_[:, 4], w[:, 4] * 1e-6),
        lambda w: with_one(w, np.s_[:100, 4], w[:100, 4] * 1e-6),
        lambda w: with_one(w, np.s_[:40, 4], w[:40, 4] * 1e-9),
    ],
)
def test_weights_that_count_or_select_stay_direct(insist, change):
    insist()
    g = Graph()
    g.output(g.MatMul(g.input((64, 256)), change(g.normal(256, 128))))
    assert kernel_kinds(bevel.compile(g.model())) == ["contract"]


def test_a_result_that_is_compared_stays_direct(insist):
    insist()
    g = Graph()
    g.output(g.Greater(g.MatMul(g.input((64, 256)), g.normal(256, 128)), np.float32(0)))
    assert kernel_kinds(bevel.compile(g.model())) == ["contract"]
