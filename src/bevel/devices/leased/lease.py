"""One lease, from waiting for it to its end, for a caller that blocks."""

from __future__ import annotations

import asyncio
import os
import queue
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

from bevel.devices.leased.channel import Channel, Item, Lost, race
from bevel.devices.leased.messages import Ask, Leased, Leave, Over, Queued, Wanted
from bevel.devices.leased.trackers import Tracker, Unreachable, in_background
from bevel.errors import BevelError, DeviceDisconnected, DeviceError, DeviceTimeout
from bevel.support.progress import Progress

_MOST_UNREAD = 32  # Messages.
_SECONDS_WHILE_BEHIND = 0.002
_SECONDS_TO_LEAVE = 0.5
_SECONDS_FOR_A_RESTART = 15  # Of the tracker, which a waiting client sits out.
_SECONDS_BETWEEN_TRIES = 0.25
_TIMEOUTS = ("lease limit", "wait limit")
_CUTS = ("tracker lost", "worker lost", "holder lost")


class Lease:
    """It ends with this object, and with this process, however that ends."""

    def __init__(self, tracker: Tracker, ask: Ask) -> None:
        self._line = line = _Line(tracker, ask)
        self._process_id = os.getpid()
        self.close = weakref.finalize(self, _end, line, in_background(line.run()), os.getpid())
        self._sending: Future[None] | None = None

    @property
    def ending(self) -> Over | None:
        return self._line.ending

    @property
    def is_mine(self) -> bool:
        """Not once it is closed, nor in the child of a fork."""
        return self.close.alive and self._process_id == os.getpid()

    @property
    def is_wanted(self) -> bool:
        """Whether it is a spare one, and others have been waiting."""
        return self._line.is_wanted

    @property
    def is_sending(self) -> bool:
        return bool(self._sending and not self._sending.done())

    @property
    def has_news(self) -> bool:
        return not self._line.inbox.empty()

    def wait_for_device(self, url: str, progress: Progress) -> Leased:
        while not isinstance(item := self.receive(None), Leased):
            if isinstance(item, Queued):
                progress(f"waiting for a device, behind {item.ahead}", 0, 1)
            elif isinstance(item, Over):
                raise self._line.error or error_for(item, f"cannot lease {url}")
        return item

    def send(self, *items: Item) -> None:
        """In order, and without waiting. `receive` returns when they have gone."""
        if self.is_mine:
            inbox, self._sending = self._line.inbox, in_background(self._line.send(items))
            self._sending.add_done_callback(lambda _: inbox.put(None))

    def receive(self, seconds: float | None) -> Item | None:
        """`Over` is the last, and comes as often as is asked. Raises `queue.Empty` on silence."""
        line = self._line
        return line.ending if line.ending and line.inbox.empty() else line.inbox.get(True, seconds)


def error_for(ending: Over, start: str) -> DeviceError:
    kind = DeviceTimeout if ending.reason in _TIMEOUTS else DeviceError
    return (DeviceDisconnected if ending.reason in _CUTS else kind)(f"{start}: {ending.text}")


class _Line:
    """The part that lives on the background thread."""

    def __init__(self, tracker: Tracker, ask: Ask) -> None:
        self._tracker, self._ask = tracker, ask
        self.inbox = queue.SimpleQueue[Item | None]()
        self.channel: Channel | None = None  # Once it is leased.
        self.ending: Over | None = None
        self.error: Exception | None = None
        self.is_wanted = False
        self.has_left = threading.Event()
        self._turn = asyncio.Lock()
        # On a tracker that has gone. One that has leased a device before is likely to be back.
        is_known = ask.kind and not ask.is_spare
        self._give_up = time.monotonic() + _SECONDS_FOR_A_RESTART if is_known else 0.0

    async def run(self) -> None:
        try:
            while not self.ending:
                await self._try()
        except Exception as error:  # Or the caller would wait for ever.
            self.error = error
            self.end(Over(reason="fault", text=f"{error!r}. This is a fault in Bevel."))
        finally:
            self.has_left.set()

    async def send(self, items: Sequence[Item]) -> None:
        assert self.channel
        async with self._turn:
            for item in items:
                await self.channel.send(item)

    def end(self, ending: Over) -> None:
        self.ending = self.ending or ending
        self.inbox.put(self.ending)

    async def _try(self) -> None:
        try:
            await self._hold()
        except Lost as lost:
            if self.channel or self._ask.is_spare or 0 < self._give_up < time.monotonic():
                text = f"{self._tracker} {lost}. It has stopped, or the network has failed."
                self.end(Over(reason="tracker lost", text=text))
                return
            self._give_up = self._give_up or time.monotonic() + _SECONDS_FOR_A_RESTART
        except BevelError as error:
            if not (isinstance(error, Unreachable) and time.monotonic() < self._give_up):
                self.error = DeviceError(*error.args) if isinstance(error, Unreachable) else error
                self.end(Over(reason="refused", text=str(error)))
        if not self.ending:
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)

    async def _hold(self) -> None:
        async with self._tracker.channel("/v1/lease") as channel:
            try:
                await channel.send(self._ask)
                await race(self._listen(channel), channel.beat())
            except asyncio.CancelledError:
                with suppress(TimeoutError):
                    await asyncio.wait_for(channel.send(Leave()), _SECONDS_TO_LEAVE)
                raise

    async def _listen(self, channel: Channel) -> None:
        while not isinstance(item := await channel.receive(), Over):
            self._give_up = 0
            if isinstance(item, Wanted):
                self.is_wanted = True
                continue
            if isinstance(item, Leased):
                self.channel = channel
            self.inbox.put(item)
            while self.inbox.qsize() > _MOST_UNREAD:
                await asyncio.sleep(_SECONDS_WHILE_BEHIND)
        self.end(item)


def _end(line: _Line, running: Future[None], process_id: int) -> None:
    if process_id != os.getpid():
        return
    line.end(Over(reason="released", text="it was given back."))
    # The collector may call this on the background thread, which must not wait for itself.
    if running.cancel() and not threading.current_thread().name.startswith("bevel-farm"):
        line.has_left.wait(2 * _SECONDS_TO_LEAVE)
