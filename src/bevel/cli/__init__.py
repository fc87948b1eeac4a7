"""The `bevel` command."""

import io
import signal
import sys

from bevel.cli.commands import app
from bevel.devices.leased.credentials import withhold_token


def main() -> None:
    # As an exception, so that temporary files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names are any text.
    withhold_token()
    app(prog_name="bevel")
