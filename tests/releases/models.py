"""The models that the releases store things for."""

import numpy as np

from tests.support import Graph
from tests.support.tflite import Flat


def network():
    """Three kinds of convolution, and GEMMs of which two differ only in their activation."""
    g = Graph()
    x = g.input((1, 16, 8, 8), ["batch", 16, 8, 8], "x")
    x = g.Relu(g.Conv(x, g.normal(16, 16, 3, 3), pads=[1] * 4, name="dense"))
    x = g.Conv(x, g.normal(16, 16, 1, 1), g.normal(16), name="pointwise")
    x = g.Conv(x, g.normal(16, 1, 3, 3), group=16, strides=[2, 2], name="depthwise")
    x = g.Reshape(x, np.int64([0, -1]))
    x = g.MatMul(x, g.normal(144, 24), name="classify")
    x = g.Relu(g.MatMul(x, g.normal(24, 24), name="hidden"))
    return g.output(g.MatMul(x, g.normal(24, 24), name="last"))


def dense():
    f = Flat()
    x, weights = f.input([1, 16]), f.weights([5, 16])
    f("FULLY_CONNECTED", [x, weights, f.bias(x, weights, 5)], [1, 5], "FullyConnected")
    return f
