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
    # It can take its left element from any of this many lanes of a register, so one load of a row
    # serves that many steps.
    left_lanes: int = 1


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    triple: str
    flags: tuple[str, ...]  # For clang.
    features: tuple[str, ...]  # What the code may use, as /proc/cpuinfo names it.
    vector_bytes: int
    registers: int
    instructions: tuple[Instruction, ...]
    system: str = "linux"
    # Without it, the IR's multiply-add is a product and a sum, rounded twice.
    has_fused_multiply_add: bool = True
    has_rounding: bool = True  # Of floats to whole numbers.
    loads_per_cycle: int = 2
    loads_move_pointers: bool = False  # At no cost, as with post-indexed addressing.
    row_registers: int = 8  # General registers that a tile can spare, one for each of its rows.
    level_1_bytes: int = 32 * 1024
    level_2_bytes: int = 512 * 1024
    # What one core can read beside its arithmetic, while others do the same.
    last_cache_bytes_per_cycle: float = 16
    memory_bytes_per_cycle: float = 3.5
    # Zig's flags for the library that does what the CPU cannot, such as 64-bit division.
    support_flags: tuple[str, ...] = ()

    @property
    def lanes(self) -> int:
        """How many elements a vectorised loop takes at once: a register of float32."""
        return self.vector_bytes // 4

    def instruction_for(self, dtype: DataType) -> Instruction | None:
        return next((one for one in self.instructions if one.dtype is dtype), None)


@dataclass(frozen=True)
class Cpu:
    """A real one, and the system that runs on it."""

    architecture: str
    features: frozenset[str]
    cache_bytes: dict[int, int]  # Of data, by level.
    system: str = "linux"
