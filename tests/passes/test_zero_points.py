"""Weights whose zero points differ by channel stay bytes, with exact results."""

import numpy as np
import pytest

from tests.support import Graph, assert_close, compile_for
from tests.support.machines import run_guarded, runnable


def quantized(g, shape, channels):
    """Bytes, zero points and their difference. `channels` is the shape of the zero points."""
    numbers, zeros = (g.random.integers(0, 256, one, np.uint8) for one in (shape, channels))
    return numbers, zeros.ravel(), np.int32(numbers) - zeros


@pytest.mark.parametrize("target", ["x86-64-v3", "aarch64-linux+dotprod"])
def test_a_matmul_and_a_padded_convolution(target):
    g = Graph()
    x = g.random.integers(0, 256, (5, 250), np.uint8)
    numbers, zeros, centred = quantized(g, (250, 127), 127)
    product = g.MatMulInteger(g.input(x, ["rows", 250]), numbers, np.uint8(7), zeros)
    expected = {product: (np.int32(x) - 7) @ centred}

    x = g.random.integers(0, 256, (1, 64, 9), np.uint8)
    numbers, zeros, centred = quantized(g, (128, 64, 2), (128, 1, 1))
    window = g.ConvInteger(g.input(x), numbers, np.uint8(200), zeros, pads=[1, 0])
    padded = np.pad(np.int32(x) - 200, [(0, 0), (0, 0), (1, 0)])
    taps = (centred[..., at] @ padded[..., at : at + 9] for at in (0, 1))
    expected[window] = sum(taps)

    model = g.output(product, window).model()
    artifact = compile_for(model, runnable(target))
    assert_close(run_guarded(artifact, g.feed, expected), expected)
    assert artifact.weights.size < 1.1 * model.ByteSize()
