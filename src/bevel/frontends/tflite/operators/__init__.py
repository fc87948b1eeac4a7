"""TFLite operators by family. Each is one function from a `Call` to its outputs."""

from bevel.frontends.tflite.operators import (
    activations,
    arithmetic,
    control,
    conversion,
    detection,
    indexing,
    layers,
    mediapipe,
    movement,
    pooling,
    recurrent,
    reduction,
    resize,
    softmax,
    spectrum,
)

__all__ = [
    "activations",
    "arithmetic",
    "control",
    "conversion",
    "detection",
    "indexing",
    "layers",
    "mediapipe",
    "movement",
    "pooling",
    "recurrent",
    "reduction",
    "resize",
    "softmax",
    "spectrum",
]
