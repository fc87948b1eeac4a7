"""Activations that are quantized to int8 block by block, for GEMMs with block-quantized weights.

Such a tensor is float32 and row-major, and its last axis has whole blocks. A block is a record of
words: its bytes, then its scale, and then the sum of its bytes, both as float32.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from bevel.compiler.ir import index
from bevel.compiler.ir.encodings import Encoding
from bevel.compiler.ir.expression import Expression
from bevel.support.types import INT32, DataType

BLOCK_SIZES = (16, 32, 64, 128, 256)  # Those that ONNX Runtime quantizes activations for.


@dataclass(frozen=True, kw_only=True)
class ActivationEncoding(Encoding):
    stored: DataType = field(default=INT32)
    size: int  # Of a block, in elements.

    def __str__(self) -> str:
        return f"int8 in blocks of {self.size}"

    @property
    def scale_word(self) -> int:
        """Its place in a record."""
        return self.size // 4

    @property
    def sum_word(self) -> int:
        return self.scale_word + 1

    @property
    def record_words(self) -> int:
        return self.sum_word + 1

    def length(self, elements: Expression) -> Expression:
        return index.ceiling_divide(elements, self.size) * self.record_words

    def encode(self, value: Expression) -> Expression:
        raise AssertionError("a block is quantized as a whole")

    def decode(self, stored: Expression, dtype: DataType) -> Expression:
        raise AssertionError("only a GEMM with block-quantized weights reads these")
