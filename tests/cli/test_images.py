"""Images with more than 8 bits a sample, each scaled by its own range."""

import struct

import numpy as np
import pytest
from PIL import Image

import bevel
from bevel.artifact import TensorInfo
from bevel.datafiles.images import Normalization, read_image

SAMPLES = np.array([[0, 1, 300], [513, 1000, 1023]])


def read(path, channels=1, dtype="float32"):
    info = TensorInfo(name="x", type=dtype, shape=(1, 2, 3, channels))
    return read_image(path, info, {}, Normalization())[0].transpose(2, 0, 1)


def pgm(largest):
    return b"P5\n# A comment.\n3 2\n%d\n" % largest + SAMPLES.astype(">u2").tobytes()


def tiff(bits, photometric, strip):
    """The tags are width, height, bits, interpretation, and the strip's place and size."""
    tags = {256: 3, 257: 2, 258: bits, 262: photometric, 273: 86, 279: len(strip)}
    entries = b"".join(struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + strip


TWELVE_BITS = bytes.fromhex("".join("{:03x}{:03x}{:03x}0".format(*row) for row in SAMPLES))
FILES = {
    "PGM": (pgm(65535), SAMPLES / 65535),
    "PGM of 10 bits": (pgm(1023), SAMPLES / 1023),
    "plain PGM": (b"P2 3 2 4095 0 1 300 513 1000 1023\n", SAMPLES / 4095),
    "TIFF": (tiff(16, 1, SAMPLES.astype("<u2").tobytes()), SAMPLES / 65535),
    "TIFF with 0 for white": (tiff(16, 0, SAMPLES.astype("<u2").tobytes()), 1 - SAMPLES / 65535),
    "TIFF of 12 bits": (tiff(12, 1, TWELVE_BITS), SAMPLES / 4095),
}


@pytest.mark.parametrize("kind", FILES)
def test_deep_images_keep_their_brightness_and_their_precision(kind, tmp_path):
    contents, expected = FILES[kind]
    (tmp_path / "image").write_bytes(contents)
    np.testing.assert_allclose(read(tmp_path / "image", 3), [expected] * 3, atol=1e-5)
    for dtype, black in ("uint8", 0), ("int8", -128):
        pixels = read(tmp_path / "image", 1, dtype)
        assert pixels.dtype == dtype and (pixels == np.rint(255 * expected) + black).all()


def test_a_deep_image_with_a_transparent_shade(tmp_path):
    Image.fromarray(SAMPLES.astype(np.uint16)).save(tmp_path / "a.png", transparency=300)
    expected = np.where(SAMPLES == 300, 1, SAMPLES / 65535)
    np.testing.assert_allclose(read(tmp_path / "a.png"), [expected], atol=1e-7)
    np.testing.assert_array_equal(read(tmp_path / "a.png", 4)[3], SAMPLES != 300)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_samples_of_no_set_range_are_refused(dtype, tmp_path):
    Image.fromarray(SAMPLES.astype(dtype)).save(tmp_path / "a.tif")
    with pytest.raises(bevel.InputError, match="no set range"):
        read(tmp_path / "a.tif")
