"""uvicorn's server, with a shutdown that answers new connections and begun requests too.

uvicorn resets the connections that wait to be accepted, and closes those whose request it has not
read yet. A proxy cannot send such a request elsewhere if it was too large to keep.
"""

import asyncio
import contextlib
import select
import socket
import time
from typing import Any
from weakref import WeakKeyDictionary

import uvicorn

from tokenmill_frontend.http.protocol import BoundedHeads

# How long a shutdown lets a head take, from its first byte or from the connection's start.
_HEAD_SECONDS = 3.0
_POLL_SECONDS = 0.01

# Weak, because nothing tells a protocol that its TLS handshake failed.
_awaited_since: WeakKeyDictionary[asyncio.Protocol, float] = WeakKeyDictionary()


class AwaitedHeads(BoundedHeads):
    """Lets `DrainingServer` know which connections are about to make a request."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _awaited_since[self] = time.monotonic()

    def on_message_begin(self) -> None:
        _awaited_since[self] = time.monotonic()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        _awaited_since.pop(self, None)
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        _awaited_since.pop(self, None)
        super().connection_lost(exc)


class DrainingServer(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if sockets and not self.force_exit:
            await self._stop_listening(sockets)
            await self._await_heads()
        await super().shutdown(sockets)

    async def _stop_listening(self, copies: list[socket.socket]) -> None:
        """Each turn of the loop accepts a connection on each copy of the listener."""
        # Bounded, for a flood never leaves the queue empty.
        for _ in range(self.config.backlog // len(copies) + 1):
            if not select.select(copies[:1], [], [], 0)[0]:
                break
            await asyncio.sleep(0)
        # Linux refuses from this call on. While the copies close one by one, it would still queue.
        with contextlib.suppress(OSError):
            copies[0].shutdown(socket.SHUT_RD)
        for server in self.servers:
            server.close()

    async def _await_heads(self) -> None:
        """The time counts towards the shutdown's grace."""
        started, grace = time.monotonic(), self.config.timeout_graceful_shutdown or 0
        while not self.force_exit and time.monotonic() - started < min(_HEAD_SECONDS, grace):
            # First, so that the loop reads what has arrived.
            await asyncio.sleep(_POLL_SECONDS)
            recent = time.monotonic() - _HEAD_SECONDS
            awaited = {each for each, since in _awaited_since.items() if since > recent}
            for connection in self.server_state.connections - awaited:
                connection.shutdown()
            if not awaited:
                break
        self.config.timeout_graceful_shutdown = max(grace - int(time.monotonic() - started), 0)
