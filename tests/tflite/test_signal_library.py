"""TFLite Micro's Signal operators, against its own, over several runs."""

import shutil

import numpy as np
import pytest

import bevel
from tests.support import assert_close
from tests.support.needs import require
from tests.support.static import OnHost
from tests.support.tflite import Flat, micro, published, run_micro

TYPE_NUMBERS = {"float32": 0, "int32": 2, "int16": 7}


class Plain(Flat):
    """No tensor has a scale, and integers are of every size that their type has."""

    def quantization(self, reach=None, kind=None):
        return None

    def values(self, shape, kind, low=None, high=None):
        if kind == "float32":
            return super().values(shape, kind)
        limits = np.iinfo(kind)
        whole = self.random.integers(limits.min, limits.max, shape, kind, endpoint=True)
        return whole >> self.random.integers(low or 0, high or limits.bits, shape, kind)


@pytest.mark.parametrize("kind", ["int16", "int32", "float32"])
def test_transforms(kind):
    f = Plain(kind)
    # Its int32 must not overflow, which C leaves undefined.
    sizes = {"low": 2 * (kind == "int32"), "high": 4}
    for rows, samples, length in (1, 50, 64), (9, 60, 60):
        options = {"T": TYPE_NUMBERS[kind], "fft_length": length}
        f("SignalRfft", [f.input((rows, samples), **sizes)], (rows, length + 2), options)
    f("SignalIrfft", [f.input((2, 242), **sizes)], (2, 240), options | {"fft_length": 240})
    f.check()


def test_windows_and_energies():
    f = Plain("int16")
    weights = f.constant(f.values((20,), "int16"), "int16")
    f("SignalWindow", [f.input((2, 3, 20)), weights], (2, 3, 20), {"shift": 9})
    bins = {"end_index": 30, "start_index": 0}
    f("SignalEnergy", [f.input((60,), high=1)], (30,), bins, kind="uint32")
    f.check()


def test_auto_scale_follows_the_reference_past_its_overflow():
    f = Plain("int16")
    f.several("SignalFftAutoScale", [f.input((6,))], [((6,), "int16"), ((), "int32")], {})
    model, expect = bevel.load(bevel.compile(f.contents())), f.reference()
    for _ in range(300):
        feed = {"t0": f.random.choice(np.int16([-32768, -9000, -70, -70, -2, 0, 0, 1, 300]), 6)}
        assert_close(model.run(feed), expect(feed))
    assert_close(model.run(silence := {"t0": np.zeros(6, np.int16)}), expect(silence))


def test_square_roots_round_as_the_reference_does():
    f = Plain("uint32")
    roots = np.r_[np.uint64([1, 2, 2**16 - 1, 2**16, 2**32 - 1]), f.values((500,), "uint32") | 1]
    x = np.r_[tuple(roots * roots + one for one in (0, roots, roots + 1, 2 * roots))]
    x = np.r_[x, roots * roots - roots, roots * roots - 1, f.values((500,), "uint64")]
    f("SignalFilterBankSquareRoot", [f.input(x.shape, "uint64"), f.input((), "int32")], x.shape, {})
    model, expect = bevel.load(bevel.compile(f.contents())), f.reference()
    for feed in ({"t0": x, "t1": np.array(bits, np.int32)} for bits in (0, 5)):
        assert_close(model.run(feed), expect(feed))


def test_filter_banks():
    f, size = Plain("uint32"), (4000,)
    tables = [*f.values((2, 30), "int16"), [1, 0, 4, 9, 9], [0, 2, 8, 16, 16], [2, 6, 8, 0, 11]]
    inputs = [f.input((20,)), *(f.constant(one, "int16") for one in tables)]
    f("SignalFilterBank", inputs, (4,), {"num_channels": 4}, kind="uint64")
    gains = f.constant(f.values((125,), "int16", low=3), "int16")
    f("SignalPCAN", [f.input(size), f.input(size), gains], size, {"snr_shift": 6})
    for bits, scale in (3, 64), (0, 2900):
        options = {"input_correction_bits": bits, "output_scale": scale}
        f("SignalFilterBankLog", [f.input(size)], size, options, kind="int16")
    options = {"smoothing": 409, "one_minus_smoothing": 15975, "min_signal_remaining": 819}
    options |= {"alternate_smoothing": 983, "alternate_one_minus_smoothing": 15401}
    options |= {"num_channels": 41, "smoothing_bits": 10, "spectral_subtraction_bits": 14}
    for clamping in False, True:
        name, results = "SignalFilterBankSpectralSubtraction", [((41,), "uint32")] * 2
        f.several(name, [f.input((41,))], results, options | {"clamping": clamping})
    f.check(runs=6)


def test_delays_and_overlaps():
    f = Plain("int16")
    for length in 0, 3, 17:
        f("SignalDelay", [f.input((2, 7))], (2, 7), {"delay_length": length})
    for kind, shape, step in ("int16", (2, 3, 10), 3), ("float32", (1, 8), 4), ("int16", (2, 5), 5):
        options, result = {"T": TYPE_NUMBERS[kind], "frame_step": step}, shape[-2] * step
        x = f.input(shape, kind, high=2)
        f("SignalOverlapAdd", [x], (*shape[:-2], result), options, kind=kind)
    f.check(runs=6)


@pytest.mark.parametrize("load", [lambda contents: bevel.load(bevel.compile(contents)), OnHost])
def test_frames_and_stacks_wait_until_they_are_ready(load):
    f, flag = Plain("int16"), ((), "bool")
    for size, step, count, prefill in (10, 4, 1, False), (11, 2, 2, False), (7, 3, 2, True):
        options = {"frame_size": size, "frame_step": step, "prefill": prefill}
        results = [((2, count, size), "int16"), flag]
        f.several("SignalFramer", [f.input((2, count * step))], results, options)
    for left, right, step in (2, 1, 1), (1, 2, 3), (0, 0, 1), (2, 0, 2):
        options = {"num_channels": 3, "stacker_step": step}
        options |= {"stacker_left_context": left, "stacker_right_context": right}
        results = [((3 * (left + right + 1),), "int16"), flag]
        f.several("SignalStacker", [f.input((3,))], results, options)
    model, expect = load(f.contents()), f.reference()
    for feed in (f.feed() for _ in range(10)):
        actual, expected = (list(run(feed).values()) for run in (model.run, expect))
        for at in range(0, len(expected), 2):
            assert actual[at + 1] == expected[at + 1]
            if expected[at + 1]:  # Otherwise the reference leaves its memory as it was.
                np.testing.assert_array_equal(actual[at], expected[at])


@pytest.mark.parametrize(
    ("name", "shape", "options", "message"),
    [
        ("SignalRfft", (16,), {"fft_length": 14}, "a product of 2, 3 and 5, and 7 is not"),
        ("SignalRfft", (10,), {"fft_length": 8}, "14 samples do not fit a length of 8"),
        ("SignalEnergy", (9,), {"end_index": 8}, "its end_index is 8, and has to be from 0 to 7"),
        ("SignalOverlapAdd", (14,), {"frame_step": 2}, "needs an axis of frames"),
        ("SignalDelay", (14,), {"delay_length": -1}, "its delay_length is -1"),
    ],
)
def test_settings_that_would_leave_a_buffer_are_refused(name, shape, options, message):
    f = Plain("int16")
    f(name, [f.input((14,))], shape, options)
    with pytest.raises(bevel.ModelError, match=message):
        bevel.compile(f.contents())


def test_a_filter_that_would_leave_its_weights_is_refused():
    f, tables = Plain("uint32"), [[1] * 8, [1] * 8, [0, 2], [0, 7], [2, 5]]
    inputs = [f.input((20,)), *(f.constant(one, "int16") for one in tables)]
    f("SignalFilterBank", inputs, (1,), {"num_channels": 1}, kind="uint64")
    with pytest.raises(bevel.ModelError, match="point outside its bins or its 8 weights"):
        bevel.compile(f.contents())


@pytest.mark.parametrize("core", [None, "cortex-m4", "cortex-m55"])
def test_the_published_front_end_over_a_run_of_frames(core):
    path, random = published("audio_preprocessor_int8.tflite"), np.random.default_rng(0)
    reference = micro(path.read_bytes())
    require(core is None or shutil.which("qemu-system-arm"), "qemu-system-arm")
    artifact = bevel.compile(path, target=core or "host")
    with bevel.load(artifact, device=core and f"qemu://{core}") as model:
        for loudness in 0, *np.geomspace(2, 1e5, 12), 300, 300, 0:
            frame = random.normal(0, loudness, (1, 480)).clip(-(2**15), 2**15 - 1).astype(np.int16)
            (actual,), (expected,) = model.run(frame).values(), run_micro(reference, [frame], 1)
            np.testing.assert_array_equal(actual, expected, strict=True)
    assert core or bevel.check(path, tolerance=0).passed
