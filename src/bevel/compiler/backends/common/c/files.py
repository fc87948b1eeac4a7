"""C functions, and whole files of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bevel.compiler.backends.common.c.statements import StatementPrinter

INCLUDE = '#include "bevel_support.h"'


class KernelSource(NamedTuple):
    """Several may share a file, where each definition stands once."""

    name: str
    definitions: Sequence[str]
    code: str


def file_of(kernels: Sequence[KernelSource]) -> str:
    definitions = dict.fromkeys(line for kernel in kernels for line in kernel.definitions)
    return joined([INCLUDE], definitions, *([kernel.code.rstrip()] for kernel in kernels))


def function(heading: str, parameters: Iterable[str], body: StatementPrinter) -> list[str]:
    return [
        f"{heading}(",
        ",\n".join(f"    {one}" for one in parameters),
        ") {",
        *body.lines(),
        "}",
    ]


def joined(*parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, parts))) + "\n"
