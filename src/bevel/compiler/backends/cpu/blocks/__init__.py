"""GEMV and GEMM with block-quantized weights, and the quantization of their activations."""

from bevel.compiler.backends.cpu.blocks.generator import block_generators
from bevel.compiler.backends.cpu.blocks.quantizer import QuantizerGenerator
from bevel.compiler.backends.cpu.blocks.recognition import as_block_gemm

__all__ = ["QuantizerGenerator", "as_block_gemm", "block_generators"]
