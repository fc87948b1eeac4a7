"""Scalings and shifts after a sum take fewer steps, unless a last bit could matter."""

import numpy as np

import bevel
from tests.support import Graph, assert_close

f = np.float32


def test_a_scaled_hard_swish_needs_no_division(tmp_path):
    g, values = Graph(), Graph().normal(1, 8, 5, 7) * 3
    values[0, 0, 0, :3] = np.nan, np.inf, -np.inf
    x = g.Conv(g.input(values), g.normal(9, 8, 1, 1), g.normal(9))
    x = g.Add(g.Mul(g.normal(9, 1, 1), x), f(0.5))
    x = g.Div(g.Mul(x, g.Clip(g.Add(x, f(3)), f(0), f(6))), f(6))
    g.output(g.Add(f(-0.2), g.Mul(f(0.18), x)))
    artifact = bevel.compile(g.model(), dump=tmp_path)
    (dump,) = tmp_path.glob("*shorten_affine_epilogues*")
    text = dump.read_text("utf-8")
    assert " / " not in text and text.count("multiply_add") == 2
    assert_close(bevel.load(artifact).run(g.feed), g.expected())


def test_a_result_that_is_rounded_keeps_each_step():
    g, values = Graph(), np.arange(4000, dtype=f).reshape(-1, 2)
    sums = g.MatMul(g.input(values), np.eye(2, 3, dtype=f))
    g.output(g.Floor(g.Mul(g.Div(sums, f(41)), f(3))))
    (actual,) = g.run()
    np.testing.assert_array_equal(actual[:, :2], np.floor(values / f(41) * f(3)))
    assert (actual[:, :2] != np.floor(values * f(3 / 41))).any()
