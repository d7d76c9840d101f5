"""The listening socket, opened before anything slow so that a bad setting shows at once."""

import contextlib
import errno
import resource
import socket
import ssl
import sys
from typing import NoReturn

from tokenmill_config import ConfigError, HttpConfig

BACKLOG = 4096
_UNREAD_TIMEOUT_MS = 180_000


def open_listener(config: HttpConfig) -> socket.socket:
    _check_tls(config)
    _allow_many_connections()
    try:
        # IPv4 first: `localhost` resolves to both kinds, and clients try 127.0.0.1 most.
        found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(
            address, family=family, backlog=BACKLOG, dualstack_ipv6=address[0] == "::"
        )
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {config.port} on {config.host} is already in use. "
                "Stop the program that holds it, or choose another with --port."
            ) from error
        raise ConfigError(
            f"Cannot listen on {config.host} port {config.port}: {error}. "
            "Give --host an address of this machine, and --port a port that you may use."
        ) from error
    # Without a timeout, a closed connection keeps its unsent reply in memory for as long as the
    # client stays connected and does not read.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Some sandboxes lack the option.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_TIMEOUT_MS)
    return listener


def base_url(config: HttpConfig, listener: socket.socket) -> str:
    scheme = "https" if config.ssl_certfile else "http"
    host = f"[{config.host}]" if ":" in config.host else config.host
    return f"{scheme}://{host}:{listener.getsockname()[1]}"


def _allow_many_connections() -> None:
    """Raise the soft limit on open files. The usual 1,024 is fewer than the request queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it reports.
        wanted = 2**16 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _check_tls(config: HttpConfig) -> None:
    def refuse_password() -> NoReturn:
        raise ConfigError("The TLS key is encrypted. Give --ssl-keyfile a key with no password.")

    if config.ssl_certfile is None:
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
            config.ssl_certfile, config.ssl_keyfile, refuse_password
        )
    except OSError as error:
        raise ConfigError(
            f"Cannot use the TLS certificate {config.ssl_certfile} with the key in "
            f"{config.ssl_keyfile or 'the same file'}: {error.strerror}. "
            "Give --ssl-certfile and --ssl-keyfile a matching pair of PEM files."
        ) from error
