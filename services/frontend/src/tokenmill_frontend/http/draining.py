"""uvicorn's server, with a shutdown that also answers the requests that are still on their way.

uvicorn would reset the connections that wait to be accepted, and close those whose request it has
not read yet. A proxy cannot retry such a request elsewhere if it was too large to buffer.
"""

import asyncio
import socket
import time

import uvicorn

from tokenmill_frontend.http.connections import Connections

# How long a shutdown waits for a request's head, from its first byte or the connection's start.
_HEAD_SECONDS = 3.0
_POLL_SECONDS = 0.01


class DrainingServer(uvicorn.Server):
    """Gets its connections from `Connections`, and has no listener of its own."""

    def __init__(self, config: uvicorn.Config, connections: Connections) -> None:
        super().__init__(config)
        self._connections = connections

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._connections.start(self.config, self.server_state)

    async def on_tick(self, counter: int) -> bool:
        self._connections.time_out_heads()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._connections.stop_listening()
        await self._await_heads()
        await super().shutdown()

    async def _await_heads(self) -> None:
        """Wait for heads on their way, and close idle connections. Uses up --shutdown-timeout."""
        started, grace = time.monotonic(), self.config.timeout_graceful_shutdown or 0
        while not self.force_exit and time.monotonic() - started < min(_HEAD_SECONDS, grace):
            # Sleep first, so that the event loop reads what has already arrived.
            await asyncio.sleep(_POLL_SECONDS)
            recent = time.monotonic() - _HEAD_SECONDS
            awaited = {
                each for each, since in self._connections.awaiting_head.items() if since > recent
            }
            for connection in self.server_state.connections - awaited:
                connection.shutdown()
            if not awaited:
                break
        self.config.timeout_graceful_shutdown = max(grace - int(time.monotonic() - started), 0)
