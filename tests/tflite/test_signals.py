"""Transforms, features of sound and random numbers, against LiteRT."""

import numpy as np
import pytest

import bevel
from tests.support import assert_close
from tests.support.tflite import Flat


def test_fourier_and_hadamard_transforms():
    f = Flat()
    for shape, lengths in ((2, 5, 12), (4, 16)), ((1, 1, 8000), (1, 8192)):
        result = shape[0], lengths[0], lengths[1] // 2 + 1
        inner = {"kind": "complex64", "inner": True}
        bins = f("RFFT2D", [f.input(shape), f.constant(lengths)], result, **inner)
        turns = f.constant(np.exp(1j * np.arange(result[-1])), "complex64")
        turned = f("MUL", [bins, turns], result, "Mul", **inner)
        for name in "REAL", "IMAG":
            f(name, [turned], result)
    for size in 8, 256:
        options = {"hadamard_size": size, "random_binary_vector": [1] * size}
        f("aeq.hadamard_rotation", [f.input((1, 3, 512))], (1, 3, 512), options)
    f.check("without XNNPACK")


def test_complex_inputs_outputs_and_movement():
    f = Flat("complex64")
    x, wide, order = f.input((2, 3)), f.input((4,), "complex128"), f.input((2,), "int32")
    turned = f("TRANSPOSE", [f("MUL", [x, x], (2, 3), "Mul"), order], ())
    f("RESHAPE", [turned, f.constant([6])], (6,))
    f("SLICE", [x, f.constant([0, 1]), f.constant([2, -1])], (2, 2))
    f("SHAPE", [x], (2,), "Shape", kind="int32", outType=2)
    f("COMPLEX_ABS", [wide], (4,), kind="float64")
    pairs = {"t0": f.values((2, 3, 2), "float32"), "t1": f.values((4, 2), "float64")}
    feed = {name: one[..., 0] + 1j * one[..., 1] for name, one in pairs.items()}
    feed["t2"] = pairs["t2"] = np.int32([1, 0])
    expected = {
        name: np.stack([one.real, one.imag], -1) if np.iscomplexobj(one) else one
        for name, one in f.reference("litert")(feed).items()
    }
    model = bevel.load(bevel.compile(f.contents()))
    assert_close(model.run(pairs), expected)
    with pytest.raises(bevel.InputError):
        model.run(feed)
    assert bevel.check(f.contents(), pairs).passed


def test_spectrogram_and_cepstrum():
    f = Flat()
    x, frames = f.input((900, 2)), {"window_size": 200, "stride": 160}
    f("AudioSpectrogram", [x], (2, 5, 129), frames | {"magnitude_squared": False})
    squares = f("AudioSpectrogram", [x], (2, 5, 129), frames | {"magnitude_squared": True})
    options = {"upper_frequency_limit": 4000, "lower_frequency_limit": 20}
    options |= {"filterbank_channel_count": 24, "dct_coefficient_count": 13}
    for rate in f.constant([16000]), f.input((1,), "int32", low=8000, high=22050):
        f("Mfcc", [squares, rate], (2, 5, 13), options)
    f.check("without XNNPACK")


def test_seeded_draws_equal_litert():
    f = Flat()
    f("RANDOM_UNIFORM", [f.constant([3, 5])], (3, 5), "Random", seed=-7, seed2=2**40 + 5)
    f("RANDOM_STANDARD_NORMAL", [f.constant([2, 6])], (2, 6), "Random", seed2=3)
    state = f.input((3,), "uint64", low=0, high=2**63), f.input((2,), "uint64", low=0, high=2**63)
    for algorithm, size, kind in (1, 3, "uint32"), (0, 2, "uint64"), (2, 2, "int32"):
        results, table = [((size,), "uint64"), ((3, 3), kind)], "StablehloRngBitGenerator"
        f.several(
            "STABLEHLO_RNG_BIT_GENERATOR", [state[3 - size]], results, table, algorithm=algorithm
        )
    f("MULTINOMIAL", [f.weights((2, 5)), f.constant(9)], (2, 9), "Random", kind="int64", seed=1)
    f.check("without XNNPACK")


def test_draws_without_a_seed():
    f = Flat()
    f("RANDOM_UNIFORM", [f.constant([4000])], (4000,), "Random")
    artifact = bevel.compile(f.contents())
    first, second = (bevel.load(artifact).run({})["t1"] for _ in range(2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.12
    assert np.abs(np.sort(first) - np.linspace(0, 1, 4000)).max() < 0.06
    with pytest.raises(bevel.UnsupportedError, match="RANDOM_UNIFORM node 't1' has no seed"):
        bevel.check(f.contents())
