"""Floats of 16 bits and fewer, and integers under 8, against ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import bevel
from bevel.compiler.ops.narrow import NARROW_TYPES
from tests.support import Graph, assert_close, compile_for
from tests.support.machines import run_guarded, runnable

NAMES = ["float16", "bfloat16", *(one.name for one in NARROW_TYPES)]
FLOATS = [name for name in NAMES if "float" in name and "e8m0" not in name]


def code(name):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))


def every_value(name):
    dtype = np.dtype(name)
    bits = (ml_dtypes.finfo if "float" in name else ml_dtypes.iinfo)(dtype).bits
    return np.arange(2**bits, dtype=f"u{dtype.itemsize}").view(dtype)


def assert_same_numbers(actual, expected):
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(one[expected == 0]) for one in (actual, expected)))


@pytest.mark.parametrize("name", NAMES)
def test_every_value_goes_in_and_out(name):
    g, values = Graph(opset=25), every_value(name)
    x = g.input(values)
    wide, same = g.output(g.Cast(x, to=code("float32")), g.Identity(x)).run()
    assert_same_numbers(wide, values.astype(np.float32))
    assert_same_numbers(same, values)


@pytest.mark.parametrize("name", FLOATS)
def test_rounding_at_and_beside_every_tie(name):
    with np.errstate(all="ignore"):
        exact = np.unique(every_value(name).astype(np.float64))
        exact = exact[np.isfinite(exact)]
        ties = np.float32([*(exact[1:] + exact[:-1]) / 2, 1.5 * exact[-1] - exact[-2] / 2])
        values = np.r_[ties, *(np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf))]
        values = np.r_[values, np.float32([0, -0.0, 1e-44, 3e38, -np.inf])]
        expected = values.astype(name)
    g = Graph(opset=25)
    g.output(g.Cast(g.input(values), to=code(name), saturate=0))
    assert_same_numbers(g.run()[0], expected)


def test_float64_is_rounded_once():
    g, values = Graph(), np.float64([1 + 2**-11 + 2**-40, 1 + 2**-11, 65519.999999999])
    g.output(g.Cast(g.input(values), to=code("float16")))
    assert g.run()[0].tolist() == [1 + 2**-10, 1, 65504]


@pytest.mark.parametrize("device", [None, "local"])
def test_a_float16_model_rounds_only_its_outputs(device):
    g = Graph()
    x, weights = (g.normal(*shape).astype(np.float16) for shape in ((5, 40), (40,)))
    g.output(g.Div(g.Mul(g.Add(g.input(x), weights), np.float16(30000)), np.float16(7)))
    product = (x.astype(np.float32) + weights) * np.float32(30000)
    assert product.max() > np.finfo(np.float16).max
    expected = (product / np.float32(7)).astype(np.float16)
    with bevel.load(bevel.compile(g.model()), device=device and bevel.connect(device)) as model:
        assert model.inputs[0].type == "float16"
        assert_same_numbers(*model.run(g.feed).values(), expected)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_layer_normalization_written_out_with_one_large_activation(name):
    g = Graph(opset=17)
    x = g.normal(2, 64)
    x[0, 3] = 400
    x, two, epsilon = (np.asarray(one).astype(name) for one in (x, 2, 1e-5))
    centred = g.Sub(given := g.input(x), g.ReduceMean(given, axes=[1]))
    variance = g.ReduceMean(g.Pow(centred, two), axes=[1])
    (actual,) = g.output(g.Div(centred, g.Sqrt(g.Add(variance, epsilon)))).run()
    x = x.astype(np.float64)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(actual.astype(float), expected, ml_dtypes.finfo(name).eps / 2, 1e-6)


def test_float16_is_rounded_where_onnx_runtime_rounds_it():
    g, half = Graph(opset=26), np.float16
    x = g.input(half([1, 400]))

    def unrounded():
        """One has too many digits, and one is too large. ONNX Runtime needs one for each reader."""
        return g.Add(g.Mul(x, x), half(2**-12))

    for one in unrounded(), g.Cast(unrounded(), to=code("float16")):
        g.output(g.Div(g.Sub(one, half(1)), half(16)))
    g.output(unrounded(), g.Cast(unrounded(), to=code("int32")), g.Equal(unrounded(), half(1)))
    g.output(g.IsInf(unrounded()), g.BitCast(unrounded(), to=code("uint16")))
    g.output(g.QuantizeLinear(unrounded(), half(2048), np.int8(0)))
    for actual, expected in zip(g.run(), g.expected().values(), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_cast_to_float16_rounds_for_the_nodes_after_it():
    g = Graph()
    narrowed = g.Cast(g.input(np.float32([1 + 2**-12, 160000])), to=code("float16"))
    assert g.output(g.Div(g.Sub(narrowed, np.float16(1)), np.float16(16))).run()[0].tolist() == [
        0,
        np.inf,
    ]


def test_a_loop_carries_float16_unrounded():
    body, g = Graph(prefix="body_"), Graph()
    _, goes_on, total = (body.input(np.zeros((), one)) for one in ("int64", bool, "float16"))
    body.output(body.Identity(goes_on), body.Add(total, np.float16(1)))
    g.output(g.Loop(np.int64(3000), None, g.input(np.float16(0)), body=body.graph()))
    assert g.run()[0] == 3000


def test_bfloat16_travels_to_a_device_and_is_not_made_from_other_types():
    g = Graph()
    x = g.normal(3, 4).astype(ml_dtypes.bfloat16)
    artifact = bevel.compile(g.output(g.Neg(g.input(x))).model())
    with bevel.connect("local") as device:
        model = bevel.load(artifact, device=device)
        assert_same_numbers(*model.run(x).values(), -x)
        assert model.benchmark(repeat=1, progress=False).median > 0
        with pytest.raises(bevel.InputError, match="must be bfloat16, but is float32"):
            model.run(x.astype(np.float32))


def test_weights_of_four_bits_in_a_file_of_their_own(tmp_path):
    g = Graph(opset=21)
    weights = g.random.integers(-8, 8, (65, 33)).astype(ml_dtypes.int4)
    g.output(g.MatMul(g.input((2, 65)), g.DequantizeLinear(weights, 0.5)))
    onnx.save(g.model(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    (result,) = bevel.load(bevel.compile(tmp_path / "model.onnx")).run(g.feed).values()
    np.testing.assert_allclose(
        result, *(x @ weights.astype("f") / 2 for x in g.feed.values()), atol=1e-4
    )


def test_a_softmax_whose_total_is_past_float16():
    g = Graph()
    (actual,) = g.output(g.Softmax(g.input(np.zeros(2**17, np.float16)))).run()
    assert (actual == 2.0**-17).all()


@pytest.mark.parametrize("name", ["int2", "int4", "uint2", "uint4"])
def test_a_float_is_rounded_as_in_onnx_runtime(name):
    g, reach = Graph(opset=25), ml_dtypes.iinfo(name)
    values = np.arange(reach.min - 20, reach.max + 20, 0.25, np.float32)
    g.output(g.Cast(g.Cast(g.input(values), to=code(name)), to=code("int32"))).check()


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "aarch64-linux"])
def test_float16_has_the_same_bits_by_instruction_and_in_software(target):
    g, halves = Graph(), every_value("float16")
    singles = g.random.integers(0, 2**32, 2**16 + 3, np.uint32).view(np.float32)
    g.output(
        g.Cast(g.input(halves), to=code("float32")), g.Cast(g.input(singles), to=code("float16"))
    )
    with np.errstate(all="ignore"):
        wide, narrow = halves.astype(np.float32), singles.astype(np.float16)
    # As IEEE 754 asks, a NaN keeps its sign and what fits of its payload, and becomes quiet.
    wide = wide.view(np.uint32) | np.isnan(halves) * np.uint32(1 << 22)
    bits = singles.view(np.uint32)
    not_a_number = (bits >> 16 & 0x8000 | bits >> 13 & 0x3FF | 0x7E00).astype(np.uint16)
    narrow = np.where(np.isnan(singles), not_a_number, narrow.view(np.uint16))
    expected = dict(zip(g.outputs, (wide, narrow), strict=True))
    assert_close(run_guarded(compile_for(g.model(), runnable(target)), g.feed, expected), expected)
