"""Why a fusion or a fast kernel was not chosen, for `--dump`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from bevel.compiler.ir.graph import Origin


class Remark(NamedTuple):
    origins: tuple[Origin, ...]
    text: str


_remarks = ContextVar[list[Remark] | None]("remarks", default=None)
_subject = ContextVar[Iterable[Origin]]("subject", default=())


@contextmanager
def collected() -> Iterator[list[Remark]]:
    remarks: list[Remark] = []
    with _set(_remarks, remarks):
        yield remarks


def about(origins: Iterable[Origin]) -> AbstractContextManager[None]:
    """Remarks in this block concern these nodes of the model."""
    return _set(_subject, origins)


def remark(text: str) -> None:
    if (remarks := _remarks.get()) is not None:
        remarks.append(Remark(tuple(sorted(_subject.get())), text))


def holds(condition: object, otherwise: str) -> bool:
    """`condition`, with a remark where it fails."""
    if not condition:
        remark(otherwise)
    return bool(condition)


@contextmanager
def _set(variable: ContextVar[Any], value: object) -> Iterator[None]:
    before = variable.set(value)
    try:
        yield
    finally:
        variable.reset(before)
