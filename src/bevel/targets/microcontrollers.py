"""The targets without an operating system. They have no caches, and run one thread."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from bevel.targets import instructions
from bevel.targets.records import BARE_METAL, Core, InstructionSet, System, Target

_SMALL_CORE = Core(loads_in_flight=1, unrolled_taps=9)
_FLAGS = (
    *("-DBEVEL_BARE_METAL", "-ffunction-sections", "-fdata-sections", "-fstack-size-section"),
    *("-fno-unwind-tables", "-fomit-frame-pointer"),
    "-fno-strict-aliasing",  # An output may lie over an input of another type.
)


def _bare_metal(triple: str, zig_target: str, zig_cpu: str) -> System:
    support = ("-target", zig_target, f"-mcpu={zig_cpu}", "-OReleaseSmall")
    return System(BARE_METAL, triple, _FLAGS, (), support, index_bits=32, alignment=8)


def _scalar(flags: tuple[str, ...], features: tuple[str, ...], registers: int) -> InstructionSet:
    return InstructionSet(
        flags,
        features,
        vector_bytes=4,
        registers=registers,
        instructions=instructions.SCALAR,
        saturate_to_byte=instructions.SSAT * ("thumb2" in features),
        has_fused_multiply_add=False,
        has_rounding=False,
        has_square_root=False,
        has_float64=False,
        has_shuffles=False,
    )


def _cortex(core: str, triple: str, features: tuple[str, ...], registers: int = 14) -> Target:
    isa = _scalar((f"-mcpu=cortex-{core}", "-mfloat-abi=soft"), features, registers)
    zig_cpu = "cortex_m3" if "thumb2" in features else "cortex_m0plus"
    system = _bare_metal(f"{triple}-none-eabi", "thumb-freestanding-eabi", zig_cpu)
    return Target(f"cortex-{core}", "cortex-m", isa, system, _SMALL_CORE)


def _with_dsp(target: Target) -> Target:
    return target.with_isa(
        features=(*target.isa.features, "dsp"),
        instructions=(*instructions.SMLAD, *target.isa.instructions),
    )


def _with_fpu(target: Target, fpu: str, *features: str) -> Target:
    """Only for float32: float64 is rare in models, and many chips of these families lack it."""
    return target.with_isa(
        flags=(target.isa.flags[0], f"-mfpu={fpu}", "-mfloat-abi=hard"),
        features=(*target.isa.features, "fpu", *features),
        instructions=(instructions.OF_FPU, *target.isa.instructions),
        has_fused_multiply_add=True,
        has_square_root=True,
    )


def _with_helium(target: Target) -> Target:
    return target.with_isa(
        flags=(target.isa.flags[0], "-mfloat-abi=hard"),
        features=(*target.isa.features, "helium"),
        instructions=(*instructions.HELIUM, *target.isa.instructions),
        vector_bytes=16,
        registers=8,
        saturate_to_byte="",
        multiply_high=instructions.VQRDMULH,
    )


_M4 = _with_dsp(_cortex("m4", "thumbv7em", ("thumb2",)))
_M7 = _with_dsp(_cortex("m7", "thumbv7em", ("thumb2",)))
_M33 = _with_dsp(_cortex("m33", "thumbv8m.main", ("thumb2", "v8m")))
_M55 = _with_dsp(_cortex("m55", "thumbv8.1m.main", ("thumb2", "v8m", "v8.1m")))
_RISCV32 = Target(
    "riscv32",
    "riscv32",
    _scalar(("-march=rv32imac_zicsr", "-mabi=ilp32"), (), registers=26),
    _bare_metal("riscv32-none-elf", "riscv32-freestanding-eabi", "generic_rv32+m+c"),
    _SMALL_CORE,
)

TARGETS = (
    _cortex("m0plus", "thumbv6m", (), registers=9),
    _cortex("m3", "thumbv7m", ("thumb2",)),
    _with_fpu(_M4, "fpv4-sp-d16"),
    _with_fpu(_M7, "fpv5-sp-d16", "fpv5"),
    _with_fpu(_M33, "fpv5-sp-d16", "fpv5"),
    _with_helium(_with_fpu(_M55, "", "fpv5")),
    _RISCV32,
)


def _with_riscv_floats(target: Target) -> Target:
    system = _bare_metal("riscv32-none-elf", "riscv32-freestanding-eabihf", "generic_rv32+m+c+f")
    return replace(target, system=system).with_isa(
        flags=("-march=rv32imafc_zicsr", "-mabi=ilp32f"),
        features=("fpu",),
        instructions=(instructions.OF_FPU, *target.isa.instructions),
        has_fused_multiply_add=True,
        has_square_root=True,
    )


def _float_interfaces(without_fpu: Target) -> dict[str, Callable[[Target], Target]]:
    """As gcc's -mfloat-abi."""
    return {
        "hard": lambda target: target,
        "softfp": lambda target: target.with_isa(
            flags=(*target.isa.flags[:-1], "-mfloat-abi=softfp")
        ),
        "soft": lambda target: without_fpu,
    }


# Of these, a name takes at most one.
EXTENSIONS: dict[str, dict[str, Callable[[Target], Target]]] = {
    **{one.name: _float_interfaces(one) for one in (_M4, _M7, _M33, _M55)},
    **{name: {"soft": lambda target: target} for name in ("cortex-m0plus", "cortex-m3")},
    "riscv32": {"soft": lambda target: target, "hard": _with_riscv_floats},
}
