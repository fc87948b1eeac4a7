"""Element types."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DataType(Enum):
    """The type of a tensor's elements or of an expression."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    # Sizes and positions. They never wrap, so they obey algebra and can be simplified.
    INDEX = "index"

    __hash__ = object.__hash__  # Enum's own is written in Python, and shows up in profiles.

    def __init__(self, label: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype("int64" if label == "index" else label)
        self.size: int = self.numpy.itemsize
        self.is_float: bool = self.numpy.kind == "f"
        self.is_integer: bool = self.numpy.kind in "iu"
        self.is_signed: bool = self.numpy.kind in "if"

    def __str__(self) -> str:
        return self.value

    @property
    def lowest(self) -> float:
        if self.is_integer:
            return np.iinfo(self.numpy).min
        return -np.inf if self.is_float else False

    @property
    def highest(self) -> float:
        if self.is_integer:
            return np.iinfo(self.numpy).max
        return np.inf if self.is_float else True

    def as_integer(self, *, signed: bool) -> DataType:
        """The integer type of the same width."""
        return DataType(f"{'' if signed else 'u'}int{8 * self.size}")


SMALL_VALUE = 255
SMALL_SUM = 2**25  # Times the 64 that Winograd's largest patch leaves in it, it fits in 32 bits.
LARGEST_PAIR = 128  # Times any unsigned byte, it fits in 16 bits.


class Encoding(NamedTuple):
    """How elements are stored, where that is narrower than their type; see `encodings`."""

    stored: DataType
    offset: int = 0  # Added before an integer is stored.
    is_small: bool = False  # Whether it is known to lie within SMALL_VALUE of 0.
    # Of weights: whether their products with small values always sum to less than SMALL_SUM.
    has_small_sums: bool = False
    # Of weights, unless it is 0: cut into runs of this length, each even run plus the one after it
    # lies within LARGEST_PAIR of 0.
    pair_stride: int = 0
    may_flip: bool = False  # Of weights: whether few pairs are larger, and each can be negated.

    def __str__(self) -> str:
        words = {
            "small": self.is_small,
            "bounded": self.has_small_sums,
            "paired": self.pair_stride,
            "flipped": self.may_flip,
        }
        kind = " ".join([*filter(words.get, words), str(self.stored)])
        return f"{kind}{self.offset:+}" if self.offset else kind


BOOL = DataType.BOOL
INT8 = DataType.INT8
UINT8 = DataType.UINT8
INT16 = DataType.INT16
UINT16 = DataType.UINT16
UINT32 = DataType.UINT32
INT32 = DataType.INT32
INT64 = DataType.INT64
UINT64 = DataType.UINT64
FLOAT32 = DataType.FLOAT32
FLOAT64 = DataType.FLOAT64
INDEX = DataType.INDEX
