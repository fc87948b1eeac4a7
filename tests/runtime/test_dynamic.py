"""What stretches the module interface: sizes from data, loops, and state."""

import os
import signal
import threading

import numpy as np
import psutil
import pytest

import bevel
from tests.support import Graph, assert_close, floats
from tests.support.needs import needs_posix, require_linux


@pytest.mark.parametrize("shape", [(70,), (4, 9), (2, 3, 5)])
def test_nonzero_at_any_count(shape):
    g = Graph()
    x = g.input(shape, [f"d{axis}" for axis in range(len(shape))])
    found = g.NonZero(x)
    picked = g.GatherND(x, g.Transpose(found))
    model = g.output(found, g.Mul(picked, 2.0), g.Size(picked)).load()
    assert model.outputs[0].shape == (len(shape), "?")
    kept = []
    for threshold in 9, 1, 0, -9:
        values = g.normal(*shape)
        values[values < threshold] = 0
        kept.append((values, model.run(values)))
    for values, results in kept:  # Only now, so that a later run would have overwritten them.
        indices, doubled, count = results.values()
        np.testing.assert_array_equal(indices, np.nonzero(values))
        np.testing.assert_array_equal(doubled, 2 * values[values != 0])
        assert count == np.count_nonzero(values)


def test_a_size_from_data_that_is_too_large_is_refused_before_allocating():
    g = Graph()
    model = g.output(g.ConstantOfShape(g.input(np.int64([2, 3])))).load()
    with pytest.raises(bevel.OutOfMemoryError, match="depends on data"):
        model.run(np.int64([2**20, 2**24]))
    with pytest.raises(bevel.InputError, match="would be -2"):
        model.run(np.int64([-2, 3]))
    assert next(iter(model.run(np.int64([4, 1])).values())).shape == (4, 1)


@pytest.mark.parametrize(
    ("add", "sizes"),
    [
        (lambda g, sizes: g.Tile(g.input((65536,)), sizes), [2**48]),
        (lambda g, sizes: g.Tile(g.input((65536,), ["n"]), [2**48]), [0]),
        (lambda g, sizes: g.Size(g.Expand(g.input((1,)), sizes)), [2**32, 2**32]),
        (lambda g, sizes: g.NonZero(g.Expand(g.input((1,)), sizes)), [2**32, 2**32]),
        (lambda g, sizes: g.Pad(g.input((3,)), sizes), [2**62, -(2**61)]),
        (lambda g, _: g.Resize(g.input((3,), ["n"]), None, floats(1e30)), [0]),
    ],
)
def test_a_size_that_would_overflow_is_refused(add, sizes):
    g = Graph()
    with pytest.raises(bevel.BevelError, match="past the limit"):
        g.output(add(g, g.input(np.int64(sizes)))).run()


def test_an_empty_result_takes_no_work_however_long_its_other_axes():
    g = Graph()
    x = g.Reshape(g.input((0,), ["n"]), g.input(np.int64([2**44, 0])), allowzero=1)
    assert [one.shape for one in g.output(g.CumSum(x, 1), g.Softmax(x)).run()] == [(2**44, 0)] * 2


def body(prefix, *carried):
    """A loop's body, with its round number, its condition and the carried values."""
    g = Graph(prefix=prefix)
    inputs = [g.input(np.int64(0)), g.input(np.bool_(True))]
    inputs += [g.input(value, [None] * value.ndim) for value in carried]
    return g, inputs


@pytest.mark.parametrize(
    ("trips", "goes"), [(0, True), (1, True), (5, True), (200, True), (5, False)]
)
def test_loop_swaps_what_it_carries_stacks_and_stops_early(trips, goes):
    g = Graph()
    step = g.Abs(g.input((3,)))
    b, (number, _, first, second) = body("body_", g.normal(3), g.normal(3))
    row = b.Mul(first, b.Cast(number, to=1))
    b.output(b.Less(number, 150), b.Identity(second), b.Add(first, step), row)
    start = [g.input(np.int64(trips)), g.input(np.bool_(goes)), g.input((3,)), g.normal(3)]
    *finals, stack = g.Loop(*start, body=b.graph(), outputs=3)
    g.output(*finals, stack, g.Add(*finals))
    actual, expected = g.load().run(g.feed), g.expected()
    rounds = min(trips, 151) * goes
    expected[stack] = expected[stack].reshape(rounds, 3)  # It gives no row's shape for no rows.
    assert_close(actual, expected)


def test_loops_nest_and_what_they_carry_may_grow():
    g = Graph()
    weights = g.Tanh(g.input((8, 8)))
    outer, (number, goes, rows) = body("outer_", g.normal(1, 8))
    inner, (_, inner_goes, state) = body("inner_", g.normal(1, 8))
    inner.output(inner.Identity(inner_goes), inner.Tanh(inner.MatMul(state, weights)))
    last = outer.Loop(number, None, outer.Slice(rows, [-1], [99]), body=inner.graph())
    outer.output(outer.Identity(goes), outer.Concat(rows, last, axis=0))
    g.output(g.Softmax(g.Loop(g.input(np.int64(6)), None, g.input((1, 8)), body=outer.graph())))
    assert g.run()[0].shape == (7, 8)
    g.check(1e-4)


@pytest.mark.parametrize("stacks", [False, True])
def test_a_signal_s_exception_ends_an_endless_run(stacks):
    g = Graph()
    b, (number, goes, count) = body("body_", np.int64(0))
    b.output(b.Identity(goes), b.Add(count, 1), *[b.Neg(number)] * stacks)
    results = g.Loop(g.input(np.int64(3)), None, 0, body=b.graph(), outputs=1 + stacks)
    model = g.output(*(results if stacks else [results])).load()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            model.run(2**62)
    finally:
        signal.signal(signal.SIGINT, before)
    assert next(iter(model.run(3).values())) == 3


def test_what_would_fail_in_a_branch_matters_only_if_it_is_taken():
    g, chosen, otherwise = Graph(), Graph(prefix="then_"), Graph(prefix="else_")
    b, (number, goes, values) = body("body_", floats())
    chosen.output(chosen.Gather(values, [-1]))
    otherwise.output(otherwise.Identity(floats(1)))
    last = b.If(b.Greater(number, 0), then_branch=chosen.graph(), else_branch=otherwise.graph())
    b.output(b.Identity(goes), b.Concat(values, b.Add(last, last), axis=0))
    g.output(g.Loop(g.input(np.int64(4)), None, floats(), body=b.graph()))
    assert g.run()[0].tolist() == [2, 4, 8, 16]


def test_a_failure_inside_a_loop_names_its_node_and_the_model_works_afterwards():
    g = Graph()
    table = g.input((4,))
    b, (number, goes) = body("body_")
    b.output(b.Identity(goes), b.Gather(table, number, name="pick"))
    trips = g.input(np.int64(4))
    model = g.output(g.Loop(trips, None, body=b.graph())).load()
    with pytest.raises(bevel.InputError, match=r"'pick'.*index 4"):
        model.run(g.feed | {trips: 5})
    np.testing.assert_array_equal(*model.run(g.feed).values(), g.feed[table])


@pytest.mark.parametrize("condition", [True, False])
def test_branches_may_differ_in_shape(condition):
    g, chosen, otherwise = Graph(), Graph(prefix="then_"), Graph(prefix="else_")
    x = g.Neg(g.input((2, 5)))
    chosen.output(chosen.Relu(x))
    otherwise.output(otherwise.Concat(x, x, axis=0))
    branches = {"then_branch": chosen.graph(), "else_branch": otherwise.graph()}
    g.output(g.Abs(g.If(g.input(np.bool_(condition)), **branches))).check()


def noise(size=200_000, **attributes):
    g = Graph()
    return g.output(g.RandomNormalLike(g.input((size,), ["size"]), **attributes))


def draw(model, g):
    return next(iter(model.run(g.feed).values()))


def test_normal_numbers_are_normal_and_independent():
    g = noise(mean=3.0, scale=2.0, seed=1.0)
    model = g.load()
    first, second = ((draw(model, g).astype(float) - 3) / 2 for _ in range(2))
    # The normal distribution's own quantiles and moments.
    quantiles = np.quantile(first, [0.0013499, 0.1586553, 0.5, 0.9772499])
    np.testing.assert_allclose(quantiles, [-3, -1, 0, 2], atol=0.06)
    np.testing.assert_allclose([np.mean(first**power) for power in (1, 2)], [0, 1], atol=0.01)
    assert abs(np.mean(first * second)) < 0.01
    assert abs(np.mean(first[1:] * first[:-1])) < 0.01


def test_uniform_numbers_are_uniform():
    g = Graph()
    (values,) = g.output(g.RandomUniform(shape=[100_000], low=2.0, high=6.0, seed=0.0)).run()
    np.testing.assert_allclose(np.quantile(values, [0, 0.25, 0.5, 1]), [2, 3, 4, 6], atol=0.03)


def test_state_belongs_to_one_model_and_measuring_leaves_it_alone():
    g = noise(seed=7.0)
    first, second = g.load(threads=1), g.load(threads=3)
    expected = [draw(first, g) for _ in range(2)]
    np.testing.assert_array_equal(draw(second, g), expected[0])
    second.benchmark(repeat=2)
    np.testing.assert_array_equal(draw(second, g), expected[1])


def test_without_a_seed_each_load_differs():
    g = noise(8)
    assert draw(g.load(), g).tolist() != draw(g.load(), g).tolist()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@needs_posix("fork")
def test_without_a_seed_a_fork_differs():
    g, (reading, writing) = noise(8), os.pipe()
    model = g.load()
    if not (child := os.fork()):
        os._exit(os.write(writing, draw(model, g).tobytes()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 32
    assert os.read(reading, 32) != draw(model, g).tobytes()


def test_runs_with_state_take_turns():
    g = noise(1000, seed=7.0)
    alone, shared, drawn = g.load(), g.load(), []
    workers = [
        threading.Thread(target=lambda: drawn.extend([draw(shared, g)[0] for _ in range(50)]))
        for _ in range(4)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert sorted(drawn) == sorted(draw(alone, g)[0] for _ in range(200))


def test_each_round_of_a_loop_draws_anew():
    g = Graph()
    b, (_, goes) = body("body_")
    b.output(b.Identity(goes), b.RandomNormalLike(floats(0), seed=1.0))
    (rounds,) = g.output(g.Loop(20, None, body=b.graph())).run()
    assert len(set(rounds.ravel())) == 20


@pytest.mark.parametrize("window", [1, 3])
def test_a_feature_map_far_smaller_than_typical(window):
    """Its tiles have heights that got no code of their own."""
    g = Graph()
    x = g.input((1, 32, 4, 4), [1, 32, "height", "width"])
    g.output(g.Conv(x, g.normal(32, 32, window, window), pads=[window // 2] * 4))
    model = g.load(typical_shapes={"height": 400, "width": 400})
    for width in 1, 2, 3, 4, 5, 7, 9, 13, 19, 26, 50:
        feed = {x: g.normal(1, 32, 1, width)}
        assert_close(model.run(feed), g.expected(feed))


def test_large_tensors_from_data_that_grow_and_shrink_between_runs():
    """A session reuses their memory, in a run and from one to the next."""
    g = Graph()
    x = g.input((500_000,))
    picked = g.Compress(x, g.Greater(x, 0.0))
    sums = g.CumSum(g.CumSum(g.Sign(picked), 0), 0, reverse=1, exclusive=1)
    model = g.output(g.Min(sums, picked), g.Neg(picked)).load()
    inputs = [g.normal(500_000) + np.float32(shift) for shift in (0, 2, -1, -9, 1)]
    for values, results in [(one, model.run(one)) for one in inputs]:
        least, negated = results.values()
        np.testing.assert_array_equal(least[:-1], values[values > 0][:-1])
        np.testing.assert_array_equal(negated, -values[values > 0])


def test_memory_kept_from_a_large_run_makes_way():
    """The second run's tensors are too small to reuse it, and the process can get no more."""
    require_linux("a limit on the address space")
    g, process = Graph(), psutil.Process()
    ones = g.Expand(floats(1), g.input(np.int64([1])))
    model = g.output(g.ReduceMax(g.CumSum(ones, 0))).load(threads=1)
    model.run(np.int64([20_000_000]))
    limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**23, limits[1]))
    try:
        (largest,) = model.run(np.int64([4_500_000])).values()
    finally:
        process.rlimit(psutil.RLIMIT_AS, limits)
    assert largest == 4_500_000
