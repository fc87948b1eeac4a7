"""How both front ends say what is wrong, and where."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from bevel.compiler.frontends.dataflow import Dataflow
from bevel.errors import ModelError, UnsupportedError

_NAMES_SHOWN = 5


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise type(error)(f"{subject}: {str(error).rstrip('.')}.") from error.__cause__


@contextmanager
def suggesting_a_cut(
    dataflow: Callable[[], Dataflow], refused: Callable[[], Iterable[str]]
) -> Iterator[None]:
    """Adds to a refusal the tensors at which the model can end, short of the `refused` ones."""
    try:
        yield
    except UnsupportedError as error:
        if advice := dataflow().advice_to_avoid(refused()):
            error.args = (f"{error}\n{advice}",)
        raise


def refuse_operators(missing: Mapping[str, Sequence[str]]) -> None:
    """Names every operator with its nodes, so that users learn of them all at once."""
    if missing:
        lines = [f"  {operator}: {_listed(names)}" for operator, names in sorted(missing.items())]
        raise UnsupportedError(
            "\n".join(["the model uses operators that Bevel does not support:", *lines])
            + "\nExport it without them, or let `bevel offload` leave them to another runtime."
        )


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else shown
