"""Resolves `--engines` to ZeroMQ addresses. ZeroMQ would use only a name's first address."""

import asyncio
import logging
import re
import socket
import threading
from concurrent.futures import Future

from tokenmill_config import ConfigError
from tokenmill_protocol.sockets import tcp_address

_log = logging.getLogger(__name__)

_HOST_AND_PORT = re.compile(
    r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?"
)


def is_local(engine: str) -> bool:
    """Whether this is the address of an engine that the launcher started."""
    return engine.startswith("ipc://")


class EngineHost:
    """One entry of `--engines`: `host[:port]`, or the `ipc://` address of a local engine."""

    def __init__(self, text: str, default_port: int) -> None:
        self.local = is_local(text)
        self._host, self._port = text, default_port
        self._failing = False
        if self.local:
            return
        parts = _HOST_AND_PORT.fullmatch(text)
        if not parts or not 0 < int(parts["port"] or default_port) < 2**16:
            raise ConfigError(
                f"--engines cannot be {text!r}. Give each as host, host:port or [IPv6]:port."
            )
        self._host, self._port = parts["ipv6"] or parts["host"], int(parts["port"] or default_port)

    async def addresses(self) -> set[str]:
        if self.local:
            return {self._host}
        found: Future[set[str]] = Future()
        # In the event loop's thread pool, a hung DNS lookup would block requests and shutdown.
        threading.Thread(target=self._resolve, args=(found,), daemon=True).start()
        return await asyncio.wrap_future(found)

    def _resolve(self, found: Future[set[str]]) -> None:
        if not found.set_running_or_notify_cancel():
            return
        try:
            entries = socket.getaddrinfo(self._host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if not self._failing:
                _log.warning("Cannot resolve %s (%s), but will keep trying.", self._host, error)
            entries = []
        self._failing = not entries
        found.set_result({tcp_address(str(entry[4][0]), self._port) for entry in entries})
