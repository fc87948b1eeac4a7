"""What this machine has: its CPU, and the memory that this process may still take."""

from __future__ import annotations

import functools
import numbers
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

from bevel.errors import DeviceError, InputError
from bevel.support import limits
from bevel.targets import resources
from bevel.targets.records import Cpu

_ROOT = Path("/")


@functools.cache
def cpu() -> Cpu:
    if platform.system() != "Linux":
        raise DeviceError(
            f"Bevel runs models on Linux and WSL, and this is {platform.system()}. "
            "You can still compile here, for a target that you name."
        )
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", _read("/proc/cpuinfo"), re.MULTILINE)
    features = frozenset(line[1].split() if line else ())
    return Cpu(platform.machine(), features, resources.cache_sizes(_read_all, _big_cores()[0]))


def usable_cores() -> int:
    """Those in this process's affinity mask, or fewer if a container rations its time."""
    if platform.system() != "Linux":
        return os.cpu_count() or 1
    return resources.rationed(_read_all, len(os.sched_getaffinity(0)))


def thread_count(threads: int | None) -> int:
    """The user's choice, checked, or else one for each big core."""
    if threads is None:
        big = len(_big_cores()) if platform.system() == "Linux" else limits.THREADS
        return min(usable_cores(), big, limits.THREADS)
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= limits.THREADS:
        raise InputError(f"threads must be a whole number from 1 to {limits.THREADS}: {threads!r}.")
    return int(threads)


def require_memory(needed: int, purpose: str) -> None:
    """Refuses an allocation that would fail, or would have the kernel kill this process."""
    if needed > resources.ALWAYS_GRANTED and (
        memory := resources.memory(_read_all, "this process's", "on this machine")
    ):
        memory.require(needed, purpose, "give this process more memory")


def _big_cores() -> list[int]:
    return resources.big_cores(_read_all, platform.machine(), sorted(os.sched_getaffinity(0)))


def _read_all(paths: Sequence[str]) -> list[str]:
    return list(map(_read, paths))


def _read(path: str) -> str:
    try:
        return (_ROOT / path.lstrip("/")).read_text(errors="replace")
    except OSError:
        return ""
