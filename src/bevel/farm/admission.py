"""Keeps connections that show no token from piling up, and from shutting out those that do."""

from __future__ import annotations

import asyncio

from aiohttp import web

from bevel.support import limits


class Admission:
    def __init__(self) -> None:
        self.server: web.Server | None = None
        self._unauthenticated: dict[
            web.RequestHandler, asyncio.TimerHandle
        ] = {}  # The oldest first.

    def open(self) -> web.RequestHandler:
        """The protocol for a new connection."""
        assert self.server
        if len(self._unauthenticated) >= limits.FARM_UNAUTHENTICATED:
            self._drop(next(iter(self._unauthenticated)))
        handler, seconds = self.server(), limits.FARM_SECONDS_TO_AUTHENTICATE
        timer = asyncio.get_running_loop().call_later(seconds, self._drop, handler)
        self._unauthenticated[handler] = timer
        return handler

    def admit(self, handler: web.RequestHandler) -> bool:
        """It has shown a token. Returns whether there is room for it."""
        assert self.server
        if timer := self._unauthenticated.pop(handler, None):
            timer.cancel()
        return len(self.server.connections) <= limits.FARM_CONNECTIONS

    def _drop(self, handler: web.RequestHandler) -> None:
        self._unauthenticated.pop(handler).cancel()
        if handler.transport:
            handler.transport.abort()
