"""This process's token, which leased code under the same account must not be able to read."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys

from bevel.devices import sandbox
from bevel.errors import InputError

TOKEN_VARIABLE = "BEVEL_TOKEN"

_withheld: dict[str, str] = {}


def withhold_token() -> None:
    """From child processes, and from the account's others. It is for a process of Bevel's own."""
    if os.environ.get(TOKEN_VARIABLE):
        _hide_token_from_proc()
        sandbox.hide_this_process()
        _withheld[TOKEN_VARIABLE] = os.environ.pop(TOKEN_VARIABLE)


def token_from_environment() -> str | None:
    _hide_token_from_proc()
    token = (_withheld or os.environ).get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]{0,256}", token):
        raise InputError(f"{TOKEN_VARIABLE} must be one word of up to 256 ASCII characters.")
    return token or None


@functools.cache
def _hide_token_from_proc() -> None:
    """/proc/PID/environ shows the strings that a process began with, even once they are unset."""
    if sys.platform != "linux":
        return
    getenv = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
    if (token := os.environ.get(TOKEN_VARIABLE)) and (place := getenv(TOKEN_VARIABLE.encode())):
        ctypes.memset(place, 0, len(ctypes.string_at(place)))
        os.environ[TOKEN_VARIABLE] = token  # For child processes, at another address.
