"""Keeps web pages of other origins from reading from the server, and from spending it.

CORS alone would only hide the reply: a form's POST needs no preflight, and would still run. So a
foreign `Origin` is refused. A page whose own name has been pointed at this machine (DNS rebinding)
sends no `Origin` with a GET, but its name is in `Host`.
"""

import ipaddress
import logging
import re
import socket
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill_config import ConfigError, HttpConfig
from tokenmill_frontend.api.errors import Refusal
from tokenmill_frontend.http.exchange import Exchange

_log = logging.getLogger(__name__)

_ADDRESS = re.compile(
    r"(?:(?P<scheme>[a-z*][a-z\d+.*-]*)://)?"
    r"(?:\[(?P<ipv6>[\da-f:.]+)\]|(?P<name>[\w.*-]*))(?::(?P<port>\d*|\*))?"
)
_DEFAULT_PORTS = {"http": "80", "https": "443"}
# Those of Electron, Tauri and VS Code. No web page can have one.
_DESKTOP_SCHEMES = {"app", "file", "tauri", "vscode-file", "vscode-webview"}
# Names that nobody can register: loopback's in /etc/hosts, and a host's in its containers and VMs.
_LOCAL_NAMES = re.compile(
    r"localhost6?\.localdomain6?|localhost[46]|ip6-(localhost|loopback)"
    r"|(host|gateway)\.[\w-]+\.internal"
)
_LOGGED_REFUSALS = 16


class _Address(NamedTuple):
    """An origin, a `Host`, or a pattern of origins. What is left out is empty."""

    scheme: str
    host: str
    port: str


def _parse(text: str) -> _Address | None:
    if not (found := _ADDRESS.fullmatch(text.lower())):
        return None
    scheme, host = found["scheme"] or "", found["ipv6"] or found["name"].removesuffix(".")
    return _Address(scheme, host, found["port"] or _DEFAULT_PORTS.get(scheme, ""))


def _patterns(entries: tuple[str, ...]) -> Iterator[_Address]:
    """Takes origins as people type them: with a path, with no scheme, or joined by commas."""
    for entry in re.findall(r"[^,\s]+", ",".join(entries)):
        pattern = _parse(re.sub(r"(?<![:/])/.*", "", entry))
        if pattern is None or not entry.isascii() or not (pattern.scheme or pattern.host):
            raise ConfigError(
                f"--allowed-origins cannot have {entry!r}. Write an origin as a browser sends it, "
                "such as https://chat.example.com, or * for all."
            )
        port = "*" if pattern.host == "*" and entry.endswith("/*") else pattern.port
        yield _Address(pattern.scheme or "*", pattern.host, port or "*")


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    if address := _ip_address(host):
        return address.is_loopback
    return host == "localhost" or host.endswith(".localhost")


class OriginGuard:
    """The outermost layer: a browser's preflight carries no key, and a 401 must be readable too."""

    def __init__(self, app: ASGIApp, config: HttpConfig, bound_address: str) -> None:
        self._app = app
        self._patterns = list(_patterns(config.allowed_origins))
        self._with_cors = CORSMiddleware(
            app,
            allow_origins=["*"] if _Address("*", "*", "*") in self._patterns else [],
            allow_origin_regex=".*",  # It sees only origins that have passed.
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["retry-after", "x-should-retry"],
        )
        self._own_names = {config.host.lower(), socket.gethostname().lower()}
        self._in_container = config.published_at is not None
        if config.published_at is None:
            self._checks_host = _is_loopback(bound_address)
        else:
            self._checks_host = _is_loopback(config.published_at.rsplit(":", 1)[0].strip("[]"))
        self._objection = lru_cache(maxsize=64)(self._find_objection)
        self._logged: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        for name, value in scope["headers"]:
            if name == b"origin":
                app = self._with_cors
            elif name != b"host":
                continue
            if objection := self._objection(name, value):
                self._log_once(objection)
                await Exchange(scope, receive, send).send_error(Refusal(403, objection))
                return
        await app(scope, receive, send)

    def _find_objection(self, header: bytes, value: bytes) -> str | None:
        text = value.decode("latin-1")
        address, shown = _parse(text), text[:200]
        if header == b"origin":
            if address and self._allows_origin(address):
                return None
            if text == "null":
                return (
                    "The origin null may not call this server, since any web page can take it. "
                    "Serve your page from localhost, or from one of --allowed-origins."
                )
            return (
                f"Pages of the origin {shown} may not call this server. To let them, start it "
                f"with --allowed-origins {shown} (TOKENMILL_ALLOWED_ORIGINS)."
            )
        if not self._checks_host or (address and self._allows_host(address.host)):
            return None
        return (
            f"This server is for its own machine, but the request is for the host {shown}. If "
            f"that is your proxy, start the server with --allowed-origins {shown} "
            "(TOKENMILL_ALLOWED_ORIGINS)."
        )

    def _allows_origin(self, origin: _Address) -> bool:
        """An origin that equals `Host` gets no favour, since it does under DNS rebinding too."""
        return (
            origin.scheme in _DESKTOP_SCHEMES
            or _is_loopback(origin.host)
            or any(all(map(fnmatchcase, origin, pattern)) for pattern in self._patterns)
        )

    def _allows_host(self, host: str) -> bool:
        return (
            not host
            or _is_loopback(host)
            or host in self._own_names
            or _LOCAL_NAMES.fullmatch(host) is not None
            or _ip_address(host) is not None  # Only a name can be rebound.
            or (self._in_container and "." not in host)  # Containers call each other so.
            or any(
                fnmatchcase(host, pattern.host)
                for pattern in self._patterns
                if pattern.scheme in ("*", "http", "https")
            )
        )

    def _log_once(self, objection: str) -> None:
        """A browser hides the refusal from the page, so its author looks here."""
        if objection not in self._logged and len(self._logged) < _LOGGED_REFUSALS:
            self._logged.add(objection)
            _log.warning("Refused a request. %s", objection)
