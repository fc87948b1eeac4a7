"""Builds the agent, a model and a board's port into firmware, and sees that it fits."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from bevel.artifact import Artifact, Manifest
from bevel.artifact.budgets import ram_bytes, require_fit
from bevel.devices.boards.files import Board
from bevel.devices.boards.memory_map import linker_script
from bevel.devices.boards.ports import port_error
from bevel.errors import CompileError
from bevel.support.types import Array
from bevel.targets import Budget, Target
from bevel.toolchain import bare_metal, native
from bevel.toolchain.build import Unit, link

# The most that the agent takes, with a small port. Its RAM includes its part of the stack.
AGENT_FLASH_BYTES, AGENT_RAM_BYTES = 8192, 1024
USUAL_STACK_BYTES = 1024  # Set aside for a model before it is compiled.
_AGENT_STACK_BYTES = 384  # With the guard, and the registers that a fault pushes.
_ALIGNMENT = 8
_ESCAPES = np.array([list(b"\\%03o" % byte) for byte in range(256)], np.uint8)

_IMAGE = """#include "firmware.h"
static const char weights[] __attribute__((aligned(BEVEL_STATIC_ALIGNMENT))) = "{weights}";
static char memory[{memory_bytes}] __attribute__((aligned(BEVEL_STATIC_ALIGNMENT)));
const bevel_image bevel_this_image = {{
    {{{identity}}}, weights, memory, sizeof memory, {state_offset}, {guard}}};
"""
_NO_MODEL = """#include "bevel_static.h"
int32_t bevel_run_static(const char *weights, char *arena, char *state, bevel_watch *watch) {
    return BEVEL_OK;
}
"""
BLANK_IDENTITY = b"a blank firmware"


class FirmwareSize(NamedTuple):
    flash: int
    ram: int


@dataclass(frozen=True)
class Firmware:
    """Offsets are in the model's memory, which begins with the arena."""

    identity: bytes
    objects: dict[str, bytes]
    target: Target
    script: str | None  # For the linker. None if the user's project does the linking.
    state_offset: int
    spare_offset: int | None  # Of room for a copy of the inputs, if RAM allows.
    stack_bytes: int
    overhead: FirmwareSize  # Beyond the model's flash, arena and state.

    def contents(self, kind: str) -> bytes:
        """As an "elf" or a "bin" file, or as an "object" for the user's project."""
        if kind == "object":
            parts = {name: one for name, one in self.objects.items() if name != "port.o"}
            return link([], self.target, ("-r",), parts)
        program = bare_metal.link_program(self.objects, self.target, (), self.script)
        return _as_stored(program) if kind == "bin" else program


def room_on(board: Board) -> Budget:
    """What a model may take, so that it fits whatever it turns out to be."""
    reserved = AGENT_RAM_BYTES + USUAL_STACK_BYTES + (board.port.stack if board.port else 0)
    return Budget(
        ram=max(board.ram.size - reserved, 0),
        flash=max(board.flash.size - AGENT_FLASH_BYTES, 0),
        reserved_ram=reserved,
        reserved_flash=AGENT_FLASH_BYTES,
    )


def build_firmware(
    artifact: Artifact, board: Board, port_code: bytes | None, target: Target, url: str
) -> Firmware:
    """Or refuses the model. The copy of the inputs is the first thing to go."""
    manifest = artifact.manifest
    objects = {"agent.o": native.build_board_agent(target), "model.o": artifact.code}
    if port_code:
        objects["port.o"] = port_code
    builder = _Builder(artifact, board, target, objects)
    overhead = builder.overhead()
    _require_fit(manifest, board, overhead, url)
    left = board.ram.size - overhead.ram - ram_bytes(manifest)
    return builder.firmware(overhead, has_spare=left >= _input_bytes(manifest) + 2 * _ALIGNMENT)


class _Builder:
    def __init__(
        self, artifact: Artifact, board: Board, target: Target, objects: dict[str, bytes]
    ) -> None:
        self._artifact, self._board, self._target, self._objects = artifact, board, target, objects
        assert artifact.manifest.static
        self._manifest, self._layout = artifact.manifest, artifact.manifest.static
        extra = board.port.stack if board.port else 0
        self._stack_bytes = _aligned(self._layout.stack_bytes + _AGENT_STACK_BYTES + extra)

    def overhead(self) -> FirmwareSize:
        """Measured without the weights and the memory, since a large model may not even link."""
        if not self._board.port:
            return FirmwareSize(AGENT_FLASH_BYTES, AGENT_RAM_BYTES + self._layout.stack_bytes)
        empty = self._with_image(bytes(16), np.empty(0, np.uint8), 0, _ALIGNMENT)
        try:
            program = bare_metal.link_program(empty, self._target, (), self._script())
        except CompileError as error:
            raise port_error("link", error) from None
        flash, ram = _usage(program, self._board)
        # The weights and the state may each need padding.
        return FirmwareSize(flash - self._layout.code_bytes + 2 * _ALIGNMENT, ram + _ALIGNMENT)

    def firmware(self, overhead: FirmwareSize, has_spare: bool) -> Firmware:
        state_offset = _aligned(self._manifest.typical_arena_bytes)
        end = state_offset + self._manifest.state_bytes
        memory_bytes = max(end + _input_bytes(self._manifest) * has_spare, 1)
        script, weights = self._script(), self._artifact.weights
        parts = [
            *self._objects.values(),
            weights.tobytes(),
            f"{script} {end} {memory_bytes}".encode(),
        ]
        identity = xxhash.xxh3_128_digest(b"".join(map(xxhash.xxh3_128_digest, parts)))
        objects = self._with_image(identity, weights, state_offset, memory_bytes)
        spare_offset = end if has_spare else None
        return Firmware(
            identity,
            objects,
            self._target,
            script,
            state_offset,
            spare_offset,
            self._stack_bytes,
            overhead,
        )

    def _with_image(
        self, identity: bytes, weights: Array, state_offset: int, memory_bytes: int
    ) -> dict[str, bytes]:
        image = _image(self._board, self._target, identity, weights, state_offset, memory_bytes)
        return self._objects | {"image.o": image}

    def _script(self) -> str | None:
        if not self._board.port:
            return None
        return linker_script(self._board, self._objects["port.o"], self._stack_bytes)


def blank_firmware(
    board: Board, port_code: bytes | None, target: Target, flash_bytes: int
) -> Firmware:
    """The agent with no model. It puts zeros over that much flash, and over a model's RAM."""
    objects = {
        "agent.o": native.build_board_agent(target),
        "model.o": bare_metal.build_object([Unit("blank", _NO_MODEL)], target),
    }
    script, overhead = None, FirmwareSize(AGENT_FLASH_BYTES, AGENT_RAM_BYTES + USUAL_STACK_BYTES)
    stack_bytes = _aligned(USUAL_STACK_BYTES + (board.port.stack if board.port else 0))

    def with_zeros(flash: int, ram: int) -> dict[str, bytes]:
        zeros = np.zeros(flash, np.uint8)
        return objects | {"image.o": _image(board, target, BLANK_IDENTITY, zeros, 0, ram)}

    if port_code:
        objects["port.o"], script = port_code, linker_script(board, port_code, stack_bytes)
        program = bare_metal.link_program(with_zeros(0, _ALIGNMENT), target, (), script)
        overhead = FirmwareSize(*(count + _ALIGNMENT for count in _usage(program, board)))
    flash = max(min(flash_bytes, board.flash.size - overhead.flash), 0)
    filled = with_zeros(flash, max(board.ram.size - overhead.ram, 1))
    return Firmware(BLANK_IDENTITY, filled, target, script, 0, None, stack_bytes, overhead)


def _image(
    board: Board,
    target: Target,
    identity: bytes,
    weights: Array,
    state_offset: int,
    memory_bytes: int,
) -> bytes:
    source = _IMAGE.format(
        weights=_ESCAPES[weights].tobytes().decode(),
        memory_bytes=memory_bytes,
        identity=", ".join(f"{word}u" for word in np.frombuffer(identity, "<u4")),
        state_offset=state_offset,
        guard="bevel_stack_bottom" if board.port else "0",
    )
    return bare_metal.build_object([Unit("image", source, native.firmware_flags())], target)


def _as_stored(program: bytes) -> bytes:
    """The bytes of flash. lld's binary output would put the variables at their address in RAM."""
    segments = [one for one in ELFFile(io.BytesIO(program)).iter_segments() if one["p_filesz"]]
    image = b""
    for segment in segments:
        image = image.ljust(segment["p_paddr"] - segments[0]["p_paddr"], b"\xff") + segment.data()
    return image


def _usage(program: bytes, board: Board) -> FirmwareSize:
    """To the last byte used of each memory."""
    sections = list(ELFFile(io.BytesIO(program)).iter_sections())
    ends = {
        one.name: one["sh_addr"] + one["sh_size"]
        for one in sections
        if one["sh_flags"] & SH_FLAGS.SHF_ALLOC
    }
    data_bytes = sum(one["sh_size"] for one in sections if one.name == ".data")
    flash_end = ends[".rodata"] + data_bytes
    return FirmwareSize(flash_end - board.flash.span.start, ends[".bss"] - board.ram.span.start)


def _require_fit(manifest: Manifest, board: Board, overhead: FirmwareSize, url: str) -> None:
    flash, ram = max(board.flash.size - overhead.flash, 0), max(board.ram.size - overhead.ram, 0)
    advice = (
        f"The board has {board.ram.size:,}, of which the stack and the agent take "
        f"{overhead.ram:,}. Compile the model with --ram {ram}, which can take less."
    )
    require_fit(manifest, Budget(ram, flash), f"for it on {url}", advice)


def _input_bytes(manifest: Manifest) -> int:
    return sum(
        math.prod(map(int, one.shape)) * np.dtype(one.type).itemsize for one in manifest.inputs
    )


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT
