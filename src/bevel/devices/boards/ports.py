"""Compiles a board's own C."""

from __future__ import annotations

from pathlib import Path

from bevel.devices.boards.files import BUILT_IN_FOLDER, BoardPort
from bevel.errors import CompileError
from bevel.targets import Target
from bevel.toolchain import bare_metal, native
from bevel.toolchain.build import Unit, compile_uncached, link


def build_port(port: BoardPort, target: Target) -> bytes:
    """With the start-up code. The firmware's identity follows from the bytes of this object."""
    try:
        units = [_unit(f"port_{at}", source, port) for at, source in enumerate(port.sources)]
    except OSError as error:
        raise CompileError(f"cannot read the board's port: {error}.") from None
    start_up = native.start_up_units(target)
    try:
        if all(source.parent == BUILT_IN_FOLDER for source in port.sources):
            return bare_metal.build_object([*start_up, *units], target)
        objects = {f"{unit.name}.o": compile_uncached(unit, target) for unit in units}
        return link(start_up, target, ("-r",), objects)
    except CompileError as error:
        raise port_error("compile", error) from None


def _unit(name: str, source: Path, port: BoardPort) -> Unit:
    folders = sorted({one.parent for one in port.sources})
    flags = (
        # The port's own headers come before Bevel's, which have such names as port.h.
        *(f"-iquote{folder}" for folder in (source.parent, *folders, *port.includes)),
        *native.firmware_flags(),
        *(f"-I{folder}" for folder in (*folders, *port.includes)),
        *(f"-D{macro}={value}" for macro, value in port.defines.items()),
    )
    label = "".join(one if one.isalnum() or one in ".-" else "_" for one in source.name)
    text = source.read_text(encoding="utf-8-sig", errors="replace")
    return Unit(name, f'#line 1 "{label}"\n{text}', flags)


def port_error(step: str, error: CompileError) -> CompileError:
    """The toolchain's own words blame Bevel."""
    printed = str(error).partition("\n")[2]
    if not printed:
        return error
    return CompileError(
        f"the board's port does not {step}. It has to define the five functions of bevel_board.h, "
        f"with no C library.\n{printed}"
    )
