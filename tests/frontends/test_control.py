"""If, Loop, Scan and sequences, where ranks, lengths and sizes show only at run time."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import bevel
from tests.support import Graph, assert_close, kernel_kinds, reference_runner

INT64, FLOAT, BOOL = TensorProto.INT64, TensorProto.FLOAT, TensorProto.BOOL


def inner(g, build, *inputs):
    """The subgraph of what `build` returns. An input is an element type, or one in a list."""
    body = Graph(prefix=g._name("inner") + ".", seed=g._count)
    for kind in inputs:
        is_list = isinstance(kind, list)
        make = helper.make_tensor_sequence_value_info if is_list else helper.make_tensor_value_info
        shape = [] if kind in (INT64, BOOL) else None
        body.inputs.append(make(body._name("given"), kind[0] if is_list else kind, shape))
    results = build(body, *(one.name for one in body.inputs))
    body.output(*map(body.Identity, [results] if isinstance(results, str) else results))
    return body.graph()


def branch(g, condition, chosen, otherwise, outputs=1):
    sides = {"then_branch": inner(g, chosen), "else_branch": inner(g, otherwise)}
    return g.If(condition, outputs=outputs, **sides)


def loop(g, count, initial, kinds, build):
    def body(b, number, goes_on, *carried):
        return [goes_on, *build(b, number, *carried)]

    graph = inner(g, body, INT64, BOOL, *kinds)
    results = g.Loop(count, True, *initial, body=graph, outputs=len(graph.output) - 1)
    return [results] if isinstance(results, str) else results


def size_of(g, x, axis):
    return g.Gather(g.Shape(x), np.int64(axis))


def squeezed_if_single(g, x, axis):
    """As PyTorch exports `x.squeeze(axis)`."""
    is_single = g.Equal(size_of(g, x, axis), np.int64(1))
    return branch(g, is_single, lambda b: b.Squeeze(x, [axis]), lambda b: x)


def agrees_at(g, *feeds):
    model, expected = g.load(), reference_runner(g.model())
    for feed in feeds:
        feed = {
            one.name: g.normal(*value) if isinstance(value, tuple) else np.asarray(value)
            for one, value in zip(g.inputs, feed, strict=True)
        }
        assert_close(model.run(feed), expected(feed))
    return model


def test_branches_of_different_ranks_are_followed_until_they_agree():
    g = Graph()
    x = g.input((2, 1, 5), ["batch", "channels", 5])
    y = g.Softmax(g.MatMul(squeezed_if_single(g, x, 1), g.normal(5, 3)), axis=1)
    rank = g.Size(g.Shape(y))
    restored = branch(g, g.Equal(rank, np.int64(2)), lambda b: b.Unsqueeze(y, [1]), lambda b: y)
    g.output(restored, g.Flatten(y), rank, g.ReduceSum(g.Squeeze(x), keepdims=0))
    model = agrees_at(g, [(2, 1, 5)], [(2, 4, 5)], [(1, 1, 5)])
    assert "?" not in model.outputs[0].shape


def test_an_output_has_the_rank_that_its_branch_gives():
    g = Graph()
    x, flag = g.input((2, 1, 5), ["batch", "channels", 5]), g.input(np.array(True))
    unrelated = branch(g, flag, lambda b: b.ReduceSum(x, keepdims=0), lambda b: b.Flatten(x))
    g.output(g.Relu(squeezed_if_single(g, x, 1)), g.Squeeze(x), unrelated)
    model = agrees_at(g, [(2, 1, 5), True], [(2, 4, 5), False], [(1, 1, 5), False])
    assert [one.shape for one in model.outputs[:2]] == [("batch", "channels", 5), (3,)]


def test_an_output_whose_rank_varies_can_be_written_into_again():
    g = Graph()
    y = g.Neg(g.Squeeze(g.input((1, 3), ["batch", 3])))
    model = g.output(y).load()
    for batch in 1, 2:
        first, x = model.run(g.normal(batch, 3)), g.normal(batch, 3)
        assert model.run(x, out=first)[y].shape == first[y].shape
        np.testing.assert_array_equal(first[y], -x.squeeze(), strict=True)
    with pytest.raises(bevel.InputError, match=r"of float32\[2, 3\], but is float32\[6\]"):
        model.run(x, out={y: np.empty(6, np.float32)})


def test_a_loop_stacks_values_of_only_their_highest_rank():
    g = Graph()
    x, flag = g.input((2, 3)), g.input(np.array(False), name="flag")
    y, body = (
        branch(g, flag, lambda b: b.Flatten(x), lambda b: b.Reshape(x, [6])),
        Graph(prefix="r"),
    )
    body.input(np.int64(0))
    body.output(body.Identity(body.input(np.array(True))), body.Neg(y))
    model = g.output(g.Loop(3, np.array(True), body=body.graph())).load()
    feed = g.feed | {"flag": np.array(True)}
    assert_close(model.run(feed), g.expected(feed))
    with pytest.raises(bevel.InputError, match="needs one rank here"):
        model.run(g.feed)


@pytest.mark.parametrize("shapes", [None, {"x": (2, 4, 1)}])
def test_a_side_that_cannot_fit_fails_only_if_it_is_taken(shapes):
    g = Graph()
    x, flag = g.input((2, 4, 1), ["batch", 4, "time"], "x"), g.input(np.array(True), name="flag")
    y = g.Gemm(squeezed_if_single(g, x, 2), g.normal(4, 3), name="dense")
    z = branch(g, flag, lambda b: b.Neg(y), lambda b: b.Reshape(y, [7, 5], name="misfit"))
    model = g.output(z).load(shapes=shapes)
    assert_close(model.run(g.feed), g.expected())
    with pytest.raises(bevel.InputError, match="misfit"):
        model.run(g.feed | {"flag": np.array(False)})
    if not shapes:
        with pytest.raises(bevel.InputError, match=r"Gemm node 'dense'.*'time'.*of 1, not 3"):
            model.run(g.feed | {"x": g.normal(2, 4, 3)})


def test_a_side_that_is_ruled_out_after_a_deeper_block_has_read_it():
    g = Graph()
    x, first, second = g.input((4, 3)), g.input(np.array(True)), g.input(np.array(True))
    y = g.Abs(branch(g, first, lambda b: b.ReduceSum(x, [1], keepdims=0), lambda b: b.Neg(x)))
    item = g.Gather(y, np.int64(1))
    g.output(branch(g, second, lambda b: b.Tanh(item), lambda b: b.Concat(item, item, axis=0)))
    g.output(g.MatMul(y, g.normal(4, 2)))
    agrees_at(g, [(4, 3), True, True])


def test_a_branch_that_the_sizes_rule_out_takes_no_memory():
    g = Graph()
    x = g.input((4,), ["n"])

    def pairs(b):
        outer = b.Mul(b.Unsqueeze(x, [1]), x)
        flat = b.Reshape(b.MatMul(outer, outer), [-1])
        return b.TopK(flat, b.Shape(flat), outputs=2)[0]  # A sort has a workspace too.

    g.output(branch(g, g.Less(size_of(g, x, 0), np.int64(100)), pairs, lambda b: b.Neg(x)))
    agrees_at(g, [(4,)], [(1_000_000,)])


def test_passes_work_inside_branches_and_loops():
    g = Graph()
    x, flag = g.input((2, 24, 16)), g.input(np.array(True))

    def attend(b, y):
        return b.MatMul(b.Softmax(b.MatMul(y, b.Transpose(y, perm=[0, 2, 1]))), y)

    chosen = branch(g, flag, lambda b: attend(b, x), lambda b: b.Relu(b.Neg(x)))
    g.output(*loop(g, np.int64(2), [chosen], [FLOAT], lambda b, _, y: [attend(b, y)]))
    assert kernel_kinds(bevel.compile(g.model())).count("attention") == 2
    agrees_at(g, [g.normal(2, 24, 16) / 4, True], [g.normal(2, 24, 16) / 4, False])


def test_a_loop_gathers_a_sequence():
    g = Graph()
    x = g.input((5, 3), ["steps", "width"])

    def step(b, number, level, rows, prefixes):
        level = b.Add(b.Mul(level, 0.5), b.Gather(x, number))
        prefix = b.Slice(x, [0], b.Unsqueeze(number, [0]), [0])
        is_odd = b.Cast(b.Mod(number, np.int64(2)), to=BOOL)
        grown = branch(b, is_odd, lambda c: c.SequenceInsert(prefixes, prefix), lambda c: prefixes)
        return level, b.SequenceInsert(rows, level, np.int64(0)), grown

    initial = [g.weight(1.0), g.SequenceEmpty(), g.SequenceConstruct(x)]
    level, rows, prefixes = loop(g, size_of(g, x, 0), initial, [FLOAT, [FLOAT], [FLOAT]], step)
    g.output(g.Flatten(level, axis=0), g.ConcatFromSequence(rows, axis=1, new_axis=1))
    g.output(g.ConcatFromSequence(prefixes, axis=0), g.SequenceLength(prefixes))
    g.output(g.SequenceAt(g.SequenceErase(prefixes, np.int64(0)), np.int64(-1)))
    agrees_at(g, [(5, 3)], [(2, 1)], [(40, 17)])


def test_sequences_whose_lengths_and_positions_come_from_data():
    g = Graph()
    x, sizes = g.input((6, 4), ["rows", 4]), g.input(np.array([1, 5]), ["parts"])
    at = g.input(np.array(1), name="at")
    parts = g.SplitToSequence(x, sizes)
    body = inner(g, lambda b, item, whole: b.Concat(item, whole, axis=0), FLOAT, FLOAT)
    body.output[0].type.tensor_type.elem_type = FLOAT
    doubled = g.SequenceMap(parts, x, body=body)
    g.output(g.SequenceAt(doubled, at), g.SequenceAt(g.SequenceConstruct(x, g.Neg(x)), at))
    g.output(g.ConcatFromSequence(g.SplitToSequence(x, keepdims=0), axis=0))
    g.output(g.SequenceAt(g.SplitToSequence(x, np.int64(4)), np.int64(-1)))
    model = agrees_at(g, [(6, 4), [1, 5], 1], [(9, 4), [4, 0, 2, 3], -2])
    with pytest.raises(bevel.InputError, match="a sequence of 2 has no position 2"):
        model.run(g.feed | {"at": np.array(2)})


def shape_and_elements(g, x):
    return g.Shape(x), g.Reshape(x, [-1])


def test_a_carried_value_whose_rank_changes_in_each_round():
    g = Graph()

    def step(b, _, x):
        is_flat = b.Equal(b.Size(b.Shape(x)), np.int64(1))
        return [
            branch(
                b,
                is_flat,
                lambda c: c.Reshape(x, [2, -1]),
                lambda c: c.Reshape(c.Transpose(x), [-1]),
            )
        ]

    rounds, first = g.input(np.array(0)), g.input((6,))
    g.output(*shape_and_elements(g, *loop(g, rounds, [first], [FLOAT], step)))
    agrees_at(g, *([count, (6,)] for count in range(5)))


def test_a_map_over_items_of_several_ranks_that_a_loop_has_gathered():
    g = Graph()
    rounds, x = g.input(np.array(2)), g.input((2, 3))

    def step(b, number, items):
        is_odd = b.Cast(b.Mod(number, np.int64(2)), to=BOOL)
        return [
            b.SequenceInsert(items, branch(b, is_odd, lambda c: c.Gather(x, number), lambda c: x))
        ]

    body = inner(g, lambda b, item: b.Concat(item, b.Neg(item), axis=0), FLOAT)
    body.output[0].type.tensor_type.elem_type = FLOAT
    mapped = g.SequenceMap(*loop(g, rounds, [g.SequenceEmpty()], [[FLOAT]], step), body=body)
    g.output(*shape_and_elements(g, g.SequenceAt(mapped, np.int64(-1))))
    agrees_at(g, *([count, (2, 3)] for count in (1, 2, 3)))


def test_an_optional_that_a_branch_may_leave_empty():
    g = Graph()
    x, flag = g.input((3,)), g.input(np.array(True))
    empty = helper.make_tensor_type_proto(FLOAT, [3])
    value = branch(g, flag, lambda b: b.Optional(b.Neg(x)), lambda b: b.Optional(type=empty))
    has_value = g.OptionalHasElement(value)
    g.output(branch(g, has_value, lambda b: b.OptionalGetElement(value), lambda b: x), has_value)
    agrees_at(g, [(3,), True], [(3,), False])


def test_scan_with_a_batch_and_lengths():
    g = Graph(opset=8)
    body = inner(g, lambda b, total, row: [b.Add(total, row), b.Mul(total, row)], FLOAT, FLOAT)
    for value in (*body.input, *body.output):
        value.type.CopyFrom(helper.make_tensor_type_proto(FLOAT, [2]))
    given = g.input(np.array([4, 2, 3])), g.input((3, 2)), g.input((3, 4, 2))
    g.output(*g.Scan(*given, body=body, num_scan_inputs=1, directions=[1], outputs=2)).check()


def test_a_scanned_output_whose_size_comes_from_data():
    g = Graph()
    body = inner(g, lambda b, row: b.NonZero(row), FLOAT)
    g.output(g.Scan(g.input(np.float32([[0, 1, 2], [3, 0, 4]])), body=body, num_scan_inputs=1))
    (result,) = g.run()
    np.testing.assert_array_equal(result, [[[1, 2]], [[0, 2]]])


def test_branches_store_straight_into_an_output_whose_size_they_decide():
    g = Graph()
    x, y, flag = g.input((3, 8), ["n", 8]), g.input((5, 8), ["m", 8]), g.input(np.array(True))
    g.output(branch(g, flag, lambda b: b.Neg(x), lambda b: b.Abs(y)))
    agrees_at(g, [(3, 8), (5, 8), True], [(3, 8), (5, 8), False], [(2, 8), (0, 8), False])
    assert kernel_kinds(bevel.compile(g.model())) == ["map", "map"]
