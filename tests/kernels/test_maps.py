"""Maps whose memory does not run along their vectors, and reductions of several rows at once."""

import numpy as np
import pytest

import bevel
from bevel.compiler.backends.common.maps.generator import MapGenerator
from bevel.compiler.backends.cpu.columns import ColumnGenerator
from tests.support import Graph, assert_close, kernel_kinds
from tests.support.machines import check_guarded

WIDTHS = pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "aarch64-linux"])


def prefer_blocks(monkeypatch, which):
    """Small tensors would not get them."""
    offered = MapGenerator.schedules

    def schedules(generator):
        blocks = [one for one in offered(generator) if one.block > 1]
        return [blocks[which]] if blocks else offered(generator)

    monkeypatch.setattr(MapGenerator, "schedules", schedules)


@pytest.mark.parametrize(
    ("target", "which"),
    [
        ("x86-64-v3", 0),
        ("x86-64-v3", -1),
        ("x86-64-v4", -1),
        ("aarch64-linux", 0),
        ("armv7-linux", -1),
    ],
)
def test_transposes(target, which, monkeypatch):
    prefer_blocks(monkeypatch, which)
    g = Graph()
    for shape, kind in ((3, 37), "f4"), ((37, 6), "i2"), ((19, 131), "u1"), ((17, 18), "f8"):
        g.output(g.Transpose(g.input((g.normal(*shape) * 30).astype("i4").astype(kind))))
    g.output(g.Where(g.Transpose(g.input(g.normal(17, 4) > 0)), g.input((4, 17)), 0.5))
    g.output(g.Transpose(g.Less(g.input((9, 19)), 0.0)))
    padded = g.Pad(g.input((2, 3, 35)), [0, 0, 1, 0, 0, 2])
    check_guarded(g.output(g.Transpose(padded, perm=[0, 2, 1])), target)


@pytest.mark.parametrize("which", [0, -1])
def test_dynamic_blocks(which, monkeypatch):
    prefer_blocks(monkeypatch, which)
    g = Graph()
    x, y = g.input((1, 1), ["m", "n"]), g.input((1,), ["n"])
    g.output(g.Transpose(x), g.MatMul(x, y))
    shapes = [(1, 1), (7, 9), (8, 8), (9, 7), (16, 3), (131, 140)]
    feeds = [{x: g.normal(*shape), y: g.normal(shape[1])} for shape in shapes]
    check_guarded(g, "host", feeds)


@WIDTHS
def test_strided_and_bent_loads(target):
    g = Graph()
    x, wide = g.input((2, 67)), g.input((2, 3), [2, "n"])
    for first, step in (0, 2), (0, 3), (2, 4), (66, -1), (66, -2):
        g.output(g.Slice(x, [first], [step * 99], [1], [step]))
    for one in x, wide:
        g.output(*(g.Pad(one, [0, 2, 0, 1], mode=mode) for mode in ("edge", "reflect")))
    g.output(g.Tile(wide, [1, 3]))
    check_guarded(g, target, [g.feed | {wide: g.normal(2, size)} for size in (3, 16, 45)])


@WIDTHS
def test_few_channels_are_sampled_together(target, monkeypatch):
    prefer_blocks(monkeypatch, 0)
    g = Graph()
    check_guarded(g.output(g.GridSample(g.input((2, 3, 5, 7)), g.input((2, 5, 9, 2)))), target)


@WIDTHS
def test_rows_that_are_reduced_together(target):
    g = Graph()
    x = g.input((203, 21))
    g.output(g.ArgMax(x, axis=1), g.ReduceSum(x, [1]), g.MatMul(x, g.input((21,))))
    check_guarded(g, target)


@WIDTHS
def test_columns(target, monkeypatch):
    monkeypatch.setattr(ColumnGenerator, "cost", lambda *_: 1)
    monkeypatch.setattr(ColumnGenerator, "_strip", lambda _: 32)
    g = Graph()
    x, y = g.input((1, 1), ["k", "n"]), g.input((1,), ["k"])
    g.output(g.MatMul(y, x), g.Softmax(x, axis=0), g.ArgMin(x, axis=0))
    shapes = [(1, 1), (3, 7), (4, 32), (9, 33), (4099, 70)]
    feeds = [{x: g.normal(*shape), y: g.normal(shape[0])} for shape in shapes]
    check_guarded(g, target, feeds)
    if target == "x86-64-v3":
        assert_close(g.load(threads=3).run(feeds[-1]), g.load(threads=1).run(feeds[-1]), 0)


def test_a_gemv_streams_its_matrix():
    g = Graph()
    g.output(g.MatMul(g.input((1, 600)), g.input((600, 600))))
    g.output(g.MatMul(g.input((4, 1, 600)), g.input((4, 600, 64))))
    assert kernel_kinds(bevel.compile(g.model())) == ["columns"] * 2


@WIDTHS
def test_long_maps_of_narrow_or_costly_elements(target):
    g, size = Graph(), 2**14 + 45
    x = g.input(g.normal(size) * np.where(np.arange(size) % 99, 9, 1e9).astype("f4"))
    small = g.input(g.random.integers(0, 255, size, np.uint8))
    g.output(g.Sin(x), g.QuantizeLinear(g.Tanh(x), 0.25, np.int8(3)), g.Add(small, small))
    check_guarded(g.output(g.Trilu(g.input(g.normal(130, 131) > 0))), target)


@pytest.mark.parametrize("kind", ["i1", "u2", "i4", "u4", "i8", "u8"])
def test_integer_division_is_exact(kind):
    g, limits = Graph(), np.iinfo(kind)
    anything = g.random.integers(limits.min, limits.max, (2, 999), kind, endpoint=True)
    x, y = anything >> g.random.integers(0, limits.bits, anything.shape).astype(kind)
    x[:2], y[:2], y[y == 0] = (limits.min, limits.max), 1, 3
    exact = [
        abs(a) // abs(b) * (-1 if a * b < 0 else 1)
        for a, b in zip(x.tolist(), y.tolist(), strict=True)
    ]
    assert g.output(g.Div(g.input(x), g.input(y))).run()[0].tolist() == exact
