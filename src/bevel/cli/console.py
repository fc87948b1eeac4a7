"""What the command line prints: results on standard output, and all else on standard error."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.progress
import typer
from rich.console import Console

from bevel.errors import BevelError, OutOfMemoryError
from bevel.progress import Progress, silent
from bevel.report.records import Record
from bevel.report.tables import Drawing, plain


def show(record: Record, draw: Callable[[Record], Drawing], as_json: bool) -> None:
    with _reporting_failure(as_json=False):
        if as_json:
            print(json.dumps(record, indent=2, allow_nan=False), flush=True)
            return
        console = Console(highlight=False)
        for part in draw(record):
            console.print(part)


@contextmanager
def working(as_json: bool) -> Iterator[Progress]:
    """Shows a progress bar meanwhile."""
    with _reporting_failure(as_json), _progress_bar(Console(stderr=True)) as progress:
        yield progress


@contextmanager
def _reporting_failure(as_json: bool) -> Iterator[None]:
    """Turns any failure into one message and status 1."""
    try:
        yield
    except (typer.BadParameter, BrokenPipeError):
        raise
    except Exception as error:
        if os.environ.get("BEVEL_TRACEBACK"):
            raise
        kind, message = _explain(error)
        Console(stderr=True).print(plain("error:", "bold red"), plain(message), soft_wrap=True)
        if as_json:
            print(json.dumps({"error": kind, "message": message}))
        raise typer.Exit(1) from None


def _explain(error: Exception) -> tuple[str, str]:
    if isinstance(error, BevelError):
        return type(error).__name__, str(error)
    if isinstance(error, OSError):
        return BevelError.__name__, f"{error}."
    if isinstance(error, MemoryError):
        return OutOfMemoryError.__name__, "the system refused more memory. Free some, and retry."
    return BevelError.__name__, (
        f"{type(error).__name__}: {error}. This is a fault in Bevel: please report it, with what "
        "the same command prints when BEVEL_TRACEBACK=1 is set."
    )


@contextmanager
def _progress_bar(console: Console) -> Iterator[Progress]:
    if not console.is_terminal:
        yield silent
        return
    columns = ("{task.description}", rich.progress.BarColumn(), "{task.fields[count]}")
    with rich.progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=4
    ) as bar:
        task = bar.add_task("starting", total=None, count="")

        def update(stage: str, done: int, total: int) -> None:
            count = f"{done}/{total}" if total > 1 else ""
            bar.update(task, description=stage, completed=done, total=total, count=count)

        yield update
