"""Paths from the user, and writing a file whole or not at all.

A file is written under a temporary name, and its writer holds a lock on it. The lock ends with the
process, so what a killed writer has left can be told from work in progress.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bevel.errors import InputError
from bevel.support.system import system
from bevel.support.system.interface import partial_name

_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")


def as_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InputError(f"{value!r} is not a path.")
    return Path(value)


def is_same_file(path: Path, other: str | Path) -> bool:
    """Not only by their names, whose case a file system may ignore."""
    try:
        return path.samefile(other)
    except OSError:
        return os.path.realpath(path) == os.path.realpath(other)


def write_file(path: str | os.PathLike[str], contents: bytes) -> None:
    """For a file that the user has named."""
    try:
        with replacing(as_path(path)) as stream:
            stream.write(contents)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {error.strerror}.") from error


@contextmanager
def replacing(path: Path, *, sweeps: bool = True) -> Iterator[BinaryIO]:
    """A stream whose contents take the place of `path` only once all of them are written."""
    if path.exists() and not path.is_file():  # A device or a pipe, which must stay what it is.
        with path.open("wb") as stream:
            yield stream
        return
    path = Path(os.path.realpath(path))
    if sweeps:
        sweep(path.parent)
    with temporary(path.parent, lambda new: new.touch(exist_ok=False)) as partial:
        with partial.open("wb") as stream:
            if path.exists():
                shutil.copymode(path, partial)
            yield stream
        system.replace(partial, path)


@contextmanager
def temporary(parent: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    """A new file or folder. Unless renamed, it is removed: here, or by `sweep` after a kill."""
    while True:
        path = parent / partial_name()
        create(path)
        with locked(path):
            try:
                if path.exists():  # A sweep may have come before the lock.
                    yield path
                    return
            finally:
                _remove(path)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for any other holder. Where there are no locks, it goes on without one."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(system.lock(path))
        yield


def sweep(folder: Path) -> None:
    """Removes what killed writers have left there."""
    with suppress(OSError):
        for name in filter(_PARTIAL.fullmatch, os.listdir(folder)):  # noqa: PTH208, for speed.
            remove_if_abandoned(folder / name)


def remove_if_abandoned(path: Path) -> None:
    with suppress(OSError):
        if not path.is_symlink():
            with system.lock(path, waits=False, is_shared=True):
                _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):  # On Windows, one that is in use waits for a later sweep.
            path.unlink()
