"""An image as a model's input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from bevel.artifact import TensorInfo
from bevel.errors import InputError
from bevel.runtime.arrays import describe
from bevel.support.types import Array

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Normalization:
    """One number, or one for each channel, applied to values from 0 to 1."""

    mean: Sequence[float] | None = None
    deviation: Sequence[float] | None = None

    @classmethod
    def of(cls, mean: object, deviation: object) -> Normalization:
        try:
            parts = [
                None if one is None else np.ravel(np.array(one, float)) for one in (mean, deviation)
            ]
        except (TypeError, ValueError):
            parts = [np.array([np.nan])]
        if not all(one is None or np.isfinite(one).all() for one in parts):
            raise InputError("mean and std are each a number, or one for each channel.")
        return cls(*(None if one is None else one.tolist() for one in parts))

    @property
    def is_given(self) -> bool:
        return bool(self.mean or self.deviation)

    def apply(self, pixels: Array) -> Array:
        mean, deviation, channels = self.mean or [0], self.deviation or [1], pixels.shape[-1]
        if not {len(mean), len(deviation)} <= {1, channels}:
            raise InputError(
                f"--mean and --std take one number, or {channels}: one for each channel."
            )
        if max(mean) > 1 or min(deviation) <= 0:
            raise InputError(
                "--mean and --std apply to values from 0 to 1, and --std must be above 0. "
                "If yours are for values up to 255, divide them by 255."
            )
        return (pixels / np.float32(255) - np.array(mean, np.float32)) / np.array(
            deviation, np.float32
        )


def read_image(
    path: Path, info: TensorInfo, typical: Mapping[str, int], normalization: Normalization
) -> Array:
    """Upright, and resized to the input. A dynamic height or width keeps the image's."""
    with Image.open(path) as opened:
        is_channels_first, channels, height, width = _layout(info, typical)
        planes = _planes(opened, channels, path)
    size = (
        width if isinstance(width, int) else planes[0].width,
        height if isinstance(height, int) else planes[0].height,
    )
    pixels = np.dstack([np.asarray(one.resize(size, Image.Resampling.BILINEAR)) for one in planes])
    if info.type.startswith("float"):
        pixels = normalization.apply(pixels)
    elif info.scale and (normalization.is_given or np.dtype(info.type).itemsize > 1):
        steps, reach = np.rint(normalization.apply(pixels) / info.scale), np.iinfo(info.type)
        pixels = np.clip(steps + (info.zero_point or 0), reach.min, reach.max).astype(info.type)
    elif normalization.is_given:
        raise InputError(
            f"--mean and --std are for float or quantized inputs, and not for {describe(info)}."
        )
    elif info.type == "int8":  # From black to white is the type's whole range.
        pixels = (np.rint(pixels).astype(np.int16) - 128).astype(np.int8)
    else:
        pixels = np.rint(pixels).astype(np.uint8)
    pixels = pixels.transpose(2, 0, 1) if is_channels_first else pixels
    return pixels[None] if len(info.shape) == 4 else pixels


def _layout(info: TensorInfo, typical: Mapping[str, int]) -> tuple[bool, int, int | str, int | str]:
    """Whether channels come first, and the channels, height and width."""
    if len(info.shape) in (3, 4):
        sides = info.shape[-3:]
        first, _, last = (typical[one] if isinstance(one, str) else one for one in sides)
        if first in _MODES and (first == 3 or last != 3):
            return True, first, sides[1], sides[2]
        if last in _MODES:
            return False, last, sides[0], sides[1]
    raise InputError(
        f"an image does not fit the input {describe(info)}, which would need a height, a width "
        "and 1, 3 or 4 channels. Fix its shape with --shape, or pass a .npy file."
    )


def _planes(opened: Image.Image, channels: int, path: Path) -> list[Image.Image]:
    """Upright images that together hold the channels, with samples from 0 to 255."""
    image = ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these to white.
        samples, (black, white) = np.asarray(image), _black_and_white(opened, path)
        grey = (samples.astype(np.float64) - black) * (255 / (white - black))
        is_clear = samples == image.info.get("transparency", np.nan)
        planes = [np.where(is_clear, 255, grey)] * channels
        if channels == 4:
            planes = [grey, grey, grey, np.where(is_clear, 0, 255)]
        return [Image.fromarray(plane.astype(np.float32)) for plane in planes]
    if image.has_transparency_data and channels < 4:  # Show it as on paper.
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return [image.convert(_MODES[channels])]


def _black_and_white(image: Image.Image, path: Path) -> tuple[int, int]:
    """Of a grey image with more than 8 bits. Pillow stretches a PGM's own maximum to 16 bits."""
    if not (
        image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG"))
    ):
        raise InputError(
            f"{str(path)!r} has signed, 32-bit or float samples, of no set range. Pass a .npy file."
        )
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return 0, 2**16 - 1
    largest = 2 ** image.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0] - 1
    is_inverted = image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    return (largest, 0) if is_inverted else (0, largest)
