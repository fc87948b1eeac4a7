"""What this machine has: its CPU, and the memory that this process may still take."""

from __future__ import annotations

import functools
import math
import numbers
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bevel import limits
from bevel.errors import DeviceError, InputError, OutOfMemoryError

_ROOT = Path("/")
# Looking at the limits takes longer than allocating this much.
ALWAYS_GRANTED = 16 * 2**20
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


@dataclass(frozen=True)
class Cpu:
    architecture: str
    features: frozenset[str]
    cache_bytes: dict[int, int]  # Of data, by level.


@functools.cache
def cpu() -> Cpu:
    if platform.system() != "Linux":
        raise DeviceError(
            f"Bevel runs models on Linux and WSL, and this is {platform.system()}. "
            "You can still compile here, for a target that you name."
        )
    text = (_ROOT / "proc/cpuinfo").read_text()
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", text, re.MULTILINE)
    return Cpu(platform.machine(), frozenset(line[1].split() if line else ()), _cache_sizes())


def _cache_sizes() -> dict[int, int]:
    return {
        int((size.parent / "level").read_text()): 1024 * int(size.read_text().strip("K\n"))
        for size in _ROOT.glob("sys/devices/system/cpu/cpu0/cache/index*/size")
        if (size.parent / "type").read_text().strip() != "Instruction"
    }


def usable_cores() -> int:
    """Those in this process's affinity mask, or fewer if a container rations its time."""
    if platform.system() != "Linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *_cores_in_cgroups()])


def thread_count(threads: int | None) -> int:
    """The user's choice, checked, or else one for each core."""
    if threads is None:
        return min(usable_cores(), limits.THREADS)
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= limits.THREADS:
        raise InputError(f"threads must be a whole number from 1 to {limits.THREADS}: {threads!r}.")
    return int(threads)


def require_memory(needed: int, purpose: str) -> None:
    """Refuses an allocation that would fail, or would have the kernel kill this process."""
    if needed <= ALWAYS_GRANTED or platform.system() != "Linux":
        return
    available, limit = min(_memory_limits())
    if needed > available:
        raise OutOfMemoryError(
            f"{purpose} needs {show_bytes(needed)}, but {show_bytes(max(available, 0))} is left "
            f"{limit}. Use smaller inputs or a smaller model, or give this process more memory."
        )


def forget_peak_memory() -> None:
    with suppress(OSError):  # Some sandboxes lack it, and the peak is then the whole process's.
        (_ROOT / "proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    """The most that this process has held at once, since it started or was told to forget."""
    return 1024 * _fields(_ROOT / "proc/self/status").get("VmHWM", 0)


def show_bytes(count: float) -> str:
    for unit, size in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} bytes"


def _memory_limits() -> Iterator[tuple[int, str]]:
    import resource  # Not on Windows, where compiling still works.

    yield 1024 * _fields(_ROOT / "proc/meminfo")["MemAvailable"], "on this machine"
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        used = 1024 * _fields(_ROOT / "proc/self/status")["VmSize"]
        yield address_space - used, "under this process's address space limit (ulimit -v)"
    for left in _left_in_cgroups():
        yield left, "under this process's cgroup memory limit"


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in cgroup v2 and v1."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            mount = _ROOT / "sys/fs/cgroup" / controllers
            yield from (mount / part for part in (group, *group.parents))


def _cores_in_cgroups() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        quota, *period = " ".join(_read(folder / name) for name in names).split() or ["max"]
        if quota.isdigit():
            yield math.ceil(int(quota) / int(period[0]))


def _left_in_cgroups() -> Iterator[int]:
    for folder in _cgroups("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            if (text := _read(folder / limit).strip()).isdigit():
                statistics = _fields(folder / "memory.stat")
                # Cached files count as used, but the kernel drops them before it kills.
                cached = sum(statistics.get(f"{prefix}{kind}active_file", 0) for kind in ("", "in"))
                yield int(text) - int(_read(folder / usage) or 0) + cached


def _read(path: Path) -> str:
    """Nothing if it is missing or hidden, as many of these are in a container."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    """The numbers in a file of lines such as `MemAvailable:  123 kB`."""
    lines = re.findall(r"^(\w+):?\s+(\d+)", _read(path), re.MULTILINE)
    return {name: int(value) for name, value in lines}
