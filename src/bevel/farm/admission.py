"""Keeps connections that show no token from piling up, and from shutting out those that do."""

from __future__ import annotations

import asyncio

from aiohttp import web

from bevel.support import limits


class Door:
    def __init__(self) -> None:
        self.server: web.Server | None = None
        self._strangers: dict[web.RequestHandler, asyncio.TimerHandle] = {}  # The oldest first.

    def open(self) -> web.RequestHandler:
        """The protocol for a new connection."""
        assert self.server
        if len(self._strangers) >= limits.FARM_STRANGERS:
            self._expel(next(iter(self._strangers)))
        handler, seconds = self.server(), limits.FARM_SECONDS_AS_A_STRANGER
        timer = asyncio.get_running_loop().call_later(seconds, self._expel, handler)
        self._strangers[handler] = timer
        return handler

    def admit(self, handler: web.RequestHandler) -> bool:
        """It has shown a token. Returns whether there is room for it."""
        assert self.server
        if timer := self._strangers.pop(handler, None):
            timer.cancel()
        return len(self.server.connections) <= limits.FARM_CONNECTIONS

    def _expel(self, handler: web.RequestHandler) -> None:
        self._strangers.pop(handler).cancel()
        if handler.transport:
            handler.transport.abort()
