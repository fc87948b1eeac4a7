"""Random graphs, to find what fusion, layout and open dimensions get wrong in combination.

Nodes are proposed freely, and kept if ONNX Runtime can run them at each of several input sizes.
"""

import contextlib
import itertools

import numpy as np

from tests.support import Graph, reference_runner

SIZES = [1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 24]
LARGEST = 60_000


class RandomGraph(Graph):
    sizes, ranks, more_proposals = SIZES, (1, 2, 2, 3, 3, 4, 4, 4, 4), ()

    def __init__(self, seed, opset=19):
        super().__init__(opset, seed)
        declared, shapes = self.input_shapes()
        x = self.input(next(shapes), declared)
        self.feeds = [self.feed, *({x: self.normal(*other)} for other in list(shapes))]
        self.shapes = {x: list(self.feed[x].shape)}
        self.shapes_by_feed = {x: [feed[x].shape for feed in self.feeds]}
        self.grow()
        *inner, last = self.shapes
        self.outputs = [last, *(name for name in inner if self.random.random() < 0.15)]

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def input_shapes(self):
        """As it is declared, and in each feed."""
        shape = [self.pick(self.sizes) for _ in range(self.pick(self.ranks))]
        is_open = self.random.random(len(shape)) < self.pick([0, 0.3, 0.6])
        declared = [f"d{axis}" if is_open[axis] else size for axis, size in enumerate(shape)]
        others = (
            np.where(is_open, self.random.choice(self.sizes, len(shape)), shape) for _ in range(2)
        )
        return declared, (tuple(map(int, one)) for one in itertools.chain([shape], others))

    def grow(self, most=11):
        wanted = self.random.integers(2, most + 1)
        for _ in range(4 * wanted):
            if len(self.shapes) <= wanted:
                names = list(self.shapes)
                self.try_a_node(names[-1] if self.random.random() < 0.75 else self.pick(names))

    def try_a_node(self, x, proposals=None):
        """Its result, if it is kept."""
        parts = self.nodes, self.weights, self.inputs
        marks = [len(part) for part in parts]
        with contextlib.suppress(Exception):
            propose = self.pick(proposals or [*PROPOSALS, *self.more_proposals])
            result = propose(self, x, self.shapes[x])
            self.outputs = [result]
            run = reference_runner(self.model())
            results = [run(feed)[result] for feed in self.feeds]
            if self.are_tame(results):
                self.shapes[result] = list(results[0].shape)
                self.shapes_by_feed[result] = [one.shape for one in results]
                return result
        for info, feed in itertools.product(self.inputs[marks[2] :], self.feeds):
            del feed[info.name]
        for part, mark in zip(parts, marks, strict=True):
            del part[mark:]
        return None

    def are_tame(self, results):
        if len({one.ndim for one in results}) > 1:
            return False
        return all(0 < one.size < LARGEST and 1e-2 < np.abs(one).max() < 1e3 for one in results)

    def axis(self, shape):
        return int(self.random.integers(len(shape)))

    def numbers(self, count, low, high):
        return self.random.integers(low, high + 1, count).tolist()

    def window(self, shape):
        count = len(shape) - 2
        sizes = self.numbers(count, 1, 4)
        pads = [self.pick(range(size)) for size in sizes * 2]
        return {"kernel_shape": sizes, "strides": self.numbers(count, 1, 2), "pads": pads}


def _unary(g, x, shape):
    return getattr(g, g.pick(["Relu", "Tanh", "Erf", "Sigmoid", "Neg", "Abs", "HardSwish"]))(x)


def _binary(g, x, shape):
    weight = g.normal(*(g.pick([size, 1]) for size in shape[g.pick(range(len(shape) + 1)) :]))
    other = g.pick(list(g.shapes)) if g.random.random() < 0.6 else weight
    return getattr(g, g.pick(["Add", "Sub", "Mul", "Max"]))(*g.pick([(x, other), (other, x)]))


def _transpose(g, x, shape):
    return g.Transpose(x, perm=g.random.permutation(len(shape)).tolist())


def _reshape(g, x, shape):
    sizes = [0] * g.pick(range(len(shape))) + [
        g.pick([1, 2, 3, 4, 8]) for _ in range(g.pick([0, 1, 2]))
    ]
    sizes.insert(g.pick(range(sizes.count(0), len(sizes) + 1)), -1)
    return g.Reshape(x, sizes)


def _reshape_like(g, x, shape):
    return g.Reshape(x, g.Shape(g.pick(list(g.shapes))))


def _slice(g, x, shape):
    start, stop, step = g.pick(
        [(1, 99, 1), (0, -1, 1), (-1, -99, -1), (0, 99, 2), (-3, 99, 1), (0, 1, 1)]
    )
    return g.Slice(x, [start], [stop], [g.axis(shape)], [step])


def _pad(g, x, shape):
    mode = g.pick(["constant", "constant", "edge", "reflect", "wrap"])
    amounts = [g.pick([0, 0, 1, 2]) for _ in shape * 2]
    return g.Pad(x, amounts, g.pick([0.0, 1.5]), mode=mode)


def _concatenate(g, x, shape):
    first, other, axis = g.pick([x, g.Neg(x)]), g.pick(list(g.shapes)), g.axis(shape)
    # ONNX Runtime joins an empty tensor of any shape, which the specification does not allow.
    if np.delete(np.subtract(g.shapes_by_feed[x], g.shapes_by_feed[other]), axis, 1).any():
        raise ValueError("the shapes differ")
    return g.Concat(first, other, x, axis=axis)


def _reduce(g, x, shape):
    axes = sorted({g.axis(shape), g.axis(shape)})
    kind = g.pick(["ReduceMean", "ReduceMax", "ReduceL2", "ReduceL1"])
    result = getattr(g, kind)(x, axes, keepdims=g.pick([0, 1, 1]))
    return g.pick([result, g.Sub(x, result)])


def _softmax(g, x, shape):
    return getattr(g, g.pick(["Softmax", "LogSoftmax"]))(x, axis=g.axis(shape))


def _normalize(g, x, shape):
    if g.random.random() < 0.3:
        return g.InstanceNormalization(x, g.normal(shape[1]), g.normal(shape[1]), epsilon=0.1)
    axis = g.axis(shape)
    return g.LayerNormalization(x, g.normal(*shape[axis:]), axis=axis, epsilon=0.1)


def _matmul(g, x, shape):
    swapped = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    return g.pick(
        [
            lambda: g.MatMul(x, g.normal(shape[-1], g.pick(SIZES)) / 3),
            lambda: g.MatMul(g.normal(g.pick(SIZES), shape[-2]) / 3, x),
            lambda: g.MatMul(x, g.Transpose(g.pick([x, *g.shapes]), perm=swapped)),
        ]
    )()


def _convolution(g, x, shape):
    window, groups = g.window(shape), g.pick([1, 1, 1, 2, shape[1]])
    outputs = groups * g.pick([1, 1, 2, 8] if groups > 1 else SIZES)
    weights = g.normal(outputs, shape[1] // groups, *window["kernel_shape"]) / 4
    dilations = [g.pick([1, 1, 2]) for _ in shape[2:]]
    return g.Conv(x, weights, g.normal(outputs), group=groups, dilations=dilations, **window)


def _transposed_convolution(g, x, shape):
    window, groups = g.window(shape), g.pick([1, 1, shape[1]])
    weights = g.normal(shape[1], g.pick([1, 3, 8]), *window["kernel_shape"]) / 4
    return g.ConvTranspose(x, weights, group=groups, **window)


def _pool(g, x, shape):
    window = g.window(shape)
    # ONNX Runtime pools an input that is smaller than the window, though it convolves none.
    g.Conv(x, np.ones((1, shape[1], *window["kernel_shape"]), np.float32), **window)
    window["ceil_mode"] = g.pick([0, 1])
    if g.random.random() < 0.5:
        return g.MaxPool(x, **window)
    return g.AveragePool(x, count_include_pad=g.pick([0, 1]), **window)


def _gather(g, x, shape):
    axis = g.axis(shape)
    indices = g.random.integers(-shape[axis], shape[axis], g.pick([(), (3,), (2, 5)]))
    return g.Gather(x, indices, axis=axis)


def _repeat(g, x, shape):
    if g.random.random() < 0.5:
        return g.Tile(x, [g.pick([1, 1, 2]) for _ in shape])
    return g.Expand(g.Unsqueeze(x, [0]), [3, *[1] * len(shape)])


def _running_sum(g, x, shape):
    return g.CumSum(x, g.axis(shape), exclusive=g.pick([0, 1]), reverse=g.pick([0, 1]))


def _resize(g, x, shape):
    scales = np.float32([1, 1, *(g.pick([2, 1.5, 0.5]) for _ in shape[2:])])
    return g.Resize(x, None, scales, mode=g.pick(["nearest", "linear"]))


PROPOSALS = [
    *[_unary, _binary, _transpose, _reshape, _matmul, _convolution] * 3,
    *[_reshape_like, _slice, _pad, _concatenate, _reduce, _softmax, _normalize, _pool] * 2,
    *[_transposed_convolution, _gather, _repeat, _running_sum, _resize],
]
