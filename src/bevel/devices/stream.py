"""The bytes to and from an agent, whether a child process or a farm carries them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

from bevel.devices.protocol import Bytes
from bevel.support.text import printable

KEPT_BYTES = 2000  # Of what a process prints as errors, or before a marker.


class Ended(Exception):
    """The other side has closed the stream."""


class Silent(Exception):
    """Nothing has moved for too long."""


class Expired(Exception):
    """The caller's deadline has passed."""


class Stream(ABC):
    def __init__(self, program: str) -> None:
        self.program = program  # That leads to the agent, for messages.
        self.received = bytearray()
        self.patience, self.deadline = math.inf, math.inf  # In seconds; and on the monotonic clock.
        self.bytes_sent = 0

    @property
    @abstractmethod
    def is_open(self) -> bool:
        """On both sides."""

    @property
    @abstractmethod
    def is_closed(self) -> bool:
        """On this side."""

    @property
    @abstractmethod
    def status(self) -> int | None:
        """The program's, after `hang_up`. A signal is negative."""

    @property
    @abstractmethod
    def errors(self) -> str:
        """The end of what the program printed."""

    @abstractmethod
    def write(self, data: Bytes) -> None:
        """It reads meanwhile, so neither side can block the other."""

    @abstractmethod
    def wait(self) -> None:
        """Until more has been received or, within `write`, can be sent."""

    @abstractmethod
    def spin(self) -> None:
        """Looks out for an answer for a moment, where waking up takes longer than a short run."""

    @abstractmethod
    def hang_up(self) -> None:
        """Closes it, after collecting whatever the other side still has to say."""

    @abstractmethod
    def interrupt(self) -> None:
        """From another thread: makes the call that is under way end."""

    @abstractmethod
    def close(self) -> None: ...


def as_text(data: Bytes) -> str:
    """What another program printed, for a message."""
    lines = bytes(data[-KEPT_BYTES:]).decode(errors="replace").splitlines()
    return printable("\n".join(filter(None, map(str.strip, lines))))
