"""Work leaves loops where it can, and so do copies."""

import numpy as np
import pytest

import bevel
from bevel.compiler.ir.graph import Loop
from tests.support import Graph, assert_close, lowered
from tests.support.static import OnHost


def kinds_in_loop(g):
    """Of the kernels that run in each round."""
    steps = lowered(g.model(), "x86-64-v3").steps
    start = next(at for at, step in enumerate(steps) if isinstance(step, Loop))
    end = next(at for at, step in enumerate(steps) if getattr(step, "owner", None) is steps[start])
    calls = (step for step in steps[start:end] if hasattr(step, "kernel"))
    return [call.kernel.name.partition("_")[0] for call in calls]


def cell(body, x, hidden):
    given, recurrent = (body.MatMul(one, body.normal(16, 16) / 4) for one in (x, hidden))
    return body.Tanh(body.Add(body.Add(given, body.normal(16)), recurrent))


def test_a_step_of_an_lstm_copies_only_its_row_and_its_memory():
    g = Graph()
    g.output(*g.LSTM(g.input((5, 1, 8)), g.normal(1, 32, 8), g.normal(1, 32, 8), outputs=3))
    assert kinds_in_loop(g) == ["contract", "map", "map", "map", "map"]


def test_carried_values_that_trade_places_and_are_read_after_they_change():
    g, body = Graph(), Graph(prefix="body")
    first, second, third, item = (body.input((4,)) for _ in range(4))
    total = body.Add(first, item)
    body.output(body.Identity(second), total, body.Identity(first), body.Mul(total, third))
    starts = [g.input((4,)) for _ in range(3)]
    g.output(*g.Scan(*starts, g.input((5, 4)), body=body.graph(), num_scan_inputs=1, outputs=4))
    g.check()
    assert_close(OnHost(g.model()).run(g.feed), g.expected())


@pytest.mark.parametrize("backwards", [0, 1])
def test_a_scan_multiplies_all_its_inputs_at_once(backwards):
    g, body = Graph(), Graph(prefix="body")
    hidden, x = body.input((1, 16)), body.input((1, 16))
    body.output(following := cell(body, body.Relu(x), hidden), body.Identity(following))
    operands = g.input((1, 16)), g.input((7, 1, 16), ["steps", 1, 16])
    options = {"num_scan_inputs": 1, "scan_input_directions": [backwards]}
    g.output(*g.Scan(*operands, body=body.graph(), outputs=2, **options)).check()
    assert kinds_in_loop(g).count("contract") == 1


def counted_loop(count):
    """It takes a row of its input in each round, and a vector that no round changes."""
    g, body = Graph(), Graph(prefix="body")
    rows, vector = g.input((6, 1, 16), ["steps", 1, 16], "rows"), g.input((1, 16))
    number, goes_on, hidden = body.input(np.int64(0)), body.input(True), body.input((1, 16))
    steady = body.MatMul(vector, body.normal(16, 16))
    following = body.Mul(cell(body, body.Gather(body.Relu(rows), number), hidden), steady)
    body.output(body.Identity(goes_on), following)
    return g.output(g.Loop(np.int64(count), True, g.input((1, 16)), body=body.graph()))


def test_a_counted_loop_keeps_only_what_depends_on_the_round_before():
    g = counted_loop(5)
    assert kinds_in_loop(g).count("contract") == 1
    model = g.load()
    assert_close(model.run(g.feed), g.expected(), 1e-4)
    with pytest.raises(bevel.BevelError, match="index 3 is out of range"):
        model.run(g.feed | {"rows": g.normal(3, 1, 16)})


def test_a_loop_of_no_rounds_reads_nothing():
    g = counted_loop(0)
    g.feed["rows"] = g.normal(0, 1, 16)
    g.check()


@pytest.mark.parametrize("threads", [1, 2])
def test_weights_that_are_larger_than_the_cache_and_a_batch_that_turns_out_small(threads):
    g, size = Graph(), 640
    weights = g.normal(1, size, 8), g.normal(1, size, size) / 32
    g.output(g.RNN(g.input((5, 1, 8), [5, "batch", 8]), *weights, hidden_size=size))
    model = g.load(threads)
    for batch in 1, 2, 7:
        feed = dict.fromkeys(g.feed, g.normal(5, batch, 8))
        assert_close(model.run(feed), g.expected(feed))


def test_work_on_a_tensor_whose_size_comes_from_data_stays_behind_its_check():
    g, body = Graph(), Graph(prefix="body")
    chosen = g.Compress(g.input((16,)), g.input(np.ones(16, bool), name="mask"), axis=0)
    _, goes_on, hidden = body.input(np.int64(0)), body.input(True), body.input((1, 16))
    body.output(body.Identity(goes_on), cell(body, body.Reshape(chosen, [1, 16]), hidden))
    model = g.output(g.Loop(np.int64(3), True, g.input((1, 16)), body=body.graph())).load()
    assert_close(model.run(g.feed), g.expected())
    with pytest.raises(bevel.InputError, match="Reshape"):
        model.run(g.feed | {"mask": np.zeros(16, bool)})


def test_a_scan_that_saves_memory_is_not_done_for_all_rounds_at_once():
    """Additive attention, for one query at a time."""
    g, body = Graph(), Graph(prefix="body")
    keys, query = g.input((5, 16), ["keys", 16]), body.input((1, 16))
    scores = body.Softmax(body.Tanh(body.Add(keys, query)), axis=0)
    body.output(body.MatMul(body.ReduceMax(scores, [0]), body.normal(16, 16)))
    queries = g.input((7, 1, 16), ["steps", 1, 16])
    g.output(g.Scan(queries, body=body.graph(), num_scan_inputs=1))
    assert "contract" in kinds_in_loop(g)
