"""What the user asks of an export. It is checked before the work, and not after it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bevel import targets
from bevel.errors import InputError
from bevel.exporting.folder import check_folder
from bevel.options import CompileOptions
from bevel.support.files import as_path

_LONGEST_PREFIX = 64
# A header or a library of such a name would hide the system's, and CMake keeps some for itself.
_TAKEN = re.compile(
    "alloca|assert|complex|cpuid|ctype|dlfcn|endian|errno|fcntl|features|fenv|float|inttypes|jni"
    "|limits|locale|malloc|math|memory|sched|setjmp|signal|std(align|arg|atomic|bool|def"
    "|int|io|lib)|strings?|threads|time|u?nistd|wchar|wctype"
    "|c|m|dl|rt|z|gcc|log|android"
    "|all|clean|debug|general|help|install|optimized|package|test"
    "|(bevel|cmake|libc|pthread)(_.*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ExportOrder:
    folder: Path
    prefix: str
    variants: tuple[CompileOptions, ...]  # One for each feature set, the best first.

    @classmethod
    def of(
        cls,
        folder: object,
        prefix: object,
        names: str | Sequence[str],
        options_for: Callable[[str], CompileOptions],
    ) -> ExportOrder:
        chosen = tuple(map(options_for, _feature_sets(names)))
        if folder == "":
            raise InputError("the folder's name is empty. Give one, or '.' for the current folder.")
        order = cls(as_path(folder), _checked_prefix(prefix), chosen)
        check_folder(order.folder, order.prefix)
        return order


def _checked_prefix(prefix: object) -> str:
    if (
        not isinstance(prefix, str)
        or len(prefix) > _LONGEST_PREFIX
        or not re.fullmatch("[A-Za-z](_?[A-Za-z0-9])*", prefix)
    ):
        raise InputError(
            f"the prefix {prefix!r} cannot begin a name in C. Use up to {_LONGEST_PREFIX} ASCII "
            "letters and digits, a letter first, with single underscores between: as in wake_word."
        )
    if _TAKEN.fullmatch(prefix):
        raise InputError(
            f"the prefix {prefix!r} is a name that C, CMake or Bevel uses. "
            f"Choose another, such as my_{prefix}."
        )
    return prefix


def _feature_sets(names: str | Sequence[str]) -> list[str]:
    """More features are better, and among equals the one that was named first."""
    given: Sequence[Any] = names if isinstance(names, list | tuple) else [names]
    by_name = {targets.resolve(one).name: one for one in given}
    chosen = list(map(targets.resolve, by_name.values()))
    if not chosen:
        raise InputError("the list of targets is empty. Name one, such as host or cortex-m4.")
    first = chosen[0]
    for other in chosen[1:]:
        if (first.system.name, first.architecture) != (other.system.name, other.architecture):
            reason = "one library serves one system and one architecture"
        elif first.is_bare_metal:
            reason = "firmware is built for one core"
        else:
            continue
        raise InputError(
            f"{first.name} and {other.name} cannot share an export: {reason}. "
            "Export each to a folder of its own."
        )
    return [by_name[one.name] for one in sorted(chosen, key=lambda one: -len(one.isa.features))]
