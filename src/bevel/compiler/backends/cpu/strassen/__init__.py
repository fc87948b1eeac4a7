"""One level of Strassen's method, for a float GEMM with weights: seven products in place of eight.

M, N and K are each cut in two: neighbouring rows, neighbouring panels, and the halves of K. The
method mixes those, so a result's error would follow its neighbours' magnitudes. Rows and columns
are therefore scaled to be alike, and a tile with a row that scaling cannot help is summed directly.
"""

from bevel.compiler.backends.cpu.strassen.generator import StrassenGenerator, strassen_generator
from bevel.compiler.backends.cpu.strassen.quarters import as_balanced_gemm

__all__ = ["StrassenGenerator", "as_balanced_gemm", "strassen_generator"]
