"""What the command line prints: results on standard output, and all else on standard error."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import typer
from rich.console import Console, RenderableType

from bevel.errors import BevelError, DeviceError, OutOfMemoryError
from bevel.report import serialize
from bevel.report.tables import plain
from bevel.support.progress import Progress, progress_bar


def show(drawing: Iterable[RenderableType], as_json: bool, *results: object) -> None:
    """The drawing, or one JSON object with the fields of all the results."""
    with _reporting_failure(as_json=False):
        if as_json:
            print(serialize.dumps(*results), flush=True)
            return
        console = Console(highlight=False)
        for part in drawing:
            console.print(part)


def notice(text: str) -> None:
    Console(stderr=True).print(plain(text), soft_wrap=True)


@contextmanager
def working(as_json: bool) -> Iterator[Progress]:
    """Shows a progress bar meanwhile."""
    with _reporting_failure(as_json), progress_bar(delay=0) as progress:
        yield progress


@contextmanager
def _reporting_failure(as_json: bool) -> Iterator[None]:
    """Turns any failure into one message and status 1."""
    try:
        yield
    except (typer.BadParameter, BrokenPipeError):
        raise
    except KeyboardInterrupt as interrupt:
        for note in getattr(interrupt, "__notes__", ()):
            notice(note)
        raise
    except Exception as error:
        if os.environ.get("BEVEL_TRACEBACK"):
            raise
        kind, message = _explain(error)
        Console(stderr=True).print(plain("error:", "bold red"), plain(message), soft_wrap=True)
        if as_json:
            print(json.dumps({"error": kind, "message": message} | _details(error)))
        raise typer.Exit(1) from None


def _details(error: Exception) -> dict[str, object]:
    if not isinstance(error, DeviceError):
        return {}
    samples = [1e3 * sample for sample in error.samples]
    return {"samples_ms": samples, "kernel": error.kernel, "nodes": error.nodes}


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
