"""Lets commands share a group of flags, which Typer would have each one list again."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, get_type_hints


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass becomes one flag for each field.

    A field keeps its default where the command has a parameter of that name itself.
    """
    own = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {
        name: one.annotation
        for name, one in own.items()
        if dataclasses.is_dataclass(one.annotation)
    }
    flags = {
        name: [flag for flag in _flags_of(group) if flag.name not in own]
        for name, group in groups.items()
    }

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{flag.name: given.pop(flag.name) for flag in flags[name]})
        command(**given)

    parameters = [
        flag.replace(kind=flag.KEYWORD_ONLY)
        for name, one in own.items()
        for flag in flags.get(name, [one])
    ]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run


def _flags_of(group: Any) -> list[inspect.Parameter]:
    types = get_type_hints(group, include_extras=True)
    fields = inspect.signature(group).parameters.values()
    return [one.replace(annotation=types[one.name]) for one in fields]
