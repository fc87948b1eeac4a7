"""Any attention as one kernel: a GEMM, a kernel over its rows, and a GEMM with those rows.

It serves where `flash` does not, as for weights that are no softmax. A task takes a block of rows
through all three, so that the scores never leave its scratch memory.
"""

from bevel.compiler.backends.cpu.attention.generator import AttentionGenerator
from bevel.compiler.backends.cpu.attention.recognition import as_attention

__all__ = ["AttentionGenerator", "as_attention"]
