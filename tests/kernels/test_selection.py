"""Selections, scans and scatters, around the edges of vectors, groups and the two sorts."""

import numpy as np
import pytest

import bevel
from tests.support import Graph, assert_close, compile_for, floats
from tests.support.machines import check_guarded, every_target, run_guarded, runnable
from tests.support.static import OnHost

LENGTHS = [1, 2, 7, 31, 32, 33, 65, 129, 256, 257, 1000]


def hard_rows(random, length, kind):
    """Of the whole range with its ends, tied, ascending, descending and constant."""
    if np.dtype(kind).kind == "f":
        ends = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
        wide = random.standard_normal(length) * 10.0 ** random.integers(-20, 20, length)
    else:
        ends = [np.iinfo(kind).min, np.iinfo(kind).max]
        wide = random.integers(*ends, length, kind)
    special = np.where(
        random.random(length) < 0.2, random.choice(np.array(ends, kind), length), wide
    )
    rows = [wide, special, random.integers(0, 3, length), np.sort(wide), np.sort(special)[::-1]]
    return np.stack([one.astype(kind) for one in (*rows, np.full(length, ends[0], kind))])


def top(x, count, largest):
    """NumPy has NaN last, and the two zeros equal."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    positions = np.argsort(-ranks if largest else ranks, axis=-1, kind="stable")[..., :count]
    return np.take_along_axis(x, positions, -1), positions.astype(np.int64)


def assert_equal(results, expected):
    for (name, actual), wanted in zip(results.items(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, name, strict=True)


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.int8, np.uint32, np.int64, np.uint64])
def test_any_count_of_any_length_keeps_the_order_of_ties_and_nan(kind):
    g = Graph()
    x, count = g.input(np.zeros((6, 1), kind), [6, "length"]), g.input(np.int64([1]))
    for largest in 0, 1:
        g.output(*g.TopK(x, count, largest=largest, outputs=2))
    model = g.load()
    for length in [*LENGTHS, 5000]:
        rows = hard_rows(g.random, length, kind)
        for k in {0, 1, length // 9, length // 2, length}:
            results = model.run({x: rows, count: np.int64([k])})
            assert_equal(results, [*top(rows, k, False), *top(rows, k, True)])


def fixed_counts(g):
    expected = []
    for length, count, kind in (5, 2, np.uint8), (203, 5, np.float32), (1500, 300, np.int64):
        rows = hard_rows(g.random, length, kind)
        g.output(*g.TopK(g.input(rows), [count], outputs=2))
        expected += top(rows, count, True)
    return expected


def test_fixed_counts_on_a_microcontroller():
    g = Graph()
    expected = fixed_counts(g)
    assert_equal(OnHost(g.model()).run(g.feed), expected)


@every_target
def test_fixed_counts(target):
    g = Graph()
    expected = fixed_counts(g)
    artifact = compile_for(g.model(), target=runnable(target))
    results = run_guarded(artifact, g.feed, dict(zip(g.outputs, expected, strict=True)))
    assert_equal(results, expected)


def test_many_rows_whose_length_depends_on_data():
    g = Graph()
    x = g.Compress(g.input((37, 700)), g.input(g.random.random(700) < 0.9), axis=1)
    g.output(*g.TopK(x, [3], outputs=2), *g.TopK(x, g.Shape(x, start=1), outputs=2)).check()


def test_empty_operands_give_empty_results():
    g = Graph()
    g.output(g.TopK(g.input((0, 5)), [2], outputs=2)[1], g.TopK(g.input((0,)), [0], outputs=2)[1])
    g.output(g.Unique(g.input((0,))), g.NonZero(g.input((0, 2))))
    g.output(g.NonMaxSuppression(g.input((1, 0, 4)), g.input((1, 2, 0)), [3]))
    assert [one.shape for one in g.run()] == [(0, 2), (0,), (0,), (2, 0), (0, 3)]


def test_nan_is_one_distinct_value_and_so_is_zero():
    g = Graph()
    x = g.input(floats(np.nan, 1, -0.0, -np.nan, 0, -np.inf, 1))
    results = g.output(*g.Unique(x, outputs=4)).load().run(g.feed)
    numbers = [5, 2, 1, 0], [3, 2, 1, 3, 1, 0, 2], [1, 2, 2, 2]
    assert_equal(results, [floats(-np.inf, 0, 1, np.nan), *map(np.int64, numbers)])


def test_suppression_with_ties_and_limits_from_data():
    g = Graph()
    boxes = g.input((2, 1, 4), [2, "boxes", 4])
    scores, most = g.input((2, 11, 1), [2, 11, "boxes"]), g.input(np.int64([1]))
    g.output(g.NonMaxSuppression(boxes, scores, most, floats(0.4), floats(0.2)))
    model = g.output(g.NonMaxSuppression(boxes, scores, [2**62], floats(0.1))).load()
    for count, limit in zip([0, *LENGTHS], [3, 5, 0, 1, 40, 33] * 2, strict=True):
        corners = g.random.integers(0, 30, (2, count, 2))
        ends = corners + g.random.integers(-9, 9, corners.shape)
        feed = {
            boxes: np.concatenate([corners, ends], -1).astype(np.float32),
            scores: g.random.integers(0, 50, (2, 11, count)).astype(np.float32) / 50,
            most: np.int64([limit]),
        }
        assert_close(model.run(feed), g.expected(feed))


@every_target
def test_scans_scatters_and_gathers(target):
    g = Graph()
    x, whole = g.input((2, 1, 1), [2, "rows", "columns"]), g.input(np.arange(63).reshape(3, 21))
    g.output(g.CumSum(x, 1), g.CumSum(x, 2), g.CumSum(x, 0, reverse=1, exclusive=1))
    g.output(g.CumSum(whole, 0), g.CumSum(whole, 1, reverse=1, exclusive=1))
    places = g.input(np.int64([[2], [-3], [2]]))
    g.output(g.ScatterND(whole, places, g.Neg(whole), reduction="add"))
    for kind in np.uint8, np.int16:
        g.output(g.GatherND(g.input(g.random.integers(0, 99, (3, 77)).astype(kind)), places))
    g.output(g.Trilu(x, np.int64(-2)), g.Trilu(x, np.int64(17), upper=0))
    shapes = (1, 1), (70, 7), (3, 33), (2, 2100)
    check_guarded(g, target, [g.feed | {x: g.normal(2, *shape)} for shape in shapes])


@pytest.mark.parametrize("kind", [np.int32, np.int64])
def test_the_index_that_is_out_of_range_is_named(kind):
    g = Graph()
    places = g.input(np.arange(-9, 9).astype(kind))
    model = g.output(g.Gather(g.normal(9), places)).load()
    assert_close(model.run(g.feed), g.expected())
    for wrong in 9, -10, np.iinfo(kind).min, np.iinfo(kind).max:
        with pytest.raises(bevel.InputError, match=f"index {wrong} is out of range"):
            model.run({places: np.where(np.arange(18) == 11, kind(wrong), g.feed[places])})


def test_a_chain_of_scatters_works_in_place_unless_an_earlier_link_is_read_later():
    g = Graph()
    links = [g.input((50, 300))]
    for row in range(4):
        links.append(g.ScatterND(links[-1], g.input(np.int64([[row], [9]])), g.input((2, 300))))
    g.output(links[-1])
    assert bevel.compile(g.model()).manifest.typical_arena_bytes < 50 * 300
    g.check()
    swapped = g.ScatterND(links[1], np.int64([[0], [1]]), g.Slice(links[1], [1], [-51], [0], [-1]))
    g.output(swapped, g.Identity(links[-1]), g.Sub(links[2], links[3])).check()
    assert_close(OnHost(g.model()).run(g.feed), g.expected())


def test_running_sums_are_accurate_and_stay_where_the_terms_are_zero():
    g = Graph()
    terms = np.float32(0.1) * (g.random.random((50_000, 9)) < 0.7)
    g.output(g.CumSum(g.input(terms), 0), g.Transpose(g.CumSum(g.input(terms.T.copy()), 1)))
    for sums in g.run():
        np.testing.assert_allclose(sums, terms.cumsum(0, np.float64), rtol=2e-5)
        np.testing.assert_array_equal(np.diff(sums, axis=0) > 0, terms[1:] > 0)
        assert np.diff(sums, axis=0).min() == 0
