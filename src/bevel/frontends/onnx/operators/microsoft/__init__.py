"""The `com.microsoft` operators that ONNX Runtime's optimisers and quantisers write.

The onnx package has no schemas for them, so each function gives its attributes' defaults itself.
"""

from bevel.frontends.onnx.operators.microsoft import (
    attention,
    blocks,
    fusions,
    grouped,
    quantised,
    recurrent,
)

__all__ = ["attention", "blocks", "fusions", "grouped", "quantised", "recurrent"]
