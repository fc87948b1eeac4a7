"""Links for microcontrollers, and measures what was linked."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from elftools.common.construct_utils import ULEB128
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from bevel.targets import Target
from bevel.toolchain.build import Unit, link, support_library

# The compiler's support routines come with no figures. None of them needs more.
_STACK_OF_SUPPORT = 192


class Footprint(NamedTuple):
    code_bytes: int  # With the support routines that it calls.
    stack_bytes: int


def build_object(units: Sequence[Unit], target: Target) -> bytes:
    """One relocatable object."""
    return link(units, target, ("-r",))


def link_program(
    objects: Mapping[str, bytes], target: Target, flags: Sequence[str], script: str | None = None
) -> bytes:
    """The support library takes seconds to build, so only code that calls it waits for that."""
    if _imports(list(objects.values())):
        objects = {**objects, "support.a": support_library(target)}
    if script:
        objects = {"script.ld": script.encode(), **objects}
    return link([], target, ("--gc-sections", *flags), objects)


def footprint(module: bytes, entry: str, target: Target) -> Footprint:
    """For a module in which `entry` calls all other functions, and those call none."""
    program = ELFFile(io.BytesIO(link_program({"module.o": module}, target, ("-e", entry))))
    sections = (one for one in program.iter_sections() if one["sh_flags"] & SH_FLAGS.SHF_ALLOC)
    code_bytes = sum(one["sh_size"] for one in sections if one.name != ".ARM.exidx")
    frames = dict(_frames(program))
    own = frames.pop(program["e_entry"] & ~1)
    support = _STACK_OF_SUPPORT * bool(_imports([module]))
    return Footprint(code_bytes, own + max(frames.values(), default=0) + support)


def _frames(program: ELFFile) -> Iterator[tuple[int, int]]:
    """Each function's address and its bytes of stack, as clang has recorded them."""
    sections = (one for one in program.iter_sections() if one.name == ".stack_sizes")
    stream = io.BytesIO(b"".join(one.data() for one in sections))
    while address := stream.read(4):
        yield int.from_bytes(address, "little") & ~1, ULEB128("size").parse_stream(stream)


def _imports(objects: Sequence[bytes]) -> set[str]:
    """Of support routines: all but the names that Bevel's own C defines."""
    sections = (one for data in objects for one in ELFFile(io.BytesIO(data)).iter_sections())
    tables = (one for one in sections if isinstance(one, SymbolTableSection))
    symbols = (symbol for table in tables for symbol in table.iter_symbols())
    names = (one.name for one in symbols if one["st_shndx"] == "SHN_UNDEF")
    return {name for name in names if name and not name.startswith(("bevel_", "board_"))}
