"""Recurrent operators, variables and control flow, over several runs."""

import numpy as np
import pytest

import bevel
from tests.support import assert_close
from tests.support.tflite import Flat

TANH = 4


def lstm(kind, is_time_major=False, cell_scale=2**-11, weights_kind=None):
    f, units = Flat(kind), 9
    x = f.input((5, 2, 7) if is_time_major else (2, 5, 7))
    first, second = (
        [f.weights((units, n), kind=weights_kind) for _ in range(4)] for n in (7, units)
    )
    to, is_real = f.quantization(1), kind == "float32"
    hidden = f.tensor((2, units), quantization=to, is_variable=True)
    cell = f.tensor(
        (2, units), kind if is_real else "int16", to and (cell_scale, 0), is_variable=True
    )
    biases = [f.bias(x, one, units) for one in first]
    inputs = [x, *first, *second, -1, -1, -1, *biases, -1, -1, hidden, cell, -1, -1, -1, -1]
    fields = {"fusedActivationFunction": TANH, "cellClip": 1.5, "timeMajor": is_time_major}
    shape = (5, 2, units) if is_time_major else (2, 5, units)
    f("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, shape, "UnidirectionalSequenceLSTM", to=to, **fields)
    return f


@pytest.mark.parametrize("kind", ["float32", "int8", "int16"])
def test_lstm(kind):
    lstm(kind).check()
    lstm(kind, is_time_major=True, cell_scale=2**-14).check()


def test_lstm_with_dynamic_range():
    lstm("float32", weights_kind="int8").check("litert", tolerance=1e-2)


@pytest.mark.parametrize("memory", ["float32", "int8", "int16"])
def test_svdf(memory):
    f = Flat("float32" if memory == "float32" else "int8")
    x, over_time = f.input((2, 10)), f.weights((12, 4), kind=memory)
    if memory == "int16":
        over_time = f.constant(f.values((12, 4), "int16") // 8, "int16", (1e-4, 0))
    state = f.tensor((2, 48), memory, f.quantization(6, memory), is_variable=True)
    inputs = [x, f.weights((12, 10)), over_time, f.bias(state, over_time, 6), state]
    f("SVDF", inputs, (2, 6), "SVDF", rank=2, fusedActivationFunction=1)
    f.check(runs=7)


@pytest.mark.parametrize("device", [None, "local"])
def test_reset_and_a_state_for_each_model(device):
    f = lstm("int8")
    artifact, feed = bevel.compile(f.contents()), f.feed()
    with bevel.load(artifact, device=device) as model, bevel.load(artifact) as other:
        first, second = model.run(feed), model.run(feed)
        assert_close(first, f.reference()(feed))
        assert not np.array_equal(*first.values(), *second.values())
        assert_close(other.run(feed), first)
        model.reset()
        assert_close(model.run(feed), first)


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_variables_are_initialized_once(kind):
    f = Flat(kind)
    start, to = Flat(kind, parent=f), f.quantization(9)

    def handle(graph):
        return graph(
            "VAR_HANDLE", [], (), "VarHandle", kind="resource", inner=True, sharedName="sum"
        )

    start.add("ASSIGN_VARIABLE", [handle(start), start.constant([1, 2, 3], kind, to)], [])
    f.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=start.number)
    variable = handle(f)
    before = f("READ_VARIABLE", [variable], (3,), to=to)
    f.add("ASSIGN_VARIABLE", [variable, f("ADD", [before, f.input((3,))], (3,), "Add", to=to)], [])
    f.check("litert", runs=5)


def test_loops_and_branches():
    f = Flat()
    test, body, chosen, other = (Flat(parent=f) for _ in range(4))
    test("LESS", [test.input((1,), "int32"), test.constant([3])], (1,), kind="bool")
    test.input((4,))
    body("ADD", [body.input((1,), "int32"), body.constant([1])], (1,), kind="int32")
    body("TANH", [body.input((4,))], (4,))
    chosen("NEG", [chosen.input((4,))], (4,))
    other("EXP", [other.input((4,))], (4,))
    results = [f.tensor((1,), "int32"), f.tensor((4,))]
    inputs = [f.input((1,), "int32", low=-2, high=4), f.input((4,))]
    f.add("WHILE", inputs, results, "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    f(
        "IF",
        [f.input((1,), "bool"), results[1]],
        (4,),
        "If",
        thenSubgraphIndex=3,
        elseSubgraphIndex=4,
    )
    f.check("litert", runs=8)


def test_branches_differ_in_shape_and_one_that_cannot_fit_fails_when_taken():
    f = Flat()
    twice, same, unfit = (Flat(parent=f) for _ in range(3))
    twice("TILE", [twice.input((4,)), twice.constant([2])], (8,))
    same("NEG", [same.input((4,))], (4,))
    unfit("GATHER", [unfit.input((4,)), unfit.constant([9])], (1,), "Gather")
    first, second, x = f.input((1,), "bool"), f.input((1,), "bool"), f.input((4,))
    either = f("IF", [first, x], (), "If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    f("SUM", [either, f.constant([0])], (), "Reducer")
    f("IF", [second, x], (), "If", thenSubgraphIndex=3, elseSubgraphIndex=2)
    model, expect = bevel.load(bevel.compile(f.contents())), f.reference("litert")
    for is_long in True, False, True:
        feed = f.feed() | {"t0": np.array([is_long]), "t1": np.array([False])}
        assert_close(model.run(feed), expect(feed))
    with pytest.raises(bevel.BevelError, match="GATHER"):
        model.run(feed | {"t1": np.array([True])})
