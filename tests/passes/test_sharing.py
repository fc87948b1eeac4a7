"""A weight is stored once, however many nodes read it."""

import numpy as np
import pytest

import bevel
from tests.support import Graph, assert_close
from tests.support.machines import check_guarded


def check_stored_once(graph, size, tolerance=1e-5):
    artifact = bevel.compile(graph.model())
    assert_close(bevel.load(artifact).run(graph.feed), graph.expected(), tolerance)
    assert artifact.weights.size <= 1.1 * size


def tokens(graph, count):
    return graph.input(np.array([[0, -1, count - 1], graph.random.integers(0, count, 3)]))


def tied(g, table, spelling):
    rows, depth = table.shape
    name, x = g.weight(table), g.input(g.normal(7, depth).astype(table.dtype), ["rows", depth])
    head = {"transposed": lambda: g.Transpose(name), "copied": table.T.copy}.get(spelling)
    g.output(g.MatMul(x, head()) if head else g.Gemm(x, name, transB=1))
    return g.output(g.Gather(name, tokens(g, rows)))


@pytest.mark.parametrize(
    ("dtype", "spelling"),
    [(np.float32, "transposed"), (np.float32, "copied"), (np.float16, "Gemm")],
)
def test_tied_embeddings(dtype, spelling):
    g = Graph()
    table = g.normal(301, 40).astype(dtype)
    check_stored_once(tied(g, table, spelling), table.nbytes, 1e-5 if dtype is np.float32 else 1e-3)


def tied_integers(g):
    """The head has lost its zero point, and the table has not."""
    table = g.random.integers(0, 256, (1021, 88), np.uint8)
    x = g.input(g.random.integers(0, 256, (3, 88), np.uint8))
    g.output(g.MatMulInteger(x, table.T.copy(), np.uint8(7), np.uint8(128)))
    return g.output(g.Gather(table, tokens(g, 1021)))


def test_tied_integers():
    check_stored_once(tied_integers(Graph()), 1021 * 88)


@pytest.mark.parametrize("target", ["x86-64-v4+vnni", "aarch64-linux+i8mm", "armv7-linux"])
def test_reading_the_panels_of_other_instructions(target):
    g = Graph()
    check_guarded(tied_integers(tied(g, g.normal(103, 41), "Gemm")), target)


def test_a_table_that_differs_from_its_head_in_one_place():
    g = Graph()
    table = g.normal(128, 32)
    head = table.T.copy()
    head[5, 77] += 1
    g.output(g.MatMul(g.input((2, 32)), head), g.Gather(table, g.input(np.array([77]))))
    g.check()


def test_gemms_of_other_sizes_share_their_panels():
    g = Graph()
    weights = g.normal(64, 192)
    g.output(g.MatMul(g.input((1, 64)), weights))
    g.output(g.Add(g.input((50, 192)), g.MatMul(g.input((50, 64)), weights)))
    check_stored_once(g, weights.nbytes)


def test_a_dequantized_table_whose_head_multiplies_integers():
    """A few of its pairs could saturate, so a head of its own would have them flipped."""
    g = Graph()
    table = g.DequantizeLinear(np.int8(np.clip(g.normal(256, 128) * 25, -127, 127)), 0.5)
    x = g.DequantizeLinear(g.input(g.random.integers(0, 256, (20, 128), np.uint8)), 0.25)
    g.output(g.MatMul(x, g.Transpose(table)), g.Gather(table, tokens(g, 256)))
    check_stored_once(g, 256 * 128)
