"""How long jobs tell the command line, or a notebook, how far they are."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # The stage, how many steps are done, and of how many.


def silent(stage: str, done: int, total: int) -> None:
    pass
