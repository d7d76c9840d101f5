"""Accepts connections, and lets go of those that hold a file descriptor and ask for nothing."""

import asyncio
import contextlib
import errno
import logging
import math
import resource
import socket
import time
from collections import OrderedDict
from typing import Any

import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.server import ServerState

from tokenmill_frontend.api.errors import Refusal
from tokenmill_frontend.http.exchange import Exchange
from tokenmill_frontend.http.protocol import Http11

_log = logging.getLogger(__name__)

# A turn of the loop that writes to a thousand streams is long, so one accept a turn is too few.
_ACCEPTS_PER_TURN = 32
# For the sockets to engines, the event loop and adapters' files.
_RESERVED_FILES = 128
# Connections that no POST may occupy, so that /health and /metrics find one.
_RESERVED_CONNECTIONS = 16
# A connection that has waited for less may have a request on its way, or one not yet read.
_SHED_AFTER_SECONDS = 0.25
_RETRY_SECONDS = 0.01
_SECONDS_BETWEEN_WARNINGS = 60
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Connections:
    """Owns the listener and knows every connection, from before its TLS handshake.

    A connection is busy with a request, or in `awaited`, or in `idle`. At the limit on open files,
    the one that has waited longest in those two makes room for a new one. A busy one is never cut.
    """

    def __init__(self, listener: socket.socket, head_seconds: float) -> None:
        self.awaited: OrderedDict[Connection, float] = OrderedDict()
        """Those that owe a handshake, a head or the rest of a refused body, and since when."""
        self.idle: OrderedDict[Connection, float] = OrderedDict()
        """Those that are kept alive between requests, or are closing, and since when."""
        self._open: set[Connection] = set()
        self._starting: set[asyncio.Task[None]] = set()
        self._listener = listener
        self._head_seconds = head_seconds
        self._loop = asyncio.get_running_loop()
        self._most = _most_connections()
        self._warned = -math.inf

    def start(self, config: uvicorn.Config, state: ServerState) -> None:
        self._config, self._state = config, state
        self._listener.setblocking(False)
        self._listen()

    def stop_listening(self) -> None:
        """Takes those that wait to be accepted first, since closing the listener resets them."""
        self._accept(self._config.backlog)
        self._loop.remove_reader(self._listener)
        self._listener.close()

    @property
    def crowded(self) -> bool:
        busy = len(self._open) - len(self.awaited) - len(self.idle)
        return busy > self._most - min(_RESERVED_CONNECTIONS, self._most // 2)

    def move(self, connection: "Connection", to: "OrderedDict[Connection, float] | None") -> None:
        """None is for a connection that is busy."""
        self.awaited.pop(connection, None)
        self.idle.pop(connection, None)
        if to is not None and connection in self._open:
            to[connection] = time.monotonic()

    def forget(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self.move(connection, None)

    def time_out_heads(self) -> None:
        overdue = time.monotonic() - self._head_seconds
        while self.awaited:
            connection, since = next(iter(self.awaited.items()))
            if since > overdue:
                break
            self.move(connection, self.idle)
            connection.time_out(self._head_seconds)

    def warn_of_limit(self) -> None:
        if time.monotonic() - self._warned > _SECONDS_BETWEEN_WARNINGS:
            self._warned = time.monotonic()
            _log.warning(
                "%d connections are open, and the limit of %d open files leaves room for no more. "
                "Idle ones are closed, and requests may get a 503. Raise the hard limit with "
                "`ulimit -n`, systemd's LimitNOFILE or Docker's --ulimit.",
                len(self._open),
                resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            )

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept, _ACCEPTS_PER_TURN)

    def _accept(self, count: int) -> None:
        self._most = _most_connections()  # `prlimit` can change it while the server runs.
        for _ in range(count):
            if len(self._open) >= self._most and not self._shed():
                return self._pause()
            try:
                accepted, _ = self._listener.accept()
            except BlockingIOError:
                return None
            except OSError as error:  # Any other kind concerns that one connection.
                if error.errno in _EXHAUSTED:
                    self._shed()
                    return self._pause()
                continue
            connection = Connection(self, accepted, self._config, self._state, {}, self._loop)
            self._open.add(connection)
            self.awaited[connection] = time.monotonic()
            task = self._loop.create_task(self._connect(connection, accepted))
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)
        return None

    async def _connect(self, connection: "Connection", accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(
                lambda: connection, accepted, ssl=self._config.ssl
            )
        except OSError:  # The TLS handshake failed.
            self.forget(connection)

    def _pause(self) -> None:
        """New clients wait in the listener's queue meanwhile."""
        self._loop.remove_reader(self._listener)
        self._loop.call_later(_RETRY_SECONDS, self._listen)

    def _shed(self) -> bool:
        self.warn_of_limit()
        oldest = [
            next((item for item in waiting.items() if not item[0].sending), None)
            for waiting in (self.awaited, self.idle)
        ]
        found = min(filter(None, oldest), key=lambda item: item[1], default=None)
        if found is None or time.monotonic() - found[1] < _SHED_AFTER_SECONDS:
            return False
        self.forget(found[0])
        found[0].cut()
        return True


class Connection(Http11):
    """Tells `Connections` what it waits for. More bytes of a head win it no more time."""

    def __init__(self, all: Connections, accepted: socket.socket, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._all = all
        self._socket = accepted
        self._in_head = False

    @property
    def sending(self) -> bool:
        """Whether the client has yet to read the end of a reply."""
        return self.transport is not None and self.transport.get_write_buffer_size() > 0

    def cut(self) -> None:
        """Works during a TLS handshake too, when there is no transport yet."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def time_out(self, seconds: float) -> None:
        if self.transport is None:
            self.cut()
        elif not self.transport.is_closing():
            if self._in_head:
                text = b"The URL and headers did not arrive within %g s (--head-timeout)." % seconds
                self.transport.write(
                    b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\n"
                    b"content-type: text/plain\r\ncontent-length: %d\r\n\r\n%b" % (len(text), text)
                )
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        # Any byte stops uvicorn's keep-alive timer, even a line break that begins no request.
        if self in self._all.idle:
            self._all.move(self, self._all.awaited)
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._in_head = True
        super().on_message_begin()

    def on_request(self) -> None:
        self._in_head = False
        self._all.move(self, None)
        self._unset_keepalive_if_required()
        if self._all.crowded and self.parser.get_method() == b"POST":
            self._all.warn_of_limit()
            self.app = _refuse_for_want_of_files
        else:
            self.app = self.config.loaded_app
        super().on_request()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self._in_head and self.cycle.response_complete:  # It was refused before its body.
            self._all.move(self, self._all.idle)
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._all.move(self, self._all.awaited if self._in_head else self._all.idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.forget(self)
        super().connection_lost(exc)


def _most_connections() -> int:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if files == resource.RLIM_INFINITY:
        return 2**31
    return max(files - _RESERVED_FILES, files // 2)


async def _refuse_for_want_of_files(scope: Scope, receive: Receive, send: Send) -> None:
    message = "The server is at its limit on open files (`ulimit -n`). Try again shortly."
    refusal = Refusal(503, message)
    await Exchange(scope, receive, send).send_error(refusal, [(b"connection", b"close")])
