"""Builds Bevel's own C, in `native/`, for any platform and with no SDK.

That C declares the few functions of the C library that it calls, and is linked against empty
stand-ins for them. The device's loader then binds them to its own glibc, musl or bionic.
"""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from pathlib import Path

from bevel.support.version import VERSION
from bevel.targets import Target, portable
from bevel.targets.platforms import ARCHITECTURES, Platform
from bevel.toolchain import zig
from bevel.toolchain.build import Unit, build_library, link
from bevel.toolchain.cache import key_of

NATIVE_FOLDER = Path(__file__).parents[1] / "native"
FIRMWARE_FOLDER = NATIVE_FOLDER / "firmware"
OFFLOAD_LIBRARY = "libbevel_offload.so"
AGENT_SOURCES = ("clock.c", "pool.c", "agent/*.c", "agent/linux/*.c")
_BOARD_AGENT_SOURCES = ("agent/checksum.c", "agent/headers.c", "firmware/agent.c")


def build_runtime(target: Target) -> bytes:
    """The library that runs modules inside Python."""
    units = _units(target, "clock.c", "pool.c", "python.c")
    return build_library(units, target, name="runtime.so", may_import=True)


def build_peaks(target: Target) -> bytes:
    """The module that measures what the hardware can do."""
    return build_library(_units(target, "peaks.c"), target)


def build_agent(platform: Platform) -> bytes:
    target = platform.plainest_target
    flags = ("-pie", "--dynamic-linker", platform.loader)
    return link(_units(target, *AGENT_SOURCES), target, flags, stand_ins(platform))


def build_offload(platform: Platform) -> bytes:
    """The library that is both an execution provider and a delegate."""
    target = portable.baseline(platform.plainest_target)
    system = f'-DBEVEL_SYSTEM="{platform.architecture} {platform.system}"'
    extra = ("-DBEVEL_BORROWS_THREADS", f'-DBEVEL_VERSION="{VERSION}"', system)
    units = [
        replace(unit, flags=(*unit.flags, *extra))
        for unit in _units(target, "clock.c", "pool.c", "offload/*.c")
    ]
    # Its calls of its own functions must not reach another copy that the process has loaded.
    flags = ("-shared", "-soname", OFFLOAD_LIBRARY, "-z", "defs", "-Bsymbolic")
    return link(units, target, flags, stand_ins(platform))


def stand_ins(platform: Platform) -> dict[str, bytes]:
    """For the system's libraries, by their names."""
    target = platform.plainest_target
    names = re.findall(r"^\w[^(\n]*?(\w+)\(", (NATIVE_FOLDER / "libc.h").read_text(), re.MULTILINE)
    functions = "".join(f"void {name}(void) {{}}\n" for name in names)
    source = f"#pragma GCC visibility push(default)\n{functions}"
    return {
        name: build_library([Unit("libc", "" if position else source, ("-w",))], target, name=name)
        for position, name in enumerate(platform.libraries)
    }


def kernel_header_flags(target: Target) -> list[str]:
    folders = (ARCHITECTURES[target.architecture].kernel_headers, "any-linux-any")
    return [f"-isystem{zig.FOLDER / 'lib/libc/include' / name}" for name in folders]


def build_board_agent(target: Target) -> bytes:
    """An object for a microcontroller. Its names must not clash with those of a user's project."""
    prefixed = (f"-D{name}=bevel_{name}" for name in ("checksum", "is_header", "seal_frame"))
    flags = (*firmware_flags(), *prefixed)
    paths = (NATIVE_FOLDER / name for name in _BOARD_AGENT_SOURCES)
    return link([Unit(path.stem, path.read_text(), flags) for path in paths], target, ("-r",))


def start_up_units(target: Target) -> list[Unit]:
    paths = (FIRMWARE_FOLDER / f"{name}.c" for name in ("boot", target.architecture))
    return [Unit(path.stem, path.read_text(), firmware_flags()) for path in paths]


def firmware_flags() -> tuple[str, ...]:
    folders = (f"-I{FIRMWARE_FOLDER}", f"-iquote{NATIVE_FOLDER / 'agent'}")
    return ("-Os", *folders, f"-DBEVEL_HEADERS={_headers_identity()}")


def _units(target: Target, *patterns: str) -> list[Unit]:
    flags = (
        *("-O2", f"-DBEVEL_LANES={target.isa.lanes}", f"-DBEVEL_REGISTERS={target.isa.registers}"),
        *(f"-I{NATIVE_FOLDER}", f"-DBEVEL_HEADERS={_headers_identity()}"),
        *kernel_header_flags(target),
    )
    paths = [path for pattern in patterns for path in sorted(NATIVE_FOLDER.glob(pattern))]
    return [Unit(path.stem, path.read_text(), (*flags, f"-iquote{path.parent}")) for path in paths]


@functools.cache
def _headers_identity() -> str:
    """As a flag, it makes the build cache notice a changed header."""
    return key_of(path.read_text() for path in sorted(NATIVE_FOLDER.rglob("*.h")))
