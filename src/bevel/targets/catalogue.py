"""The targets, and how a name chooses one."""

from __future__ import annotations

from dataclasses import replace

from bevel.errors import UnsupportedError
from bevel.ir.expression import Opcode
from bevel.ir.types import FLOAT32, FLOAT64
from bevel.targets import host
from bevel.targets.records import Instruction, Target


def _multiply_adds(vector_bytes: int, per_cycle: int = 2) -> tuple[Instruction, ...]:
    return tuple(
        Instruction(Opcode.MULTIPLY_ADD, dtype, vector_bytes // dtype.size, 4, per_cycle)
        for dtype in (FLOAT32, FLOAT64)
    )


_X86_V2 = Target(
    name="x86-64-v2",
    architecture="x86_64",
    triple="x86_64-linux-gnu",
    flags=("-march=x86-64-v2",),
    features=("cx16", "popcnt", "ssse3", "sse4_1", "sse4_2"),
    vector_bytes=16,
    registers=15,  # One of the 16 holds each product on its way to the sum.
    instructions=_multiply_adds(16, per_cycle=1),
    has_fused_multiply_add=False,
    level_2_bytes=256 * 1024,
)
_X86_V3 = replace(
    _X86_V2,
    name="x86-64-v3",
    flags=("-march=x86-64-v3",),
    features=(*_X86_V2.features, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"),
    vector_bytes=32,
    registers=16,
    instructions=_multiply_adds(32),
    has_fused_multiply_add=True,
)
_X86_V4 = replace(
    _X86_V3,
    name="x86-64-v4",
    # Left to itself, clang splits each 64-byte vector in two, and register tiles spill.
    flags=("-march=x86-64-v4", "-mprefer-vector-width=512"),
    features=(*_X86_V3.features, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    vector_bytes=64,
    registers=32,
    instructions=_multiply_adds(64),
    level_2_bytes=1024 * 1024,
)
_AARCH64 = Target(
    name="aarch64-linux",
    architecture="aarch64",
    triple="aarch64-linux-gnu",
    # Outlined atomics would be calls into a support library that is not linked in.
    flags=("-march=armv8-a", "-mno-outline-atomics"),
    features=("fp", "asimd"),
    vector_bytes=16,
    registers=32,
    instructions=_multiply_adds(16),
)

# Within an architecture, from the plainest to the fastest.
TARGETS = {target.name: target for target in (_X86_V2, _X86_V3, _X86_V4, _AARCH64)}


def resolve(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    if target == "host":
        return _for_host()
    if not isinstance(target, str) or target not in TARGETS:
        raise UnsupportedError(
            f"there is no target {target!r}. Choose from: {', '.join(['host', *TARGETS])}."
        )
    return TARGETS[target]


def _for_host() -> Target:
    cpu = host.cpu()
    usable = [
        target
        for target in TARGETS.values()
        if target.architecture == cpu.architecture and cpu.features.issuperset(target.features)
    ]
    if not usable:
        raise UnsupportedError(
            f"no target suits this {cpu.architecture} CPU. "
            f"To compile for another machine, name its target: {', '.join(TARGETS)}."
        )
    best = usable[-1]
    return replace(
        best,
        level_1_bytes=cpu.cache_bytes.get(1, best.level_1_bytes),
        level_2_bytes=cpu.cache_bytes.get(2, best.level_2_bytes),
    )
