"""Weights, inputs and outputs that stay in float16 or bfloat16, against float32 arithmetic."""

import dataclasses
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

import bevel
from bevel.compiler.backends.cpu.gemm.generator import GemmGenerator
from bevel.compiler.pipeline import Pipeline
from bevel.options import CompileOptions
from tests.support import Graph, assert_close, compile_for, kernel_kinds
from tests.support.machines import check_guarded, every_target

FLOAT = onnx.TensorProto.FLOAT
both_halves = pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])


def weights(g, half, *shape, scale=1):
    return g.Cast((g.normal(*shape) * scale).astype(half), to=FLOAT)


def prefer(monkeypatch, **fields):
    offered = GemmGenerator.schedules
    monkeypatch.setattr(
        GemmGenerator,
        "schedules",
        lambda self: [dataclasses.replace(one, **fields) for one in offered(self)],
    )


def network(g, half):
    x = g.Conv(g.input((1, 9, 7, 6)), weights(g, half, 37, 9, 3, 3), pads=[1] * 4, strides=[2, 1])
    statistics = [weights(g, half, 37) for _ in range(4)]
    x = g.BatchNormalization(x, *statistics[:3], g.Abs(statistics[3]))
    x = g.Conv(x, weights(g, half, 37, 1, 3, 3), pads=[1] * 4, group=37)
    matrix = g.Transpose(g.Reshape(weights(g, half, 21, 24, 37), [21, 888]))
    table = g.Concat(weights(g, half, 40, 21), weights(g, half, 50, 21), axis=0)
    rows = g.Gather(table, g.input(np.array([89, 0, 41])))
    return g.output(g.Add(g.MatMul(g.Flatten(x), matrix), rows))


@every_target
def test_weights_are_widened_exactly(target):
    g = network(Graph(), np.float16)
    g.output(g.MatMul(g.input((13, 70)), weights(g, ml_dtypes.bfloat16, 70, 33)))
    g.output(g.MatMul(g.input((40, 50)), weights(g, np.float16, 50, 19, scale=1e-5)))
    check_guarded(g, target)


@both_halves
def test_weights_take_the_room_that_they_have_in_the_file(half):
    g = Graph()
    x = g.Conv(g.input((1, 96, 3, 3)), weights(g, half, 96, 1, 7, 7), pads=[3] * 4, group=96)
    x = g.Conv(x, weights(g, half, 192, 96, 1, 1), weights(g, half, 192))
    x = g.BatchNormalization(x, *(g.Abs(weights(g, half, 192)) for _ in range(4)))
    matrix = g.Transpose(g.Reshape(weights(g, half, 48, 9, 192), [48, 1728]))
    table = g.Concat(weights(g, half, 400, 48), weights(g, half, 500, 48), axis=0)
    g.output(g.Add(g.MatMul(g.Flatten(x), matrix), g.Gather(table, g.input(np.array([7])))))
    model = g.model()
    assert compile_for(model, "x86-64-v3").weights.nbytes < 1.03 * model.ByteSize()


def test_weights_stay_narrow_as_the_left_operand():
    g = Graph()
    g.output(g.Conv(g.input((2, 16, 7, 7)), weights(g, np.float16, 256, 16, 1, 1))).check()
    assert bevel.compile(g.model()).weights.nbytes == 256 * 16 * 2


def test_compiling_holds_no_float32_copy_of_all_weights():
    g = Graph()
    x = g.input(g.normal(1, 512).astype(np.float16))
    for _ in range(16):
        x = g.MatMul(x, g.Transpose(g.normal(512, 512).astype(np.float16)))
    model, pipeline = g.output(x).model(), Pipeline(CompileOptions.of("x86-64-v3"))
    tracemalloc.start()
    try:
        pipeline.optimize(model)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * model.ByteSize()


@pytest.mark.parametrize(("widens_panel", "length"), [(False, 24), (True, None), (True, 24)])
def test_any_number_of_rows_with_either_way_to_widen(monkeypatch, widens_panel, length):
    prefer(monkeypatch, widens_panel=widens_panel, slice=length, tiles_in_block=3, lookahead=2)
    g = Graph()
    x = g.input((2, 1, 70), [2, "rows", 70])
    g.output(g.Relu(g.MatMul(x, weights(g, np.float16, 2, 70, 53))))
    feeds = [{x: g.normal(2, rows, 70)} for rows in (1, 2, 3, 4, 6, 7, 50)]
    check_guarded(g, "host", feeds)
    assert_close(g.load(threads=3).run(feeds[-1]), g.expected(feeds[-1]))


@pytest.mark.parametrize("target", ["x86-64-v3", "aarch64-linux"])
def test_one_row_takes_several_panels_together(monkeypatch, target):
    prefer(monkeypatch, rows=3, vectors=2, streams=3)
    g = Graph()
    x = g.input((1, 70), ["rows", 70])
    y = g.Add(g.MatMul(x, weights(g, np.float16, 70, 53)), g.normal(53))
    g.output(y, g.MatMul(g.ReduceMax(y, [0]), g.normal(53, 99)))
    check_guarded(g, target, [{x: g.normal(rows, 70)} for rows in (1, 2, 3, 4)])


@both_halves
def test_strassen_keeps_small_columns_exact(monkeypatch, half):
    monkeypatch.setattr(GemmGenerator, "cost_at", lambda *_: np.inf)
    g, scales = Graph(), np.exp2(np.arange(131) % 11 - 17, dtype=np.float32)
    x = g.Mul(g.input((67, 256)), (np.arange(67)[:, None] % 29 > 0).astype(np.float32))
    g.output(g.Div(g.MatMul(x, weights(g, half, 256, 131, scale=scales * 16)), scales))
    artifact = bevel.compile(g.model())
    assert "strassen" in kernel_kinds(artifact) and artifact.weights.nbytes < 256 * 131 * 3
    check_guarded(g, "host", tolerance=2e-5)


def test_strassen_declines_weights_that_its_scales_would_overflow(monkeypatch):
    monkeypatch.setattr(GemmGenerator, "cost_at", lambda *_: np.inf)
    g = Graph()
    matrix = g.normal(256, 128) * np.where(np.arange(128) % 2, 10000, 10)
    matrix[0, 0] = 200
    g.output(g.MatMul(g.input((64, 256)), g.Cast(matrix.astype(np.float16), to=FLOAT))).check()


@both_halves
def test_inputs_and_outputs_need_no_pass_of_their_own(half):
    g = Graph(opset=22)
    keys, query = g.normal(3, 37, 24).astype(half), g.normal(3, 24, 1).astype(half)
    name = g.MatMul(g.input(keys), g.input(query))
    artifact = bevel.compile(g.output(name).model())
    assert len(kernel_kinds(artifact)) == 1
    actual = bevel.load(artifact).run(g.feed)[name]
    expected = np.float64(keys) @ np.float64(query)
    assert actual.dtype == half
    np.testing.assert_allclose(np.float64(actual), expected, rtol=ml_dtypes.finfo(half).eps / 1.9)


@both_halves
def test_float32_weights_that_a_gemv_reads_are_stored_as_halves_if_that_is_exact(half):
    def size_of(change=0, rows=1):
        g = Graph()
        table = g.normal(2100, 256).astype(half).astype(np.float32)
        table[-1, -1] = change or table[-1, -1]
        x = g.Gather(table, g.input(np.arange(2100 - rows, 2100)))
        g.output(g.MatMul(x, g.Transpose(table))).check()
        return round(bevel.compile(g.model()).weights.size / table.nbytes, 1)

    assert size_of() == 0.5
    assert size_of(change=1 + 2**-12) == size_of(change=2**17 + 2**7) == size_of(rows=9) == 1
