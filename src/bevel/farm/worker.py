"""Offers one device to a tracker, for one lease after another, and outlasts failures of both."""

from __future__ import annotations

import asyncio
import logging
import random
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn
from urllib.parse import quote

from bevel.devices.leased import messages
from bevel.devices.leased.channel import Channel, Item, Lost, race
from bevel.devices.leased.trackers import Forbidden, Tracker, Unreachable
from bevel.errors import BevelError, DeviceError
from bevel.farm.sources import DeviceSource, Files
from bevel.support import limits

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0  # In seconds, before trying again.
_SECONDS_BETWEEN_CHECKS = 5.0
_SECONDS_TO_LEAVE = 0.5
_KEY_LENGTH_IN_NAME = 40

_log = logging.getLogger(__name__)


async def serve(tracker: Tracker, key: str, sources: Mapping[str, DeviceSource]) -> None:
    """With a worker's token. Given an admin's, it makes one, and revokes that when it stops."""
    name = f"worker-{key[:_KEY_LENGTH_IN_NAME]}-{secrets.token_hex(4)}"
    made = await _make_token(tracker, name)
    tracker = replace(tracker, token=made or tracker.token)
    try:
        await race(*(Worker(tracker, key, *one).run() for one in sources.items()))
    finally:
        if made:
            with suppress(BevelError, TimeoutError):
                async with asyncio.timeout(2 * _SECONDS_TO_LEAVE):
                    await tracker.call("DELETE", f"/v1/tokens/{quote(name, safe='')}")


async def _make_token(tracker: Tracker, name: str) -> str | None:
    """None if the one at hand is not an admin's."""
    retries = _Retries(name)
    while True:
        try:
            await tracker.call("GET", "/v1/tokens")
            made = await tracker.call("POST", "/v1/tokens", {"name": name, "role": "worker"})
        except Forbidden:
            return None
        except Unreachable as error:
            await retries.wait_after(str(error))
        else:
            retries.say("made this worker's token, to use in place of the admin's.")
            return str(made["token"])


class _Retries:
    """Pauses that grow, and a log that does not repeat itself."""

    def __init__(self, subject: str) -> None:
        self._subject, self._pause, self._said = subject, _FIRST_PAUSE, ""

    async def wait_after(self, trouble: str) -> None:
        self.say(f"{trouble} Trying again.")
        await asyncio.sleep(self._pause * random.uniform(0.5, 1))  # Not all at once.
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def settle(self, text: str) -> None:
        self._pause = _FIRST_PAUSE
        self.say(text)

    def say(self, text: str) -> None:
        if text != self._said:
            self._said = text
            _log.info("%s: %s", self._subject, text)


class Worker:
    def __init__(self, tracker: Tracker, key: str, name: str, source: DeviceSource) -> None:
        self._tracker, self._source = tracker, source
        self._offer = messages.DeviceOffer(key=key, name=name, instance=secrets.token_hex(8))
        self._retries = _Retries(name)
        self._is_listed = False  # Whether the tracker has the device as this worker's.

    async def run(self) -> NoReturn:
        """Only a tracker that refuses the token or cannot be trusted ends it."""
        try:
            await self._keep_serving()
        except asyncio.CancelledError:
            if self._is_listed:
                await self._withdraw()
            raise

    async def _withdraw(self) -> None:
        """It was stopped between two connections, where a failing device spends most time."""
        with suppress(BevelError, TimeoutError):
            async with (
                asyncio.timeout(2 * _SECONDS_TO_LEAVE),
                self._tracker.channel("/v1/serve") as channel,
            ):
                await channel.send(self._offer)
                await _send_last(channel, messages.Leave())

    async def _keep_serving(self) -> NoReturn:
        while True:
            try:
                async with self._tracker.channel("/v1/serve") as channel:
                    trouble = await self._serve(channel)
            except Unreachable as error:
                trouble = str(error)
            finally:
                await self._source.stop()
            if trouble:
                await self._retries.wait_after(trouble)

    async def _serve(self, channel: Channel) -> str:
        """Returns what went wrong, unless it ended as a lease does."""
        inbox, lease = asyncio.Queue[Item](1), _Lease(channel, self._source)
        try:
            await channel.send(self._offer)
            return await race(_listen(channel, inbox), self._work(lease, inbox), channel.beat())
        except Lost as lost:
            return "" if lease.has_begun else f"{self._tracker} {lost}."
        except BevelError as error:
            await _send_last(channel, messages.DeviceFailure(text=str(error)))
            return str(error)
        except asyncio.CancelledError:
            await _send_last(channel, messages.Leave())
            self._is_listed = False
            raise

    async def _work(self, lease: _Lease, inbox: asyncio.Queue[Item]) -> NoReturn:
        while not isinstance(await inbox.get(), messages.Welcome):
            pass
        self._is_listed = True
        ready = await self._source.start()
        await lease.channel.send(ready)
        while not isinstance(item := await _within(_SECONDS_BETWEEN_CHECKS, inbox), messages.Start):
            await self._source.check()
            self._settle(ready)
        self._settle(ready)
        if not item.is_same_holder:
            await lease.channel.send(messages.Clearing())
            await self._source.clear()
        await lease.run(inbox)

    def _settle(self, ready: messages.Ready) -> None:
        self._retries.settle(f"serving {ready.target} as {self._offer.key}, at {self._tracker}.")


class _Lease:
    def __init__(self, channel: Channel, source: DeviceSource) -> None:
        self.channel, self._source = channel, source
        self.has_begun = False

    async def run(self, inbox: asyncio.Queue[Item]) -> NoReturn:
        """One agent after another, as the holder asks."""
        self.has_begun = True
        request: Item | None = messages.Start()
        while True:
            while not isinstance(request, messages.Start | messages.Flash):
                request = await inbox.get()  # What is for an agent that has ended is dropped.
            if isinstance(request, messages.Flash):
                await self._source.flash(await _files(request, inbox))
            else:
                await self._source.start()
            await self.channel.send(messages.Started(facts=self._source.facts()))
            request = await self._relay(inbox)

    async def _relay(self, inbox: asyncio.Queue[Item]) -> Item | None:
        """Until either side ends the stream. Returns the message that did."""
        heard: list[Item] = []  # Kept here, since both may end at the same moment.
        await race(self._to_device(inbox, heard), self._to_holder())
        last_words, stopped = await self._source.stop()
        await self.channel.send(last_words)
        await self.channel.send(stopped)
        return heard[0] if heard else None

    async def _to_device(self, inbox: asyncio.Queue[Item], heard: list[Item]) -> None:
        while isinstance(item := await inbox.get(), bytes):
            await self._source.write(item)
        heard.append(item)

    async def _to_holder(self) -> None:
        while data := await self._source.read():
            await self.channel.send(data)


async def _listen(channel: Channel, inbox: asyncio.Queue[Item]) -> str:
    while not isinstance(item := await channel.receive(), messages.Over):
        await inbox.put(item)
    return f"the tracker refused: {item.text}"


async def _within(seconds: float, inbox: asyncio.Queue[Item]) -> Item | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await inbox.get()
    return None


async def _files(request: messages.Flash, inbox: asyncio.Queue[Item]) -> Files:
    total, received, files = sum(request.sizes.values()), bytearray(), dict[str, bytes]()
    if total > limits.FARM_FIRMWARE_BYTES:
        raise DeviceError(
            f"the firmware is past the limit of {limits.FARM_FIRMWARE_BYTES:,} bytes."
        )
    while len(received) < total:
        if not isinstance(item := await inbox.get(), bytes):
            raise DeviceError("the client broke off its firmware.")
        received += item
    for kind, size in request.sizes.items():
        files[kind], received = bytes(received[:size]), received[size:]
    return Files(bytes.fromhex(request.identity), files)


async def _send_last(channel: Channel, message: messages.Message) -> None:
    """The tracker hangs up when it has read it. Were this side to, it could be lost."""
    with suppress(TimeoutError, Lost):
        async with asyncio.timeout(_SECONDS_TO_LEAVE):
            await channel.send(message)
            while True:
                await channel.receive()
