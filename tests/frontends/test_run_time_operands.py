"""Axes, steps and lengths that come from inputs, against ONNX Runtime and NumPy."""

import numpy as np
import pytest

import bevel
from tests.support import Graph, assert_close, floats


def check_with(g, *changes, tolerance=1e-5):
    """One compiled model, on its own feed and then on each change to that."""
    model = g.load()
    for change in {}, *changes:
        feed = g.feed | {name: np.asarray(one, g.feed[name].dtype) for name, one in change.items()}
        assert_close(model.run(feed), g.expected(feed), tolerance)
    return model


def test_axes_of_reductions_and_of_reshapes():
    g = Graph()
    x, two, one = g.input((3, 4, 5)), g.input([0, 2]), g.input(np.int64(1))
    g.output(g.ReduceMean(x, two, keepdims=0), g.ReduceMax(x, two), g.CumSum(x, one, reverse=1))
    g.output(g.Squeeze(g.Unsqueeze(x, two), two), g.Unsqueeze(x, two))
    model = check_with(g, {two: [-1, 1], one: -1}, {two: [1, 0], one: 0})
    for wrong, message in ([0, 3], "axis 3 does not exist"), ([-3, 0], "axis 0 is named twice"):
        with pytest.raises(bevel.InputError, match=message):
            model.run(g.feed | {two: np.array(wrong)})


def test_axes_and_steps_of_slices_and_pads():
    g = Graph()
    x, axes, steps = g.input((6, 7, 5)), g.input([2, 0]), g.input([2, 1])
    starts, stops = g.input([1, -4]), g.input([2**63 - 1, 5])
    g.output(
        g.Slice(x, starts, stops, axes, steps), g.Pad(x, [1, 0, 2, -1], None, axes, mode="edge")
    )
    backwards = {axes: [1, -1], steps: [-2, -(2**62)], starts: [9, 3], stops: [-99, 0]}
    model = check_with(g, backwards, {steps: [-1, 3], stops: [4, 99]})
    with pytest.raises(bevel.InputError, match="a step of 0"):
        model.run(g.feed | {steps: np.array([1, 0])})


def test_a_zero_from_another_tensor_copies_a_dimension():
    g = Graph()
    x, other = g.input((6, 4)), g.input((3,), ["n"])
    g.output(g.Reshape(x, g.Concat(g.Shape(other), [-1], axis=0)))
    check_with(g, {other: []})


def test_windows_whose_sizes_are_open():
    g = Graph()
    x, template = g.input((1, 4, 9, 8)), g.input((2, 4, 3, 2), [2, 4, "height", "width"])
    block, size = g.input([2, 2]), g.input([1, 1, 5, 5])
    g.output(g.Conv(x, template, pads=[1, 0, 1, 0]), g.Col2Im(g.input((1, 4, 4)), [3, 3], block))
    places, options = [[[[0, 3], [11, 18]]]], {"kernel_shape": [2, 2], "strides": [2, 2]}
    g.output(g.MaxUnpool(g.input((1, 1, 2, 2)), places, size, **options))
    check_with(g, {template: g.normal(2, 4, 1, 5), size: [1, 1, 4, 5]})


def test_dropout_whose_mode_is_an_input():
    g = Graph()
    x, ratio, mode = g.input((20_000,)), g.input(np.float32(0.25)), g.input(np.bool_(False))
    model = check_with(g.output(*g.Dropout(x, ratio, mode, outputs=2)))
    training = g.feed | {mode: np.array(True)}
    (result, mask), (_, next_mask) = (model.run(training).values() for _ in range(2))
    np.testing.assert_allclose(result, g.feed[x] * mask / 0.75, rtol=1e-6)
    assert mask.mean() == pytest.approx(0.75, abs=0.02)
    assert (mask & next_mask).mean() == pytest.approx(0.75**2, abs=0.03)
    with pytest.raises(bevel.InputError, match="under 1"):
        model.run(training | {ratio: np.float32(1)})
    with pytest.raises(bevel.UnsupportedError, match="training mode"):
        bevel.check(g.model(), training)


def test_batch_normalization_trains_by_its_outputs_before_opset_14():
    g = Graph(opset=9)
    operands = g.input((4, 3, 5)), *g.normal(3, 3), floats(1, 2, 3)
    g.output(*g.BatchNormalization(*operands, momentum=0.8, outputs=5)).check()


def test_lists_of_axes_and_sizes_whose_lengths_are_open():
    g = Graph()
    x = g.input((4, 6))
    axes, ends, sizes, shape = (g.input(one, [None]) for one in ([1], [3], [2, 4], [2, 3, 4]))
    g.output(g.Slice(x, axes, ends, axes), g.Log(g.ReduceSum(g.Exp(x), axes)))
    g.output(*g.Split(x, sizes, axis=1, outputs=2))
    for value in g.Reshape(x, shape), g.ReduceMax(x, axes, keepdims=0), g.Unsqueeze(x, axes):
        g.output(g.Shape(value), g.Reshape(value, [-1]))
    model = check_with(g, {axes: [1, 0], ends: [5, 2], sizes: [5, 1], shape: [-1]})
    with pytest.raises(bevel.InputError, match="its lists have 1 and 2 items"):
        model.run(g.feed | {ends: np.array([1, 2])})


def as_complex(x):
    return x.astype(np.float64).view(np.complex128)[..., 0]


def test_transforms_of_open_lengths_along_any_axis():
    g = Graph(opset=20)
    x, axis = g.input((2, 5, 2), [2, "n", 2]), g.input(np.int64(1))
    model = g.output(g.DFT(x, None, axis, inverse=1)).load()
    for length, along in (1, 1), (2, -2), (7, 0), (64, 1), (4099, 1):
        signal = g.normal(2, length, 2)
        (actual,) = model.run({x: signal, axis: np.array(along)}).values()
        expected = np.fft.ifft(as_complex(signal), axis=min(abs(along), 1))
        np.testing.assert_allclose(as_complex(actual), expected, 2e-7, 1e-12)


def test_a_spectrogram_whose_step_and_bands_are_inputs():
    g = Graph(opset=17)
    step, bands = g.input(np.int64(5)), g.input(np.int64(8))
    g.output(g.STFT(g.input((2, 70)), step, g.normal(20), np.int64(20)))
    g.output(g.MelWeightMatrix(bands, np.int64(64), np.int64(8000), 20.0, 4000.0))
    check_with(g, {step: 7, bands: 13})


def test_the_side_lobes_of_a_level_signal_are_not_lost_in_rounding():
    """Kokoro divides imaginary by real parts, so a bin that cancels to 0 turns all to NaN."""
    g, window = Graph(opset=17), np.float32(np.hanning(21)[:-1])
    levels = np.r_[g.normal(200), floats(-0.029441746)]
    signal = g.input(np.repeat(levels[:, None], 20, 1))
    (actual,) = g.output(g.STFT(signal, np.int64(5), window)).run()
    expected = levels[:, None, None] * np.fft.rfft(window.astype(np.float64))
    np.testing.assert_allclose(as_complex(actual), expected, rtol=2e-7)


def test_operands_whose_open_length_the_operator_implies():
    g = Graph(opset=19)
    x, signal = g.input((1, 2, 4, 3)), g.input((1, 16, 1), [1, 16, "parts"])
    tuples = g.input(np.int64([[0, 1]]), [1, "depth"])

    def listed(values):
        return g.input(values, [None])

    crop = {"coordinate_transformation_mode": "tf_crop_and_resize"}
    region = listed(np.float32([0, 0, 0.2, 0, 1, 1, 0.9, 1]))
    g.output(g.Resize(x, listed(np.float32([])), listed(np.float32([1, 1, 2, 1]))))
    g.output(g.Resize(x, region, None, np.int64([1, 2, 7, 3]), **crop))
    g.output(g.Pad(x, listed([0, 0, 1, 2, 0, 1, 0, 0])), g.Tile(x, listed([2, 1, 1, 2])))
    g.output(g.STFT(signal, np.int64(4), None, np.int64(8), onesided=0))
    g.output(g.Reshape(g.GatherND(x, tuples), [-1]))
    g.output(g.ScatterND(x, g.input(np.int64([[0, 1, 2]]), [1, None]), g.normal(1, 3)))
    model = g.load()
    for feed in g.feed, g.feed | {signal: g.normal(1, 16, 2), tuples: np.int64([[0, 1, 3, 2]])}:
        assert_close(model.run(feed), g.expected(feed))
    with pytest.raises(bevel.InputError, match="last axis is 3, not 1 or 2"):
        model.run(g.feed | {signal: g.normal(1, 16, 3)})
