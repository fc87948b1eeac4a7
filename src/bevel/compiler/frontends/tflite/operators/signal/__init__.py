"""The custom operators of TFLite Micro's signal library, which make up audio front ends."""

from bevel.compiler.frontends.tflite.operators.signal import filter_banks, framing, transforms

__all__ = ["filter_banks", "framing", "transforms"]
