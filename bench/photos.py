"""Photographs that come with scikit-image, cut into inputs for ImageNet models."""

import importlib.resources
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

CALIBRATION = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "camera.png",
    "coins.png",
    "hubble_deep_field.jpg",
    "ihc.png",
)
OTHERS = ("motorcycle_left.png", "retina.jpg", "brick.png", "grass.png", "moon.png", "page.png")
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_VIEWS = ((0, 0, 1, 1), (0, 0, 0.7, 0.7), (0.3, 0, 1, 0.7), (0, 0.3, 0.7, 1), (0.3, 0.3, 1, 1))


def inputs(names: Sequence[str], views: int = 1, side: int = 224) -> Iterator[np.ndarray]:
    """Each image whole, and then up to four corners of it."""
    for name in names:
        image = Image.open(importlib.resources.files("skimage") / "data" / name).convert("RGB")
        for view in _VIEWS[:views]:
            box = tuple(np.multiply(view, image.size * 2))
            values = np.float32(image.resize((side, side), Image.Resampling.BILINEAR, box)) / 255
            yield np.ascontiguousarray(((values - _MEAN) / _DEVIATION).transpose(2, 0, 1)[None])
