"""Builds C files into a shared library, on all cores."""

from __future__ import annotations

import functools
import importlib.metadata
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import ziglang

from bevel.errors import CompileError
from bevel.progress import Progress, silent
from bevel.targets import Target, host
from bevel.toolchain.cache import Cache, key_of

INCLUDE_FOLDER = Path(__file__).parent / "include"
_ZIG_FOLDER = Path(ziglang.__file__).parent

_FLAGS = (
    "-std=gnu11",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffreestanding",
    "-nostdinc",
    "-fno-stack-protector",
    "-fno-math-errno",
    "-Wno-psabi",
    # Arithmetic is what the IR says. Otherwise clang would fuse on some targets and not on others.
    "-ffp-contract=off",
    # The terms of an index may overflow where their sum does not, as after several reshapes.
    "-fwrapv",
    # The generators have done these, and clang would spend most of its time doing them again.
    "-fno-vectorize",
    "-fno-slp-vectorize",
    "-fno-unroll-loops",
)
_LINK_FLAGS = ("-shared", "--hash-style=both", "-z", "noexecstack", "-z", "text", "-z", "now")


@dataclass(frozen=True)
class Unit:
    """One C file."""

    name: str
    source: str
    flags: tuple[str, ...] = ("-O2",)


def libc_flags(target: Target) -> tuple[str, ...]:
    """For Bevel's own runtime, which unlike a module may call the C library."""
    family = target.architecture.removesuffix("_64")
    names = (f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any")
    folders = (f"-isystem{_ZIG_FOLDER / 'lib/libc/include' / name}" for name in names)
    return (*folders, "-D__GLIBC_MINOR__=17")


def build_library(
    units: Sequence[Unit], target: Target, *, may_import: bool = False, progress: Progress = silent
) -> bytes:
    cache = Cache()
    keys = [_key(unit, target) for unit in units]
    link_flags = (*_LINK_FLAGS, *(() if may_import else ("-z", "defs")))
    library_key = key_of([*keys, *link_flags])
    if library := cache.get(library_key):
        return library
    try:
        with tempfile.TemporaryDirectory(prefix="bevel-") as name:
            library = _build(
                Path(name), dict(zip(keys, units, strict=True)), target, cache, link_flags, progress
            )
    except OSError as error:
        raise CompileError(
            f"cannot build in the temporary folder: {error}. Free some space, or set TMPDIR."
        ) from error
    cache.put(library_key, library)
    cache.trim()
    return library


def _build(
    folder: Path,
    units: dict[str, Unit],
    target: Target,
    cache: Cache,
    link_flags: Sequence[str],
    progress: Progress,
) -> bytes:
    def compile_unit(key: str) -> None:
        unit = units[key]
        source, result = folder / f"{unit.name}.c", folder / f"{unit.name}.o"
        if cached := cache.get(key):
            result.write_bytes(cached)
            return
        source.write_text(unit.source)
        includes = (f"-I{INCLUDE_FOLDER}", f"-isystem{_ZIG_FOLDER / 'lib/include'}")
        _run(
            folder, "clang", *_flags(unit, target), *includes, "-c", source.name, "-o", result.name
        )
        cache.put(key, result.read_bytes())

    longest_first = sorted(units, key=lambda key: -len(units[key].source))
    pool = ThreadPoolExecutor(host.usable_cores())
    try:
        for done, _ in enumerate(pool.map(compile_unit, longest_first), 1):
            progress("building", done, len(units))
    finally:
        pool.shutdown(cancel_futures=True)
    (folder / "objects").write_text("".join(f"{unit.name}.o\n" for unit in units.values()))
    _run(folder, "ld.lld", *link_flags, "@objects", "-o", "library.so")
    return (folder / "library.so").read_bytes()


def _flags(unit: Unit, target: Target) -> tuple[str, ...]:
    return (f"--target={target.triple}", *target.flags, *unit.flags, *_FLAGS)


def _key(unit: Unit, target: Target) -> str:
    return key_of([_toolchain_identity(), unit.name, unit.source, *_flags(unit, target)])


@functools.cache
def _toolchain_identity() -> str:
    headers = (path.read_text() for path in sorted(INCLUDE_FOLDER.glob("*.h")))
    return key_of([importlib.metadata.version("ziglang"), *headers])


def _run(folder: Path, tool: str, *arguments: str) -> None:
    command = [str(_ZIG_FOLDER / "zig"), tool, *arguments]
    try:
        result = subprocess.run(
            command, cwd=folder, capture_output=True, errors="replace", check=False
        )
    except OSError as error:
        raise CompileError(f"cannot start {tool}: {error}. Install ziglang again.") from error
    if result.returncode == -signal.SIGKILL:
        raise CompileError(
            f"{tool} was killed, most likely for want of memory. Free some and retry."
        )
    if result.returncode:
        raise CompileError(
            f"{tool} failed with status {result.returncode}. Unless the disk is full, this is a "
            "fault in Bevel: please report it, with the folder that --dump writes.\n"
            + result.stderr[:2000]
        )
