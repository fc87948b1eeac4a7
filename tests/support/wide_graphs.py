"""The fuzzer's graphs: empty tensors, scalars, long axes, mixed types, sizes from data and more."""

import numpy as np
from onnx import TensorProto

from tests.support.flow_proposals import FLOW_PROPOSALS
from tests.support.layer_proposals import (
    FUNCTION_PROPOSALS,
    LAYER_PROPOSALS,
    long_sum,
    three_by_three,
)
from tests.support.oracle.interpreter import Scope, value_of
from tests.support.oracle.roughening import Exact
from tests.support.random_graphs import LARGEST, SIZES, RandomGraph

INTEGERS = [
    TensorProto.INT8,
    TensorProto.UINT8,
    TensorProto.INT16,
    TensorProto.INT32,
    TensorProto.INT64,
]


def _function(g, x, shape):
    names = "Atan Asinh Cos Sin Softplus Softsign Elu Selu Floor Ceil Round Sign Mish Shrink Exp"
    return getattr(g, g.pick(names.split()))(x)


def _through_integers(g, x, shape):
    whole = g.Cast(g.Clip(g.Mul(g.Abs(x), 3.0), 0.0, 11.0), to=g.pick(INTEGERS))
    other = g.CastLike(g.random.integers(1, 9, shape[-1:]), whole)
    result = getattr(g, g.pick(["Add", "Mul", "Div", "Mod", "Min", "BitwiseXor"]))(whole, other)
    return g.pick([result, g.Cast(result, to=TensorProto.FLOAT)])


def _change_type(g, x, shape):
    cast = g.Cast(x, to=g.pick([TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE]))
    return g.pick([cast, g.Cast(cast, to=TensorProto.FLOAT)])


def _choose(g, x, shape):
    test = getattr(g, g.pick(["Less", "GreaterOrEqual"]))(x, g.pick([0.3, *g.shapes]))
    return g.pick([test, *[g.Where(g.Not(test), x, g.pick([-1.0, *g.shapes]))] * 3])


def _position_of_extreme(g, x, shape):
    axis, name = g.axis(shape), g.pick(["ArgMax", "ArgMin"])
    places = getattr(g, name)(x, axis=axis, select_last_index=g.pick([0, 1]))
    return g.pick([places, g.GatherElements(x, places, axis=axis), g.Hardmax(x, axis=axis)])


def _extremes(g, x, shape):
    axis = g.axis(shape)
    count = g.pick([[1], [2], g.Shape(x, start=axis, end=axis + 1)])
    return g.pick(g.TopK(x, count, axis=axis, largest=g.pick([0, 1]), outputs=2))


def _filter(g, x, shape):
    flags = g.Greater(x, 0.4)
    picked = g.GatherND(x, g.Transpose(g.NonZero(flags)))
    return g.pick([picked, g.Compress(x, g.Reshape(flags, [-1]))])


def _distinct(g, x, shape):
    return g.pick(g.Unique(g.Add(g.Round(x), 0.5), sorted=g.pick([0, 1]), outputs=4))


def _scatter(g, x, shape):
    axis = g.axis(shape)
    places = g.Expand(g.pick([0, -1]), g.Shape(x))
    return g.ScatterElements(x, places, g.Neg(x), axis=axis, reduction=g.pick(["add", "max"]))


def _split(g, x, shape):
    return g.pick(g.Split(x, axis=g.axis(shape), num_outputs=2, outputs=2))


def _rearrange(g, x, shape):
    options = [
        lambda: g.Trilu(x, g.pick([-1, 0, 2]), upper=g.pick([0, 1])),
        lambda: g.Flatten(x, axis=g.axis(shape)),
        lambda: g.DepthToSpace(x, blocksize=2, mode=g.pick(["DCR", "CRD"])),
        lambda: g.Unsqueeze(x, [g.pick([0, -1])]),
        lambda: g.ReduceSum(x, keepdims=0),
    ]
    return g.pick(options)()


def _other_pool(g, x, shape):
    window = g.window(shape)
    g.Conv(x, np.ones((1, shape[1], *window["kernel_shape"]), np.float32), **window)
    return g.pick([g.LpPool(x, p=g.pick([1, 2]), **window), g.MaxPool(x, outputs=2, **window)[1]])


def _recurrent(g, x, shape):
    (name, gates), size = g.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)]), g.pick(SIZES)
    weights = (g.normal(1, gates * size, width) / 4 for width in (shape[2], size))
    direction = g.pick(["forward", "reverse"])
    return g.pick(getattr(g, name)(x, *weights, hidden_size=size, direction=direction, outputs=2))


def _another_input(g, x, shape):
    """Its dimensions have the first input's names, but other sizes where the operator allows."""
    shapes, axis = np.array(g.shapes_by_feed[x]), g.axis(shape)
    known = {
        sizes: f"d{at}"
        for at, sizes in enumerate(zip(*g.shapes_by_feed[g.inputs[0].name], strict=True))
    }
    declared = [
        known.get(tuple(sizes), f"d{at}") if at == axis or np.ptp(sizes) else int(sizes[0])
        for at, sizes in enumerate(shapes.T)
    ]
    swapped = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    sizes, combine = g.pick(
        [
            ([1], lambda y: getattr(g, g.pick(["Add", "Mul"]))(*g.pick([(x, y), (y, x)]))),
            (g.sizes, lambda y: g.Concat(y, x, axis=axis)),
            (g.sizes, lambda y: g.MatMul(x, g.Transpose(y, perm=swapped))),
        ]
    )
    shapes[:, axis] = [g.pick([size, g.pick(sizes), g.pick(sizes)]) for size in shapes[:, axis]]
    y = g.input(tuple(shapes[0]), declared)
    for feed, other in zip(g.feeds, shapes, strict=True):
        feed[y] = g.normal(*other)
    return combine(y)


class WideGraph(RandomGraph):
    """Its theme decides the input's shape and the first node."""

    sizes, ranks = [0, 1, *SIZES, *SIZES, 31, 33], (0, *RandomGraph.ranks * 2)
    more_proposals = (
        *[_function, _through_integers, _change_type, _choose, _rearrange, _another_input] * 2,
        *[_position_of_extreme, _extremes, _filter, _distinct, _scatter, _split, _other_pool],
        *[_recurrent, *FLOW_PROPOSALS, *LAYER_PROPOSALS, *FUNCTION_PROPOSALS],
    )

    def __init__(self, seed):
        self._values = [{}, {}, {}]  # The oracle's, for each feed.
        super().__init__(seed, opset=np.random.default_rng(seed).choice([19, 23, 23]).item())

    def input_shapes(self):
        self.theme = self.pick([*["any"] * 7, "ones", "ones", "feature map", "long"])
        if self.theme == "any":
            return super().input_shapes()
        if self.theme == "ones":
            self.sizes, self.ranks = [0, *[1] * 8, 2, 2, 3, 3, 8], range(6)
            return super().input_shapes()
        if self.theme == "feature map":
            side = [3, 7, 8, 12, 14, 19, 28]
            choices = [[1, 1, 2], [self.pick([16, 24, 32, 33, 64])], side, side]
        else:
            choices = [[self.pick([1, 1, 1, 2, 3])] for _ in range(self.pick(range(4)))]
            longest = self.pick([2**16, 2**16, 2**18, 2**20]) // int(np.prod(choices))
            lengths = [longest, longest - 7, longest // 5]
            choices.insert(self.pick(range(len(choices) + 1)), lengths)
        if self.random.random() < 0.7:
            choices = [[self.pick(sizes)] for sizes in choices]
        declared = [f"d{at}" if sizes[1:] else sizes[0] for at, sizes in enumerate(choices)]
        return declared, (tuple(map(self.pick, choices)) for _ in range(3))

    def grow(self):
        (x,) = self.shapes
        first = {"feature map": three_by_three, "long": long_sum}.get(self.theme)
        if first:
            any(self.try_a_node(x, [first]) for _ in range(8))
        super().grow({"feature map": 4, "long": 2}.get(self.theme, 9))

    def exact(self, name, number=0):
        """The oracle's value in one of the feeds."""
        values, feed = self._values[number], self.feeds[number]
        values.update({one: value_of(feed[one]) for one in feed.keys() - values.keys()})
        return Scope(self.nodes, self.weights, values, Exact())[name]

    def are_tame(self, results):
        """ONNX Runtime and the oracle must agree, so that neither one's faults count as Bevel's."""
        largest = max(LARGEST, *(2 * x.size for feed in self.feeds for x in feed.values()))
        return all(one.size <= largest for one in results) and all(
            _agree(result, self.exact(self.outputs[0], number))
            for number, result in enumerate(results)
        )


def _agree(result, exact):
    if (result.shape, result.dtype) != (exact.data.shape, exact.dtype):
        return False
    largest = np.abs(exact.data.astype(float)).max(initial=0)
    allowed = 2e-3 * largest if result.dtype.kind == "f" else 0
    is_moderate = not result.size or 1e-3 < largest < 1e7
    return is_moderate and np.abs(result.astype(float) - exact.data).max(initial=0) <= allowed
