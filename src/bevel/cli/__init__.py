"""The `bevel` command."""

from bevel.cli.commands import app


def main() -> None:
    app(prog_name="bevel")
