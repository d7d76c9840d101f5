"""Encryption and authentication between services, keyed from one shared secret."""

import hmac
from dataclasses import dataclass
from typing import Any

import zmq
from zmq.utils import z85

_AUTHENTICATOR = "inproc://zeromq.zap.01"


@dataclass(frozen=True, repr=False)
class Keys:
    """Every holder of the secret derives the same two key pairs: the server's and the client's."""

    secret: str

    def serve(self, socket: zmq.Socket[Any]) -> None:
        """Call this before the socket binds. Without an `Authenticator`, anyone gets in."""
        socket.setsockopt(zmq.CURVE_SERVER, 1)
        socket.setsockopt(zmq.CURVE_SECRETKEY, self._private("server"))

    def call(self, socket: zmq.Socket[Any]) -> None:
        """Call this before the socket connects."""
        socket.setsockopt(zmq.CURVE_SERVERKEY, self.public("server"))
        socket.setsockopt(zmq.CURVE_PUBLICKEY, self.public("client"))
        socket.setsockopt(zmq.CURVE_SECRETKEY, self._private("client"))

    def public(self, role: str) -> bytes:
        return zmq.curve_public(self._private(role))

    def _private(self, role: str) -> bytes:
        seed = self.secret.encode(errors="surrogateescape")
        key: bytes = z85.encode(hmac.digest(seed, f"tokenmill {role}".encode(), "sha256"))
        return key


class Authenticator:
    """Admits only the fleet's client key to a context's CURVE sockets (ZeroMQ's RFC 27)."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], keys: Keys) -> None:
        self.socket = context.socket(zmq.REP)
        """When it is readable, a handshake waits for `answer`."""
        self.socket.bind(_AUTHENTICATOR)
        self._client_key: bytes = z85.decode(keys.public("client"))

    def answer(self) -> None:
        version, request, _, _, _, mechanism, *credentials = self.socket.recv_multipart()
        known = mechanism == b"CURVE" and credentials == [self._client_key]
        self.socket.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])
