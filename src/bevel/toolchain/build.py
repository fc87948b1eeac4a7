"""Compiles C files on all cores, and links them."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from bevel.progress import Progress, silent
from bevel.targets import Target, host
from bevel.toolchain import zig
from bevel.toolchain.cache import Cache, key_of

INCLUDE_FOLDER = Path(__file__).parent / "include"

_FLAGS = (
    "-std=gnu11",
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
_BARE_METAL_FLAGS = (
    *("-DBEVEL_BARE_METAL", "-ffunction-sections", "-fdata-sections", "-fstack-size-section"),
    *("-fno-unwind-tables", "-fomit-frame-pointer"),
    "-fno-strict-aliasing",  # An output may lie over an input of another type.
)
# Android's loader reads only the older hash table before API 23.
_LINK_FLAGS = ("--hash-style=both", "-z", "noexecstack", "-z", "text", "-z", "now")
_ANDROID_LINK_FLAGS = ("-z", "max-page-size=16384", "-z", "common-page-size=16384")
_SUPPORT_FLAGS = ("-ffunction-sections", "-fdata-sections", "-fstrip", "-fno-compiler-rt")


@dataclass(frozen=True)
class Unit:
    """One C file."""

    name: str
    source: str
    flags: tuple[str, ...] = ("-O2",)
    files: Mapping[str, bytes] = field(default_factory=dict)  # That it includes, by name.


class Compilers(NamedTuple):
    """What turns units into objects, and how many at once."""

    compile: Callable[[Unit, Sequence[str]], bytes]
    at_once: int


chosen_compilers = ContextVar[Compilers | None]("compilers", default=None)  # By default, here.


def build_library(
    units: Sequence[Unit],
    target: Target,
    *,
    name: str = "model.so",
    may_import: bool = False,
    progress: Progress = silent,
) -> bytes:
    flags = ("-shared", "-soname", name, *(() if may_import else ("-z", "defs")))
    return link(units, target, flags, progress=progress)


def link(
    units: Sequence[Unit],
    target: Target,
    flags: Sequence[str],
    libraries: Mapping[str, bytes] | None = None,
    progress: Progress = silent,
) -> bytes:
    cache, libraries = Cache(), dict(libraries or {})
    if not target.is_bare_metal:
        flags = (*_LINK_FLAGS, *(_ANDROID_LINK_FLAGS if target.system == "android" else ()), *flags)
    keyed = {_key(unit, target): unit for unit in units}
    key = key_of([zig.version(), *keyed, *flags, *target.support_flags, *_digests(libraries)])
    if linked := cache.get(key):
        return linked
    if target.support_flags and not target.is_bare_metal:
        progress("building the support library", 0, 1)
        libraries["support.a"], flags = support_library(target), (*flags, "--gc-sections")
    with zig.work_folder() as folder:
        _compile(folder, keyed, target, cache, progress)
        for name, contents in libraries.items():
            (folder / name).write_bytes(contents)
        (folder / "objects").write_text("".join(f"{unit.name}.o\n" for unit in units))
        zig.run(folder, "ld.lld", *flags, "@objects", *libraries, "-o", "linked")
        linked = (folder / "linked").read_bytes()
    if cache.has_room_for(len(linked)):
        cache.put(key, linked)
    cache.trim()
    return linked


def _compile(
    folder: Path, units: dict[str, Unit], target: Target, cache: Cache, progress: Progress
) -> None:
    compilers = chosen_compilers.get() or Compilers(compile_unit, host.usable_cores())

    def provide(key: str) -> None:
        unit = units[key]
        if not (code := cache.get(key)):
            code = compilers.compile(unit, _flags(unit, target))
            if cache.has_room_for(len(code)):
                cache.put(key, code)
        (folder / f"{unit.name}.o").write_bytes(code)

    longest_first = sorted(units, key=lambda key: -len(units[key].source))
    pool = ThreadPoolExecutor(compilers.at_once)
    try:
        for done, _ in enumerate(pool.map(provide, longest_first), 1):
            progress("building", done, len(units))
    finally:
        pool.shutdown(cancel_futures=True)


def compile_uncached(unit: Unit, target: Target) -> bytes:
    """For a user's C, which may read any file: by a path, a macro, `__has_include` or `.incbin`."""
    return compile_unit(unit, _flags(unit, target))


def compile_unit(unit: Unit, flags: Sequence[str]) -> bytes:
    with zig.work_folder() as folder:
        source, result = folder / f"{unit.name}.c", folder / f"{unit.name}.o"
        source.write_text(unit.source, encoding="utf-8")
        for name, contents in unit.files.items():
            (folder / name).write_bytes(contents)
        includes = (f"-I{INCLUDE_FOLDER}", f"-isystem{zig.FOLDER / 'lib/include'}")
        zig.run(folder, "clang", *flags, *includes, "-c", source.name, "-o", result.name)
        return result.read_bytes()


def support_library(target: Target) -> bytes:
    """Zig's compiler-rt. It is linked in, since a module imports nothing."""
    mode = ("-OReleaseSmall",) if target.is_bare_metal else ("-OReleaseFast", "-fPIC")
    flags = (*target.support_flags, *mode, *_SUPPORT_FLAGS, "-femit-bin=support.a")
    cache, key = Cache(), key_of([zig.version(), *flags])
    if not (library := cache.get(key)):
        with zig.work_folder() as folder:
            folders = ("--cache-dir", "cache", "--global-cache-dir", "cache")
            zig.run(folder, "build-lib", str(zig.FOLDER / "lib/compiler_rt.zig"), *flags, *folders)
            library = (folder / "support.a").read_bytes()
        cache.put(key, library)
    return library


def _flags(unit: Unit, target: Target) -> tuple[str, ...]:
    system = _BARE_METAL_FLAGS if target.is_bare_metal else ("-fPIC",)
    return (f"--target={target.triple}", *target.flags, *unit.flags, *system, *_FLAGS)


def _key(unit: Unit, target: Target) -> str:
    files = _digests(unit.files)
    return key_of([toolchain_identity(), unit.name, unit.source, *files, *_flags(unit, target)])


def _digests(files: Mapping[str, bytes]) -> list[str]:
    return [f"{name} {hashlib.sha256(contents).hexdigest()}" for name, contents in files.items()]


@functools.cache
def toolchain_identity() -> str:
    headers = (path.read_text() for path in sorted(INCLUDE_FOLDER.glob("*.h")))
    return key_of([zig.version(), *headers])
