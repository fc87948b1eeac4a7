"""How long jobs tell a terminal, or a notebook, how far they are."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Progress = Callable[[str, int, int], None]  # The stage, how many steps are done, and of how many.

_WIDTH = 72
_SECONDS_BEFORE_SHOWING = 0.5
_SECONDS_BETWEEN_DRAWINGS = 0.1


def silent(stage: str, done: int, total: int) -> None:
    pass


@contextmanager
def progress_bar(
    is_wanted: bool = True, delay: float = _SECONDS_BEFORE_SHOWING
) -> Iterator[Progress]:
    """On standard error, if someone is watching. It shows after `delay` seconds."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    is_watched = is_notebook or (sys.stderr and sys.stderr.isatty())
    bar = _Bar(delay)
    try:
        yield bar.update if is_wanted and is_watched else silent
    finally:
        bar.close()


class _Bar:
    def __init__(self, delay: float) -> None:
        self._first_drawing = self._next_drawing = time.monotonic() + delay
        self._shown: Any = None
        self._topic = ""

    def update(self, stage: str, done: int, total: int) -> None:
        """After a comma, a stage may give its latest result."""
        now, topic = time.monotonic(), stage.partition(",")[0]
        if now < (self._next_drawing if topic == self._topic else self._first_drawing):
            return
        if self._shown is None:
            from tqdm import tqdm

            self._shown = tqdm(
                leave=False,
                bar_format="{desc}",
                ncols=min(_WIDTH, shutil.get_terminal_size().columns - 1),
            )
        self._next_drawing, self._topic = now + _SECONDS_BETWEEN_DRAWINGS, topic
        self._shown.bar_format = "{desc:24}|{bar}| {n}/{total}" if total > 1 else "{desc}"
        self._shown.n, self._shown.total = done, total
        self._shown.set_description_str(stage)

    def close(self) -> None:
        if self._shown is not None:
            self._shown.close()
