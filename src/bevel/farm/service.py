"""What a tracker and a worker share as programs that are left running."""

from __future__ import annotations

import asyncio
import logging
import resource
import signal
from collections.abc import Coroutine
from typing import Any

from bevel.devices import sandbox
from bevel.devices.leased.channel import race


def run_until_stopped(*jobs: Coroutine[Any, Any, object]) -> None:
    """By Ctrl-C or SIGTERM, or by the failure of one."""
    sandbox.hide_this_process()  # Its memory holds tokens, and leased code may run beside it.
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("bevel").setLevel(logging.INFO)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # The usual 1,024 are too few.
    asyncio.run(race(_signalled(), *jobs))


async def _signalled() -> object:
    event = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return await event.wait()
