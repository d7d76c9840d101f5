"""ZeroMQ sockets with the options that every service needs, and the codec for their frames."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from tokenmill_protocol.curve import Keys
from tokenmill_protocol.messages import FromWorker, Message, ToEngine, ToFrontend, ToWorker
from tokenmill_protocol.socket_files import restore_folder

_log = logging.getLogger(__name__)

FAILED_HANDSHAKE = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)

_MAX_MESSAGE_BYTES = 1 << 30

_Socket = TypeVar("_Socket", bound=zmq.Socket[Any])
_Incoming = TypeVar("_Incoming")

_encoder = msgspec.msgpack.Encoder()


def encode(message: Message) -> bytes:
    return _encoder.encode(message)


class Decoder(Generic[_Incoming]):
    """Decodes one direction's messages. Anything else is dropped and counted."""

    def __init__(self, messages: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(messages)
        self.dropped = 0

    def decode(self, frames: list[bytes]) -> _Incoming | None:
        try:
            (frame,) = frames
            message: _Incoming = self._decoder.decode(frame)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            self.dropped += 1
            # Only at powers of two, so that a stream of garbage cannot flood the log.
            if self.dropped.bit_count() == 1:
                _log.warning("Dropped a malformed message (%d so far): %r", self.dropped, error)
            return None
        return message


def to_engine_decoder() -> Decoder[ToEngine]:
    return Decoder(ToEngine)


def to_frontend_decoder() -> Decoder[ToFrontend]:
    return Decoder(ToFrontend)


def to_worker_decoder() -> Decoder[ToWorker]:
    return Decoder(ToWorker)


def from_worker_decoder() -> Decoder[FromWorker]:
    return Decoder(FromWorker)


def tcp_address(ip: str, port: int) -> str:
    return f"tcp://[{ip}]:{port}" if ":" in ip else f"tcp://{ip}:{port}"


def bind_router(
    context: zmq.Context[_Socket],
    address: str,
    keys: Keys | None = None,
    peer_timeout: float | None = None,
) -> _Socket:
    """A socket whose sends never block, and on which `send_to` can tell a peer that is gone.

    With a `peer_timeout`, a peer that is frozen or cut off for that many seconds counts as gone.
    """
    restore_folder(address)
    socket = _open(context, zmq.ROUTER, address)
    socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
    # Over the limit, ZeroMQ disconnects silently. So only sockets on the network have a limit.
    if address.startswith("tcp://"):
        socket.setsockopt(zmq.MAXMSGSIZE, _MAX_MESSAGE_BYTES)
    if peer_timeout:
        socket.setsockopt(zmq.HEARTBEAT_IVL, round(peer_timeout * 1000 / 8))
        socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, round(peer_timeout * 1000))
    if keys:
        keys.serve(socket)
    try:
        socket.bind(address)
    except zmq.ZMQError:
        socket.close()
        raise
    return socket


def connect_dealer(
    context: zmq.Context[_Socket], address: str, keys: Keys | None = None
) -> _Socket:
    socket = open_dealer(context, address, keys)
    socket.connect(address)
    return socket


def open_dealer(context: zmq.Context[_Socket], address: str, keys: Keys | None) -> _Socket:
    """A socket that queues nothing for an absent peer: it is writable only while connected."""
    socket = _open(context, zmq.DEALER, address)
    socket.setsockopt(zmq.IMMEDIATE, 1)
    socket.setsockopt(zmq.RECONNECT_IVL, 20)
    socket.setsockopt(zmq.RECONNECT_IVL_MAX, 100)
    if keys:
        keys.call(socket)
    return socket


@contextlib.contextmanager
def monitor(socket: zmq.Socket[bytes], events: int) -> Iterator[zmq.Socket[bytes]]:
    """A socket that gets a message for each of these events."""
    address = f"inproc://monitor-{os.urandom(8).hex()}"
    socket.monitor(address, events)
    with _open(socket.context, zmq.PAIR, address) as listener:
        listener.connect(address)
        try:
            yield listener
        finally:
            # ZeroMQ's I/O thread would block on an event that nobody is left to take.
            socket.disable_monitor()


def send_to(router: zmq.Socket[bytes], route: bytes, frame: bytes, *, copy: bool = True) -> bool:
    """Return False if the peer is gone."""
    try:
        router.send_multipart([route, frame], copy=copy)
    except zmq.ZMQError as error:
        if error.errno != zmq.EHOSTUNREACH:
            raise
        return False
    return True


def receive_waiting(socket: zmq.Socket[bytes], most: int = 1024) -> Iterator[list[bytes]]:
    """Yield at most `most` waiting messages, so that one busy peer cannot hold up the loop."""
    for _ in range(most):
        try:
            yield socket.recv_multipart(zmq.NOBLOCK)
        except zmq.Again:
            return


def _open(context: zmq.Context[_Socket], kind: int, address: str) -> _Socket:
    socket = context.socket(kind)
    socket.setsockopt(zmq.IPV6, address.startswith("tcp://["))
    socket.setsockopt(zmq.LINGER, 0)
    # At a high-water mark ZeroMQ would block the loop or lose tokens. Admission bounds the queues.
    socket.setsockopt(zmq.SNDHWM, 0)
    socket.setsockopt(zmq.RCVHWM, 0)
    return socket
