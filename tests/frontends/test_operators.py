"""Operators at the places where compilers have gone wrong. Values are from the specification."""

import numpy as np
import onnx
import pytest

import bevel
from tests.support import Graph, assert_close, floats


@pytest.mark.parametrize(
    ("opset", "expected"), [(7, 1 / 12), (11, 1 / 12), (12, 1 / 12), (13, 1 / 4)]
)
def test_softmax_changed_its_meaning_at_opset_13(opset, expected):
    g = Graph(opset)
    x = g.input(np.zeros((2, 3, 4), np.float32))
    plain, logarithm = g.output(g.Softmax(x), g.LogSoftmax(x)).run()
    np.testing.assert_allclose([plain, np.exp(logarithm)], expected, rtol=1e-6)


@pytest.mark.parametrize("opset", [7, 10, 11, 12, 13])
def test_clip(opset):
    g = Graph(opset)
    x = g.input(floats(-1, 3, 9))
    if opset < 11:
        g.output(g.Clip(x, min=0.0, max=6.0))
    else:
        g.output(g.Clip(x, g.input(np.float32(0)), g.input(np.float32(6))))
    assert g.run()[0].tolist() == [0, 3, 6]


def _attribute_or_input(g, since, name, value):
    return ([], {name: value}) if g.opset < since else ([value], {})


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 12, 13, 14, 17, 18, 19, 21])
def test_attributes_that_became_inputs(opset):
    g = Graph(opset)
    x = g.input((2, 1, 6))
    for operator, since, name, value in [
        ("Squeeze", 13, "axes", [1]),
        ("Unsqueeze", 13, "axes", [0, 4]),
        ("ReduceSum", 13, "axes", [2]),
        ("ReduceMax", 18, "axes", [0]),
        ("Pad", 11, "pads", [0, 1, 2, 1, 0, 0]),
    ]:
        inputs, attributes = _attribute_or_input(g, since, name, value)
        g.output(getattr(g, operator)(x, *inputs, **attributes))
    inputs, attributes = _attribute_or_input(g, 13, "split", [2, 4])
    g.output(*g.Split(x, *inputs, axis=2, outputs=2, **attributes))
    g.output(
        g.Slice(x, starts=[1], ends=[-1], axes=[2]) if opset < 10 else g.Slice(x, [1], [-1], [2])
    )
    g.output(g.Dropout(x), g.BatchNormalization(x, *(floats(value) for value in (2, 3, 4, 5))))
    g.check()


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsampling(opset, mode):
    g = Graph(opset)
    x, scales = g.input((1, 2, 3, 4)), floats(1, 1, 2, 1.5)
    if opset < 9:
        g.output(g.Upsample(x, scales=scales.tolist(), mode=mode))
    else:
        operator = g.Upsample if opset == 9 else g.Resize
        g.output(operator(x, *[floats()] * (opset > 10), scales, mode=mode))
    g.check()


@pytest.mark.parametrize("mode", ["asymmetric", "half_pixel"])
def test_nearest_resize_by_scales_that_float32_does_not_hold(mode):
    g = Graph()
    x = g.input(np.arange(30, dtype=np.float32))
    options = {"coordinate_transformation_mode": mode, "nearest_mode": "floor"}
    g.output(*(g.Resize(x, None, floats(s), **options) for s in (1 / 3, 0.2, 0.1, 0.6, 1.2))).check(
        0
    )


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    "bounds",
    [(17 * 10**17, 17 * 10**17 + 5, 1), (-(2**63), 2**63 - 1, 2**62), (5, -4, -3), (5, 9, -1)],
)
def test_range_over_all_of_int64(bounds, is_constant):
    g = Graph()
    g.output(g.Range(*(bound if is_constant else g.input(np.int64(bound)) for bound in bounds)))
    assert g.run()[0].tolist() == list(range(*bounds))


def test_log_sum_exp_of_integers_truncates_only_its_result():
    g = Graph()
    g.output(g.ReduceLogSumExp(g.input(np.int32([0] * 7 + [1]))))
    assert g.run()[0].tolist() == [int(np.log(7 + np.e))]


def test_integers_whose_result_fits_though_a_step_does_not():
    g = Graph()
    g.output(
        g.ReduceMean(g.input(np.int32([2**30] * 4))), g.ReduceL2(g.input(np.int32([30000, 40000])))
    )
    g.output(g.ReduceLogSumExp(g.input(np.int32([1000, 1000, 1000]))))
    g.output(g.Pow(g.input(np.int64([10, 3, 49])), g.input(floats(15, 39, 0.5))))
    assert [one.tolist() for one in g.run()] == [[2**30], [50000], [1001], [10**15, 3**39, 7]]


def test_a_step_as_long_as_int64_allows():
    g = Graph()
    g.output(g.Slice(g.input((3, 64), ["n", 64]), [0], [2**63 - 1], [0], [2**63 - 1]))
    np.testing.assert_array_equal(g.run()[0], g.feed["input1"][:1])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_by_whole_ratios(mode):
    g = Graph()
    x = g.input((1, 2, 6, 36))
    for scale, where in (
        (2, "half_pixel"),
        (4, "asymmetric"),
        (0.5, "half_pixel"),
        (0.25, "asymmetric"),
    ):
        g.output(
            g.Resize(
                x, None, floats(1, 1, 2, scale), mode=mode, coordinate_transformation_mode=where
            )
        )
    g.output(g.Resize(x, None, None, [1, 2, 2, 12], mode=mode)).check()


def test_resize_rounds_a_tie_as_asked():
    g = Graph()
    options = {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_floor"}
    g.output(g.Resize(g.input(floats(0, 1, 2)), None, floats(1.5), mode="nearest", **options))
    assert g.run()[0].tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("opset", [18, 21])
def test_group_normalization_scales_groups_and_later_channels(opset):
    g = Graph(opset)
    x, scale = g.normal(1, 4, 3), g.normal(2 if opset == 18 else 4)
    g.output(g.GroupNormalization(g.input(x), scale, scale * 0, num_groups=2))
    groups = x.reshape(2, 6)
    standard = (groups - groups.mean(1, keepdims=True)) / np.sqrt(
        groups.var(1, keepdims=True) + 1e-5
    )
    expected = standard.reshape(1, 4, 3) * np.repeat(scale, 4 // scale.size)[:, None]
    np.testing.assert_allclose(g.run()[0], expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_transposed_convolution_pads_to_the_same(mode):
    g = Graph()
    g.output(
        g.ConvTranspose(g.input((1, 1, 4, 4)), g.normal(1, 1, 3, 3), strides=[2, 2], auto_pad=mode)
    )
    assert g.run()[0].shape == (1, 1, 8, 8)
    g.check()


def test_average_pool_counts_padding_but_not_what_hangs_over_it():
    g = Graph()
    x = g.input(np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4))
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    g.output(g.AveragePool(x, ceil_mode=1, count_include_pad=1, **window))
    assert g.run()[0][0, 0, -1, -1] == 4


def test_round_goes_to_even_as_an_input_and_as_a_constant():
    g, values = Graph(), floats(0.5, 1.5, 2.5, -0.5)
    for result in g.output(g.Round(g.input(values)), g.Round(values)).run():
        assert result.tobytes() == floats(0, 2, 2, -0.0).tobytes()


@pytest.mark.parametrize("count", [13, 130])
def test_folding_and_running_agree_on_exact_operations(count):
    real = np.resize(floats(0, -0.0, 0.5, -1.5, 7, 3e9, -3e9, 1e-40, 3e38, np.inf, np.nan), count)
    whole = np.resize(np.int32([1, -1, 7, -7, 2**31 - 1, -(2**31), 3]), count)
    results = []
    for is_folded in False, True:
        g = Graph()
        x, y, m, n = (
            v if is_folded else g.input(v) for v in (real, real[::-1], whole, whole[::-1])
        )
        g.output(
            *(getattr(g, name)(x) for name in ("Abs", "Ceil", "Floor", "Sqrt", "Sign", "Relu"))
        )
        g.output(*(getattr(g, name)(x, y) for name in ("Add", "Mul", "Div", "Max", "Min", "Less")))
        g.output(*(getattr(g, name)(m, n) for name in ("Add", "Mul", "Div", "Mod", "Max", "Pow")))
        g.output(
            *(g.Cast(value, to=code) for value in (x, m) for code in (1, 2, 3, 6, 7, 9, 12, 13))
        )
        results.append(g.run())
    for running, folded in zip(*results, strict=True):
        np.testing.assert_array_equal(running, folded, strict=True)


@pytest.mark.parametrize("shape", [(), (3,), (3, 1), (1, 3)])
def test_gemm_broadcasts_its_addend(shape):
    g = Graph()
    a, b, c = g.normal(3, 3), g.normal(3, 3), np.asarray(g.normal(*shape))
    g.output(g.Gemm(g.input(a), b, c), g.Gemm(g.input(a), g.input(b), g.input(c)))
    np.testing.assert_allclose(g.run(), [a @ b + c] * 2, atol=1e-6)


def test_declared_shapes_of_intermediates_make_no_difference():
    g = Graph()
    g.output(g.Relu(g.Flatten(g.Conv(g.input((1, 3, 5, 5)), g.normal(4, 3, 3, 3)))))
    inferred = onnx.shape_inference.infer_shapes(g.model())
    inferred.graph.value_info[0].type.tensor_type.shape.dim[1].dim_value = 99
    np.testing.assert_array_equal(
        *bevel.load(bevel.compile(inferred)).run(g.feed).values(), *g.run()
    )


@pytest.mark.parametrize("index", [5, -6, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_names_the_node(index):
    g = Graph()
    g.output(g.Gather(g.normal(5, 3), g.input(np.int64([0, -5, 4])), name="lookup"))
    model = g.load()
    with pytest.raises(bevel.InputError, match=f"Gather node 'lookup'.*index {index} .* size 5"):
        model.run(np.int64([0, index, 1]))
    assert_close(model.run(g.feed), g.expected())


def test_a_constant_index_out_of_range_is_refused_when_compiling():
    g = Graph()
    with pytest.raises(bevel.ModelError, match=r"'lookup'.*index 7 .* size 5"):
        g.output(g.Gather(g.input((5,)), [7], name="lookup")).load()


def test_integer_division_by_zero_names_the_node():
    g = Graph()
    g.output(g.Div(g.input(np.int32([4, 5])), g.input(np.int32([2, 0])), name="ratio"))
    with pytest.raises(bevel.InputError, match=r"'ratio'.*divided by zero"):
        g.run()


def test_nan_passes_through_activations_and_extremes():
    g = Graph()
    x = g.input(np.resize(floats(1, np.nan, -1), (1, 1, 21)))
    g.output(g.Relu(x), g.Clip(x, 0.0, 6.0), g.Max(0.0, x), g.Sigmoid(x), g.Erf(x))
    g.output(g.ReduceMax(x), g.Softmax(x), g.MaxPool(x, kernel_shape=[3]))
    results = g.run()
    assert all(
        np.isnan(result[0, 0]).tolist() == [False, True, False] * 7 for result in results[:5]
    )
    assert all(np.isnan(result).all() for result in results[5:])


@pytest.mark.parametrize("shape", [(20_000_000, 1), (1_000_000, 16)])
def test_long_sums_keep_their_digits(shape):
    g = Graph()
    g.output(g.ReduceMean(g.input(np.full(shape, 0.1, np.float32)), [0]))
    np.testing.assert_allclose(g.run()[0], 0.1, rtol=3e-5)


def test_open_dimensions_broadcast_when_one_turns_out_to_be_1():
    g = Graph()
    x, y = g.input((1, 1), [None, "a"]), g.input((1, 1), [None, "b"])
    model = g.output(g.Add(x, y, name="sum")).load()
    for first, second in ((3, 20), (3, 20)), ((1, 20), (3, 1)), ((0, 1), (1, 9)):
        a, b = g.normal(*first), g.normal(*second)
        np.testing.assert_array_equal(*model.run({x: a, y: b}).values(), a + b, strict=True)
    with pytest.raises(bevel.InputError, match=r"'sum'.* 2 and 3 do not broadcast"):
        model.run({x: g.normal(2, 4), y: g.normal(3, 4)})


def test_a_sequence_longer_than_the_table_of_positions_is_refused():
    g = Graph()
    x = g.input((5, 4), ["length", 4])
    g.output(g.Add(x, g.Slice(g.normal(16, 4), [0], g.Shape(x, end=1)))).check()
    with pytest.raises(bevel.InputError, match="17 is longer than the 16"):
        g.load().run(g.normal(17, 4))


def test_so_is_one_that_passes_it_after_earlier_tokens():
    g = Graph()
    x, past = g.input((5, 4), ["length", 4]), g.input((11,), ["past"])
    positions = g.Slice(g.normal(16, 4), g.Shape(past), g.Add(g.Shape(past), g.Shape(x, end=1)))
    g.output(g.Add(x, positions)).check()
    model = g.load()
    assert model.outputs[0].shape == ("length", 4)
    assert g.load(shapes={"length": 1}).outputs[0].shape == (1, 4)
    for seen, length in (16, 1), (15, 2), (3, 14):
        with pytest.raises(bevel.InputError, match="17 is longer than the 16"):
            model.run({x: g.normal(length, 4), past: g.normal(seen)})


def test_open_dimensions_may_be_empty():
    g = Graph()
    x = g.input((0, 8), ["rows", 8])
    g.output(g.Softmax(g.MatMul(x, g.normal(8, 5))), g.ReduceSum(x, [0]))
    g.output(g.MatMul(g.Transpose(x), x), g.Concat(x, g.normal(2, 8), axis=0)).check()


def test_a_bias_or_a_scale_is_not_stored_for_each_row():
    g = Graph()
    x = g.Gemm(g.input((200, 16)), g.normal(16, 64), g.normal(64))
    g.output(g.PRelu(g.LayerNormalization(x, g.normal(64), g.normal(64)), g.normal(64))).check()
    assert bevel.compile(g.model()).weights.size < 4 * 200 * 64


def test_prelu_broadcasts_its_input_too():
    g = Graph()
    g.output(g.PRelu(g.input((3, 2, 1)), g.normal(12))).check()
