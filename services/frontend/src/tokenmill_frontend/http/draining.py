"""uvicorn's server, with a shutdown that answers every client who had connected.

uvicorn resets the connections that wait to be accepted, and closes those whose request it has not
read yet. A proxy cannot send such a request elsewhere if it was too large to keep.
"""

import asyncio
import contextlib
import select
import socket
import time

import uvicorn

# How long a connection that has sent no request may hold the shutdown up.
_FIRST_REQUEST_SECONDS = 3.0
_POLL_SECONDS = 0.01


class DrainingServer(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if sockets and not self.force_exit:
            await self._stop_listening(sockets)
            await self._await_first_requests()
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

    async def _await_first_requests(self) -> None:
        deadline = time.monotonic() + _FIRST_REQUEST_SECONDS
        while not self.force_exit and time.monotonic() < deadline:
            # First, because a connection is listed only a turn after it was accepted.
            await asyncio.sleep(_POLL_SECONDS)
            if all(getattr(each, "cycle", None) for each in self.server_state.connections):
                return
