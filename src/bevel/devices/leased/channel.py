"""A WebSocket that carries messages and bytes, and notices when its other end is gone."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import aiohttp

from bevel.devices.leased.messages import Beat, Message, parse
from bevel.support import limits

if TYPE_CHECKING:
    from aiohttp import web

PIECE_BYTES = 2**20  # The most bytes that are sent as one message.
_SECONDS_BETWEEN_BEATS = 1.0
_SECONDS_TO_CATCH_UP = 0.1

Item = Message | bytes
Result = TypeVar("Result")


class Lost(Exception):
    """The text completes "the other side ..."."""


class Channel:
    """Sending waits while the other side is behind, so whoever relays holds only a few messages."""

    def __init__(
        self,
        socket: aiohttp.ClientWebSocketResponse[Any] | web.WebSocketResponse,
        abort: Callable[[], None],
    ) -> None:
        self._socket, self.abort = socket, abort
        self._posted: set[asyncio.Task[None]] = set()

    async def receive(self) -> Item:
        """Silence counts only in here, so a side that is being held back is not taken for dead."""
        while True:
            frame = await self._next_frame()
            if frame.type is aiohttp.WSMsgType.BINARY:
                return bytes(frame.data)
            if frame.type is not aiohttp.WSMsgType.TEXT:
                raise Lost(_closing(frame.data))
            try:
                message = parse(frame.data)
            except ValueError as error:
                raise Lost(f"sent a message that is not valid ({error})") from None
            if message and not isinstance(message, Beat):
                return message

    async def _next_frame(self) -> aiohttp.WSMessage:
        """It looks twice, since it may be this side that was suspended, with messages unread."""
        for seconds in limits.FARM_SECONDS_OF_SILENCE, _SECONDS_TO_CATCH_UP:
            with suppress(TimeoutError):
                return await self._socket.receive(seconds)
        raise Lost(f"was silent for {limits.FARM_SECONDS_OF_SILENCE:g} s")

    async def send(self, item: Item) -> None:
        """It never fails: what the other side said last tells more, so `receive` reports a loss."""
        with suppress(ConnectionError):
            await self._send(item)

    def post(self, message: Message) -> None:
        """Without waiting."""
        task = asyncio.create_task(self.send(message))
        self._posted.add(task)
        task.add_done_callback(self._posted.discard)

    async def flush(self) -> None:
        """Gives what was posted a moment to go."""
        if self._posted:
            await asyncio.wait(self._posted, timeout=_SECONDS_TO_CATCH_UP)

    async def beat(self) -> NoReturn:
        """It also finds a closed connection while nobody is in `receive`."""
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_BEATS)
            try:
                await self._send(Beat())
            except ConnectionError:
                await asyncio.sleep(_SECONDS_BETWEEN_BEATS)  # For any last words to be read.
                raise Lost(_closing(None)) from None

    async def _send(self, item: Item) -> None:
        if isinstance(item, bytes):
            await self._socket.send_bytes(item)
        else:
            await self._socket.send_str(item.model_dump_json())


def _closing(cause: object) -> str:
    if isinstance(cause, aiohttp.WebSocketError):
        if cause.code == aiohttp.WSCloseCode.MESSAGE_TOO_BIG:
            return f"sent a message past the limit of {limits.FARM_MESSAGE_BYTES:,} bytes"
        return "sent bytes that are not a message"
    return "closed the connection"


async def race(*jobs: Coroutine[Any, Any, Result]) -> Result:
    """The outcome of the first to end. The others have been cancelled by then."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
