"""What the compiler knows about a CPU."""

from __future__ import annotations

from dataclasses import dataclass

from bevel.ir.expression import Opcode
from bevel.ir.types import DataType


@dataclass(frozen=True)
class Instruction:
    """The step of a contraction: one left element times `lanes` right ones, added to `lanes` sums.

    The opcode ties it to its meaning, in `ir.meaning`, and to its spelling, in `codegen`.
    """

    opcode: Opcode
    dtype: DataType
    lanes: int
    latency: int  # In cycles.
    per_cycle: int


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str  # As `uname -m` prints it.
    triple: str
    flags: tuple[str, ...]  # For clang.
    features: tuple[str, ...]  # What the code may use, as /proc/cpuinfo names it.
    vector_bytes: int
    registers: int
    instructions: tuple[Instruction, ...]
    # Without it, the IR's multiply-add is a product and a sum, rounded twice.
    has_fused_multiply_add: bool = True
    loads_per_cycle: int = 2
    level_1_bytes: int = 32 * 1024
    level_2_bytes: int = 512 * 1024

    @property
    def lanes(self) -> int:
        """How many elements a vectorised loop takes at once: a register of float32."""
        return self.vector_bytes // 4

    def instruction_for(self, dtype: DataType) -> Instruction | None:
        return next((one for one in self.instructions if one.dtype is dtype), None)
