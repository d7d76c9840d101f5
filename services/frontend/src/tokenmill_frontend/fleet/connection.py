"""One connection to an engine's address. A later one gets a new socket, with nothing stale."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator

import zmq
from zmq.utils.monitor import parse_monitor_message

from tokenmill_frontend.fleet._decoding import Decoder
from tokenmill_protocol import sockets
from tokenmill_protocol.curve import Keys
from tokenmill_protocol.messages import ToEngine, ToFrontend

_TICK_SECONDS = 0.25
_MESSAGES_PER_TURN = 16


class Connection:
    def __init__(self, socket: zmq.Socket[bytes], events: zmq.Socket[bytes]) -> None:
        self.ending = ""
        """Why `messages` ended."""
        self.refused = False
        """Whether that was a failed handshake, as with a wrong secret."""
        self._socket = socket
        self._events = events
        self._stirred = asyncio.Event()

    def send(self, message: ToEngine) -> None:
        with contextlib.suppress(zmq.Again):  # The peer is gone, and `messages` is about to end.
            self._socket.send(sockets.encode(message), zmq.NOBLOCK)
        # ZeroMQ's descriptor signals edges only, and a send can swallow one.
        self.stir()

    def stir(self) -> None:
        self._stirred.set()

    async def messages(
        self, greeting: ToEngine, patience: float
    ) -> AsyncGenerator[ToFrontend, None]:
        """What the peer sends, until it hangs up or is silent for `patience` seconds."""
        loop, decoder = asyncio.get_running_loop(), Decoder()
        silent_ticks, next_tick = 0, loop.time()
        self.send(greeting)
        while True:
            self._stirred.clear()
            # Events first, so that what a peer sent before it hung up is still read.
            ended = self._has_ended()
            count = 0
            for frames in sockets.receive_waiting(self._socket, _MESSAGES_PER_TURN):
                count, silent_ticks = count + 1, 0
                if (message := decoder.decode(frames)) is not None:
                    yield message
            if count == _MESSAGES_PER_TURN:
                await asyncio.sleep(0)
                continue
            if ended:
                return
            # Silence is counted in ticks of this loop, so a stall of our own, however long, is one.
            if loop.time() >= next_tick:
                if silent_ticks * _TICK_SECONDS >= patience:
                    self.ending = f"was silent for {patience:g} s"
                    return
                silent_ticks, next_tick = silent_ticks + 1, loop.time() + _TICK_SECONDS
                loop.call_later(_TICK_SECONDS + 0.002, self.stir)
            await self._stirred.wait()

    def _has_ended(self) -> bool:
        for frames in sockets.receive_waiting(self._events):
            self.ending = "hung up"
            self.refused |= parse_monitor_message(frames)["event"] != zmq.EVENT_DISCONNECTED
        return bool(self.ending)


@contextlib.contextmanager
def connect(
    context: zmq.Context[zmq.Socket[bytes]], address: str, keys: Keys | None
) -> Iterator[Connection]:
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        socket = stack.enter_context(sockets.open_dealer(context, address, keys))
        # With IMMEDIATE, a hang-up would discard the unread last tokens and the farewell. What this
        # queues for a later engine does no harm: it serves nobody who has not greeted it.
        socket.setsockopt(zmq.IMMEDIATE, 0)
        endings = sockets.FAILED_HANDSHAKE | zmq.EVENT_DISCONNECTED
        events = stack.enter_context(sockets.monitor(socket, endings))
        connection = Connection(socket, events)
        for source in (socket, events):
            loop.add_reader(source.fileno(), connection.stir)
            stack.callback(loop.remove_reader, source.fileno())
        socket.connect(address)
        yield connection
