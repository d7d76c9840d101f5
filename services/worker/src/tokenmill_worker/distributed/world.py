"""The rendezvous: how one engine's ranks exchange small values before they are connected.

The values go through the engine, over the socket that each rank already has. So, unlike with
torch's `TCPStore`, there is no further port that strangers could write to.
"""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
import zmq

from tokenmill_protocol.messages import Broadcast
from tokenmill_protocol.sockets import encode, to_worker_decoder

_Value = TypeVar("_Value")

LOOPBACK = "127.0.0.1"


class Rendezvous:
    """A key-value store that all ranks share. The engine relays each entry as a `Broadcast`."""

    def __init__(self, engine: zmq.Socket[bytes]) -> None:
        self._engine = engine
        self._decoder = to_worker_decoder()
        self._notices: dict[str, bytes] = {}

    def post(self, key: str, value: bytes) -> None:
        self._engine.send(encode(Broadcast(key, value)))

    def read(self, key: str) -> bytes:
        """Wait for the key's value. If the rank that should post it dies, the engine ends this."""
        while key not in self._notices:
            notice = self._decoder.decode(self._engine.recv_multipart())
            if not isinstance(notice, Broadcast):
                raise RuntimeError("The engine sent something other than a notice.")
            self._notices[notice.key] = notice.value
        return self._notices[key]


@dataclass(frozen=True)
class World:
    """All the ranks of one engine, as one of them sees them."""

    rendezvous: Rendezvous
    rank: int
    machines: list[str]
    """Each rank's address, as the engine would see it."""

    @property
    def local_ranks(self) -> list[int]:
        """The ranks on this machine, this one included."""
        return [rank for rank, at in enumerate(self.machines) if at == self.machines[self.rank]]

    @property
    def local_rank(self) -> int:
        """This rank's index among the ranks on this machine."""
        return self.local_ranks.index(self.rank)

    @property
    def host(self) -> str:
        """The address to listen on for the other ranks."""
        return LOOPBACK if len(set(self.machines)) == 1 else self.machines[self.rank]

    def gather(self, topic: str, value: _Value) -> list[_Value]:
        """Return every rank's value, once all have given theirs."""
        return _gather(self.rendezvous, self.rank, len(self.machines), topic, value)


def join_world(engine: zmq.Socket[bytes], address: str, rank: int, size: int) -> World:
    rendezvous = Rendezvous(engine)
    world = World(
        rendezvous, rank, _gather(rendezvous, rank, size, "machine", _own_address(address))
    )
    if world.host == LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # Or NCCL listens on the network.
    return world


def _gather(
    rendezvous: Rendezvous, rank: int, size: int, topic: str, value: _Value
) -> list[_Value]:
    rendezvous.post(f"{topic}/{rank}", msgspec.msgpack.encode(value))
    decode: Callable[[bytes], _Value] = msgspec.msgpack.Decoder(type(value)).decode
    return [decode(rendezvous.read(f"{topic}/{other}")) for other in range(size)]


def _own_address(engine_address: str) -> str:
    engine = urlsplit(engine_address)
    if engine.scheme != "tcp":
        return LOOPBACK
    # Connecting a datagram socket sends nothing: it only picks the route.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((engine.hostname, engine.port))
        return str(probe.getsockname()[0])
