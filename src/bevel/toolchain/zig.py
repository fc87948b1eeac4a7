"""Starts the tools in the ziglang wheel."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ziglang

from bevel.errors import CompileError

FOLDER = Path(ziglang.__file__).parent
# They would change what is built, unknown to the cache.
_IGNORED_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CCC_OVERRIDE_OPTIONS", "ZIG_LIB_DIR")


@functools.cache
def version() -> str:
    return importlib.metadata.version("ziglang")


@contextmanager
def work_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="bevel-") as name:
            yield Path(name)
    except OSError as error:
        raise CompileError(
            f"cannot build in the temporary folder: {error}. Free some space, or set TMPDIR."
        ) from error


def run(folder: Path, tool: str, *arguments: str) -> None:
    command = [str(FOLDER / "zig"), tool, *arguments]
    variables = {name: one for name, one in os.environ.items() if name not in _IGNORED_VARIABLES}
    try:
        result = subprocess.run(
            command, cwd=folder, env=variables, capture_output=True, errors="replace", check=False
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
