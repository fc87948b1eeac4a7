"""The `com.microsoft` operators that ONNX Runtime's optimizers and quantizers write.

The onnx package has no schemas for them, so each function gives its attributes' defaults itself.
"""

from bevel.compiler.frontends.onnx.operators.microsoft import (
    attention,
    blocks,
    fusions,
    grouped,
    quantized,
    recurrent,
)

__all__ = ["attention", "blocks", "fusions", "grouped", "quantized", "recurrent"]
