"""Row programs: Fourier transforms, what fuses with them, and banded products. Against NumPy."""

import numpy as np
import pytest
from onnx import TensorProto

import bevel
from tests.microcontrollers.test_cores import run_on
from tests.support import Graph, assert_close, compile_for
from tests.support.machines import every_target, run_guarded, runnable
from tests.support.static import OnHost


def as_complex(x):
    return x.astype(np.float64) @ [1, 1j][: x.shape[-1]]


def as_pairs(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


def spectrogram(x, window, step):
    frames = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), len(window), -1)
    return np.fft.rfft(frames[..., ::step, :] * window)


@pytest.mark.parametrize(
    ("rows", "length", "parts", "options"),
    [
        (2, 1, 1, {"onesided": 1}),
        (3, 2, 1, {"onesided": 1}),
        (9, 7, 1, {"onesided": 1}),
        (1, 1200, 1, {"onesided": 1}),
        (1, 128, 2, {"inverse": 1}),
        (17, 12, 1, {}),
        (2, 6, 1, {"inverse": 1}),
        (2, 11 * 13, 2, {}),  # Butterflies that are loops.
        (9, 61, 1, {"onesided": 1}),
        (1, 2 * 521, 1, {"onesided": 1}),  # Bluestein's algorithm.
    ],
)
def test_lengths(rows, length, parts, options):
    g = Graph(opset=20)
    x = g.normal(rows, length, parts)
    (actual,) = g.output(g.DFT(g.input(x), **options)).run()
    expected = (np.fft.ifft if "inverse" in options else np.fft.fft)(as_complex(x))
    expected = expected[:, : length // 2 + 1] if "onesided" in options else expected
    assert np.linalg.norm(as_complex(actual) - expected) <= 2e-7 * np.linalg.norm(expected)
    real_bins = actual[:, [0, length // 2 * (1 - length % 2)], 1]
    assert parts == 2 or not (real_bins.any() or np.signbit(real_bins).any())


@every_target
def test_along_one_row_and_across_any_number(target):
    g, window = Graph(opset=17), np.float32(np.hanning(20))
    one, signal = g.input((1, 96, 2)), g.input((1, 20), [1, "samples"])
    g.output(g.DFT(one), g.STFT(signal, np.int64(5), window))
    artifact = compile_for(g.model(), target=runnable(target))
    for samples in 20, 119:
        feed = g.feed | {signal: g.normal(1, samples) + 3}
        spectra = np.fft.fft(as_complex(feed[one])), spectrogram(feed[signal], window, 5)
        names = [info.name for info in artifact.manifest.outputs]
        expected = dict(zip(names, map(as_pairs, spectra), strict=True))
        assert_close(run_guarded(artifact, feed, expected), expected, 1e-6)


def test_open_lengths_under_guard_pages():
    g = Graph(opset=20)
    x = g.input((9, 5, 1), [9, "length", 1])
    artifact = compile_for(g.output(g.DFT(x, onesided=1)).model(), target=runnable("x86-64-v3"))
    for length in 1, 2, 3, 8, 12, 16, 33:
        feed = {x: g.normal(9, length, 1)}
        expected = {"y": as_pairs(np.fft.rfft(as_complex(feed[x])))}
        assert_close(actual := run_guarded(artifact, feed, expected), expected, 1e-7)
        assert not actual["y"][:, 0, 1].any()


def test_a_length_that_is_an_input():
    g = Graph(opset=20)
    x, length = g.normal(37, 9, 2), g.input(np.int64(9))
    model = g.output(g.DFT(g.input(x), length)).load(threads=2)
    for size in 4, 9, 32:
        (actual,) = model.run(g.feed | {length: np.array(size)}).values()
        np.testing.assert_allclose(as_complex(actual), np.fft.fft(as_complex(x), size), 2e-7)


def test_the_transform_of_a_constant_is_folded():
    g = Graph(opset=20)
    x, real, both = g.input((2, 6, 2)), g.normal(2, 10, 1), g.normal(2, 6, 2)
    g.output(g.Add(g.Mul(x, g.DFT(real, onesided=1)), g.DFT(both, inverse=1)))
    artifact = bevel.compile(g.model())
    assert_close(bevel.load(artifact).run(g.feed), g.expected())
    assert len(artifact.manifest.kernels) == 1


def test_rows_stay_apart_and_silence_has_no_sign():
    g = Graph(opset=20)
    x = g.normal(11, 24, 1)
    x[2], x[4, 5], x[9, 0] = 0, np.nan, np.inf
    (actual,) = g.output(g.DFT(g.input(x), onesided=1)).run()
    assert np.isfinite(np.delete(actual, [4, 9], 0)).all()
    assert np.isnan(actual[4]).any(-1).all()
    assert not actual[2].view(np.int32).any()


def test_the_faint_real_bin_of_a_smooth_signal_never_cancels():
    """Kokoro divides imaginary by real parts, and one 0 over 0 turns all its output to NaN."""
    g, window = Graph(opset=17), np.float32(np.hanning(21)[:-1])
    x = np.float32(0.1 * np.sin(np.arange(500_000) / 13.7))[None]
    (actual,) = g.output(g.STFT(g.input(x), np.int64(5), window)).run()
    assert actual.any(-1).all()
    np.testing.assert_allclose(as_complex(actual), spectrogram(x, window, 5), atol=3e-7)


def test_frames_and_magnitudes_fuse_with_the_transform():
    g, window = Graph(opset=17), np.float32(np.hanning(32))
    x = g.normal(2, 200)
    spectra = g.STFT(g.Mul(g.input(x), np.float32(0.5)), np.int64(8), window)
    turned = g.Transpose(g.Slice(spectra, [0], [-1], [1]), perm=[0, 2, 1, 3])
    artifact = bevel.compile(g.output(g.ReduceL2(turned, axes=[3], keepdims=0)).model())
    (actual,) = bevel.load(artifact).run(g.feed).values()
    expected = np.abs(spectrogram(x / 2, window, 8))[:, :-1].swapaxes(1, 2)
    np.testing.assert_allclose(actual, expected, atol=2e-6)
    assert len(artifact.manifest.kernels) == 1


def bands(g, depth, columns):
    """Of up to 5 weights, at the very ends too. One column has none."""
    starts = np.linspace(0, depth - 5, columns).astype(int)
    places = np.arange(depth)[:, None] - starts
    matrix = g.normal(depth, columns) * ((places >= 0) & (places < 5 - np.arange(columns) % 3))
    matrix[:, 3] = 0
    return matrix


def test_mel_filters_fuse_with_the_spectrogram_of_an_open_signal():
    g, window = Graph(opset=17), np.float32(np.hanning(64))
    x, matrix = g.normal(1, 700), bands(g, 33, 16)
    padded = g.Pad(g.input(x, [1, "samples"]), [0, 32, 0, 32], mode="reflect")
    powers = g.ReduceSumSquare(g.STFT(padded, np.int64(32), window), axes=[3], keepdims=0)
    g.output(g.MatMul(matrix.T.copy(), g.Transpose(powers, perm=[0, 2, 1])))
    artifact = bevel.compile(g.model())
    (actual,) = bevel.load(artifact).run(g.feed).values()
    spectra = spectrogram(np.pad(x, [(0, 0), (32, 32)], "reflect"), window, 32)
    np.testing.assert_allclose(actual, (np.abs(spectra) ** 2 @ matrix).swapaxes(1, 2), atol=1e-4)
    assert len(artifact.manifest.kernels) == 2


def test_a_banded_product_keeps_infinities_and_nan():
    g = Graph()
    x, matrix = g.normal(7, 40), bands(g, 40, 32)
    x[1, 0], x[2, 39], x[3, 20], x[4, 9:11], x[5, [2, 30]] = np.inf, -np.inf, np.nan, np.inf, np.inf
    g.output(g.MatMul(g.input(x), matrix), g.Gemm(g.input(x), matrix.T.copy(), transB=1))
    model = OnHost(g.model())
    with np.errstate(invalid="ignore"):
        expected = (x[:, :, None] * matrix).sum(1)
    actual = model.run(g.feed)
    assert_close(actual, dict.fromkeys(actual, expected))
    assert model.manifest.static.weights_bytes < matrix.nbytes


@pytest.mark.parametrize("core", ["cortex-m4", "cortex-m55"])
def test_a_microcontroller_stores_neither_frames_nor_spectra(core):
    g = Graph(opset=17)
    sound = g.random.integers(-9000, 9000, (1, 2000), np.int16)
    x = g.Mul(g.Cast(g.input(sound), to=TensorProto.FLOAT), np.float32(2**-15))
    window, matrix = np.float32(np.hanning(128)), np.abs(bands(g, 65, 16))
    sizes = g.ReduceL2(g.STFT(x, np.int64(64), window), axes=[3], keepdims=0)
    g.output(g.MatMul(sizes, matrix))
    (actual,) = run_on(core, g.model(), g.feed).values()
    expected = np.abs(spectrogram(sound / 2**15, window, 64)) @ matrix
    np.testing.assert_allclose(actual, expected, 1e-5)
    arena = bevel.compile(g.model(), target=core).manifest.typical_arena_bytes
    assert arena < sound.nbytes + actual.nbytes + 4 * window.nbytes
