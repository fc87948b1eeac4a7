"""Winograd's method along one axis, against direct convolutions, under guard pages."""

import numpy as np
import pytest

from bevel.compiler.backends.cpu.gemm.generator import GemmGenerator
from bevel.compiler.backends.cpu.winograd.one_axis import OneAxisGenerator
from tests.kernels.test_winograd import rough_inputs
from tests.support import Graph, compile_for, kernel_kinds
from tests.support.machines import check_guarded, run_guarded, runnable


@pytest.fixture
def insist(monkeypatch):
    """Leaves only small blocks of patches, with this side if the window allows it."""
    offered = OneAxisGenerator.schedules

    def choose(side):
        def schedules(self):
            small = [one for one in offered(self) if one.tiles_in_block == 2]
            return [one for one in small if one.side == side] or small

        monkeypatch.setattr(OneAxisGenerator, "schedules", schedules)
        monkeypatch.setattr(GemmGenerator, "cost", lambda *_: np.inf)

    return choose


@pytest.mark.parametrize(("side", "target"), [(2, "aarch64-linux"), (6, "x86-64-v3")])
def test_windows_of_each_kind(insist, side, target):
    insist(side)
    g = Graph()
    for shape, columns, window, options in [
        ((2, 19, 61), 77, [3], {"pads": [1, 2], "dilations": [3]}),
        ((1, 16, 30), 16, [11], {"pads": [10, 0]}),
        ((1, 17, 6, 9), 24, [2, 6], {"pads": [1, 2, 0, 3], "strides": [2, 1]}),
        ((1, 16, 12, 3), 17, [5, 1], {"dilations": [2, 1]}),
    ]:
        weights = g.normal(columns, shape[1], *window)
        g.output(g.Relu(g.Conv(g.input(shape), weights, g.normal(columns), **options)))
    assert kernel_kinds(compile_for(g.model(), target)).count("winograd") == 4
    check_guarded(g, target)


@pytest.mark.parametrize("target", ["x86-64-v4", "armv7-linux"])
def test_dynamic_sizes(insist, target):
    insist(4)
    g = Graph()
    x = g.input((1, 16, 1), ["n", 16, "length"])
    g.output(g.Conv(x, g.normal(21, 16, 7), pads=[6, 6], dilations=[2]))
    shapes = [(1, 16, 1), (2, 16, 9), (0, 16, 4), (3, 16, 131)]
    check_guarded(g, target, [{x: g.normal(*shape)} for shape in shapes])


@pytest.mark.parametrize(("side", "taps"), [(6, 3), (4, 5), (4, 9)])
def test_each_result_follows_its_own_window(insist, side, taps):
    insist(side)
    g, shape = Graph(), (1, 19, 5, 45)
    x, weights = g.input(shape, ["n", *shape[1:]]), g.normal(70, 19, 1, taps) / 100
    y = g.Conv(x, weights, pads=[0, taps // 2] * 2)
    inputs = np.concatenate(list(rough_inputs(g, shape)))
    artifact = compile_for(g.output(y).model(), runnable("host"), {x: inputs.shape})
    assert "winograd" in kernel_kinds(artifact)
    like = {y: np.empty((len(inputs), 70, *shape[2:]), np.float32)}
    result = run_guarded(artifact, {x: inputs}, like)[y]

    padded = np.pad(np.float64(inputs), [(0, 0)] * 3 + [(taps // 2,) * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, taps, 3)
    with np.errstate(invalid="ignore"):
        expected, size = (
            np.einsum("oct,nchwt->nohw", change(np.float64(weights[:, :, 0])), change(windows))
            for change in (np.asarray, np.abs)
        )
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~is_finite], expected[~is_finite])
    assert np.all(abs(result[is_finite] - expected[is_finite]) <= 1e-4 * size[is_finite])
