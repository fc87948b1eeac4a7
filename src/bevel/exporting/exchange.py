"""Replaces several files of a folder at one stroke, and touches no other.

No system call renames several files, and swapping the whole folder would take the user's own files
and working directory with it. So each name first becomes a symbolic link, through one further link
to a copy of the old files. One rename turns that link to the new files, and then the files take the
places of their links. At every moment, the names read as all old or as all new.
"""

from __future__ import annotations

import shutil
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

_STAGING = ".bevel-export.partial"
_CURRENT = Path(_STAGING, "current")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.mkdir(exist_ok=True)
    for name, contents in files.items():
        (folder / name).write_bytes(contents)


def replace_files(folder: Path, old: Collection[str], new: Mapping[str, bytes]) -> None:
    """The caller holds the folder's lock."""
    staging = folder / _STAGING
    try:
        (staging / "old").mkdir(parents=True)
        write_files(staging / "new", new)
        try:
            (folder / _CURRENT).symlink_to("old")
        except OSError:
            _move_one_by_one(folder, old, new)
            return
        for name in old:
            shutil.copy2(folder / name, staging / "old")
        for name in dict.fromkeys([*old, *new]):
            _link(folder / name, _CURRENT / name, staging)
        _link(folder / _CURRENT, Path("new"), staging)
    finally:
        with suppress(OSError):  # The names are whole as they are, and the next export tries again.
            settle(folder)


def settle(folder: Path) -> None:
    """Puts files in the place of links, whichever set those lead to."""
    if not (folder / _STAGING).is_dir():
        return
    for path in sorted(folder.iterdir()):
        if path.is_symlink() and path.readlink() == _CURRENT / path.name:
            if path.exists():
                (folder / _CURRENT / path.name).replace(path)
            else:
                path.unlink()
    shutil.rmtree(folder / _STAGING)


def _link(path: Path, target: Path, staging: Path) -> None:
    (staging / "link").symlink_to(target)
    (staging / "link").replace(path)


def _move_one_by_one(folder: Path, old: Collection[str], new: Collection[str]) -> None:
    """For a file system without links, such as FAT. A kill can leave too few files, but no mix."""
    moves = [(folder / name, folder / _STAGING / "old" / name) for name in old]
    moves += [(folder / _STAGING / "new" / name, folder / name) for name in new]
    with ExitStack() as undo:
        for source, destination in moves:
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()
