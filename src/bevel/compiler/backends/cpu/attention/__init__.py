"""Attention as one kernel: a GEMM, a kernel over its rows, and a GEMM with those rows.

No spelling is recognized. Scales and masks are already the first GEMM's epilogue, and a guard
against NaN is part of the kernel over rows. A task takes a block of rows through all three,
so that the scores never leave its scratch memory. A softmax between them gets shorter loops.
"""

from bevel.compiler.backends.cpu.attention.generator import AttentionGenerator
from bevel.compiler.backends.cpu.attention.recognition import as_attention

__all__ = ["AttentionGenerator", "as_attention"]
