"""Proposals for random graphs: If, Loop and Scan, with ordinary layers inside them."""

from onnx import TensorProto, helper

from tests.support import Graph
from tests.support.layer_proposals import FUNCTION_PROPOSALS, LAYER_PROPOSALS
from tests.support.random_graphs import PROPOSALS


def _inner(g, *inputs):
    inner = Graph(prefix=g._name("inner"))
    inner.inputs = [
        helper.make_tensor_value_info(inner._name("given"), kind, None) for kind in inputs
    ]
    return inner, [one.name for one in inner.inputs]


def _layers(g, inner, x, source):
    """Draws layers on x, and moves them into `inner`, where they read `source` instead."""
    outer, start = dict(g.shapes), len(g.nodes)
    result = g.Identity(x)
    g.shapes[result], g.shapes_by_feed[result] = g.shapes[x], g.shapes_by_feed[x]
    for _ in range(g.pick([1, 2, 3])):
        result = g.try_a_node(result, [*PROPOSALS, *LAYER_PROPOSALS, *FUNCTION_PROPOSALS]) or result
    g.nodes[start].input[0] = source
    inner.nodes += g.nodes[start:]
    del g.nodes[start:]
    g.shapes = outer
    return result


def _type_of(g, x):
    return helper.np_dtype_to_tensor_dtype(g.exact(x).dtype)


def _branch(g, x, shape):
    (first, _), (second, _) = _inner(g), _inner(g)
    first.output(_layers(g, first, x, x))
    second.output(_layers(g, second, x, x) if g.pick([0, 1]) else second.Concat(x, x, axis=0))
    test = g.pick([g.Greater(g.ReduceSum(x, keepdims=0), 0.1), g.Less(g.Size(x), 200)])
    result = g.If(test, then_branch=first.graph(), else_branch=second.graph())
    return g.pick([result, g.Reshape(result, [-1])])


def _squeeze_if_single(g, x, shape):
    """As PyTorch exports `squeeze`. Its first branch fits only the sizes for which it is taken."""
    (first, _), (second, _), axis = _inner(g), _inner(g), g.axis(shape)
    first.output(first.Squeeze(x, [axis]))
    second.output(second.Identity(x))
    test = g.Equal(g.Shape(x, start=axis, end=axis + 1), 1)
    return g.If(test, then_branch=first.graph(), else_branch=second.graph())


def _loop_body(g, x):
    """With its condition, its carried value and a result of its layers."""
    body, (_, test, carried) = _inner(g, TensorProto.INT64, TensorProto.BOOL, _type_of(g, x))
    for scalar in body.inputs[:2]:
        scalar.type.tensor_type.shape.SetInParent()
    result = _layers(g, body, x, carried)
    fits = g.shapes_by_feed[result] == g.shapes_by_feed[x]
    following = body.Tanh(body.Add(x, result if fits else body.ReduceMax(result, keepdims=0)))
    goes_on = body.Greater(body.ReduceMax(following, keepdims=0), 0.9)
    return body.output(g.pick([body.Identity(test), goes_on]), following), result


def _trips(g, x):
    return g.pick([1, 3, g.Min(g.Size(x), 2)])


def _loop(g, x, shape):
    body, result = _loop_body(g, x)
    body.output(body.Identity(result))
    return g.pick(g.Loop(_trips(g, x), True, x, body=body.graph(), outputs=2))


def _collecting_loop(g, x, shape):
    """It appends to a sequence, as a list in a Python loop is exported."""
    (body, result), kind = _loop_body(g, x), _type_of(g, x)
    body.inputs.append(helper.make_tensor_sequence_value_info(body._name("given"), kind, None))
    body.output(body.SequenceInsert(body.inputs[-1].name, result))
    start = g.pick([g.SequenceEmpty(dtype=kind), g.SequenceConstruct(x)])
    _, items = g.Loop(_trips(g, x), True, x, start, body=body.graph(), outputs=2)
    if g.pick([0, 1, 1]):
        return g.ConcatFromSequence(items, axis=0, new_axis=g.pick([0, 1]))
    return g.SequenceAt(items, g.pick([0, -1]))


def _scan(g, x, shape):
    if shape[0] > 100:
        raise ValueError("the oracle would take too long")
    body, (total, item) = _inner(g, TensorProto.FLOAT, TensorProto.FLOAT)
    body.output(body.Add(body.Mul(total, 0.5), item), body.Sub(total, item))
    start, ways = g.ReduceSum(x, [0], keepdims=0), {"scan_input_directions": [g.pick([0, 1])]}
    return g.pick(g.Scan(start, x, body=body.graph(), num_scan_inputs=1, outputs=2, **ways))


FLOW_PROPOSALS = (_branch, _branch, _squeeze_if_single, _loop, _collecting_loop, _scan)
